from libc.stdint cimport int64_t, uint64_t

from ucomm.core.datatype.view cimport BufferView, Descriptor, MemInfo
from ucomm.core.sys.list cimport Entry, Key
from ucomm.core.transport.context_ids cimport COLLECTIVE_BIT
from ucomm.core.transport.engine cimport PENDING, Engine, Peer, Transfer
from ucomm.core.transport.protocol cimport (
    EAGER_LIMIT, MANY_WAITING_SENDS, MESSAGE_OVERHEAD, OVERDRAFT, OVERDRAWING_LIMIT, Origin)


cdef struct Message:  # a message that has arrived
    Key key
    Peer* peer
    int rank
    Descriptor descriptor
    const char* extra_header
    size_t extra_header_length
    char* data
    int64_t arrived  # bytes of the data, so far
    void* rendezvous  # the transport's handle for data that is still with the sender
    int64_t stream  # or else the number of the pipeline that brings the data; 0 if none does
    bint from_device  # that pipeline can send from device memory
    Origin origin  # if so
    Transfer* sender  # a synchronous send of this rank's own, which waits for the match
    Entry* entries  # in the table of unexpected messages


cdef inline void prepare_transfer(Transfer* transfer, uint64_t context, int64_t tag, Peer* peer,
                                  BufferView* view) noexcept nogil:
    transfer.operation.outcome = PENDING
    transfer.operation.holder = NULL
    transfer.entry.link.next = NULL
    transfer.entry.owner = transfer
    transfer.entry.key = Key(context, tag, -1 if peer == NULL else peer.peer_index)
    transfer.view = view
    transfer.peer = peer
    transfer.extra_header_length = 0
    transfer.collective = context & COLLECTIVE_BIT
    transfer.is_probe = transfer.exposed = transfer.stays_on_device = False
    transfer.synchronous = transfer.ordered = False
    transfer.posts = 0
    transfer.failure = PENDING
    transfer.matched_extra_header = NULL
    transfer.stream_dependency = NULL
    transfer.request = NULL


cdef inline int64_t credit_used(int64_t nbytes) noexcept nogil:
    return nbytes + MESSAGE_OVERHEAD


cdef inline bint may_send_eagerly(const Peer* peer, int64_t nbytes) noexcept nogil:
    """Whether so many bytes would travel with their envelope."""
    cdef int64_t lacking = credit_used(nbytes) - peer.credit
    if lacking <= 0:
        return nbytes <= EAGER_LIMIT
    return (nbytes <= OVERDRAWING_LIMIT and lacking <= OVERDRAFT * peer.full_credit
            and peer.waiting_sends >= MANY_WAITING_SENDS)


cdef inline bint is_eager(const Transfer* send) noexcept nogil:
    return not send.synchronous and may_send_eagerly(send.peer, send.view.descriptor.nbytes)


cdef inline bint is_pushed(int64_t nbytes, bint from_device) noexcept nogil:
    """Whether a device message's data is sent as one chunk, without waiting for the receive."""
    return nbytes <= EAGER_LIMIT and not from_device


cdef void (*locate_origin)(Origin* origin, const MemInfo* mem_info) noexcept nogil

cdef Origin origin_of(const Transfer* transfer) noexcept nogil
cdef int install_message_handlers(Engine* engine) except -1
cdef void start_send(Engine* engine, Transfer* transfer) noexcept nogil
cdef Transfer* own_receive(Engine* engine, const Transfer* send) noexcept nogil
cdef void send_to_self(Engine* engine, Transfer* transfer) noexcept nogil
cdef void start_receive(Engine* engine, Transfer* transfer) noexcept nogil
cdef void deliver(Engine* engine, Transfer* receive, const Message* message) noexcept nogil
cdef void discard(Engine* engine, const Message* message) noexcept nogil
cdef void drop_message(Engine* engine, Message* message) noexcept nogil
cdef bint cancel_receive(Engine* engine, Transfer* transfer, int64_t outcome) noexcept nogil
cdef Message* find_message(Engine* engine, Transfer* receive) noexcept nogil
cdef void move_message(Engine* engine, Message* message, uint64_t context) noexcept nogil
cdef void end_receives(Engine* engine, Peer* peer, int64_t outcome) noexcept nogil
cdef void drop_half_received(Peer* peer) noexcept nogil
cdef void discard_unexpected(Engine* engine) noexcept nogil
cdef void drop_closed(Engine* engine) noexcept nogil
cdef void open_context(Engine* engine, uint64_t context) noexcept nogil
cdef void close_context(Engine* engine, uint64_t context) noexcept nogil
