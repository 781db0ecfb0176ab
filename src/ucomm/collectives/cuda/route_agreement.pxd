cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ucomm.collectives.base.queue cimport Task
from ucomm.collectives.base.route_messages cimport Ballot
from ucomm.collectives.base.signature cimport Signature
from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.sys.list cimport Link


cdef enum:  # what some rank says of its call
    NEW_DEVICE = 1  # the ranks have not compared their GPUs since it began to use this one
    UNABLE = 2
    UNSIZED = 4  # it has no memory yet for an incoming part
    IN_GRAPH = 8
    NOT_IN_GRAPH = 16
    ORDERED = 32
    NOT_ORDERED = 64
    IRREGULAR = 128  # its parts do not lie as NCCL's allgather needs
    ENQUEUED = 256  # only in the verdict: the leader has enqueued the work

cdef struct Tally:  # of a rank and all below it in the tree
    Signature signature
    uint64_t checksum  # the sum
    int64_t rounds  # the most
    uint32_t flags  # of any
    uint32_t unused

cdef struct VoteTask:
    Task task
    Tally tally
    bint is_first  # of its call, so that ranks with host arrays may decline it
    bint has_begun
    bint has_voted
    bint is_declined
    uint32_t unheard  # a bit for each child
    Link votes  # the children's
    Ballot* verdict
    const char* message
    size_t message_length


@cython.final
cdef class Vote(Collective):
    cdef VoteTask state
    cdef bytes message

    cdef list messages(self)
    cdef int announce(self, bytes message) except -1


cdef Vote new_vote(Team team, const Tally* tally, bytes message, bint is_first)
