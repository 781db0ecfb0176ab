cimport cython

from ucomm.core.rma.state cimport RmaState
from ucomm.core.worker.request cimport Request
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.buffer cimport buffer
from ucomm.runtime.rma.window cimport WindowState


@cython.final
cdef class WinState:  # MPI's part, around the `WindowState` that both APIs share
    cdef readonly WindowState inner
    cdef RmaState* rma  # the inner state's
    cdef readonly buffer memory
    cdef readonly list units  # of each rank's displacements
    cdef readonly int rank
    cdef readonly dict hints
    cdef readonly dict attributes
    cdef public object errhandler
    cdef public str name
    cdef list unanswered  # accesses whose failure only a later call can raise
    cdef Py_ssize_t next_pruning

    cpdef int refuse_rank(self, rank, str call) except -1
    cdef int remember(self, Request access) except -1
    cpdef int raise_failures(self) except -1


cpdef WinState live_state(Handle win, str call)


cdef inline WinState state_of(Handle win, str call):
    """Return the state of a window that can be used."""
    if win._state is None or (<WinState>win._state).rma.closing or (
            (<WinState>win._state).rma.engine.leaving):
        return live_state(win, call)
    return <WinState>win._state
