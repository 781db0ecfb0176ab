"""A datatype's calls that copy its items to and from a run of bytes."""

from typing import Any

from ucomm.MPI import external32
from ucomm.MPI.constants import ERR_ARG, ERR_COUNT, ERR_TRUNCATE, ERR_UNSUPPORTED_DATAREP
from ucomm.MPI.elements import TYPEMAPS
from ucomm.MPI.errors import failure, text_of, whole_number
from ucomm.MPI.handles import Handle


class Packing(Handle):
    """The items are as many as fit their buffer, unless that is given with a count."""

    __slots__ = ()

    def Pack(self, inbuf: Any, outbuf: Any, position: int, comm: Any) -> int:
        """Write the items of ``inbuf`` to ``outbuf`` at ``position``, and return their end."""
        return self._write("Pack", self._items("Pack", inbuf, False).pack(), outbuf, position)

    def Unpack(self, inbuf: Any, position: int, outbuf: Any, comm: Any) -> int:
        """Fill ``outbuf`` from ``inbuf`` at ``position``, and return the next position."""
        items = self._items("Unpack", outbuf, True)
        nbytes: int = items.count * items.typemap.size
        items.unpack(self._bytes("Unpack", inbuf, position, nbytes, False).pack())
        return whole_number(position) + nbytes

    def Pack_size(self, count: int, comm: Any) -> int:
        """Return the bytes that ``Pack`` takes for so many items."""
        return _count("Pack_size", count) * int(self._live("Pack_size").size)

    def Pack_external(self, datarep: str, inbuf: Any, outbuf: Any, position: int) -> int:
        """Like ``Pack``, in the portable representation ``"external32"``."""
        call = _require_external32("Pack_external", datarep)
        items = self._items(call, inbuf, False)
        packed = external32.convert(items.typemap, items.pack(), outward=True)
        return self._write(call, packed, outbuf, position)

    def Unpack_external(self, datarep: str, inbuf: Any, position: int, outbuf: Any) -> int:
        """Like ``Unpack``, from the portable representation ``"external32"``."""
        call = _require_external32("Unpack_external", datarep)
        items = self._items(call, outbuf, True)
        nbytes: int = items.count * external32.size_of(items.typemap)
        packed = self._bytes(call, inbuf, position, nbytes, False).pack()
        items.unpack(external32.convert(items.typemap, packed, outward=False))
        return whole_number(position) + nbytes

    def Pack_external_size(self, datarep: str, count: int) -> int:
        """Return the bytes that ``Pack_external`` takes for so many items."""
        call = _require_external32("Pack_external_size", datarep)
        return _count(call, count) * external32.size_of(self._live(call))

    def _items(self, call: str, memory: Any, writable: bool) -> Any:
        from ucomm.MPI.specs import parse

        extent = self._live(call).extent
        if not isinstance(memory, list | tuple):
            nbytes = parse([memory, self._of(TYPEMAPS["BYTE"])], writable).count
            memory = [memory, nbytes // extent if extent > 0 else 0, self]
        return parse(memory, writable)

    def _bytes(self, call: str, memory: Any, position: int, nbytes: int, writable: bool) -> Any:
        from ucomm.MPI.specs import parse

        memory = memory[0] if isinstance(memory, list | tuple) else memory
        byte = self._of(TYPEMAPS["BYTE"])
        length = parse([memory, byte], writable).count
        position = whole_number(position)
        if position < 0:
            raise failure(ERR_ARG, f"{call}: the position {position} is negative")
        if position + nbytes > length:
            text = f"{call}: {nbytes} bytes from position {position} exceed a buffer of {length}"
            raise failure(ERR_TRUNCATE, text)
        return parse([memory, (nbytes, position if nbytes else 0), byte], writable)

    def _write(self, call: str, packed: external32.Packed, memory: Any, position: int) -> int:
        self._bytes(call, memory, position, packed.size, True).unpack(packed)
        return whole_number(position) + packed.size


def _count(call: str, count: int) -> int:
    if whole_number(count) < 0:
        raise failure(ERR_COUNT, f"{call}: the count {count} is negative")
    return whole_number(count)


def _require_external32(call: str, datarep: str) -> str:
    if text_of(f"{call}: datarep", datarep) != "external32":
        raise failure(ERR_UNSUPPORTED_DATAREP, f"{call}: datarep is {datarep!r}, not 'external32'")
    return call
