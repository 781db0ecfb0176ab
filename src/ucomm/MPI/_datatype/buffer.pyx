"""MPI.buffer, the memory that it can view, and the constants that stand for a buffer."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS, PyBUF_WRITABLE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_CheckBuffer,
    PyObject_GetBuffer)
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.number cimport PyIndex_Check
from libc.stdint cimport intptr_t
from libc.string cimport memmove, memset

from ucomm.core.buffers.buffer cimport Buffer, as_buffer
from ucomm.core.datatype cimport reduction
from ucomm.MPI._base.handles cimport Handle

import ctypes
import functools
import operator
import warnings
from types import SimpleNamespace

import numpy as np

from ucomm.core.arrays import host_arrays
from ucomm.core.arrays.subclasses import plain_view
from ucomm.core.arrays.version_counters import increment_version
from ucomm.core.buffers.dlpack import borrow_capsule
from ucomm.MPI._base.errors import as_int
from ucomm.runtime.region import BufferRegion

cnp.import_array()


# The constants that are passed in place of a buffer

cdef class BufferConstant:
    """An empty buffer at a special address."""

    cdef intptr_t address
    cdef str name

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, None, <void*>self.address, 0, False, flags)

    def __int__(self):
        return self.address

    def __bool__(self):
        return self.address != 0

    def __hash__(self):
        return hash(self.address)

    def __eq__(self, other):
        return type(other) is type(self) or (isinstance(other, int) and other == self.address)

    def __repr__(self):
        return self.name

    def __reduce__(self):
        return self.name


@cython.final
cdef class BottomType(BufferConstant):
    """The type of BOTTOM, the base of datatypes that hold absolute addresses."""

    def __cinit__(self):
        self.address, self.name = 0, "BOTTOM"

    def __index__(self):
        return 0


@cython.final
cdef class InPlaceType(BufferConstant):
    """The type of IN_PLACE, with which a collective reads and writes the same buffer."""

    def __cinit__(self):
        self.address, self.name = 1, "IN_PLACE"


@cython.final
cdef class BufferAutomaticType(BufferConstant):
    """The type of BUFFER_AUTOMATIC, which lets buffered sends take what memory they need."""

    def __cinit__(self):
        self.address, self.name = 2, "BUFFER_AUTOMATIC"


BOTTOM = BottomType()
IN_PLACE = InPlaceType()
BUFFER_AUTOMATIC = BufferAutomaticType()


# The memory of arrays that export it by DLPack or the CUDA array interface
#
# The exceptions are those that mpi4py raises. Either protocol may point at host memory, so only the
# CUDA driver says where the data is.

cdef enum:
    DLPACK_HOST = 1
    NO_STREAM = -1
    LEGACY_STREAM = 1
    MEMORY_TYPE = 2  # CUDA's attribute of a pointer
    DEVICE_MEMORY = 2  # one of its values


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


# MPI.buffer: a view of contiguous bytes, in host or device memory

@cython.final
cdef class buffer:
    """A run of bytes, which supports indexing, slicing and the buffer protocol.

    ``obj`` is the object that owns the memory, if any.
    """

    def __cinit__(self, *args):
        if len(args) > 1:
            raise TypeError(f"buffer() takes at most 1 argument, not {len(args)}")
        if args:
            borrow(self, args[0], False)

    @staticmethod
    def allocate(nbytes, bint clear=False):
        """Return a buffer of new memory, filled with zeros if ``clear``."""
        nbytes = as_int(nbytes)
        if nbytes < 0:
            raise ValueError(f"allocate: nbytes is {nbytes}, but cannot be negative")
        return buffer((np.zeros if clear else np.empty)(nbytes, np.uint8))

    @staticmethod
    def frombuffer(obj, bint readonly=False):
        """Return the bytes of a contiguous buffer, which must be writable unless ``readonly``."""
        cdef buffer made = buffer.__new__(buffer)
        borrow(made, obj, not readonly)
        made.view.readonly = readonly
        return made

    @staticmethod
    def fromaddress(size_t address, Py_ssize_t nbytes, bint readonly=False):
        """Return the bytes at an address. The caller keeps them alive."""
        if nbytes < 0 or (nbytes and not address):
            raise ValueError(f"fromaddress: there cannot be {nbytes} bytes at address {address}")
        return buffer_over(None, address, nbytes, readonly)

    @property
    def address(self):
        """The address of the first byte."""
        return <size_t>self.view.buf

    @property
    def nbytes(self):
        """The number of bytes."""
        return self.view.len

    @property
    def readonly(self):
        """Whether writing is refused."""
        return self.view.readonly != 0

    @property
    def format(self):
        """Always ``"B"``."""
        return "B"

    @property
    def itemsize(self):
        """Always 1."""
        return 1

    def cast(self, format, shape=...):
        """Return a memoryview of another format, and optionally shape."""
        view = memoryview(self)
        return view.cast(format) if shape is ... else view.cast(format, shape)

    def tobytes(self, order=None):
        """Return a copy of the bytes."""
        return PyBytes_FromStringAndSize(<char*>host_bytes(self), self.view.len)

    def toreadonly(self):
        """Return the same bytes, read-only."""
        cdef buffer view = cut(self, 0, self.view.len)
        view.view.readonly = True
        return view

    def release(self):
        """Become empty. Views that were made of the memory keep it alive."""
        memset(&self.view, 0, sizeof(Py_buffer))
        self.obj, self.on_device = None, False
        if not self.exports:
            self.keeper = None

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, host_bytes(self), self.view.len, self.view.readonly, flags)
        self.exports += 1

    def __releasebuffer__(self, Py_buffer* view):
        self.exports -= 1
        if not self.exports and self.obj is None:
            self.keeper = None

    def __len__(self):
        return self.view.len

    def __getitem__(self, item):
        cdef Py_ssize_t start, stop
        start, stop = bounds(self, item)
        return cut(self, start, stop) if isinstance(item, slice) else host_bytes(self)[start]

    def __setitem__(self, item, value):
        cdef Py_ssize_t start, stop
        cdef buffer source
        if self.view.readonly:
            raise TypeError("the buffer is read-only")
        start, stop = bounds(self, item)
        increment_version(exporter_of(self))
        if not isinstance(item, slice) or not PyObject_CheckBuffer(value):
            memset(host_bytes(self) + start, <unsigned char>value, stop - start)
            return
        source = buffer(value)
        if source.view.len != stop - start:
            raise ValueError(f"cannot assign {source.view.len} bytes to {stop - start}")
        memmove(host_bytes(self) + start, host_bytes(source), stop - start)


cdef class ExportingHandle(Handle):
    """A handle that exports what its ``tomemory`` returns."""

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef buffer memory = self.tomemory()
        PyBuffer_FillInfo(view, memory, host_bytes(memory), memory.view.len, False, flags)
        memory.exports += 1


@cython.final
@cython.internal
cdef class BufferHold:
    """Holds an export of the buffer protocol, and releases it when dropped."""

    cdef Py_buffer view

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef buffer buffer_over(owner, size_t address, Py_ssize_t nbytes, bint readonly):
    """The bytes at an address, which `owner` keeps alive."""
    cdef buffer made = buffer.__new__(buffer)
    made.view.buf, made.view.len, made.view.readonly = <void*>address, nbytes, readonly
    made.obj = made.keeper = owner
    return made


cdef borrow(buffer self, obj, bint writable):
    cdef Export export
    cdef BufferHold hold = hold_buffer(obj, writable)
    if hold is not None:
        self.view.buf, self.view.len = hold.view.buf, hold.view.len
        self.view.readonly, self.keeper = hold.view.readonly, hold
    else:
        self.keeper = export = read_export(obj, writable)
        self.view.buf, self.view.len = export.view.data, export.view.nbytes
        self.view.readonly, self.on_device = not writable, export.claims_device
    self.obj = obj


cdef BufferHold hold_buffer(obj, bint writable):
    """Get an object's memory by the buffer protocol; None if it exports it by another one."""
    cdef BufferHold hold = BufferHold.__new__(BufferHold)
    try:
        PyObject_GetBuffer(obj, &hold.view, PyBUF_ANY_CONTIGUOUS | (writable and PyBUF_WRITABLE))
    except ValueError as error:  # NumPy's way to refuse
        raise BufferError(str(error)) from None
    except (BufferError, TypeError):
        # CuPy's and JAX's arrays have the protocol, and refuse it for device memory.
        if isinstance(obj, np.ndarray) or not is_exporter(obj):
            raise
        return None
    return hold


cdef buffer cut(buffer self, Py_ssize_t start, Py_ssize_t stop):
    cdef buffer view = buffer_over(
        self.obj, <size_t>self.view.buf + start, stop - start, self.view.readonly
    )
    view.keeper, view.on_device = self.keeper, self.on_device
    return view


cdef unsigned char* host_bytes(buffer self) except? NULL:
    if self.on_device:
        raise BufferError("the buffer is in device memory; pass the device array itself")
    return <unsigned char*>self.view.buf


cdef tuple bounds(buffer self, item):
    if isinstance(item, slice):
        start, stop, step = item.indices(self.view.len)
        if step != 1:
            raise IndexError("a slice of a buffer cannot have a step")
        return start, max(start, stop)
    if not PyIndex_Check(item):
        raise TypeError(f"a buffer's index is an integer or a slice, not {type(item).__name__}")
    start = range(self.view.len)[item]
    return start, start + 1
