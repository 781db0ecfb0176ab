cimport cython
from cpython.array cimport array
from libc.stdint cimport int64_t

from ucomm.collectives.tasks.team cimport Team
from ucomm.core.worker.request cimport Request


cdef enum:
    ABSENT = -1  # as a peer, a tag, an ordinal or a text


@cython.final
cdef class CallStats:
    cdef int64_t number, calls, nbytes, time, longest


@cython.final
cdef class ArrivalLog:
    cdef object team  # a weak reference
    cdef int64_t context
    cdef object members
    cdef int64_t first, next_ordinal  # ordinals: of arrivals[0], and of the next collective
    cdef array arrivals, waits
    cdef dict runs  # of each algorithm, when last looked at

    cdef str algorithms_run(self, Team team)


@cython.final
@cython.freelist(8)
cdef class CallRecord:
    cdef Recorder recorder
    cdef str name, algorithm, error
    cdef ArrivalLog log
    cdef object tag
    cdef int64_t thread, start, end, nbytes, peer, ordinal
    cdef bint waits_for_peer
    cdef CallRecord awaited  # the call that started the collective that this one waits for


@cython.final
cdef class Recorder:
    cdef int size
    cdef int64_t events_left, dropped, log_values, unmatched
    cdef dict rows, threads, logs, waited, texts
    cdef dict origins  # the calls that started the pending requests, by the requests' addresses
    cdef list full_batches
    cdef array events

    cdef ArrivalLog log_of(self, Team team)
    cdef CallStats row_of(self, CallRecord call)
    cdef int64_t thread_number(self, ident) except -1
    cdef int64_t log_arrival(self, ArrivalLog log, int64_t moment) except -1
    cdef int cancel_arrival(self, ArrivalLog log) except -1
    cdef int count(self, CallRecord call) except -1
    cdef int count_bytes(self, CallRecord call) except -1
    cdef int count_waiting(self, int64_t peer, int64_t time) except -1
    cdef int trace(self, CallRecord call) except -1
    cdef int64_t text_number(self, str text) except -1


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
