"""The methods of MPI.Datatype that copy its items to and from a run of bytes."""

from typing import Any

import numpy as np

from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import as_int, failure, text_of
from ucomm.MPI._base.handles import Handle
from ucomm.MPI._datatype.external32 import EXTERNAL32
from ucomm.MPI._datatype.msgspec import Items


class Packing(Handle):
    __slots__ = ()

    def Pack(self, inbuf: Any, outbuf: Any, position: int, comm: Handle) -> int:
        """Write the items of ``inbuf`` to ``outbuf`` at ``position``, and return their end."""
        items = _items_of(self, "Pack", inbuf, False)
        run, end = _bytes_at("Pack", outbuf, position, items.count * items.typemap.size, True)
        run.copy_from(items)
        return end

    def Unpack(self, inbuf: Any, position: int, outbuf: Any, comm: Handle) -> int:
        """Fill ``outbuf`` from ``inbuf`` at ``position``, and return the next position."""
        items = _items_of(self, "Unpack", outbuf, True)
        run, end = _bytes_at("Unpack", inbuf, position, items.count * items.typemap.size, False)
        items.copy_from(run)
        return end

    def Pack_size(self, count: int, comm: Handle) -> int:
        """Return the bytes that ``Pack`` takes for so many items."""
        return _size_of("Pack_size", count, self._live("Pack_size").size)

    def Pack_external(self, datarep: str, inbuf: Any, outbuf: Any, position: int) -> int:
        """Like ``Pack``, in the portable representation ``"external32"``."""
        call = _require_external32("Pack_external", datarep)
        items = _items_of(self, call, inbuf, False)
        packed = EXTERNAL32.convert(items.typemap, items.pack(), to_external=True)
        run, end = _bytes_at(call, outbuf, position, packed.size, True)
        run.unpack(packed)
        return end

    def Unpack_external(self, datarep: str, inbuf: Any, position: int, outbuf: Any) -> int:
        """Like ``Unpack``, from the portable representation ``"external32"``."""
        call = _require_external32("Unpack_external", datarep)
        items = _items_of(self, call, outbuf, True)
        nbytes = items.count * EXTERNAL32.size_of(items.typemap)
        run, end = _bytes_at(call, inbuf, position, nbytes, False)
        items.unpack(EXTERNAL32.convert(items.typemap, run.pack(), to_external=False))
        return end

    def Pack_external_size(self, datarep: str, count: int) -> int:
        """Return the bytes that ``Pack_external`` takes for so many items."""
        call = _require_external32("Pack_external_size", datarep)
        return _size_of(call, count, EXTERNAL32.size_of(self._live(call)))


def _items_of(datatype: Handle, call: str, memory: Any, writable: bool) -> Items:
    """Return as many items as fit the buffer, unless that comes with a count."""
    typemap = datatype._live(call)
    if isinstance(memory, list | tuple):
        return Items(memory, writable)
    if not typemap.committed:
        raise failure(constants.ERR_TYPE, f"{call}: the datatype still needs Commit()")
    items = Items((memory, 0, datatype), writable)
    if typemap.extent > 0:
        items.select(0, items.buffer_bytes // typemap.extent)
    return items


def _bytes_at(call: str, memory: Any, start: int, nbytes: int, writable: bool) -> tuple[Items, int]:
    """Return some bytes of a buffer, and the position after them."""
    start = _as_int64(start)
    run = Items((memory[0] if isinstance(memory, list | tuple) else memory, "B"), writable)
    if start < 0:
        raise failure(constants.ERR_ARG, f"{call}: the position {start} is negative")
    if start + nbytes > run.count:
        text = f"{call}: {nbytes} bytes from position {start} exceed a buffer of {run.count}"
        raise failure(constants.ERR_TRUNCATE, text)
    run.select(start, nbytes)
    return run, start + nbytes


def _size_of(call: str, count: int, size: int) -> int:
    if (count := _as_int64(count)) < 0:
        raise failure(constants.ERR_COUNT, f"{call}: the count {count} is negative")
    return count * size


def _as_int64(value: Any) -> int:
    return int(np.int64(as_int(value)))  # which raises OverflowError, as a compiled call does


def _require_external32(call: str, datarep: str) -> str:
    if text_of(f"{call}: datarep", datarep) != "external32":
        text = f"{call}: datarep is {datarep!r}, not 'external32'"
        raise failure(constants.ERR_UNSUPPORTED_DATAREP, text)
    return call
