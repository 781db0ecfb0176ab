from libc.stdint cimport int64_t, uint64_t

from ucomm.core.datatype.view cimport BufferView
from ucomm.core.sys.list cimport ListNode
from ucomm.core.transport.engine cimport Engine, Peer, Transfer
from ucomm.core.transport.ring cimport RingPair
from ucomm.core.transport.route_costs cimport RouteCosts
from ucomm.core.transport.single_copy cimport RemoteProcess


cdef struct ShmEndpoint:  # the rings to and from one peer
    ListNode link  # in `Engine.shm_endpoints`
    Peer* peer
    bint is_receiving  # the peer has switched to the inbox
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


cdef int install_setup_handler(Engine* engine) except -1
cdef void open_shm_endpoint(Peer* peer) noexcept nogil
cdef void close_shm_endpoint(ShmEndpoint* shm) noexcept nogil
cdef void release_segment(Engine* engine) noexcept nogil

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
