"""The transport's interface for messages.

Each function chooses between a peer's rings (``shm_endpoint``, ``shm_rendezvous``) and
its UCX endpoint (``ucx_endpoint``). Either way, a peer's messages arrive in the order sent. Callers
hold the engine's lock.
"""

from libc.errno cimport EMFILE, ENFILE, ENOMEM, errno
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ucomm.core.datatype.view cimport BufferView, pack_view
from ucomm.core.sys.list cimport ListNode, is_empty
from ucomm.core.transport.engine cimport NO_MEMORY, UNREACHABLE, Engine, Peer, Secret, Transfer
from ucomm.core.transport.inbox_segment cimport InboxAddress
from ucomm.core.transport.passwords cimport SECRET_BYTES, masked, password_of
from ucomm.core.transport.peer_state cimport mark_broken
from ucomm.core.transport.protocol cimport CONNECT, CONTEXT_MESSAGE, CONTROL, Control, checksum
from ucomm.core.transport.ring cimport has_message
from ucomm.core.transport.shm_endpoint cimport (
    InboxSegment, ShmEndpoint, answer_doorbell, attach_outbox, close_shm_endpoint, flush_backlog,
    post_bytes, post_to_ring, read_inbox, refuse_inbox, stop_polling_idle, write_message)
from ucomm.core.transport.shm_rendezvous cimport (
    abandon_shm_rendezvous, advance_rendezvous, bytes_fetched_by_shm, fail_rendezvous, fetch_by_shm,
    is_shm_handle, post_rts, release_by_shm, withdraw_buffers)
from ucomm.core.transport.ucx_endpoint cimport (
    abandon_ucx_request, bytes_fetched_by_ucx, close_endpoint, fetch_by_ucx, open_endpoint,
    post_by_ucx, release_by_ucx, start_catching_log, stop_catching_log)
from ucomm.core.ucx.hooks cimport secure_free_descriptors

cdef enum:
    ROUNDS_UNTIL_IDLE = 4096  # of progress; an inbox that is unused so long is polled no more


cdef void send_connect(Peer* peer, Secret peers_secret) noexcept nogil:
    """Send the connect message, which has our address so that the peer can connect back."""
    cdef Engine* engine = peer.engine
    cdef size_t length = SECRET_BYTES + engine.address_length
    cdef Secret* address = <Secret*>malloc(length)
    if address == NULL:
        mark_broken(peer, NO_MEMORY)
        return
    address[0] = masked(engine.secret, peers_secret, peer.our_peer_index)
    memcpy(address + 1, engine.address, engine.address_length)
    post_control(peer, CONNECT, checksum(address, length), address, length)
    free(address)


cdef void connect(Peer* peer, const void* address, const InboxAddress* inboxes) noexcept nogil:
    """Connect to a peer by its ``inboxes``, or if that is NULL or fails, through UCX.

    ``address`` is its secret followed by its UCX address.
    """
    cdef Secret secret
    if peer.is_connected or peer.broken:
        return
    memcpy(&secret, address, SECRET_BYTES)
    peer.password = password_of(secret)
    secure_free_descriptors()
    (&errno)[0] = 0
    cdef bint by_ring = inboxes != NULL and attach_outbox(peer, inboxes)
    cdef int64_t failure = NO_MEMORY if errno in (ENOMEM, EMFILE, ENFILE) else UNREACHABLE
    start_catching_log()
    if by_ring or open_endpoint(peer, <const char*>address + SECRET_BYTES, failure):
        peer.is_connected = True
        send_connect(peer, secret)
    stop_catching_log()


cdef void connect_back(Peer* peer) noexcept nogil:
    """Connect to the address that came in the peer's connect message, by the same transport."""
    cdef ShmEndpoint* shm = <ShmEndpoint*>peer.shm
    cdef Secret* secret = <Secret*>peer.address
    cdef bint came_by_ring = shm != NULL and shm.rings.inbox.cells_used
    secret[0] = masked(secret[0], peer.engine.secret, peer.peer_index)
    connect(peer, peer.address, &shm.rings.inbox.control.way_back if came_by_ring else NULL)
    if came_by_ring and not peer.is_connected and peer.departure in (NO_MEMORY, UNREACHABLE):
        refuse_inbox(shm)


cdef void post(
        Peer* peer, unsigned kind, const char* header, size_t header_length, Transfer* transfer,
        int64_t offset, int64_t length, bint rendezvous) noexcept nogil:
    """Send a byte range of a transfer's buffer as an active message.

    If the buffer stays in use after the call, the transfer counts one more post.
    """
    if not peer.sends_by_ring or peer.broken:
        post_by_ucx(peer, kind, header, header_length, transfer, offset, length, rendezvous)
        return
    peer.events_sent += 1
    if rendezvous:
        post_rts(<ShmEndpoint*>peer.shm, header, header_length, transfer)
    else:
        post_to_ring(<ShmEndpoint*>peer.shm, kind, header, header_length, transfer, transfer.view,
                     offset, length)


cdef inline bint is_open(const Peer* peer) noexcept nogil:
    return peer.is_connected and not peer.broken and not peer.sent_closed


