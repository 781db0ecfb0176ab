"""MPI.buffer: a view of contiguous bytes, in host or device memory."""

cimport cython
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS,
    PyBUF_WRITABLE,
    PyBuffer_FillInfo,
    PyBuffer_Release,
    PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.number cimport PyIndex_Check
from libc.string cimport memmove, memset

from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.exporters cimport Export, is_exporter, read_export

import numpy as np

from ucomm.core.arrays.version_counters import increment_version
from ucomm.MPI._base.errors import as_int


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


cpdef buffer buffer_over(owner, size_t address, Py_ssize_t nbytes, bint readonly):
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
