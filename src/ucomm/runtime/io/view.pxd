cimport cython
from libc.stdint cimport int64_t

from ucomm.core.datatype.layout cimport Layout


cdef struct Vector:  # evenly spaced runs of a file, as in MPI_Type_vector
    int64_t start
    int64_t length
    int64_t stride
    int64_t count

cdef struct Runs:  # ascending vectors
    const Vector* vectors
    Py_ssize_t length


@cython.final
cdef class RunList:
    cdef Vector* vectors
    cdef Py_ssize_t length
    cdef Py_ssize_t capacity

    cdef int add(self, int64_t start, int64_t length, int64_t stride, int64_t count) except -1


@cython.final
cdef class View:
    cdef Layout layout
    cdef readonly int64_t origin
    cdef readonly int64_t nbytes
    cdef readonly int64_t ascending_bytes  # so many lie in the file in order, and without overlap
    cdef double run_bytes  # on average
    cdef bint is_regular  # it has no block lists, so few vectors describe it

    cdef int64_t run_at(self, int64_t offset, int64_t* length) noexcept
    cpdef int64_t position_of(self, int64_t offset) noexcept
    cpdef int64_t offset_of(self, int64_t position, int64_t low, int64_t high) noexcept
    cdef int64_t sift(self, char* packed, const char* window, int64_t span, int64_t offset,
                      int64_t nbytes) noexcept
    cdef Runs list_runs(self, RunList listed, int64_t offset, int64_t nbytes) except *


cdef void move_runs(Runs runs, char* window, int64_t start, char* packed, bint packs) noexcept nogil
cdef Runs unite(RunList united, const Runs* lists, int count, int64_t low, int64_t high) except *


cdef inline Runs runs_of(RunList listed) noexcept:
    return Runs(listed.vectors, listed.length)


cdef inline int64_t end_of(Runs runs) noexcept nogil:
    cdef const Vector* last = runs.vectors + runs.length - 1
    return last.start + (last.count - 1) * last.stride + last.length


cdef inline int64_t count_of(Runs runs) noexcept nogil:
    cdef int64_t total = 0
    cdef Py_ssize_t index
    for index in range(runs.length):
        total += runs.vectors[index].count
    return total


cdef inline int64_t bytes_of(Runs runs) noexcept nogil:
    cdef int64_t total = 0
    cdef Py_ssize_t index
    for index in range(runs.length):
        total += runs.vectors[index].count * runs.vectors[index].length
    return total
