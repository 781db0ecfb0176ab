"""Carries active messages between two ranks of a host, through a ring in each direction.

A connection starts on UCX. If that uses shared memory, each side offers the other a ring in a
segment of its own. The other attaches it, says so through UCX, and from then on writes all its
messages there, which keeps them in order. If either step fails, that direction stays on UCX. A
rank that sleeps is woken through UCX, so it has only one descriptor to wait on.

Callers hold the engine's lock.
"""

from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcpy, memset
from posix.unistd cimport getpid

from ucomm.core.datatype.layout cimport LONG_COPY_BYTES, pack_for_peer
from ucomm.core.datatype.view cimport BufferView, describe_bytes, pack_view
from ucomm.core.sys.list cimport ListNode, detach, insert_before, is_empty, make_empty
from ucomm.core.sys.segments cimport (
    SegmentName, attach_segment, create_segment, detach_segment, withdraw_name)
from ucomm.core.sys.system cimport exchange_acquire, full_fence, load_acquire, mix, now
from ucomm.core.transport.engine cimport (
    MAX_HANDLERS, NO_MEMORY, PEER_FAILED, PENDING, Engine, Peer, RingPool, Transfer, signal_event)
from ucomm.core.transport.peer_state cimport (
    count_finished, finish_post, mark_broken, reject, sender_of)
from ucomm.core.transport.protocol cimport MESSAGE_PART, RING_SETUP
from ucomm.core.transport.ring cimport (
    Record, RingControl, consume, has_message, init_ring, peek, publish, reserve, start_writing)
from ucomm.core.transport.single_copy cimport ProcessId, forget, probe
from ucomm.core.transport.ucx_endpoint cimport ALWAYS_COPIED, post_bytes_by_ucx, set_handler
from ucomm.core.ucx cimport ucp

cdef enum:  # the steps of a `Setup`
    OFFER
    SWITCH
    WAKE

cdef double STALL_SECONDS = 200e-6

cdef struct Setup:  # the header of a `RING_SETUP` message
    int32_t peer_index
    int32_t step

cdef struct RingOffer:
    SegmentName segment
    int64_t offset
    int64_t nbytes  # 0 if there is no ring
    ProcessId process

cdef struct QueuedMessage:  # in a backlog. Its header follows it.
    ListNode link
    unsigned kind
    size_t header_length
    Transfer* transfer  # whose buffer has the data; NULL once that is copied
    char* copy
    int64_t offset  # of the data that is left, in the one or the other
    int64_t length


# Setting up

cdef void send_setup(Peer* peer, int step, const void* data, size_t length) noexcept nogil:
    cdef Setup setup = Setup(peer.our_peer_index, step)
    post_bytes_by_ucx(peer, RING_SETUP, &setup, sizeof(setup), data, length)


cdef void release_segment(Engine* engine) noexcept nogil:
    """Let go of the segment that new rings are cut from. Each ring has its own attachment."""
    detach_segment(engine.ring_pool.segment, engine.ring_pool.name.nbytes)
    withdraw_name(&engine.ring_pool.name)
    engine.ring_pool.segment = NULL


cdef void allocate_inbox(ShmEndpoint* shm, RingOffer* offer) noexcept nogil:
    """Make the ring that a peer is to write to, if there is shared memory for it."""
    cdef Engine* engine = shm.peer.engine
    cdef RingPool* pool = &engine.ring_pool
    if pool.segment == NULL or pool.taken == pool.per_segment:
        release_segment(engine)
        pool.segment = create_segment(
            &pool.name, pool.per_segment * pool.nbytes, engine.allows_sysv)
        pool.taken = 0
    cdef void* segment = NULL if pool.segment == NULL else attach_segment(&pool.name)
    if segment != NULL:
        offer.segment, offer.offset, offer.nbytes = pool.name, pool.taken * pool.nbytes, pool.nbytes
        pool.taken += 1
        init_ring(&shm.rings.inbox, segment, pool.name.nbytes, offer.offset, offer.nbytes)
        shm.rings.inbox.control.cookie = shm.cookie


