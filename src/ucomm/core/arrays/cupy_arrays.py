"""Describes and allocates CuPy's arrays."""

import sys
from typing import Any

import numpy as np

from ucomm.core.arrays.exports import BFLOAT16_BITS, Export, make_export, read_interface
from ucomm.core.arrays.streams import (
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    Handle,
    as_cupy_stream,
)

# Each dtype that the interface has been found to allow, and how an export gives it.
_DTYPES: dict[np.dtype[Any], tuple[np.dtype[Any], bool]] = {
    np.dtype(code): (np.dtype(code), False) for code in "?bBhHiIlLefdFD"
}


def export(array: Any, stream: int) -> Export:
    """Describe a CuPy array, if possible without its interface, which is slow to build."""
    data, cupy = array.data, sys.modules["cupy"]
    # The interface names the current device's stream, even for an array on another device.
    # Where 0 means the per-thread stream, the legacy one still waits for all its work.
    stream = stream or cupy.cuda.get_current_stream(data.device_id).ptr or LEGACY_STREAM
    known, pointer = _DTYPES.get(array.dtype), data.ptr
    if known is None or not (pointer and array.size and type(array) is cupy.ndarray):
        exported = read_interface(array, {**array.__cuda_array_interface__, "stream": stream})
        if exported.bfloat16 and type(array) is cupy.ndarray:
            _DTYPES[array.dtype] = BFLOAT16_BITS, True
        return exported
    strides = None if array._c_contiguous else array.strides
    dtype, bfloat16 = known
    return make_export(
        (pointer, array.shape, strides, dtype, bfloat16, False, (stream,), None, array)
    )


def allocate(
    cupy: Any, shape: tuple[int, ...], dtype: np.dtype[Any], device: int, stream: Any
) -> tuple[Any, Export]:
    """Allocate a CuPy array. `stream` is CuPy's, a Handle, or None for the current one."""
    cuda = cupy.cuda
    if cuda.runtime.getDevice() != device:
        with cuda.Device(device):
            return allocate(cupy, shape, dtype, device, stream)
    current = cuda.get_current_stream(device)
    if stream is None:  # so the array may be for another thread
        stream = cuda.Stream.null if current.ptr == PER_THREAD_STREAM else current
    elif type(stream) is Handle:
        handle = stream.on_this_thread()
        is_current = handle == (current.ptr or LEGACY_STREAM)
        stream = current if is_current else as_cupy_stream(cupy, handle)
    if stream is current:
        array = cupy.empty(shape, dtype)  # its OutOfMemoryError is a MemoryError
    else:
        # Leaving a stream's block would undo an earlier Stream.use(), so use() goes both ways.
        stream.use()
        try:
            array = cupy.empty(shape, dtype)
        finally:
            current.use()
    return array, export(array, stream.ptr or LEGACY_STREAM)
