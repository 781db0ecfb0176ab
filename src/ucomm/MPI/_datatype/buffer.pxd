cimport cython
cimport numpy as cnp

from ucomm.core.buffers.buffer cimport Buffer


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Export:
    cdef object owner
    cdef cnp.ndarray view  # which must not be read if the memory is on a device
    cdef Buffer device  # None unless it is
    cdef bint claims_device  # by the protocol that exported it
    cdef bint is_bfloat16  # which NumPy has no dtype for


cdef bint is_exporter(obj) except -1
cdef Export read_export(obj, bint writable)
cdef int require_usable(view, obj, bint writable) except -1
cdef bint is_device_address(size_t address) except -1


@cython.final
cdef class buffer:
    cdef Py_buffer view  # only buf, len and readonly are set
    cdef readonly object obj
    cdef object keeper  # pins the memory, until it is released and no longer exported
    cdef Py_ssize_t exports
    cdef bint on_device  # then `obj` is a device array, and the bytes cannot be touched


cdef buffer buffer_over(owner, size_t address, Py_ssize_t nbytes, bint readonly)


cdef inline object exporter_of(buffer memory):
    """Return the object whose memory it is, through any buffers of buffers."""
    while type(memory.obj) is buffer:
        memory = <buffer>memory.obj
    return memory.obj
