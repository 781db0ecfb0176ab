"""Carries active messages between two ranks of a host, through a ring in each direction.

A rank makes the inboxes for its peers in advance, and its address names their segment. So a peer
connects by attaching that, and needs no answer before it writes. If it cannot, that direction goes
through UCX. Callers hold the engine's lock.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcpy, memset, strcpy
from posix.unistd cimport close, getpid

from ucomm.core.datatype.layout cimport LONG_COPY_BYTES, pack_for_peer
from ucomm.core.datatype.view cimport BufferView, describe_bytes, pack_view
from ucomm.core.sys.list cimport ListNode, detach, insert_before, is_empty, make_empty
from ucomm.core.sys.segments cimport create_segment, detach_segment, withdraw_name
from ucomm.core.sys.sockets cimport (
    AF_UNIX, MSG_DONTWAIT, SOCK_CLOEXEC, SOCK_DGRAM, bind, recv, sockaddr, sockaddr_un, socket)
from ucomm.core.sys.system cimport (
    EPOLL_CTL_ADD, EPOLLIN, epoll_ctl, epoll_event, exchange_acquire, full_fence, load_acquire, mix,
    now, store_release)
from ucomm.core.transport.engine cimport (
    MAX_HANDLERS, NO_MEMORY, PEER_FAILED, PENDING, Engine, Peer, Transfer, signal_event)
from ucomm.core.transport.inbox_segment cimport (
    InboxAddress, InboxHeader, attach_inboxes, doorbell_of, doorbell_words, ring_at, set_doorbell,
    ring_offset, wake, write_wake_address, writers_of)
from ucomm.core.transport.peer_state cimport count_finished, finish_post, mark_broken, reject
from ucomm.core.transport.protocol cimport MESSAGE_PART
from ucomm.core.transport.ring cimport (
    Record, consume, has_message, init_ring, peek, publish, reserve, start_writing)
from ucomm.core.transport.single_copy cimport ProcessId, forget, probe
from ucomm.core.transport.ucx_endpoint cimport ALWAYS_COPIED, post_bytes_by_ucx
from ucomm.core.ucx cimport ucp

cdef enum:
    SMALLEST_RING = 65536
    LARGEST_RING = 1048576
    RING_BUDGET = 4194304  # for all of a segment's
    MOST_WAKE_UPS = 64  # that are read at once, since anybody can send more

cdef double STALL_SECONDS = 200e-6

cdef struct QueuedMessage:  # in a backlog. Its header follows it.
    ListNode link
    unsigned kind
    size_t header_length
    Transfer* transfer  # whose buffer has the data; NULL once that is copied
    char* copy
    int64_t offset  # of the data that is left, in the one or the other
    int64_t length


# Connecting

cdef bint open_wake_socket(Engine* engine, uint64_t name) noexcept nogil:
    """Make the socket by which peers wake the engine, unless it has one. False on failure."""
    cdef sockaddr_un address
    cdef unsigned length = write_wake_address(&address, name)
    cdef epoll_event event
    if engine.shm.wake_socket >= 0:
        return True
    memset(&event, 0, sizeof(event))
    event.events = EPOLLIN
    cdef int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)
    if bind(fd, <sockaddr*>&address, length) or epoll_ctl(
            engine.event_fd, EPOLL_CTL_ADD, fd, &event):
        close(fd)
        return False
    engine.shm.wake_socket, engine.shm.wake_name = fd, name
    return True


cdef InboxSegment* create_inboxes(Engine* engine, int64_t count, uint64_t cookie) noexcept nogil:
    """Make a segment of inboxes, which are smaller the more there are. NULL on failure."""
    cdef int64_t ring_bytes = LARGEST_RING
    while ring_bytes > SMALLEST_RING and ring_bytes * count > RING_BUDGET:
        ring_bytes //= 2
    cdef InboxSegment* segment = <InboxSegment*>calloc(
        1, sizeof(InboxSegment) + count * sizeof(ShmEndpoint*))
    if segment == NULL:
        return NULL
    cdef InboxHeader* header = <InboxHeader*>create_segment(
        &segment.address.segment, ring_offset(count, ring_bytes, count), engine.allows_sysv)
    if header == NULL:
        free(segment)
        return NULL
    header.cookie = segment.address.cookie = cookie
    header.wake_name = engine.shm.wake_name
    header.ring_count = segment.ring_count = count
    header.ring_bytes = ring_bytes
    header.sleep_number = engine.shm.sleeps  # a thread may be asleep already
    segment.header, segment.endpoints, segment.users = header, <ShmEndpoint**>(segment + 1), 1
    insert_before(&engine.shm.segments, &segment.link)
    return segment


cdef void release_inboxes(InboxSegment* segment) noexcept nogil:
    """Count one user of a segment fewer, and free it with the last."""
    segment.users -= 1
    if segment.users == 0:
        detach(&segment.link)
        detach_segment(segment.header, segment.address.segment.nbytes)
        withdraw_name(&segment.address.segment)
        free(segment)


cdef bint open_shm_endpoints(
        Engine* engine, const int* peer_indices, int64_t count,
        const uint64_t* random) noexcept nogil:
    """Give each of some peers an endpoint and its inbox. False if memory or descriptors lack.

    ``random`` is three random words.
    """
    cdef InboxSegment* segment = create_inboxes(
        engine, count, random[1]) if open_wake_socket(engine, random[0]) else NULL
    cdef ShmEndpoint* shm
    cdef int64_t slot
    if segment == NULL:
        return False
    for slot in range(count):
        shm = segment.endpoints[slot] = <ShmEndpoint*>calloc(1, sizeof(ShmEndpoint))
        writers_of(segment.header)[slot] = -1 if shm == NULL else peer_indices[slot]
        if shm == NULL:
            continue
        shm.peer = engine.peers[peer_indices[slot]]
        shm.peer.shm = shm
        shm.own_segment, shm.own_slot, shm.is_receiving = segment, slot, True
        segment.users += 1
        init_ring(&shm.rings.inbox, ring_at(segment.header, slot), segment.header.ring_bytes)
        shm.cookie = mix(random[2], slot) | 1
        shm.process.pidfd = -1
        make_empty(&shm.backlog)
        make_empty(&shm.waiting)
        make_empty(&shm.streaming)
        make_empty(&shm.copying)
        make_empty(&shm.abandoned)
    cdef bint is_whole = segment.users == count + 1
    release_inboxes(segment)
    return is_whole


cdef bint attach_outbox(Peer* peer, const InboxAddress* address) noexcept nogil:
    """Start sending to a peer through the ring that it has made for us. False if that cannot be."""
    cdef ShmEndpoint* shm = <ShmEndpoint*>peer.shm
    if shm == NULL or address.segment.nbytes == 0:
        return False
    cdef InboxHeader* header = attach_inboxes(address, peer.our_peer_index, &shm.peers_slot)
    if header == NULL:
        return False
    shm.peers_segment, shm.peers_segment_bytes = header, address.segment.nbytes
    init_ring(&shm.rings.outbox, ring_at(header, shm.peers_slot), header.ring_bytes)
    start_writing(&shm.rings)
    shm.rings.outbox.control.way_back = shm.own_segment.address
    shm.rings.outbox.control.writer = ProcessId(getpid(), &shm.cookie, shm.cookie)
    shm.rings.outbox.control.writers_wake_name = peer.engine.shm.wake_name
    peer.sends_by_ring = peer.shares_memory = True
    peer.takes_device_memory = peer.engine.shm.allows_cuda_ipc
    peer.fragment = shm.rings.outbox.buffer_bytes
    strcpy(peer.transport, "shm")
    return True


cdef void refuse_inbox(ShmEndpoint* shm) noexcept nogil:
    """Tell the writer of an inbox that we cannot connect back, or it would wait for ever."""
    store_release(&shm.rings.inbox.control.is_refused, 1)
    wake(shm.peer.engine.shm.wake_socket, shm.rings.inbox.control.writers_wake_name)


cdef void fail_if_refused(const InboxSegment* segment) noexcept nogil:
    """Fail the peers of a segment that have refused our outboxes."""
    cdef ShmEndpoint* shm
    cdef int64_t slot
    for slot in range(segment.ring_count):
        shm = segment.endpoints[slot]
        if shm != NULL and shm.peer.sends_by_ring and not shm.peer.has_connected and load_acquire(
                &shm.rings.outbox.control.is_refused):
            mark_broken(shm.peer, NO_MEMORY)


cdef void close_shm_endpoint(ShmEndpoint* shm) noexcept nogil:
    """Fail the backlog of an endpoint that has no rendezvous left, and free it."""
    cdef Peer* peer = shm.peer
    while not is_empty(&shm.backlog):
        end_queued(shm, <QueuedMessage*>shm.backlog.next, peer.departure or PEER_FAILED)
    shm.own_segment.endpoints[shm.own_slot] = NULL
    release_inboxes(shm.own_segment)
    detach_segment(shm.peers_segment, shm.peers_segment_bytes)
    forget(&shm.process)
    if shm.link.next != NULL:
        detach(&shm.link)
    free(shm.assembly)
    free(shm)
    peer.shm = NULL
    peer.sends_by_ring = False


# Choosing what to poll

cdef void start_polling(ShmEndpoint* shm) noexcept nogil:
    """Poll an inbox whose bit was set, and the first time learn about its writer's process."""
    if shm.process.identity.pid == 0:
        shm.process.identity = shm.rings.inbox.control.writer
        if shm.peer.engine.shm.allows_single_copy:
            probe(&shm.process)
    store_release(&shm.rings.inbox.control.is_polled, 1)
    keep_polling(shm)


