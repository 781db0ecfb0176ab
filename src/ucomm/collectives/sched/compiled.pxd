cimport cython
from libc.stdint cimport int64_t


cdef enum:  # kinds of step
    SEND
    RECEIVE
    COPY
    REDUCE
    SEND_PARTS
    RECEIVE_PARTS

cdef struct Span:
    int buffer  # or the number of a part
    int start
    int stop

cdef struct Step:
    int kind
    int peer
    Span target
    Span* operands  # what is reduced or copied, or the parts that move
    int count
    bint final
    bint ends_round

cdef struct Steps:
    Step* steps
    int step_count
    Span* temporaries
    int temporary_count
    int slices
    int parts
    int most_transfers  # in one round
    int most_operands
    int64_t window_bytes


@cython.final
cdef class CompiledSchedule:
    cdef Steps code
    cdef Span* spans
    cdef readonly set peers
