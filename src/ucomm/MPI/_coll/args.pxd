cimport cython
from cpython.object cimport PyObject

from ucomm.collectives.tasks.request cimport Collective
from ucomm.MPI._base.comm_state cimport CommState
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport MessageSpec


# A collective's checked arguments. It has a reference to each object but the name, or else NULL.
cdef struct CallArgs:
    int kind
    int root
    bint has_kernel  # for the op on this datatype
    PyObject* name
    PyObject* source  # the owner of `send`; NULL in place, or where this rank sends nothing
    PyObject* target  # the same for `receive`
    PyObject* op  # an OpState
    PyObject* displacements  # of Reduce_scatter, in items
    MessageSpec send
    MessageSpec receive


@cython.final
@cython.no_gc
cdef class KeptCall:
    cdef CommState state
    cdef str name
    cdef CallArgs args


cdef Collective init_call(
    CommState state, int kind, str name, sendbuf, recvbuf, int root, Handle op, counts)
cdef KeptCall keep_call(
    CommState state, int kind, str name, sendbuf, recvbuf, int root, Handle op, counts)
cdef Collective init_again(KeptCall call)
cdef int require_neighbors(CommState state, str call) except -1
