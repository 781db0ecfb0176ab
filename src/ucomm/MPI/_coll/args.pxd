cimport cython

from ucomm.collectives.tasks.request cimport Collective
from ucomm.MPI._base.comm_state cimport CommState
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport Span
from ucomm.MPI._datatype.typemap cimport OpState
from ucomm.MPI._p2p.requests cimport Starter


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
