cimport cython

from ucomm.comm.window cimport Window
from ucomm.core.rma.state cimport Target
from ucomm.core.worker.request cimport Request
from ucomm.MPI._datatype.buffer cimport buffer
from ucomm.runtime.rma.state cimport WindowState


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
