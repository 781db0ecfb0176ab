from libc.stdint cimport int64_t, uint64_t

from ucomm.core.datatype.view cimport BufferView
from ucomm.core.sys.list cimport ListNode, insert_before
from ucomm.core.transport.engine cimport Engine, Peer, Transfer
from ucomm.core.transport.inbox_segment cimport InboxAddress, InboxHeader
from ucomm.core.transport.ring cimport RingPair
from ucomm.core.transport.route_costs cimport RouteCosts
from ucomm.core.transport.single_copy cimport RemoteProcess


cdef struct InboxSegment:  # the reader's private state of one segment; see ``inbox_segment``
    ListNode link  # in `ShmTransport.segments`
    InboxHeader* header
    InboxAddress address
    int64_t ring_count
    int64_t users  # endpoints that are still open
    ShmEndpoint** endpoints  # by slot; NULL once closed

cdef struct ShmEndpoint:  # the rings to and from one peer
    ListNode link  # in `ShmTransport.polled`, while it is in use
    Peer* peer
    bint was_used  # since the last search for idle endpoints
    bint is_receiving  # the peer has not broken the protocol
    InboxSegment* own_segment
    int64_t own_slot
    InboxHeader* peers_segment  # NULL until the outbox is attached
    int64_t peers_segment_bytes
    int64_t peers_slot
    RingPair rings
    ListNode backlog  # of messages that the outbox had no space for
    int64_t borrowed  # how many of those still use their transfer's buffer
    double stalled_since  # when the backlog last moved; 0 if that is not known yet
    char* assembly  # the parts so far of a message too long for the ring
    int64_t assembled
    uint64_t cookie  # see ``single_copy``
    RemoteProcess process

    # The rest belongs to ``shm_rendezvous``.
    ListNode waiting  # those whose next step is the peer's
    ListNode streaming  # sends whose data goes through the ring
    ListNode copying  # receives by single copy, of which the first is under way
    ListNode abandoned
    int64_t withdrawals  # a private copy of the outbox's `SharedCopy.withdrawals`
    RouteCosts costs


cdef inline void keep_polling(ShmEndpoint* shm) noexcept nogil:
    """Have the coming rounds of progress look at an endpoint."""
    shm.was_used = True
    if shm.link.next == NULL:
        insert_before(&shm.peer.engine.shm.polled, &shm.link)


cdef bint open_shm_endpoints(
    Engine* engine, const int* peer_indices, int64_t count, const uint64_t* random) noexcept nogil
cdef bint attach_outbox(Peer* peer, const InboxAddress* address) noexcept nogil
cdef void refuse_inbox(ShmEndpoint* shm) noexcept nogil
cdef void close_shm_endpoint(ShmEndpoint* shm) noexcept nogil

cdef bint answer_doorbell(InboxSegment* segment) noexcept nogil
cdef void stop_polling_idle(Engine* engine) noexcept nogil
cdef void ask_to_be_woken(Engine* engine) noexcept nogil

cdef bint write_message(
    ShmEndpoint* shm, unsigned kind, const void* header, size_t header_length, const char* prefix,
    size_t prefix_length, const BufferView* view, int64_t offset, int64_t length) noexcept nogil
cdef void post_to_ring(
    ShmEndpoint* shm, unsigned kind, const void* header, size_t header_length, Transfer* transfer,
    const BufferView* view, int64_t offset, int64_t length) noexcept nogil
cdef void post_bytes(Peer* peer, unsigned kind, const void* header, size_t header_length,
                     const void* data, size_t length) noexcept nogil

cdef bint read_inbox(ShmEndpoint* shm) noexcept nogil
cdef bint flush_backlog(ShmEndpoint* shm) noexcept nogil
