"""``ucomm.BufferRegion``: a view or the owner of a buffer, which every array library accepts."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyObject_GetBuffer

from ucomm.core.buffers.buffer cimport Buffer, as_buffer, callers_memory, cuda_backend
from ucomm.core.buffers.dlpack cimport make_capsule
from ucomm.core.buffers.numpy_view cimport view_at
from ucomm.core.datatype.reduction cimport BFLOAT16
from ucomm.core.datatype.view cimport AS_JAX

import numpy as np

from ucomm.core.arrays import host_arrays
from ucomm.core.arrays.subclasses import plain_view
from ucomm.core.arrays.version_counters import tensor_of
from ucomm.core.buffers.alloc import checked_shape, zeroed_pages
from ucomm.errors import ConfigError

cnp.import_array()

cdef enum:  # DLPack's kinds of device
    HOST = 1
    CUDA = 2

cdef object BYTE = np.dtype(np.uint8)


@cython.final
@cython.internal
cdef class Export:
    """One export of a region's memory, which cannot be freed while this lives.

    For device memory it also serves as the array that ucomm's own parser reads.
    """

    cdef BufferRegion region
    cdef Buffer buffer

    def __dealloc__(self):
        if self.region is not None:
            self.region.exports -= 1

    @property
    def dtype(self):
        return dtype_of(self.buffer)

    @property
    def __cuda_array_interface__(self):
        return interface_of(self.buffer)


cdef Export new_export(BufferRegion region):
    cdef Export export = Export.__new__(Export)
    export.region = region
    export.buffer = region.buffer
    region.exports += 1
    return export


cdef object dtype_of(Buffer buffer):
    if buffer.view.descriptor.dtype == BFLOAT16:
        return host_arrays.numpy_bfloat16()
    return callers_memory(buffer).dtype


cdef bint is_writable(Buffer buffer) noexcept:
    return cnp.PyArray_ISWRITEABLE(callers_memory(buffer)) and buffer.view.descriptor.form != AS_JAX


cdef cnp.ndarray host_view(BufferRegion region):
    if region.buffer.device_buffer is not None:
        raise BufferError("this region is in device memory; use cupy.asarray(region)")
    cdef cnp.ndarray memory = callers_memory(region.buffer)
    cdef cnp.ndarray view = view_at(
        memory.data, dtype_of(region.buffer), memory.ndim, memory.shape, memory.strides,
        is_writable(region.buffer))
    cnp.set_array_base(view, new_export(region))
    return view


cdef int await_device_work(Buffer buffer) except -1:
    """Let the work that is queued on a device array finish, so that any stream may follow."""
    cuda_backend().wait_for(as_buffer(buffer.source))
    return 0


cdef dict interface_of(Buffer buffer):
    await_device_work(buffer)
    view = <object>buffer.array
    return {
        "version": 3, "shape": view.shape, "strides": view.strides if buffer.layout else None,
        "typestr": "<V2" if buffer.view.descriptor.dtype == BFLOAT16 else view.dtype.str,
        "data": (<size_t>buffer.view.data if view.size else 0, not is_writable(buffer)),
        "stream": None}


cdef Buffer parse_array(obj, str call):
    cdef Buffer buffer = as_buffer(
        obj._lend_to_ucomm() if type(obj) is BufferRegion else plain_view(obj))
    if buffer is None:
        raise TypeError(f"{call}: a {type(obj).__name__} is no array of plain data")
    return buffer


cdef object require_cuda(str call):
    """Return the class that allocates device memory, or raise ValueError if there is no CUDA."""
    try:
        from ucomm.core.cuda import buffers, driver

        driver.load()
    except ConfigError as error:
        raise ValueError(f"{call}: there is no CUDA here: {error}") from None
    return buffers.DeviceBytes


@cython.final
@cython.no_gc_clear
cdef class BufferRegion:
    """A view of any host or device buffer, or the owner of one. A new region is empty.

    It can be passed wherever an array can, and to ``numpy.asarray``, ``cupy.asarray`` or any
    ``from_dlpack``, without a copy.
    """

    cdef Buffer buffer
    cdef Py_ssize_t exports
    cdef list retained  # device memory that a consumer of the CUDA array interface may still use
    cdef bint interface_given
    cdef readonly object _tensor  # the PyTorch tensor that it views, if any
    cdef object __weakref__

    def __cinit__(self):
        self.buffer = as_buffer(np.empty(0, BYTE))
        self.retained = []

    def __init__(self, obj=None):
        if obj is not None:
            self.replace(parse_array(obj, "BufferRegion"), obj)

    cdef int require_unshared(self, str call) except -1:
        if self.exports:
            raise BufferError(
                f"{call}: the region's memory is still in use by {self.exports} views or requests")
        return 0

    cdef int replace(self, Buffer buffer, viewed=None) except -1:
        self.require_unshared("changing a BufferRegion")
        if self.interface_given:
            self.retained.append(self.buffer)
        self.interface_given = False
        self.buffer, self._tensor = buffer, tensor_of(viewed)
        return 0

    def alloc_host(self, nbytes):
        """Become the owner of so many new bytes, all zero, in host memory."""
        self.require_unshared("alloc_host")
        self.replace(as_buffer(zeroed_pages(checked_shape("alloc_host", [nbytes], BYTE), BYTE)))

    def alloc_cuda(self, nbytes):
        """Like ``alloc_host``, on the current GPU. Raises ValueError where there is no CUDA."""
        self.require_unshared("alloc_cuda")
        self.replace(as_buffer(
            require_cuda("alloc_cuda")(*checked_shape("alloc_cuda", [nbytes], BYTE))))

    def free_host(self):
        """Let go of the host memory, and become empty."""
        if self.is_cuda:
            raise ValueError("free_host: the region is in device memory; call free_cuda")
        self.require_unshared("free_host")
        self.replace(as_buffer(np.empty(0, BYTE)))

    def free_cuda(self):
        """Let go of the device memory, and become empty. Raises ValueError where there is no CUDA.
        """
        require_cuda("free_cuda")
        if not self.is_cuda and self.nbytes:
            raise ValueError("free_cuda: the region is in host memory; call free_host")
        self.require_unshared("free_cuda")
        self.replace(as_buffer(np.empty(0, BYTE)))

    def populate_ptr(self, obj):
        """Become a view of a host buffer."""
        cdef Buffer buffer = parse_array(obj, "populate_ptr")
        if buffer.device_buffer is not None:
            raise TypeError("populate_ptr: that is a device array; call populate_cuda_ptr")
        self.replace(buffer, obj)

    def populate_cuda_ptr(self, obj):
        """Become a view of a device array."""
        cdef Buffer buffer = parse_array(obj, "populate_cuda_ptr")
        if buffer.device_buffer is None:
            raise TypeError("populate_cuda_ptr: that is in host memory; call populate_ptr")
        self.replace(buffer, obj)

    @property
    def is_cuda(self):
        """Whether the memory is a device's."""
        return self.buffer.device_buffer is not None

    @property
    def shape(self):
        """The shape of the array."""
        return (<object>self.buffer.array).shape

    @property
    def dtype(self):
        """The NumPy dtype of its items."""
        return dtype_of(self.buffer)

    @property
    def nbytes(self):
        """The size of all its items."""
        return self.buffer.view.descriptor.nbytes

    @property
    def ptr(self):
        """The address of the first item; 0 if there is none."""
        return <size_t>callers_memory(self.buffer).data if self.nbytes else 0

    def __len__(self):
        return (self.shape or (1,))[0] if self.nbytes else 0

    def __repr__(self):
        place = "device" if self.is_cuda else "host"
        return f"<ucomm.BufferRegion of shape {self.shape}, {self.nbytes} bytes on the {place}>"

    def __reduce__(self):
        if self.is_cuda:
            raise TypeError("a BufferRegion in device memory cannot be pickled; send it by itself")
        return BufferRegion, (host_view(self),)

    def __getbuffer__(self, Py_buffer* view, int flags):
        try:
            PyObject_GetBuffer(host_view(self), view, flags)
        except ValueError as error:
            raise BufferError(str(error)) from None

    def __array__(self, dtype=None, copy=None):
        """Return a NumPy array. NumPy calls this for the dtypes that the buffer protocol lacks."""
        view = host_view(self)
        return np.array(view, dtype) if copy else np.asarray(view, dtype)

    @property
    def __cuda_array_interface__(self):
        if not self.is_cuda:
            raise AttributeError("a region in host memory has no __cuda_array_interface__")
        self.interface_given = True
        return interface_of(self.buffer)

    def __dlpack_device__(self):
        return (<int>CUDA, self.buffer.device_buffer.ordinal) if self.is_cuda else (<int>HOST, 0)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("a BufferRegion exports its memory where it lies, and makes no copy")
        if self.is_cuda and stream != -1:
            await_device_work(self.buffer)
        return make_capsule(
            callers_memory(self.buffer), self.buffer.view.descriptor.dtype == BFLOAT16, device,
            max_version is not None and max_version[0] >= 1, is_writable(self.buffer),
            new_export(self))

    def _lend_to_ucomm(self):
        """Return an array for ucomm's own calls. The region cannot change while that lives."""
        return new_export(self) if self.is_cuda else host_view(self)
