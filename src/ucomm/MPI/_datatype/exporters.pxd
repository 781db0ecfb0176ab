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
