cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.cuda.operands cimport Operands
from ucomm.collectives.cuda.route_agreement cimport Tally, Vote
from ucomm.collectives.cuda.work cimport Work
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.cuda.handoff cimport Handoff


@cython.final
cdef class Attempt:
    cdef Work work
    cdef Operands operands
    cdef Tally tally  # this rank's summary, and after an agreement that of all ranks
    cdef Vote vote  # the latest agreement; None before the first
    cdef bint owes_verdict  # this is rank 0, and the others await the result
    cdef Handoff handoff  # that this rank has offered, until the result arrives
    cdef bytes saved_parts  # the receive buffers as they were before `allocate_receives`
    cdef bint is_unable  # this rank could not get device memory for them
    cdef bint is_refused  # its error leaves no rank in mid-call, so nothing is revoked


cdef void clear_tally(Attempt attempt) noexcept
cdef Vote cast_vote(Attempt attempt, bytes message)
cdef int read_tally(Attempt attempt) except -1
cdef int announce(Attempt attempt, bytes message) except -1
cdef int revoke(Team team, int64_t cause, bint from_current) except -1
