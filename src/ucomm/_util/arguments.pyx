"""Checks of the arguments that many calls share."""

from cpython.number cimport PyNumber_Index
from libc.stdint cimport int64_t


cdef int64_t integer(value, str call, str name) except? -1:
    try:
        if type(value) is not bool:
            return value if type(value) is int else PyNumber_Index(value)
    except TypeError:
        pass
    except OverflowError:
        raise ValueError(f"{call}: {name} is {value}, which is beyond 64 bits") from None
    raise TypeError(f"{call}: {name} must be an integer, not {value!r}")


cdef int rank_argument(value, int size, str call, str name) except -1:
    cdef int64_t rank = integer(value, call, name)
    if not 0 <= rank < size:
        raise ValueError(f"{call}: {name} is {rank}, but the ranks are 0 to {size - 1}")
    return rank
