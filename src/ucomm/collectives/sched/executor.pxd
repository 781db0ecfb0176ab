cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport Task


cdef enum:  # kinds of step
    SEND
    RECEIVE
    REDUCE
    SEND_BLOCKS
    RECEIVE_BLOCKS

cdef struct SliceRange:
    int buffer  # or the number of a block
    int start
    int stop

cdef struct Step:
    int kind
    int peer
    SliceRange target
    SliceRange* operands  # what is reduced, or the blocks that move
    int count
    bint final
    bint ends_round

cdef struct Steps:
    Step* steps
    int step_count
    SliceRange* temporaries
    int temporary_count
    int slices
    int views
    int most_transfers  # in one round
    int most_operands
    int64_t chunk_bytes
    bint joins_input  # some step takes several slices of it as one


@cython.final
cdef class CompiledSchedule:
    cdef Steps code
    cdef SliceRange* slice_ranges
    cdef readonly set peers


cdef bint advance_move_schedule(Task* task) noexcept nogil
cdef bint advance_reduce_schedule(Task* task) noexcept nogil
