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
    cdef Tally tally  # this rank's, and after a vote everybody's
    cdef Vote vote  # the last
    cdef bint owes_verdict
    cdef Handoff handoff  # that this rank has offered, while the verdict is out
    cdef bytes saved_parts  # once the incoming parts have memory
    cdef bint is_unable
    cdef bint is_refused  # with an error that leaves no other rank in the middle of the call


cdef void clear_tally(Attempt attempt) noexcept
cdef Vote cast_vote(Attempt attempt, bytes message)
cdef int read_tally(Attempt attempt) except -1
cdef int announce(Attempt attempt, bytes message) except -1
cdef int revoke(Team team, int64_t cause, bint from_current) except -1
