cimport cython

from ucomm.collectives.base.displacements cimport Displacements
from ucomm.collectives.tasks.request cimport Collective
from ucomm.MPI._base.comm_state cimport CommState
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport MessageSpec
from ucomm.MPI._datatype.typemap cimport OpState


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class ParsedCall:
    cdef CommState state
    cdef int kind
    cdef str name
    cdef int root
    cdef object source  # the owner of `send`; None in place, or where this rank sends nothing
    cdef object target  # the same for `receive`
    cdef OpState op
    cdef bint has_kernel  # for the op on this datatype
    cdef Displacements displacements  # of Reduce_scatter, in items
    cdef MessageSpec send
    cdef MessageSpec receive


cdef ParsedCall parse_call(
    CommState state, int kind, str name, sendbuf, recvbuf, int root, Handle op, counts)
cdef Collective init_task(ParsedCall call)
cpdef int require_neighbors(CommState state, str call) except -1
