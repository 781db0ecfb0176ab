cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ucomm.collectives.base.queue cimport RouteMessage, Task
from ucomm.collectives.base.signature cimport Signature
from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.sys.list cimport ListNode


cdef enum:  # the flags of a summary, each of which says that for some rank...
    NEW_DEVICE = 1  # no route has been chosen since it began to use this GPU
    UNABLE = 2  # the GPU route is impossible
    UNSIZED = 4  # an incoming block has no receive buffer yet
    IN_GRAPH = 8  # the call is being captured in a CUDA graph
    NOT_IN_GRAPH = 16
    ORDERED = 32  # the reduction must be in rank order
    NOT_ORDERED = 64
    IRREGULAR = 128  # the blocks do not lie as ncclAllGather needs
    ENQUEUED = 256  # (only in the result) the leader has enqueued the work

# What the ranks must know of each other's calls, combined over a subtree.
cdef struct RouteSummary:
    Signature signature
    uint64_t checksum  # summed; 0 if all blocks fit their receive buffers
    int64_t rounds  # the most that any rank needs
    uint32_t flags  # ORed
    uint32_t unused

# The state of an agreement in the communicator's queue.
cdef struct AgreementTask:
    Task task
    RouteSummary summary
    bint is_first  # of its call; only that one can be declined
    bint has_begun
    bint has_reported  # the subtree's summary is complete, and sent to the parent
    bint is_declined
    uint32_t pending_children  # a bit for each child that has yet to report
    ListNode reports  # the messages of those that have
    RouteMessage* decision  # the parent's message with the result; NULL until it arrives
    const char* message  # this rank's, for rank 0
    size_t message_length


@cython.final
cdef class RouteAgreement(Collective):
    cdef AgreementTask state
    cdef bytes message

    cdef list messages(self)
    cdef int broadcast_result(self, bytes message) except -1


cdef RouteAgreement new_agreement(
    Team team, const RouteSummary* summary, bytes message, bint is_first)