cdef void open_shm_endpoint(Peer* peer) noexcept nogil:
    """Offer a ring to a peer, if both have connected through shared memory and none is leaving."""
    cdef Engine* engine = peer.engine
    if peer.shm != NULL or not (engine.ring_pool.nbytes and peer.shares_memory) or (
            not peer.has_connected or peer.broken or peer.departure != PENDING or engine.leaving):
        return
    cdef ShmEndpoint* shm = <ShmEndpoint*>calloc(1, sizeof(ShmEndpoint))
    if shm == NULL:
        return
    shm.peer = peer
    shm.cookie = mix(engine.ring_pool.seed, peer.peer_index) | 1
    shm.process.pidfd = -1
    make_empty(&shm.backlog)
    make_empty(&shm.waiting)
    make_empty(&shm.streaming)
    make_empty(&shm.copying)
    make_empty(&shm.abandoned)
    peer.shm = shm
    insert_before(&engine.shm_endpoints, &shm.link)
    cdef RingOffer offer
    memset(&offer, 0, sizeof(offer))
    offer.process = ProcessId(getpid(), &shm.cookie, shm.cookie)
    allocate_inbox(shm, &offer)
    send_setup(peer, OFFER, &offer, sizeof(offer))


cdef void accept_offer(ShmEndpoint* shm, const RingOffer* offer) noexcept nogil:
    """Switch to the ring that a peer has offered, if it can be attached."""
    cdef Peer* peer = shm.peer
    if shm.process.identity.pid == 0:
        shm.process.identity = offer.process
        if peer.engine.ring_pool.allows_single_copy:
            probe(&shm.process)
    if offer.nbytes == 0 or peer.sends_by_ring or peer.sent_closed:
        return
    cdef void* segment = attach_segment(&offer.segment)
    if segment == NULL:
        return
    if (<RingControl*>(<char*>segment + offer.offset)).cookie != offer.process.cookie:
        detach_segment(segment, offer.segment.nbytes)
        return
    init_ring(&shm.rings.outbox, segment, offer.segment.nbytes, offer.offset, offer.nbytes)
    start_writing(&shm.rings)
    send_setup(peer, SWITCH, NULL, 0)
    peer.sends_by_ring = True
    peer.fragment = shm.rings.outbox.buffer_bytes


cdef ucp.ucs_status_t on_setup(
        void* engine, const void* header, size_t header_length, void* data, size_t length,
        const ucp.ucp_am_recv_param_t* _param) noexcept nogil:
    cdef Peer* peer = sender_of(<Engine*>engine, header, header_length)
    cdef Setup setup
    cdef RingOffer offer
    if peer == NULL or header_length != sizeof(setup):
        return ucp.UCS_OK
    memcpy(&setup, header, sizeof(setup))
    open_shm_endpoint(peer)
    cdef ShmEndpoint* shm = <ShmEndpoint*>peer.shm
    if shm != NULL and setup.step == OFFER and length == sizeof(offer):
        memcpy(&offer, data, length)
        accept_offer(shm, &offer)
    elif shm != NULL and setup.step == SWITCH:
        shm.is_receiving = shm.rings.inbox.control != NULL
    return ucp.UCS_OK


cdef int install_setup_handler(Engine* engine) except -1:
    return set_handler(engine, RING_SETUP, on_setup)


cdef void close_shm_endpoint(ShmEndpoint* shm) noexcept nogil:
    """Fail the backlog of an endpoint that has no rendezvous left, and free it."""
    cdef Peer* peer = shm.peer
    while not is_empty(&shm.backlog):
        end_queued(shm, <QueuedMessage*>shm.backlog.next, peer.departure or PEER_FAILED)
    detach_segment(shm.rings.inbox.segment, shm.rings.inbox.segment_bytes)
    detach_segment(shm.rings.outbox.segment, shm.rings.outbox.segment_bytes)
    forget(&shm.process)
    detach(&shm.link)
    free(shm.assembly)
    free(shm)
    peer.shm = NULL
    peer.sends_by_ring = False


# Sending