cdef bint answer_doorbell(InboxSegment* segment) noexcept nogil:
    """Start polling the inboxes whose bits are set, and return whether there were any."""
    cdef int64_t* doorbell = doorbell_of(segment.header)
    cdef bint has_rung = False
    cdef int64_t word, slot
    cdef uint64_t bits
    for word in range(doorbell_words(segment.ring_count)):
        if load_acquire(&doorbell[word]):
            has_rung = True
            bits = exchange_acquire(&doorbell[word], 0)
            for slot in range(64 * word, min(64 * word + 64, segment.ring_count)):
                if bits >> (slot & 63) & 1 and segment.endpoints[slot] != NULL:
                    start_polling(segment.endpoints[slot])
    return has_rung


cdef void stop_polling_idle(Engine* engine) noexcept nogil:
    """Leave to the doorbell the inboxes that have not been used since the last such call."""
    cdef ListNode* link = engine.shm.polled.next
    cdef ShmEndpoint* shm
    while link != &engine.shm.polled:
        shm = <ShmEndpoint*>link
        link = link.next
        if not (shm.was_used or shm.peer.in_flight):
            store_release(&shm.rings.inbox.control.is_polled, 0)
            full_fence()
            if not has_message(&shm.rings):
                detach(&shm.link)
        shm.was_used = False


