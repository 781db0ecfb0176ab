from ucomm.core.worker.request cimport Request as Native
from ucomm.MPI._base.handles cimport Handle


cdef class Request(Handle):
    cdef Handle comm  # whose error handler applies
    cdef object then  # gets the result, once


cdef class PersistentOp:
    cdef Native active  # None between uses

    cdef Native begin(self)


cdef Request pending(Native native, Handle comm)
cdef Request persistent(PersistentOp persistent_op, Handle comm)
cdef void let_others_run(Native request) noexcept
