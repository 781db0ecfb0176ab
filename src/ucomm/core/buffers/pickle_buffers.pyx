"""Splits a received pickle into its out-of-band buffers, so that each keeps only its own memory.

The pieces arrive in one allocation, which a single surviving array would otherwise keep whole.
Small pieces are copied out of it. Large ones stay in place, and when one is dropped its pages go
back to the system, unless all of them are dropped together.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from posix.mman cimport MADV_DONTNEED, madvise
from posix.unistd cimport _SC_PAGESIZE, sysconf

cnp.import_array()

cdef enum:
    ALIGNMENT = 64
    COPIED_BELOW = 16384
    COPIED_SHARE = 16  # larger pieces are copied too, up to this fraction of the whole
    # malloc reuses a smaller allocation, so releasing its pages would be waste
    REUSED_BELOW = 33554432

cdef size_t PAGE = sysconf(_SC_PAGESIZE)

# The allocation that has last lost a piece, and the ranges of its dropped pieces. Their pages are
# released only once it is clear that the rest is not being dropped too.
cdef size_t latest = 0
cdef list dropped = []


cdef void release_pages(size_t start, size_t length) noexcept:
    """Give the whole pages in a range back to the system."""
    cdef size_t first = (start + PAGE - 1) // PAGE * PAGE
    cdef size_t end = (start + length) // PAGE * PAGE
    if first < end:
        madvise(<void*>first, end - first, MADV_DONTNEED)


@cython.final
@cython.internal
@cython.no_gc
cdef class ReceivedMemory:
    """Owns the received allocation, for as long as any piece lies in it."""

    cdef cnp.ndarray memory

    def __dealloc__(self):
        if latest == <size_t><void*>self:
            del dropped[:]


@cython.final
@cython.internal
@cython.no_gc
cdef class PieceOwner:
    """The base object of an array that lies in the allocation. It releases that array's pages."""

    cdef ReceivedMemory whole
    cdef size_t start, length

    def __dealloc__(self):
        global latest
        if cnp.PyArray_NBYTES(self.whole.memory) >= REUSED_BELOW:
            release_pages(self.start, self.length)
            return
        if latest != <size_t><void*>self.whole:
            while dropped:
                release_pages(dropped.pop(), dropped.pop())
            latest = <size_t><void*>self.whole
        dropped.append(self.length)  # as integers, whose making starts no garbage collection
        dropped.append(self.start)


cdef cnp.ndarray view_piece(ReceivedMemory whole, char* data, cnp.npy_intp length):
    cdef PieceOwner owner = PieceOwner.__new__(PieceOwner)
    owner.whole, owner.start, owner.length = whole, <size_t>data, length
    cdef cnp.ndarray piece = cnp.PyArray_SimpleNewFromData(1, &length, cnp.NPY_UINT8, data)
    cnp.set_array_base(piece, owner)
    return piece


cdef cnp.ndarray copy_piece(const char* data, cnp.npy_intp length):
    cdef cnp.ndarray piece = cnp.PyArray_EMPTY(1, &length, cnp.NPY_UINT8, 0)
    memcpy(piece.data, data, length)
    return piece


def split(cnp.ndarray memory not None, int64_t count):
    """Return the ``count`` pieces in ``memory``, which has the format that ``serialize`` describes.

    The pieces take the memory over, so nothing else may use it.
    """
    cdef ReceivedMemory whole = ReceivedMemory.__new__(ReceivedMemory)
    cdef int64_t total = cnp.PyArray_NBYTES(memory)
    cdef int64_t allowance = total // COPIED_SHARE
    cdef int64_t offset = 8 * count
    cdef int64_t index, length
    cdef list pieces = []
    whole.memory = memory
    if not 0 < count <= total // 8:
        raise ValueError(f"a pickle of {total} bytes cannot have {count} pieces")
    for index in range(count):
        memcpy(&length, memory.data + 8 * index, 8)
        offset += -offset & (ALIGNMENT - 1)
        if not 0 <= length <= total - offset:
            raise ValueError(f"a piece of a pickle reaches past the end of its {total} bytes")
        if length < COPIED_BELOW or length <= allowance:
            allowance -= length
            pieces.append(copy_piece(memory.data + offset, length))
        else:
            pieces.append(view_piece(whole, memory.data + offset, length))
        offset += length
    return pieces