cdef bint write_message(
        ShmEndpoint* shm, unsigned kind, const void* header, size_t header_length,
        const char* prefix, size_t prefix_length, const BufferView* view, int64_t offset,
        int64_t length) noexcept nogil:
    """Write a message to the outbox, with a prefix and a byte range of a view as its data.

    Returns False if it does not fit.
    """
    cdef Record record
    record.kind, record.header_length, record.length = kind, header_length, prefix_length + length
    if record.length > shm.rings.outbox.buffer_bytes or not reserve(&shm.rings, &record):
        return False
    cdef char* data = record.data + prefix_length
    if prefix_length:
        memcpy(record.data, prefix, prefix_length)
    if length < LONG_COPY_BYTES:
        pack_view(data, view, offset, length)
    else:
        pack_for_peer(&shm.peer.copy_tuner, data, view.data, view.layout, offset, length)
    memcpy(record.header, header, header_length)
    publish(&shm.rings, &record)
    cdef int64_t* sleeps = &shm.rings.outbox.control.reader_sleeps
    full_fence()  # as does the reader after setting the flag, so one of the two sees the other
    if load_acquire(sleeps) and exchange_acquire(sleeps, 0):
        send_setup(shm.peer, WAKE, NULL, 0)
    return True


cdef bint copy_queued(Peer* peer, QueuedMessage* message, const BufferView* view) noexcept nogil:
    """Give a queued message its own copy of its data. False if memory has run out."""
    message.copy = <char*>malloc(message.length + 1)
    if message.copy == NULL:
        return False
    pack_view(message.copy, view, message.offset, message.length)
    message.offset = 0
    message.transfer = NULL
    peer.engine.outstanding += 1
    return True


cdef void post_to_ring(
        ShmEndpoint* shm, unsigned kind, const void* header, size_t header_length,
        Transfer* transfer, const BufferView* view, int64_t offset, int64_t length) noexcept nogil:
    """Send a message now, or else queue it. Without a transfer, the view is not used afterwards."""
    if is_empty(&shm.backlog) and write_message(
            shm, kind, header, header_length, NULL, 0, view, offset, length):
        return
    cdef Peer* peer = shm.peer
    cdef QueuedMessage* message = <QueuedMessage*>malloc(sizeof(QueuedMessage) + header_length)
    cdef bint borrows = transfer != NULL and view.descriptor.nbytes > ALWAYS_COPIED and length
    if message != NULL:
        message.kind, message.header_length = kind, header_length
        message.transfer, message.copy = transfer, NULL
        message.offset, message.length = offset, length
        memcpy(message + 1, header, header_length)
    if message == NULL or not (borrows or copy_queued(peer, message, view)):
        free(message)
        mark_broken(peer, NO_MEMORY)  # a gap in the stream cannot be repaired
        if transfer != NULL:
            transfer.failure = peer.departure
        return
    if borrows:
        transfer.posts += 1
        shm.borrowed += 1
    peer.queued += 1
    peer.in_flight += 1
    insert_before(&shm.backlog, &message.link)
    if length > shm.rings.outbox.buffer_bytes:
        flush_backlog(shm)


cdef void post_bytes(Peer* peer, unsigned kind, const void* header, size_t header_length,
                     const void* data, size_t length) noexcept nogil:
    """Send a message of any length by ring or by UCX, unless the peer is unreachable.

    It belongs to ``dispatch``, but ``shm_rendezvous`` needs it too.
    """
    cdef BufferView view
    if peer.sends_by_ring and not peer.broken:
        describe_bytes(&view, <char*>data, length)
        post_to_ring(<ShmEndpoint*>peer.shm, kind, header, header_length, NULL, &view, 0, length)
    else:
        post_bytes_by_ucx(peer, kind, header, header_length, data, length)


cdef void end_queued(ShmEndpoint* shm, QueuedMessage* message, int64_t failure) noexcept nogil:
    cdef Peer* peer = shm.peer
    detach(&message.link)
    peer.queued -= 1
    count_finished(peer)
    if message.transfer == NULL:
        peer.engine.outstanding -= 1
        signal_event(peer.engine)
    else:
        shm.borrowed -= 1
        message.transfer.failure = message.transfer.failure or failure
        finish_post(peer.engine, message.transfer)
    free(message.copy)
    free(message)


