"""MPI's portable representation: big-endian numbers of fixed sizes, with no padding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ucomm.MPI._base.constants import ERR_CONVERSION
from ucomm.MPI._base.errors import failure
from ucomm.MPI._datatype.predefined import BASIC_TYPES, BasicType
from ucomm.MPI._datatype.typemap import TypeMap

Packed = NDArray[np.uint8]

_HAS_X87 = np.finfo(np.longdouble).nmant == 63  # elsewhere a long double is IEEE's quadruple
_X87 = np.dtype([("mantissa", "<u8"), ("top", "<u2"), ("padding", "V6")])
_QUAD = np.dtype([("top", ">u2"), ("fraction", ">u8"), ("rest", "V6")])
_ONE = np.uint64(1)


class Representation:
    """How items are stored outside memory. This is external32; a subclass may define another."""

    def size_of(self, typemap: TypeMap) -> int:
        """Return the bytes that one item takes."""
        if typemap in BASIC_TYPES:
            return self.size_of_basic(typemap)
        return sum(self.size_of(member) * count for member, count in typemap.members)

    def convert(self, typemap: TypeMap, packed: Packed, *, to_external: bool) -> Packed:
        """Turn packed items into their stored form, or back."""
        if not packed.size:
            return packed
        if typemap.base in BASIC_TYPES:
            return self.convert_basic(typemap.base, packed, to_external)
        widths = [(m.size if to_external else self.size_of(m)) * n for m, n in typemap.members]
        rows = packed.reshape(-1, sum(widths))
        columns = np.split(rows, np.cumsum(widths[:-1], dtype=int), axis=1)
        converted = [
            self.convert(member, column.ravel(), to_external=to_external).reshape(len(rows), -1)
            for (member, _), column in zip(typemap.members, columns, strict=True)
        ]
        return np.concatenate(converted, axis=1).ravel()

    def size_of_basic(self, basic: TypeMap) -> int:
        return BASIC_TYPES[basic].external_size

    def convert_basic(self, basic: TypeMap, packed: Packed, to_external: bool) -> Packed:
        return _convert_elements(BASIC_TYPES[basic], packed, to_external).view(np.uint8)


EXTERNAL32 = Representation()


def _convert_elements(basic: BasicType, packed: Packed, to_external: bool) -> NDArray[Any]:
    """Convert the byte order and the size of basic elements; raise if a value does not fit."""
    if basic.char in "gG" and _HAS_X87:
        return _to_quad(packed.view(_X87)) if to_external else _from_quad(packed.view(_QUAD))
    native = np.dtype({"U": "u4", "E": "u2"}.get(basic.char, basic.code))
    portable = np.dtype(f">{native.kind}{basic.external_size}")
    given = packed.view(native if to_external else portable)
    converted = given.astype(portable if to_external else native)
    if converted.itemsize < given.itemsize and (lost := given[given != converted]).size:
        text = f"{lost[0]} does not fit external32's {portable.itemsize} bytes"
        raise failure(ERR_CONVERSION, f"{text}; use a type of fixed size, such as INT64_T")
    return converted


def _to_quad(numbers: NDArray[Any]) -> NDArray[Any]:
    """Convert x87 long doubles to IEEE quadruples.

    Both have the same sign and exponent, but x87 stores the mantissa's leading one.
    """
    quads = np.zeros(len(numbers), _QUAD)
    quads["top"], quads["fraction"] = numbers["top"], numbers["mantissa"] << _ONE
    return quads


def _from_quad(quads: NDArray[Any]) -> NDArray[Any]:
    numbers = np.zeros(len(quads), _X87)
    leading = (quads["top"] & 0x7FFF != 0).astype(np.uint64) << np.uint64(63)
    numbers["top"], numbers["mantissa"] = quads["top"], leading | quads["fraction"] >> _ONE
    return numbers
