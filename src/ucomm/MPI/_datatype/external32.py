"""MPI's portable representation: big-endian numbers of fixed sizes, with no padding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ucomm.MPI._base.constants import ERR_CONVERSION
from ucomm.MPI._base.errors import failure
from ucomm.MPI._datatype.predefined import ELEMENTS, Element
from ucomm.MPI._datatype.typemap import TypeMap

Packed = NDArray[np.uint8]

_HAS_X87 = np.finfo(np.longdouble).nmant == 63  # elsewhere a long double is IEEE's quadruple
_X87 = np.dtype([("mantissa", "<u8"), ("top", "<u2"), ("padding", "V6")])
_QUAD = np.dtype([("top", ">u2"), ("fraction", ">u8"), ("rest", "V6")])
_ONE = np.uint64(1)


def size_of(typemap: TypeMap) -> int:
    """The bytes that one item takes."""
    if typemap in ELEMENTS:
        return ELEMENTS[typemap].external_size
    return sum(size_of(member) * count for member, count in typemap.members)


def convert(typemap: TypeMap, packed: Packed, *, outward: bool) -> Packed:
    """Turn packed items into their portable form, or back."""
    if not packed.size:
        return packed
    if typemap.base in ELEMENTS:
        return _convert_elements(ELEMENTS[typemap.base], packed, outward).view(np.uint8)
    widths = [(m.size if outward else size_of(m)) * count for m, count in typemap.members]
    rows = packed.reshape(-1, sum(widths))
    columns = np.split(rows, np.cumsum(widths[:-1], dtype=int), axis=1)
    converted = [
        convert(member, column.ravel(), outward=outward).reshape(len(rows), -1)
        for (member, _), column in zip(typemap.members, columns, strict=True)
    ]
    return np.concatenate(converted, axis=1).ravel()


def _convert_elements(element: Element, packed: Packed, outward: bool) -> NDArray[Any]:
    if element.char in "gG" and _HAS_X87:
        return _to_quad(packed.view(_X87)) if outward else _from_quad(packed.view(_QUAD))
    native = np.dtype({"U": "u4", "E": "u2"}.get(element.char, element.code))
    portable = np.dtype(f">{native.kind}{element.external_size}")
    given = packed.view(native if outward else portable)
    converted = given.astype(portable if outward else native)
    if converted.itemsize < given.itemsize and (lost := given[given != converted]).size:
        text = f"Pack_external: {lost[0]} does not fit external32's {portable.itemsize} bytes"
        raise failure(ERR_CONVERSION, f"{text}; use a type of fixed size, such as INT64_T")
    return converted


def _to_quad(numbers: NDArray[Any]) -> NDArray[Any]:
    """Both have the same sign and exponent, but x87 stores the mantissa's leading one."""
    quads = np.zeros(len(numbers), _QUAD)
    quads["top"], quads["fraction"] = numbers["top"], numbers["mantissa"] << _ONE
    return quads


def _from_quad(quads: NDArray[Any]) -> NDArray[Any]:
    numbers = np.zeros(len(quads), _X87)
    leading = (quads["top"] & 0x7FFF != 0).astype(np.uint64) << np.uint64(63)
    numbers["top"], numbers["mantissa"] = quads["top"], leading | quads["fraction"] >> _ONE
    return numbers