cdef bint write_queued(ShmEndpoint* shm, QueuedMessage* message) noexcept nogil:
    """Write a queued message, or the next part of a long one. False if the outbox is too full."""
    cdef BufferView copied
    cdef const BufferView* view = &copied
    cdef int64_t length = min(message.length, shm.rings.outbox.buffer_bytes)
    cdef bint is_last = length == message.length
    if message.transfer == NULL:
        describe_bytes(&copied, message.copy, message.offset + message.length)
    else:
        view = message.transfer.view
    if not write_message(shm, message.kind if is_last else <unsigned>MESSAGE_PART, message + 1,
                         message.header_length * is_last, NULL, 0, view, message.offset, length):
        return False
    message.offset += length
    message.length -= length
    if is_last:
        end_queued(shm, message, PENDING)
    return True


cdef void return_buffers(ShmEndpoint* shm) noexcept nogil:
    """Copy the backlog's data, so that eager sends do not wait for a reader that is busy."""
    cdef QueuedMessage* message = <QueuedMessage*>shm.backlog.previous
    cdef Transfer* transfer
    while shm.borrowed:
        transfer = message.transfer
        if transfer != NULL:
            if not copy_queued(shm.peer, message, transfer.view):
                return
            shm.borrowed -= 1
            finish_post(shm.peer.engine, transfer)
        message = <QueuedMessage*>message.link.previous


cdef bint flush_backlog(ShmEndpoint* shm) noexcept nogil:
    """Write what the outbox has space for, and return whether that was anything."""
    cdef bint moved = False
    while not is_empty(&shm.backlog) and write_queued(
            shm, <QueuedMessage*>shm.backlog.next):
        moved = True
    if moved or not shm.borrowed:
        shm.stalled_since = 0
    elif shm.stalled_since == 0:
        shm.stalled_since = now()
    elif now() - shm.stalled_since > STALL_SECONDS:
        return_buffers(shm)
    return moved


# Receiving

cdef bint assemble(ShmEndpoint* shm, const Record* part) noexcept nogil:
    """Add data to the long message that is arriving. False if memory has run out."""
    cdef char* grown = <char*>realloc(shm.assembly, shm.assembled + part.length + 1)
    if grown == NULL:
        mark_broken(shm.peer, NO_MEMORY)
        shm.is_receiving = False
        return False
    memcpy(grown + shm.assembled, part.data, part.length)
    shm.assembly = grown
    shm.assembled += part.length
    return True


cdef inline void deliver(ShmEndpoint* shm, const Record* record) noexcept nogil:
    """Pass a message to the handler that would get it from UCX."""
    cdef Engine* engine = shm.peer.engine
    cdef ucp.ucp_am_recv_param_t param
    param.recv_attr = 0
    if record.kind == MESSAGE_PART:
        assemble(shm, record)
    elif record.kind >= MAX_HANDLERS or engine.handlers[record.kind].call == NULL:
        reject(shm.peer)
    elif shm.assembly == NULL:
        engine.handlers[record.kind].call(
            engine, record.header, record.header_length, record.data, record.length, &param)
    elif assemble(shm, record):
        engine.handlers[record.kind].call(engine, record.header, record.header_length,
                                          shm.assembly, shm.assembled, &param)
        free(shm.assembly)
        shm.assembly, shm.assembled = NULL, 0


cdef bint read_inbox(ShmEndpoint* shm) noexcept nogil:
    """Handle messages that have arrived, and return whether there were any.

    It stops when it has finished the last posted receive. The next message can then go straight
    into the program's next one, and need not be copied twice.
    """
    cdef Engine* engine = shm.peer.engine
    cdef Record record
    cdef int64_t count = 0
    cdef int64_t events = engine.events
    cdef bint is_awaited = engine.receives.count or shm.peer.filling_transfer != NULL
    while shm.is_receiving and count < shm.rings.inbox.cell_count and has_message(
            &shm.rings):
        peek(&shm.rings, &record)
        count += 1
        if record.length > shm.rings.inbox.buffer_bytes:
            reject(shm.peer)
            shm.is_receiving = False
            break
        deliver(shm, &record)
        consume(&shm.rings, &record)
        if is_awaited and engine.events != events and engine.receives.count == 0:
            break
    return count != 0
