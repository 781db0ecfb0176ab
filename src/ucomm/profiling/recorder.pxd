cimport cython
from cpython.array cimport array
from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from ucomm.collectives.tasks.team cimport Team


cdef enum:
    ABSENT = -1  # as a peer, a tag, an ordinal or a text
    REQUESTS = -1  # as a thread: the event spans a request's life
    NOTABLE_NS = 20000  # a shorter call has waited for nobody


@cython.final
cdef class Row:
    cdef int64_t number, calls, nbytes, time, longest


@cython.final
cdef class Ledger:
    cdef object team  # a weak reference
    cdef int64_t context
    cdef object members
    cdef int64_t first, following  # ordinals: of arrivals[0], and of the next collective
    cdef array arrivals, waits
    cdef dict runs  # of each algorithm, when last looked at

    cdef str algorithms_run(self, Team team)


@cython.final
@cython.freelist(8)
cdef class Call:
    cdef Recorder recorder
    cdef str name, algorithm, error
    cdef Ledger ledger
    cdef object tag
    cdef int64_t thread, start, end, nbytes, peer, ordinal
    cdef bint waits_for_peer
    cdef Call awaited  # the call that started the collective that this one waits for


@cython.final
cdef class Recorder:
    cdef int size
    cdef int64_t room, dropped, marks, unmatched
    cdef dict rows, threads, ledgers, waited, texts
    cdef dict origins  # the calls that started the pending requests, by the requests' addresses
    cdef list sealed
    cdef array events

    cdef Ledger ledger_of(self, Team team)
    cdef Row row_of(self, Call call)
    cdef int64_t thread_number(self, ident) except -1
    cdef int64_t arrive(self, Ledger ledger, int64_t moment) except -1
    cdef int withdraw_arrival(self, Ledger ledger) except -1
    cdef int count(self, Call call) except -1
    cdef int count_bytes(self, Call call) except -1
    cdef int note_waiting(self, int64_t peer, int64_t time) except -1
    cdef int trace(self, Call call) except -1
    cdef int64_t text_number(self, str text) except -1


cdef inline int64_t now_ns() noexcept nogil:
    cdef timespec moment
    clock_gettime(CLOCK_MONOTONIC, &moment)
    return moment.tv_sec * <int64_t>1000000000 + moment.tv_nsec
