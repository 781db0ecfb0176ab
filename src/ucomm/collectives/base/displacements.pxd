cimport cython
from libc.stdint cimport int64_t, uint32_t


cdef enum:
    INLINE_DISPLACEMENTS = 17


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Displacements:
    cdef int blocks
    cdef int64_t* values  # where each block starts, and then the total
    cdef bytearray storage  # None if the values fit in `few_values`
    cdef int64_t[INLINE_DISPLACEMENTS] few_values


cdef Displacements new_displacements(int count)
cdef Displacements even_displacements(int64_t total, int count)
cdef Displacements scaled(Displacements displacements, int64_t factor)
cdef uint32_t hash_of(Displacements displacements) noexcept
cdef list counts_of(Displacements displacements)


cdef inline int64_t total_of(Displacements displacements) noexcept:
    return displacements.values[displacements.blocks]


cdef inline int64_t count_at(Displacements displacements, int index) noexcept:
    return displacements.values[index + 1] - displacements.values[index]
