cimport cython
from libc.stdint cimport int64_t

from ucomm.core.buffer cimport Buffer
from ucomm.core.part cimport Part
from ucomm.MPI.typemap cimport TypeMap


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Span:
    cdef char* base  # where displacements count from
    cdef readonly int64_t count  # of the items in each block, unless `counts` has them
    cdef readonly TypeMap typemap
    cdef readonly object owner
    cdef char* low  # the bounds of the buffer
    cdef char* high
    cdef bint writable
    cdef bint is_absolute  # so only the driver knows whether it is on a device
    cdef readonly bint claims_device  # by the protocol that exported it
    cdef bint overreaches  # some items lie beyond those bounds
    cdef bint has_view
    cdef Py_buffer view
    cdef object kept
    cdef Buffer device
    cdef int64_t* counts  # for each block; then their displacements in bytes
    cdef int blocks
    cdef list typemaps  # for each block, if they can differ

    cdef object open(self, obj, bint typed)
    cdef int renew(self) except -1
    cdef object describe(self, Part* part, int64_t offset, int64_t count, TypeMap typemap)
    cdef object describe_block(self, Part* part, int index)
    cdef Buffer items(self, int64_t first, int64_t count)
    cdef int clip(self) except -1


cdef TypeMap typemap_for(datatype)
cdef Span opened(obj, datatype, bint writable)
cdef object packed_copy(const Part* part)
cdef int copy_packed(Part* target, const Part* source) except -1
