"""Describes and allocates Numba's device arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ucomm.core.arrays.exports import Export, read_interface
from ucomm.core.arrays.streams import LEGACY_STREAM


def export(array: Any, interface: Mapping[str, Any]) -> Export:
    # Its interface may give 0 for the default stream, and omits the strides of a broadcast array.
    stream = interface.get("stream") or LEGACY_STREAM
    strides = array.strides if 0 in array.strides else interface["strides"]
    exported = read_interface(array, {**interface, "stream": stream, "strides": strides})
    # Kernels run on the default stream unless told otherwise, whichever the array is bound to.
    return exported._replace(streams=tuple({LEGACY_STREAM, *exported.streams}))


def allocate(
    cuda: Any, shape: tuple[int, ...], dtype: np.dtype[Any], device: int
) -> tuple[Any, Export]:
    try:
        with cuda.gpus[device]:
            array = cuda.device_array(shape, dtype)
            return array, export(array, array.__cuda_array_interface__)
    except Exception as error:  # whose class depends on Numba's version and memory manager
        if "CUDA_ERROR_OUT_OF_MEMORY" in str(error):
            raise MemoryError(str(error)) from None
        raise
