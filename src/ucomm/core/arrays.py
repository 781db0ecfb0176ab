"""What ucomm knows about array libraries other than NumPy. None is imported unless it is in use."""

import array as stdlib_array
import enum
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Form(enum.IntEnum):
    """What a payload turns into at its receiver, numbered as in part.pxd."""

    NUMPY = 0
    TORCH = 1
    JAX = 2
    BYTES = 3
    BYTEARRAY = 4
    ARRAY = 5
    MEMORYVIEW = 6
    OBJECT = 7


_STANDARD_FORMS: dict[type, Form] = {
    bytes: Form.BYTES,
    bytearray: Form.BYTEARRAY,
    stdlib_array.array: Form.ARRAY,
    memoryview: Form.MEMORYVIEW,
}


def form_of(exporter: object) -> Form:
    """The form of results that stand for this array. Unknown libraries get NumPy arrays."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is not None and isinstance(exporter, torch.Tensor):
        return Form.TORCH
    if jax is not None and isinstance(exporter, jax.Array):
        return Form.JAX
    return _STANDARD_FORMS.get(type(exporter), Form.NUMPY)


def device_refusal(exporter: object) -> BufferError:
    return BufferError(
        f"this {type(exporter).__name__} is in device memory, and ucomm takes only host arrays; "
        "copy it to the host first"
    )


def torch_capsule(tensor: Any, writable: bool) -> object | None:
    """A DLPack capsule of a dense tensor; None for the kinds that only a pickle can carry."""
    import torch

    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta:
        return None
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise ValueError("out is a lazily conjugated or negated view; pass a plain tensor")
        tensor = tensor.resolve_conj().resolve_neg()
    capsule: object = torch.utils.dlpack.to_dlpack(tensor.detach())
    return capsule


def numpy_bfloat16() -> np.dtype[Any]:
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError("NumPy has no bfloat16 of its own: pip install ml_dtypes") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def present(array: NDArray[Any], form: int, bfloat16: bool, byte_swapped: bool) -> Any:
    """Turn a new array into the given form. bfloat16 may come as any 16-bit type."""
    if form == Form.TORCH:
        import torch

        if bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    if bfloat16:
        array = array.view(numpy_bfloat16())
    if form == Form.JAX:
        import jax

        return jax.device_put(array, jax.devices("cpu")[0])
    if form == Form.BYTES:
        return array.tobytes()
    if form == Form.BYTEARRAY:
        return bytearray(array.data)
    if form == Form.ARRAY:
        return stdlib_array.array(array.dtype.char, array.tobytes())
    if byte_swapped:
        array = array.astype(array.dtype.newbyteorder())
    return array.data if form == Form.MEMORYVIEW else array
