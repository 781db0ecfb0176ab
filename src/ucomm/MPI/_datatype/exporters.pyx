"""Finds the memory of arrays that export it by DLPack or the CUDA array interface.

It raises the exceptions that mpi4py does. Either protocol may point at host memory, so only the
CUDA driver says where the data is.
"""

cimport cython
cimport numpy as cnp

from ucomm.core.buffers.buffer cimport Buffer, as_buffer
from ucomm.core.datatype cimport reduction

import ctypes
import functools
import operator
import warnings
from types import SimpleNamespace

import numpy as np

from ucomm.core.arrays import host_arrays
from ucomm.core.arrays.subclasses import plain_view
from ucomm.core.buffers.dlpack import borrow_capsule
from ucomm.runtime import region

cnp.import_array()

cdef enum:
    DLPACK_HOST = 1
    NO_STREAM = -1
    LEGACY_STREAM = 1
    MEMORY_TYPE = 2  # CUDA's attribute of a pointer
    DEVICE_MEMORY = 2  # one of its values

cdef object BufferRegion = region.BufferRegion


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Export:
    """An array's memory, which stays valid for as long as this object lives."""

    def __dealloc__(self):
        self.view = None  # here a pending exception is safe from a deleter written in Python
        self.owner = None


cdef Export read_export(obj, bint writable):
    """Return the memory of an array for which ``is_exporter`` holds. It must be contiguous."""
    cdef Export export = Export.__new__(Export)
    cdef Buffer parsed = None
    cdef cnp.ndarray view
    if isinstance(obj, (BufferRegion, *host_arrays.tensor_types())):
        parsed = as_buffer(plain_view(obj))  # which knows these libraries' streams
    if parsed is not None:
        view, export.is_bfloat16 = parsed.array, parsed.view.descriptor.dtype == reduction.BFLOAT16
        require_usable(view, obj, writable)
        if writable and host_arrays.form_of(obj) == host_arrays.Form.JAX:
            raise BufferError("a JAX array is read-only, but the call would write to it")
        export.owner, export.claims_device = parsed, parsed.device_buffer is not None
    else:
        by_dlpack = hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__")
        view, export.is_bfloat16, export.claims_device, stream = (
            read_dlpack(obj) if by_dlpack else read_cuda_interface(obj))
        require_usable(view, obj, writable)
        export.owner = view
        if export.claims_device and is_device_address(<size_t>view.data):
            parsed = as_buffer(
                DeviceBytes(<size_t>view.data, cnp.PyArray_NBYTES(view), stream, view))
    export.view = view
    export.device = None if parsed is None or parsed.device_buffer is None else parsed
    return export


cdef bint is_exporter(obj) except -1:
    return not isinstance(obj, type) and (
        hasattr(obj, "__dlpack__") or hasattr(obj, "__cuda_array_interface__"))


cdef int require_usable(view, obj, bint writable) except -1:
    name = type(obj).__name__
    if not view.flags.forc:
        raise BufferError(
            f"this {name} is not contiguous (shape {view.shape}, strides {view.strides}); "
            "pass a contiguous copy, or the whole array with a datatype")
    if writable and view.size and not view.flags.writeable:
        raise BufferError(f"this {name} is read-only, but the call would write to it")
    return 0


class DeviceBytes:
    """A run of device memory, in a form that ``parse_buffer`` takes."""

    def __init__(self, address, nbytes, stream, owner):
        self.owner = owner
        self.__cuda_array_interface__ = {
            "version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (address, False),
            "stream": stream}


@functools.cache
def cuda_driver():
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


cdef bint is_device_address(size_t address) except -1:
    """Ask the CUDA driver. In a process that has not used CUDA it declines, and starts nothing."""
    driver, kind = cuda_driver(), ctypes.c_uint(0)
    if driver is not None:
        driver.cuPointerGetAttribute(ctypes.byref(kind), <int>MEMORY_TYPE, ctypes.c_uint64(address))
    return kind.value == DEVICE_MEMORY


# Each reader returns the view, is_bfloat16 and claims_device of an Export, and the stream on which
# the data is being made.


cdef tuple read_dlpack(obj):
    kind, _ = map(operator.index, obj.__dlpack_device__())
    on_host = kind == DLPACK_HOST
    stream = None if on_host else <int>(NO_STREAM if cuda_driver() is None else LEGACY_STREAM)
    capsule = host_arrays.dlpack_capsule(obj, **({} if on_host else {"stream": stream}))
    return *borrow_capsule(capsule, obj), not on_host, stream


cdef tuple read_cuda_interface(obj):
    where = f"{type(obj).__name__}.__cuda_array_interface__"
    interface = getattr(obj, "__cuda_array_interface__", None)
    if not hasattr(interface, "keys"):
        raise TypeError(f"{where} is {interface!r}, not a dict")
    for key in "data", "typestr", "shape":
        if key not in interface:
            raise KeyError(f"{where} has no {key!r}")
    address, read_only = interface["data"]
    shape = tuple(map(operator.index, interface["shape"]))
    strides = interface.get("strides")
    strides = None if strides is None else tuple(map(operator.index, strides))
    dtype = item_type(interface["typestr"], interface.get("descr"), where)
    if interface.get("mask") is not None:
        raise BufferError(f"{where} has a mask; pass the data and the mask as two arrays")
    if min(shape, default=0) < 0 or (strides is not None and len(strides) != len(shape)):
        raise BufferError(f"{where} has the impossible shape {shape} with strides {strides}")
    if 0 in shape:
        return np.empty(shape, dtype), False, True, None
    if not address:
        raise BufferError(f"{where} has items but a null pointer")
    view = np.asarray(SimpleNamespace(owner=obj, __array_interface__={
        "version": 3, "data": (operator.index(address), bool(read_only)), "shape": shape,
        "strides": strides, "typestr": dtype.str}))
    stream = interface.get("stream")
    is_ready = interface.get("version", 0) >= 3 and stream is None
    return view, False, True, None if is_ready else stream or <int>LEGACY_STREAM


cdef object item_type(typestr, descr, str where):
    if not isinstance(typestr, str):
        raise TypeError(f"{where} has the typestr {typestr!r}, which is no string")
    if not typestr[2:].isdecimal():
        raise ValueError(f"{where} has the typestr {typestr!r}, which names no size")
    size = int(typestr[2:])
    if typestr[0] not in "|=" + np.dtype(int).str[0]:
        raise BufferError(f"{where} has the typestr {typestr!r}, whose byte order is not native")
    if descr is not None and [tuple(field) for field in descr] != [("", typestr)]:
        warnings.warn(f"{where} has fields, which are ignored", RuntimeWarning)
    try:
        return np.dtype(f"{typestr[1] if typestr[1] in 'biufc' else 'V'}{size}")
    except TypeError:
        return np.dtype(f"V{size}")
