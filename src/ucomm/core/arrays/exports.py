"""Descriptions of device arrays, as read from DLPack or the CUDA array interface."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ucomm.core.arrays.host_arrays import dlpack_capsule
from ucomm.core.arrays.streams import LEGACY_STREAM

BFLOAT16_BITS = np.dtype(np.uint16)


class Export(NamedTuple):
    """The description of a device array. A DLPack capsule replaces the first six fields."""

    pointer: int = 0
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None
    """In bytes; None for C order."""
    dtype: np.dtype[Any] | None = None
    """uint16 for bfloat16."""
    bfloat16: bool = False
    read_only: bool = False
    streams: tuple[int, ...] = ()
    """What is queued on these must finish before the memory is touched."""
    capsule: object = None
    owner: object = None
    """Keeps the memory."""


# From a tuple of all the fields, in half the time that the class itself takes.
make_export: Callable[[tuple[Any, ...]], Export] = functools.partial(tuple.__new__, Export)


def export_dlpack(obj: Any, stream: int) -> Export:
    if not hasattr(obj, "__dlpack__"):
        raise TypeError(f"{type(obj).__name__} has neither __cuda_array_interface__ nor __dlpack__")
    capsule = dlpack_capsule(obj, stream=stream)
    if capsule is None:
        raise BufferError(f"{type(obj).__name__}.__dlpack__ returned None, not a DLPack capsule")
    return Export(streams=(stream,), capsule=capsule, owner=obj)


def read_interface(obj: object, interface: object) -> Export:
    where = f"{type(obj).__name__}.__cuda_array_interface__"
    if not isinstance(interface, Mapping):
        raise TypeError(f"{where} is a {type(interface).__name__}, not a dict")
    for key in ("version", "shape", "typestr", "data"):
        if key not in interface:
            raise BufferError(f"{where} has no {key!r}")
    version = _integer(interface["version"], where, "version")
    if not 0 <= version <= 3:
        raise BufferError(f"{where} has version {version}; ucomm reads versions 0 to 3")
    if interface.get("mask") is not None:
        raise BufferError(f"{where} has a mask; pass the data and the mask as two arrays")

    shape = _integers(interface["shape"], where, "shape")
    if shape and min(shape) < 0:
        raise BufferError(f"{where} has a negative dimension in its shape {shape}")
    strides = interface.get("strides")
    if strides is not None:
        strides = _integers(strides, where, "strides")
        if len(strides) != len(shape):
            raise BufferError(f"{where} has {len(strides)} strides for {len(shape)} dimensions")

    data = interface["data"]
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"{where} needs (pointer, read_only) for its data, not {data!r}")
    # Before version 2, an empty array could have None.
    pointer = 0 if data[0] is None else _integer(data[0], where, "pointer")
    if pointer < 0:
        raise BufferError(f"{where} has the negative pointer {pointer}")
    if pointer == 0 and 0 not in shape:
        raise BufferError(f"{where} has items but a null pointer")

    # The typestr of bfloat16 says only that it has two bytes.
    bfloat16 = interface["typestr"] == "<V2" and str(getattr(obj, "dtype", "")) == "bfloat16"
    dtype = BFLOAT16_BITS if bfloat16 else _interface_dtype(interface, where)
    streams = _interface_streams(interface.get("stream"), version, where)
    return Export(pointer, shape, strides, dtype, bfloat16, bool(data[1]), streams, None, obj)


def _interface_dtype(interface: Mapping[str, Any], where: str) -> np.dtype[Any]:
    typestr, descr = interface["typestr"], interface.get("descr")
    try:
        dtype = np.dtype(typestr) if isinstance(typestr, str) else None
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None:
        raise TypeError(f"{where} has the invalid typestr {typestr!r}")
    if dtype.hasobject:
        raise TypeError(f"{where} has the object dtype, which device memory cannot hold")
    if not dtype.isnative:
        raise TypeError(f"{where} has the typestr {typestr!r}, which is not in native byte order")
    match descr:
        case None | [("", _)]:
            pass
        case _:
            raise TypeError(f"{where} has the structured descr {descr!r}; pass each field alone")
    if dtype.kind not in "biufcmM":
        raise TypeError(f"{where} has the typestr {typestr!r}, which is no type of number")
    return dtype


def _interface_streams(stream: object, version: int, where: str) -> tuple[int, ...]:
    if stream is None:
        # From version 3 on this means that the data is ready. Before, it means nothing.
        return () if version == 3 else (LEGACY_STREAM,)
    handle = _integer(stream, where, "stream")
    if handle <= 0:
        raise BufferError(f"{where} names stream {handle}; the default streams are 1 and 2")
    return (handle,)


def _integers(values: object, where: str, what: str) -> tuple[int, ...]:
    if not isinstance(values, tuple | list):
        raise TypeError(f"{where} needs a tuple for its {what}, not {values!r}")
    return tuple([_integer(value, where, what) for value in values])


def _integer(value: Any, where: str, what: str) -> int:
    try:
        integer = operator.index(value)
    except TypeError:
        raise TypeError(f"{where} has {value!r} in its {what}, which is no integer") from None
    if not -(2**63) <= integer < 2**63:
        raise BufferError(f"{where} has {integer} in its {what}, which is out of range")
    return integer
