"""``Alloc_mem`` and ``Free_mem``, address arithmetic, and the addresses of handles."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ucomm.core.buffers.alloc import zeroed_pages
from ucomm.MPI._base.constants import ERR_ARG, ERR_BASE, ERR_NO_MEM
from ucomm.MPI._base.errors import as_int, failure
from ucomm.MPI._base.handles import Handle
from ucomm.MPI._base.info import INFO_NULL, Info, alignment_of, hints_of
from ucomm.MPI._datatype.buffer import buffer
from ucomm.MPI._p2p.status import Status

_PAGE_BYTES = 4096

_allocated: dict[int, NDArray[Any]] = {}  # by address
_handle_storage: dict[int, ctypes.c_int64] = {}  # by the number that each holds


def Get_address(location: Any) -> int:
    """Return the address of a contiguous buffer; of BOTTOM or None, 0."""
    return 0 if location is None else buffer.frombuffer(location, readonly=True).address


def Aint_add(base: int, disp: int) -> int:
    """Return the address that lies ``disp`` bytes after ``base``."""
    return as_int(base) + as_int(disp)


def Aint_diff(addr1: int, addr2: int) -> int:
    """Return by how many bytes ``addr1`` lies after ``addr2``."""
    return as_int(addr1) - as_int(addr2)


def Alloc_mem(size: int, info: Info = INFO_NULL) -> buffer:
    """Return ``size`` bytes, which stay until ``Free_mem``.

    The hint ``mpi_minimum_memory_alignment`` is followed.
    """
    size = as_int(size)
    alignment = max(alignment_of(hints_of(info, "Alloc_mem")), 64)
    if size < 0:
        raise failure(ERR_ARG, f"Alloc_mem: the size {size} is negative")
    try:
        make = zeroed_pages if size >= 32 * _PAGE_BYTES else np.zeros
        block = make((size + alignment,), np.dtype(np.uint8))
    except (MemoryError, OverflowError):
        raise failure(ERR_NO_MEM, f"Alloc_mem: cannot allocate {size} bytes") from None
    start = -block.ctypes.data % alignment
    memory = buffer(block)[start : start + size]
    _allocated[memory.address] = block
    return memory


def Free_mem(mem: Any) -> None:
    """Free memory from ``Alloc_mem``. Arrays that view it keep it until they are gone."""
    if _allocated.pop(Get_address(mem), None) is None:
        raise failure(ERR_BASE, "Free_mem: that memory is not from Alloc_mem, or is freed already")
    if isinstance(mem, buffer):
        mem.release()


def _sizeof(arg: Any) -> int:
    """The bytes at `_addressof` an object, or of any object of a class."""
    kind = arg if isinstance(arg, type) else type(arg)
    if not issubclass(kind, Handle | Status):
        raise TypeError(f"expected an MPI object or class, not {arg!r}")
    return Status().tomemory().nbytes if issubclass(kind, Status) else ctypes.sizeof(ctypes.c_int64)


def _handleof(arg: Any) -> int:
    """An object's ``handle``, or a status's address. No MPI library's C code can use either."""
    if not isinstance(arg, Handle | Status):
        raise TypeError(f"expected an MPI object, not {arg!r}")
    return arg.handle if isinstance(arg, Handle) else Get_address(arg.tomemory())


def _addressof(arg: Any) -> int:
    """The address of a status, or of an integer that holds an object's ``handle``."""
    number = _handleof(arg)
    if isinstance(arg, Status):
        return number
    return ctypes.addressof(_handle_storage.setdefault(number, ctypes.c_int64(number)))
