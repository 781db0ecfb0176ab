cimport cython
from libc.stdint cimport int64_t

from ucomm.core.datatype.view cimport BufferView


@cython.final
cdef class Scratch:
    cdef char* memory
    cdef int64_t capacity

    cdef char* reserve(self, int64_t nbytes) except NULL


@cython.final
@cython.freelist(8)
cdef class Data:
    cdef BufferView view
    cdef object owner
    cdef object layout

    cdef char* find(self, int64_t offset, int64_t nbytes) noexcept
    cdef char* fetch(self, int64_t offset, int64_t nbytes, char* spare) except? NULL
    cdef int store(self, int64_t offset, const char* packed, int64_t nbytes) except -1