cdef void ask_to_be_woken(Engine* engine) noexcept nogil:
    """Have the next message to any inbox wake us. The caller then fences, and polls once more."""
    cdef ListNode* link = engine.shm.polled.next
    cdef int _
    for _ in range(MOST_WAKE_UPS if engine.shm.wake_socket >= 0 else 0):
        if recv(engine.shm.wake_socket, NULL, 0, MSG_DONTWAIT) < 0:
            break
    while link != &engine.shm.polled:
        store_release(&(<ShmEndpoint*>link).rings.inbox.control.is_polled, 0)
        link = link.next
    engine.shm.sleeps += 1
    link = engine.shm.segments.next
    while link != &engine.shm.segments:
        store_release(&(<InboxSegment*>link).header.sleep_number, engine.shm.sleeps)
        fail_if_refused(<InboxSegment*>link)
        link = link.next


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
    full_fence()  # see ``inbox_segment``
    if not load_acquire(&shm.rings.outbox.control.is_polled):
        set_doorbell(shm.peers_segment, shm.peers_slot, shm.peer.engine.shm.wake_socket)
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
    keep_polling(shm)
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
    into the program's next one, and need not be copied twice. It also stops after the peer's
    connect message, since what follows may need an answer.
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
        if shm.peer.address != NULL or (
                is_awaited and engine.events != events and engine.receives.count == 0):
            break
    shm.was_used = True
    return count != 0
