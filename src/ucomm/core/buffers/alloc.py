"""Allocates host memory for windows and regions, and checks its shape and dtype."""

import math
import mmap
import operator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE_BYTES = 2 << 20
_MOST_BYTES = 1 << 56


def plain_dtype(call: str, dtype: DTypeLike) -> np.dtype[Any]:
    """Return the dtype in native byte order; TypeError unless its items are plain data."""
    plain: np.dtype[Any] = np.dtype(dtype)
    if plain.hasobject or plain.subdtype is not None or plain.itemsize == 0:
        raise TypeError(f"{call}: dtype {plain} has no plain items of a fixed size")
    return plain if plain.isnative else plain.newbyteorder("=")


def checked_shape(call: str, shape: Any, dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Return a shape as a tuple, from one integer or several."""
    try:
        dims = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"{call}: shape must be an integer or several, not {shape!r}") from None
    if min(dims, default=0) < 0 or len(dims) > 32:
        raise ValueError(f"{call}: {dims} is no shape of an array")
    if math.prod(filter(None, dims)) * dtype.itemsize > _MOST_BYTES:
        raise ValueError(f"{call}: an array of shape {dims} is beyond any address space")
    return dims


def zeroed_pages(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an array of zeros that starts on a page and shares none."""
    nbytes = math.prod(shape) * dtype.itemsize
    try:
        pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes} bytes: {error.strerror}") from None
    if nbytes >= 2 * _HUGE_PAGE_BYTES:
        with suppress(OSError):  # the kernel has no huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    # Unlike np.ndarray, frombuffer stops anyone from closing the mapping under the array.
    return np.ndarray(shape, dtype, np.frombuffer(pages, np.uint8))
