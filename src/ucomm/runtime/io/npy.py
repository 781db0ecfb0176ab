"""The header of a .npy file, by NumPy's own code."""

import io
import math
import os
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from ucomm.runtime.io.raw import RawFile

MOST_HEADER_BYTES = 1 << 20


class Header(NamedTuple):
    """What a file holds, and from which byte."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    start: int


class _Escaped(str):
    """Python source, which NumPy puts into a header as it is."""

    __repr__ = str.__str__


def header_of(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """Return the header of an array in C order.

    NumPy has no public function for version 3.0, whose headers are UTF-8. So any other letters
    than ASCII's in field names are written as escapes, which every version understands.
    """
    named = None
    with suppress(TypeError, ValueError):  # the latter for fields that overlap or are out of order
        descr = npy_format.dtype_to_descr(dtype)
        named = npy_format.descr_to_dtype(descr)
    if named is None or named != dtype:
        raise TypeError(f"save: a .npy file cannot name the dtype {dtype}; convert or view it")
    fields = {"descr": _Escaped(ascii(descr)), "fortran_order": False, "shape": shape}
    header = io.BytesIO()
    try:
        npy_format.write_array_header_1_0(header, fields)
    except ValueError:  # it is too long for that version
        npy_format.write_array_header_2_0(header, fields)
    return header.getvalue()


def read_header(file: RawFile) -> Header:
    """Return the header of a file, which must be whole and hold no objects."""
    try:
        header = _parse(file.descriptor)
    except OSError:
        raise
    except Exception as error:  # a damaged header can raise almost anything in its parser
        raise ValueError(f"load: {file.path!r} is not a whole .npy file: {error}") from None
    if header.dtype.hasobject:
        raise ValueError(f"load: {file.path!r} holds pickled objects, which have no parts")
    needed, size = header.start + math.prod(header.shape) * header.dtype.itemsize, file.size()
    if size < needed:
        raise ValueError(
            f"load: {file.path!r} is truncated: it has {size} bytes, but an array of shape "
            f"{header.shape} and dtype {header.dtype} takes {needed}"
        )
    return header


def _parse(descriptor: int) -> Header:
    opening = io.BytesIO(os.pread(descriptor, npy_format.MAGIC_LEN + 4, 0))
    version = npy_format.read_magic(opening)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"its version is {version}")
    length = int.from_bytes(opening.read(2 if version == (1, 0) else 4), "little")
    if length > MOST_HEADER_BYTES:
        raise ValueError(f"its header has {length} bytes, and the limit is {MOST_HEADER_BYTES}")
    text = os.pread(descriptor, length, opening.tell())
    if len(text) < length or not text:
        raise ValueError("it ends within its header")
    if version == (3, 0):
        text = text.decode().encode("ascii", "backslashreplace")
    shape, fortran_order, dtype = npy_format.read_array_header_2_0(
        io.BytesIO(len(text).to_bytes(4, "little") + text), max_header_size=len(text)
    )
    if min(shape, default=0) < 0 or dtype.shape:
        raise ValueError(f"no array has the shape {shape} and the dtype {dtype}")
    return Header(tuple(map(int, shape)), fortran_order, dtype, opening.tell() + length)
