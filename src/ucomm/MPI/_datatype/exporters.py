"""Buffers that come by DLPack or the CUDA array interface, refused with mpi4py's exceptions.

Either protocol may point at host memory, so only the CUDA driver says where the data lives.
"""

import ctypes
import functools
import operator
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ucomm.core.buffers.dlpack import borrow_capsule

_DLPACK_HOST = 1
_NO_STREAM, _LEGACY_STREAM = -1, 1
_MEMORY_TYPE, _DEVICE_MEMORY = 2, 2  # an attribute of a pointer, and one of its values


class Exported(NamedTuple):
    view: NDArray[Any]
    """It has the data's address, but must not be read if that is on a device."""
    is_bfloat16: bool
    claims_device: bool
    stream: int | None
    """On which the data is being made."""


class DeviceBytes:
    """A stretch of device memory, as ucomm's own parser takes it."""

    def __init__(self, address: int, nbytes: int, stream: int | None, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "stream": stream,
        }


class _ArrayInterface:
    def __init__(self, interface: dict[str, object], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def has_driver() -> bool:
    return _driver() is not None


def is_device_address(address: int) -> bool:
    """This starts nothing: in a process that has not used CUDA, the driver just declines."""
    driver, kind = _driver(), ctypes.c_uint(0)
    if driver is not None:
        driver.cuPointerGetAttribute(ctypes.byref(kind), _MEMORY_TYPE, ctypes.c_uint64(address))
    return kind.value == _DEVICE_MEMORY


def is_exporter(obj: object) -> bool:
    return not isinstance(obj, type) and (
        hasattr(obj, "__dlpack__") or hasattr(obj, "__cuda_array_interface__")
    )


def export(obj: Any, writable: bool) -> Exported:
    """Describe the contiguous memory of an object for which ``is_exporter`` holds."""
    by_dlpack = hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__")
    exported = _by_dlpack(obj) if by_dlpack else _by_cuda_interface(obj)
    require_usable(exported.view, obj, writable)
    return exported


def require_usable(view: NDArray[Any], obj: object, writable: bool) -> None:
    name = type(obj).__name__
    if not view.flags.forc:
        raise BufferError(
            f"this {name} is not contiguous (shape {view.shape}, strides {view.strides}); "
            "pass a contiguous copy, or the whole array with a datatype"
        )
    if writable and view.size and not view.flags.writeable:
        raise BufferError(f"this {name} is read-only, but the call would write to it")


def _by_dlpack(obj: Any) -> Exported:
    kind, _ = map(operator.index, obj.__dlpack_device__())
    on_host = kind == _DLPACK_HOST
    stream = None if on_host else _LEGACY_STREAM if has_driver() else _NO_STREAM
    arguments = {} if on_host else {"stream": stream}
    try:
        capsule = obj.__dlpack__(max_version=(1, 0), **arguments)
    except TypeError:
        capsule = obj.__dlpack__(**arguments)
    view, is_bfloat16 = borrow_capsule(capsule, obj)
    return Exported(view, is_bfloat16, not on_host, stream)


def _by_cuda_interface(obj: Any) -> Exported:
    where = f"{type(obj).__name__}.__cuda_array_interface__"
    interface = getattr(obj, "__cuda_array_interface__", None)
    if not hasattr(interface, "keys") or interface is None:
        raise TypeError(f"{where} is {interface!r}, not a dict")
    for key in "data", "typestr", "shape":
        if key not in interface:
            raise KeyError(f"{where} has no {key!r}")
    address, read_only = interface["data"]
    shape = tuple(map(operator.index, interface["shape"]))
    strides = interface.get("strides")
    strides = None if strides is None else tuple(map(operator.index, strides))
    dtype = _item_type(interface["typestr"], interface.get("descr"), where)
    if interface.get("mask") is not None:
        raise BufferError(f"{where} has a mask; pass the data and the mask as two arrays")
    if min(shape, default=0) < 0 or (strides is not None and len(strides) != len(shape)):
        raise BufferError(f"{where} has the impossible shape {shape} with strides {strides}")
    if 0 in shape:
        return Exported(np.empty(shape, dtype), False, True, None)
    if not address:
        raise BufferError(f"{where} has items but a null pointer")
    data = operator.index(address), bool(read_only)
    described = {"data": data, "shape": shape, "strides": strides, "typestr": dtype.str}
    view = np.asarray(_ArrayInterface({"version": 3, **described}, obj))
    is_ready = interface.get("version", 0) >= 3 and interface.get("stream") is None
    return Exported(
        view, False, True, None if is_ready else interface.get("stream") or _LEGACY_STREAM
    )


def _item_type(typestr: object, descr: Any, where: str) -> np.dtype[Any]:
    if not isinstance(typestr, str):
        raise TypeError(f"{where} has the typestr {typestr!r}, which is no string")
    if not typestr[2:].isdecimal():
        raise ValueError(f"{where} has the typestr {typestr!r}, which names no size")
    size = int(typestr[2:])
    if typestr[0] not in "|=" + np.dtype(int).str[0]:
        raise BufferError(f"{where} has the typestr {typestr!r}, whose byte order is not native")
    if descr is not None and [tuple(field) for field in descr] != [("", typestr)]:
        warnings.warn(f"{where} has fields, which are ignored", RuntimeWarning, stacklevel=2)
    try:
        return np.dtype(f"{typestr[1] if typestr[1] in 'biufc' else 'V'}{size}")
    except TypeError:
        return np.dtype(f"V{size}")
