"""Displacements: where the blocks start, in an array that is cut into one block for each rank."""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.system cimport mix


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Displacements:
    """The running totals of the blocks' counts, from 0. The blocks have no gaps between them."""


cdef Displacements new_displacements(int count):
    """Return the displacements of ``count`` empty blocks, for the caller to fill in."""
    cdef Displacements displacements = Displacements.__new__(Displacements)
    displacements.blocks = count
    displacements.values = displacements.few_values
    if count >= INLINE_DISPLACEMENTS:
        displacements.storage = bytearray((count + 1) * sizeof(int64_t))
        displacements.values = <int64_t*><char*>displacements.storage
    return displacements


cdef Displacements even_displacements(int64_t total, int count):
    """Cut ``total`` items as ``numpy.array_split`` does: the first blocks take the remainder."""
    cdef Displacements displacements = new_displacements(count)
    cdef int64_t share = total // count
    cdef int64_t remainder = total % count
    cdef int index
    for index in range(count):
        displacements.values[index + 1] = displacements.values[index] + share + (index < remainder)
    return displacements


cdef Displacements scaled(Displacements displacements, int64_t factor):
    """Return the same displacements in a unit that is ``factor`` times smaller."""
    if factor == 1:
        return displacements
    cdef Displacements result = new_displacements(displacements.blocks)
    cdef int index
    for index in range(1, displacements.blocks + 1):
        result.values[index] = displacements.values[index] * factor
    return result


cdef uint32_t hash_of(Displacements displacements) noexcept:
    """Return a hash for a signature, so that ranks whose counts differ find out."""
    cdef uint64_t hashed = 0
    cdef int index
    for index in range(displacements.blocks + 1):
        hashed = mix(hashed, displacements.values[index] + 1)
    return <uint32_t>hashed


cdef list counts_of(Displacements displacements):
    cdef int index
    return [count_at(displacements, index) for index in range(displacements.blocks)]
