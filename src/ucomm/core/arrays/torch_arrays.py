"""Describes and allocates PyTorch's CUDA tensors."""

import functools
import sys
from typing import Any

import numpy as np

from ucomm.core.arrays.exports import BFLOAT16_BITS, Export, make_export
from ucomm.core.arrays.host_arrays import is_dense
from ucomm.core.arrays.streams import (
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    Handle,
    as_torch_stream,
    current_torch_handle,
)
from ucomm.errors import ConfigError


@functools.cache
def _item_types(torch: Any) -> dict[Any, tuple[np.dtype[Any], bool]]:
    """For each of PyTorch's dtypes, NumPy's, and whether that stands for bfloat16."""
    dtypes = [np.dtype(code) for code in "?bBhHiIlLefdFD"]
    plain = {
        getattr(torch, each.name): (each, False) for each in dtypes if hasattr(torch, each.name)
    }
    return plain | {torch.bfloat16: (BFLOAT16_BITS, True)}


def export(tensor: Any, writable: bool, stream: int) -> Export:
    """Describe a CUDA tensor.

    Its CUDA array interface is not used, since that names no stream, and refuses a tensor that
    requires grad.
    """
    torch = sys.modules["torch"]
    known = _item_types(torch).get(tensor.dtype)
    if (
        known is None
        or not tensor.is_cuda
        or tensor.layout is not torch.strided
        or tensor.is_nested
    ):
        raise _refusal(tensor)
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise ValueError("out is a lazily conjugated or negated view; pass a plain tensor")
        tensor = tensor.detach().resolve_conj().resolve_neg()
    dtype, bfloat16 = known
    shape, pointer = tuple(tensor.shape), tensor.data_ptr()
    if pointer == 0 and 0 not in shape:
        raise BufferError(f"this {type(tensor).__name__} has items but no memory of its own")
    strides = None
    if not tensor.is_contiguous():
        strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    stream = stream or current_torch_handle(torch, tensor.device.index)
    owner = tensor.untyped_storage() if pointer else tensor  # the tensor may be given another
    return make_export((pointer, shape, strides, dtype, bfloat16, False, (stream,), None, owner))


def _refusal(tensor: Any) -> Exception:
    if not is_dense(tensor):
        return BufferError("this tensor is sparse, nested or quantized; pass a dense one")
    if not tensor.is_cuda:
        return BufferError(f"this tensor is on {tensor.device}, which is no CUDA device")
    return TypeError(f"device arrays of {tensor.dtype} are not supported; pass an integer view")


@functools.cache
def _options(torch: Any, dtype: np.dtype[Any], bfloat16: bool, device: int) -> tuple[Any, Any]:
    """Return PyTorch's dtype and device, and have PyTorch initialize CUDA."""
    own_dtype = torch.bfloat16 if bfloat16 else getattr(torch, str(dtype), None)
    if own_dtype not in _item_types(torch):
        raise TypeError(f"PyTorch has no dtype {dtype}")
    if not torch.cuda.is_initialized() and not torch.cuda.is_available():
        raise ConfigError("the result is a CUDA tensor: install a build of PyTorch with CUDA")
    torch.cuda.current_stream(device)
    return own_dtype, torch.device("cuda", device)


def allocate(
    torch: Any,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    bfloat16: bool,
    device: int,
    stream: Handle | None,
) -> tuple[Any, Export]:
    """Allocate a CUDA tensor on `stream`, or else on the current one."""
    own_dtype, place = _options(torch, dtype, bfloat16, device)
    current = current_torch_handle(torch, device)
    if stream is None:  # so the array may be for another thread
        handle = LEGACY_STREAM if current == PER_THREAD_STREAM else current
    else:
        handle = stream.on_this_thread()
    try:
        if handle == current:
            tensor = torch.empty(shape, dtype=own_dtype, device=place)
        else:
            with torch.cuda.stream(as_torch_stream(torch, handle, device)):
                tensor = torch.empty(shape, dtype=own_dtype, device=place)
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None
    items, pointer = BFLOAT16_BITS if bfloat16 else dtype, tensor.data_ptr()
    return tensor, make_export(
        (pointer, tuple(shape), None, items, bfloat16, False, (handle,), None, tensor)
    )
