from libc.stdint cimport int64_t

from ucomm.collectives.tasks.team cimport Team
from ucomm.core.worker.request cimport Request
from ucomm.profiling.recorder cimport CallRecord


cdef enum:  # kinds of call, as in KINDS
    OTHER
    COLLECTIVE
    MESSAGE
    RECEIVE
    POLL
    WAIT
    TEST
    PREPARATION
    START


cdef class Parameter:
    cdef str name
    cdef Py_ssize_t position

    cdef object of(self, tuple args, dict kwargs)


cdef class ProfiledCall:
    cdef object function
    cdef str name
    cdef int kind
    cdef Parameter subject, payload, output, peer, tag, status
    cdef dict __dict__

    # What ucomm.MPI does in its own way
    cdef Team team_of(self, subject)
    cdef int64_t rank_in_team(self, subject, int64_t rank) except? -2
    cdef Request request_of(self, handle)
    cdef object key_of(self, handle)
    cdef int64_t bytes_passed(self, tuple args, dict kwargs) except -2
    cdef object new_status(self, CallRecord call)
    cdef int64_t bytes_received(self, result, status) except -1


cdef int64_t size_of(payload) except -1
