cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.tasks.request cimport Collective, Exchange
from ucomm.collectives.tasks.team cimport Team


cdef enum:
    VALUES = 5

cdef struct Vote:
    int64_t step  # which the rank is at; 0 if it has an error
    int64_t values[VALUES]


@cython.final
cdef class Ranks:
    cdef readonly Team team
    cdef readonly int rank
    cdef readonly int size
    cdef object storage  # of the votes, and then of this rank's
    cdef Vote* votes
    cdef double deadline
    cdef bint has_agreed_on_error

    cdef int vote(self, str call, int64_t step, error, const int64_t* values) except -1
    cdef int leave(self, error) except -1
    cdef Exchange new_exchange(self, int kind, owner)
    cdef int run(self, Collective step) except -1
