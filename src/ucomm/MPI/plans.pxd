cimport cython

from ucomm.collectives.collective cimport Collective
from ucomm.MPI.handles cimport Handle
from ucomm.MPI.requests cimport Starter
from ucomm.MPI.spans cimport Span
from ucomm.MPI.state cimport CommState
from ucomm.MPI.typemap cimport OpState


@cython.final
cdef class Plan(Starter):
    cdef CommState state
    cdef int kind
    cdef str call
    cdef int root
    cdef Span source  # None in place, or where this rank sends nothing
    cdef Span target
    cdef OpState op
    cdef list cuts  # of Reduce_scatter: where each rank's items start, and the end

    cdef Collective build(self)


cdef Plan plan(CommState state, int kind, str call, sendbuf, recvbuf, int root, Handle op, counts)
