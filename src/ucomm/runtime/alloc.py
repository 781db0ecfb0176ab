"""``ucomm.alloc``: arrays in memory that is aligned and registered with UCX."""

import math
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal, SupportsIndex

from numpy.typing import DTypeLike

from ucomm.core.buffers.alloc import checked_shape, plain_dtype, zeroed_pages
from ucomm.core.rma.ucx_rma import Registration
from ucomm.errors import ClosedError, TransportError
from ucomm.runtime import finalize


def alloc(
    shape: SupportsIndex | Iterable[SupportsIndex],
    dtype: DTypeLike = float,
    device: Literal["cpu", "cuda"] = "cpu",
) -> Any:
    """Return an array of zeros in aligned memory: NumPy's, or CuPy's on the current GPU.

    Host memory is registered with UCX for every rank that this process runs, so that no transfer
    has to register it.
    """
    plain = plain_dtype("alloc", dtype)
    dims = checked_shape("alloc", shape, plain)
    if device == "cuda":
        from ucomm.core.cuda import buffers

        return buffers.zeros(dims, plain)
    if device != "cpu":
        raise ValueError(f"alloc: device is {device!r}, but must be 'cpu' or 'cuda'")
    array = zeroed_pages(dims, plain)
    held = []
    for worker in finalize.workers() if math.prod(dims) else ():
        with suppress(ClosedError, TransportError):  # as under a low `ulimit -l`
            held.append(Registration(worker, array.ctypes.data, array.nbytes))
    weakref.finalize(array.base, held.clear).atexit = False  # which every view keeps alive
    return array
