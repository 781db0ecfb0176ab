cimport cython

from ucomm.core.datatype.layout cimport Layout
from ucomm.core.datatype.view cimport Part
from ucomm.MPI._datatype.typemap cimport TypeMap
from ucomm.MPI._rma.state cimport WinState
from ucomm.runtime.rma.ops cimport NoteRequest

cdef enum:
    PROC_NULL = -1


@cython.final
cdef class Accessing(NoteRequest):
    cdef Part source
    cdef Part landing  # of the old items
    cdef tuple kept  # what the parts need
    cdef Layout layout
    cdef TypeMap typemap  # the target's


cdef Accessing start_copying(WinState state, str call, origin, int rank, target, bint writes)
cdef Accessing start_updating(
    WinState state, str call, origin, result, bint fetches, int rank, target, op, bint single)
cdef Accessing start_comparing(WinState state, origin, compare, result, int rank, displacement)
cdef int conclude(Accessing request, WinState state) except -1
