cimport numpy as cnp
from libc.stdint cimport int64_t

from ucomm.core.rma.state cimport Access
from ucomm.core.worker.request cimport Request
from ucomm.runtime.rma.state cimport WindowState


cdef class NoteRequest(Request):
    cdef Access access
    cdef WindowState state
    cdef str call
    cdef int rank

    cdef int open(self, WindowState state, str call, int rank, int kind) except -1
    cdef int send(self) except -1


cdef object access_error(str call, int64_t outcome, int rank)
cdef int op_argument(op, str call) except -1
cdef bint is_number(value) noexcept
cdef cnp.ndarray cell_for(WindowState state, int rank)
cdef int convert(char* item, cnp.ndarray cell, int dtype, int rank, value, str call) except -1
cdef Request start_putting(
    WindowState state, str call, x, rank, offset, int op, bint atomic, double deadline)
cdef Request start_getting(WindowState state, out, rank, offset, double deadline)
cdef Request start_exchanging(WindowState state, x, rank, offset, int op, out, double deadline)
cdef Request start_fetching(
    WindowState state, str call, tuple values, rank, offset, int op, double deadline)
