from libc.stdint cimport int32_t, int64_t, uint64_t

from ucomm.collectives.base.signature cimport Signature
from ucomm.core.sys.list cimport Entry, ListNode
from ucomm.core.transport.engine cimport Engine, Peer


cdef enum:  # kinds of message
    QUERY  # to a child: the parent wants a GPU route
    ROUTE_CHOICE  # to the parent: the sender and all below it do
    DECISION  # to a child: all ranks do
    DECLINE  # some rank does not

cdef enum:
    RADIX = 16  # of the tree of ranks

cdef struct RouteHeader:  # what each message starts with
    uint64_t context
    int64_t sequence
    int32_t kind
    int32_t rank

cdef struct RouteMessage:  # its data follows it
    ListNode link
    Peer* sender
    RouteHeader header
    size_t length

cdef struct RouteMailbox:  # a communicator's
    Entry entry
    Engine* engine
    ListNode waiting
    Peer** peers
    int rank
    int size
    const int64_t* sequence  # of its current collective
    const Signature* remembered
    size_t remembered_count
    bint declines_unasked  # where a rank that has moved on leaves no trace in shared memory


cdef inline int parent_of(int rank) noexcept nogil:
    return (rank - 1) // RADIX if rank else -1


cdef inline int first_child(int rank) noexcept nogil:
    return RADIX * rank + 1


cdef inline int child_count(int rank, int size) noexcept nogil:
    return max(0, min(<int>RADIX, size - first_child(rank)))


cdef void open_box(RouteMailbox* box) noexcept nogil
cdef void close_box(RouteMailbox* box) noexcept nogil
cdef bint send_route_message(RouteMailbox* box, int rank, int kind, const char* data,
                             size_t length) noexcept nogil
cdef void decline_around(RouteMailbox* box) noexcept nogil
cdef void answer_route_messages(RouteMailbox* box) noexcept nogil
