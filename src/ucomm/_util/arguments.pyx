"""Checks of the arguments that many calls share."""

cimport numpy as cnp
from cpython.number cimport PyNumber_Index
from libc.stdint cimport INT64_MAX, int64_t

cnp.import_array()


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


cdef cnp.ndarray new_offsets(Py_ssize_t length):
    cdef cnp.npy_intp size = length + 1
    cdef cnp.ndarray offsets = cnp.PyArray_EMPTY(1, &size, cnp.NPY_INT64, 0)
    (<int64_t*>offsets.data)[0] = 0
    return offsets


cdef object counts_argument(counts, Py_ssize_t length, str call, str name):
    """Return the running totals of the counts, from 0, as an int64 array."""
    cdef list listed
    if type(counts) is list:
        listed = counts
    else:
        try:
            listed = list(counts.tolist() if hasattr(counts, "tolist") else counts)
        except TypeError:
            raise TypeError(
                f"{call}: {name} must be a sequence of integers, not {counts!r}") from None
    if len(listed) != length:
        raise ValueError(f"{call}: {name} must have {length} entries, but has {len(listed)}")
    cdef cnp.ndarray result = new_offsets(length)
    cdef int64_t* offsets = <int64_t*>result.data
    cdef int64_t count
    cdef Py_ssize_t index
    for index in range(length):
        count = integer(listed[index], call, name)
        if not 0 <= count <= INT64_MAX - offsets[index]:
            raise ValueError(f"{call}: {name}[{index}] is {count}, which is no number of rows")
        offsets[index + 1] = offsets[index] + count
    return result


cdef object even_counts(int64_t rows, int parts):
    """The running totals of the counts that ``numpy.array_split`` would use."""
    cdef cnp.ndarray result = new_offsets(parts)
    cdef int64_t* offsets = <int64_t*>result.data
    cdef int index
    for index in range(parts):
        offsets[index + 1] = offsets[index] + rows // parts + (index < rows % parts)
    return result
