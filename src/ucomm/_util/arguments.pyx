"""Checks of the arguments that many calls share."""

from cpython.number cimport PyNumber_Index
from libc.stdint cimport int64_t


cdef int64_t integer(value, str call, str name) except? -1:
    """Return an argument as an integer. A bool is refused, since it is likely part of a mask."""
    try:
        if type(value) is not bool:
            return value if type(value) is int else PyNumber_Index(value)
    except TypeError:
        pass
    except OverflowError:
        raise ValueError(f"{call}: {name} is {value}, which is beyond 64 bits") from None
    raise TypeError(f"{call}: {name} must be an integer, not {value!r}")


def as_integer(value, str call, str name):
    """``integer``, for Python code."""
    return integer(value, call, name)


def as_integers(values, str call, str name):
    """Yield the items of an argument that must be a sequence of integers."""
    try:
        items = iter(values)
    except TypeError:
        raise TypeError(f"{call}: {name} must be a sequence of integers, not {values!r}") from None
    for index, value in enumerate(items):
        yield integer(value, call, f"{name}[{index}]")


cdef int rank_argument(value, int size, str call, str name) except -1:
    """Return an argument that must be one of ``size`` ranks."""
    cdef int64_t rank = integer(value, call, name)
    if not 0 <= rank < size:
        raise ValueError(f"{call}: {name} is {rank}, but the ranks are 0 to {size - 1}")
    return rank