cdef void post_control(
        Peer* peer, int kind, int64_t value, const void* data, size_t length) noexcept nogil:
    """Send a control message, unless the peer is unreachable or has been told we are closed."""
    cdef Control control = Control(peer.our_peer_index, kind, value)
    if is_open(peer):
        peer.events_sent += kind == CONTEXT_MESSAGE
        post_bytes(peer, CONTROL, &control, sizeof(control), data, length)


cdef void post_context_message(
        Peer* peer, int64_t context, char* prefix, size_t prefix_length, const BufferView* view,
        int64_t offset, int64_t length) noexcept nogil:
    """Send a context's control message: a prefix, and then a byte range of a view on the host.

    The memory after the prefix must have room for that range.
    """
    cdef Control control = Control(peer.our_peer_index, CONTEXT_MESSAGE, context)
    cdef ShmEndpoint* shm = <ShmEndpoint*>peer.shm
    if peer.sends_by_ring and is_open(peer) and is_empty(&shm.backlog) and write_message(
            shm, CONTROL, &control, sizeof(control), prefix, prefix_length, view, offset, length):
        peer.events_sent += 1
    else:
        pack_view(prefix + prefix_length, view, offset, length)
        post_control(peer, CONTEXT_MESSAGE, context, prefix, prefix_length + length)


cdef void fetch(Peer* peer, void* rendezvous, Transfer* transfer) noexcept nogil:
    """Receive a rendezvous message into the transfer's buffer, and then complete the transfer."""
    if is_shm_handle(rendezvous):
        fetch_by_shm(peer, rendezvous, transfer, True)
    else:
        fetch_by_ucx(peer, rendezvous, transfer)


cdef void release_rendezvous(Peer* peer, void* rendezvous, bint refuses) noexcept nogil:
    """End a rendezvous message unread. Its send fails if we refuse it, and otherwise succeeds."""
    if is_shm_handle(rendezvous):
        release_by_shm(peer, rendezvous, refuses)
    else:
        release_by_ucx(peer, rendezvous, refuses)


cdef bint withdraw_sends(Peer* peer) noexcept nogil:
    """Prepare for the buffers of pending sends to change. False if that must wait.

    After True, a changed byte can reach the peer only behind the messages posted so far.
    """
    if peer.broken or not peer.sends_by_ring:
        return peer.broken or peer.queued == 0
    withdraw_buffers(<ShmEndpoint*>peer.shm)
    return (<ShmEndpoint*>peer.shm).borrowed == 0


cdef void abandon_rendezvous(Transfer* transfer, int64_t outcome) noexcept nogil:
    """End a rendezvous at once: of a chunk that a CUDA failure has stalled, or of a window."""
    cdef ShmEndpoint* shm = <ShmEndpoint*>transfer.peer.shm
    if shm == NULL or not abandon_shm_rendezvous(shm, transfer, outcome):
        abandon_ucx_request(transfer, outcome)


cdef int64_t bytes_being_fetched(const Peer* peer) noexcept nogil:
    """Return the size of the peer's rendezvous messages that we are receiving, each at least 1."""
    return bytes_fetched_by_ucx(peer) + (
        0 if peer.shm == NULL else bytes_fetched_by_shm(<ShmEndpoint*>peer.shm))


cdef bint has_rendezvous(const Peer* peer) noexcept nogil:
    return not is_empty(&peer.rendezvous) or (peer.shm != NULL and peer.in_flight > peer.queued)


cdef void disconnect(Peer* peer) noexcept nogil:
    """Stop using a peer's transports, which fails the transfers that are still on them."""
    cdef ShmEndpoint* shm = <ShmEndpoint*>peer.shm
    cdef int64_t _
    peer.broken, peer.is_connected = True, False
    if shm != NULL:
        for _ in range(0 if peer.engine.leaving else shm.rings.inbox.cell_count):
            if not read_inbox(shm):  # what it has sent is still delivered
                break
        fail_rendezvous(shm)
        close_shm_endpoint(shm)
    close_endpoint(peer)


cdef bint poll_rings(Engine* engine) noexcept nogil:
    """Make one round of progress on the rings, and return whether anything happened."""
    cdef ListNode* link = engine.shm.segments.next
    cdef ShmEndpoint* shm
    cdef bint moved = False
    while link != &engine.shm.segments:
        moved |= answer_doorbell(<InboxSegment*>link)
        link = link.next
    engine.shm.rounds += 1
    if engine.shm.rounds % ROUNDS_UNTIL_IDLE == 0:
        stop_polling_idle(engine)
    link = engine.shm.polled.next
    while link != &engine.shm.polled:
        shm = <ShmEndpoint*>link
        link = link.next
        if shm.is_receiving and has_message(&shm.rings):
            moved |= read_inbox(shm)
        if shm.peer.in_flight and not shm.peer.broken:
            if not is_empty(&shm.backlog):
                moved |= flush_backlog(shm)
            moved |= advance_rendezvous(shm)
            engine.polls_rings |= not (is_empty(&shm.backlog) and is_empty(&shm.streaming)
                                       and is_empty(&shm.copying))
    return moved
