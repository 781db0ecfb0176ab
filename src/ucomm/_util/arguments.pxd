from cpython.long cimport PyLong_AsLongAndOverflow
from libc.stdint cimport int64_t


cdef int64_t integer(value, str call, str name) except? -1
cdef int rank_argument(value, int size, str call, str name) except -1


cdef inline int64_t natural(value) noexcept:
    """A plain int that is not negative; else -1, for the general route to explain."""
    cdef int overflow
    return max(PyLong_AsLongAndOverflow(value, &overflow), -1) if type(value) is int else -1
