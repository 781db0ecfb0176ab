cimport cython

from ucomm.comm.window cimport Window
from ucomm.comm.window_state cimport WindowState
from ucomm.core.request cimport Request
from ucomm.core.site cimport Target
from ucomm.MPI.memory cimport buffer


@cython.final
cdef class WinState:
    cdef readonly Window native
    cdef WindowState inner
    cdef readonly buffer memory
    cdef readonly list units  # of each rank's displacements
    cdef readonly int rank
    cdef readonly dict hints
    cdef readonly dict attributes
    cdef public object errhandler
    cdef public str name
    cdef list unanswered  # accesses whose failure only a later call can raise
    cdef Py_ssize_t next_pruning

    cdef int require_live(self, str call) except -1
    cdef Target* target(self, int rank, str call) except NULL
    cdef int remember(self, Request access) except -1
    cpdef int raise_failures(self) except -1
