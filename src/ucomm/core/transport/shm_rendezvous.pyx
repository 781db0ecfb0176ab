"""The rendezvous protocol between two ranks that have rings.

The envelope travels in a ready-to-send (RTS); a window carries the RTS in a message of its own.
Once a receive has matched, the receiver chooses:

| Route | How |
|---|---|
| A single copy | It reads the sender's memory. A sender that is idle writes part of it meanwhile |
| The ring | It sends a clear-to-send, and the sender streams the data |

``route_costs`` says which is faster. The ring also serves if a single copy fails. A chunk of a
device message may lie in a pool block on its device, from which the receiver copies by CUDA IPC.

Each end names a rendezvous to the other by its address, which is valid while the endpoint is open.
Callers hold the engine's lock.
"""

from libc.stdint cimport int32_t, int64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy
from posix.uio cimport iovec

from ucomm.core.datatype.view cimport (
    BufferView, RemoteRun, allocate, deallocate, describe_bytes, download_view, write_piece)
from ucomm.core.sys.list cimport ListNode, detach, insert_before, is_empty
from ucomm.core.sys.system cimport exchange_acquire, full_fence, load_acquire, now, store_release
from ucomm.core.transport.engine cimport (
    DEVICE_FAILED, NO_MEMORY, PEER_FAILED, PEER_LEFT, PENDING, Engine, Peer, Transfer, complete)
from ucomm.core.transport.peer_state cimport (
    count_finished, finish_post, mark_broken, reject, sender_of)
from ucomm.core.transport.protocol cimport ENVELOPE, RENDEZVOUS_RTS, RENDEZVOUS_STEP
from ucomm.core.transport.ring cimport BUFFER_EXTRA
from ucomm.core.transport.route_costs cimport (
    BY_RING, BY_SINGLE_COPY, choose_route, least_copied, record_time)
from ucomm.core.transport.shm_endpoint cimport ShmEndpoint, keep_polling, post_bytes, write_message
from ucomm.core.transport.single_copy cimport (
    SENDER_MAY_HELP, Runs, SharedCopy, claim, has_ended, list_runs, read_range, wants_help,
    write_claim)
from ucomm.core.transport.ucx_endpoint cimport set_handler
from ucomm.core.ucx cimport ucp

cdef enum:
    LONGEST_PIECE = 1048576  # of a single copy, since the engine's lock is held meanwhile
    PIECES_PER_ROUND = 4  # of progress, so that in an exchange both ends also read

cdef enum:  # the kinds of `Step`
    CLEAR_TO_SEND
    RECEIVED
    REFUSED  # the other end is leaving or has given up, so the transfer fails
    DATA

cdef struct ReadyToSend:  # the data of a `RENDEZVOUS_RTS` message, up to its last run
    void* send
    int64_t nbytes
    int64_t withdrawals  # the sender's, so far
    RemoteRun on_device
    Runs source

cdef struct Step:  # the header of a `RENDEZVOUS_STEP` message
    int32_t peer_index
    int32_t kind
    void* theirs  # the rendezvous, as the rank that gets this message knows it
    void* ours

cdef struct Rendezvous:  # at either end
    ListNode link  # in one of its endpoint's lists, unless it has yet to match
    Transfer* transfer  # NULL before that, and if it is abandoned
    bint is_send
    void* theirs
    int64_t moved  # bytes that this end has streamed, or has claimed of a single copy
    bint may_help  # with a single copy, the sender
    bint has_failed  # as a single copy
    char* downloaded  # a chunk's data, if it has to leave its device for the ring
    double started  # 0 if it is not timed
    ReadyToSend rts


cdef void send_step(Peer* peer, int kind, Rendezvous* rendezvous) noexcept nogil:
    cdef Step step = Step(peer.our_peer_index, kind, rendezvous.theirs, rendezvous)
    post_bytes(peer, RENDEZVOUS_STEP, &step, sizeof(step), NULL, 0)


cdef inline void move_to(ListNode* head, Rendezvous* rendezvous) noexcept nogil:
    if rendezvous.link.next != NULL:
        detach(&rendezvous.link)
    insert_before(head, &rendezvous.link)


cdef void begin(ShmEndpoint* shm, Rendezvous* rendezvous, Transfer* transfer) noexcept nogil:
    rendezvous.transfer = transfer
    transfer.posts += 1
    shm.peer.in_flight += 1
    shm.peer.waiting_sends += rendezvous.is_send
    move_to(&shm.waiting, rendezvous)
    keep_polling(shm)


cdef void account_for(Peer* peer, Rendezvous* rendezvous, int64_t failure) noexcept nogil:
    """Take a rendezvous off its list and its peer's counters, and tell its transfer."""
    cdef Transfer* transfer = rendezvous.transfer
    detach(&rendezvous.link)
    rendezvous.transfer = NULL
    deallocate(rendezvous.downloaded)
    peer.waiting_sends -= rendezvous.is_send
    peer.events_received += rendezvous.is_send
    count_finished(peer)
    transfer.failure = transfer.failure or failure
    finish_post(peer.engine, transfer)


cdef void finish(Peer* peer, Rendezvous* rendezvous, int64_t failure) noexcept nogil:
    account_for(peer, rendezvous, failure)
    free(rendezvous)


# Sending

cdef const char* offer_data(ShmEndpoint* shm, Transfer* transfer, size_t* length) noexcept nogil:
    """Start a send, and return the RTS that the peer needs for it. NULL fails the transfer."""
    cdef Rendezvous* send = <Rendezvous*>calloc(1, sizeof(Rendezvous))
    if send == NULL:
        mark_broken(shm.peer, NO_MEMORY)
        transfer.failure = shm.peer.departure
        return NULL
    cdef ReadyToSend* rts = &send.rts
    cdef const Engine* engine = shm.peer.engine
    send.is_send = True
    rts.send, rts.nbytes, rts.withdrawals = send, transfer.view.descriptor.nbytes, shm.withdrawals
    if transfer.exposed:
        transfer.view.mem_info.backend.export_run(transfer.view, &rts.on_device)
    elif engine.shm.allows_single_copy and rts.nbytes >= least_copied(engine.oversubscribed):
        list_runs(&rts.source, transfer.view)
    begin(shm, send, transfer)
    length[0] = <char*>&rts.source.items[rts.source.count] - <char*>rts
    return <const char*>rts


cdef void post_rts(ShmEndpoint* shm, const char* header, size_t header_length,
                   Transfer* transfer) noexcept nogil:
    """Send an envelope whose data stays in the transfer's buffer until it is matched."""
    cdef size_t length = 0
    cdef const char* rts = offer_data(shm, transfer, &length)
    if rts != NULL:
        post_bytes(shm.peer, RENDEZVOUS_RTS, header, header_length, rts, length)


cdef void withdraw_buffers(ShmEndpoint* shm) noexcept nogil:
    """Have the pending sends' data come through the ring, behind what has been posted so far."""
    shm.withdrawals += 1
    store_release(&shm.rings.outbox.control.copy.withdrawals, shm.withdrawals)
    full_fence()  # before the program writes to a buffer


cdef void on_clear_to_send(ShmEndpoint* shm, Rendezvous* send) noexcept nogil:
    if send.transfer.exposed:
        send.downloaded = allocate(send.rts.nbytes)
        if send.downloaded == NULL or not download_view(
                send.downloaded, send.transfer.view, 0, send.rts.nbytes):
            send.transfer.failure = DEVICE_FAILED  # so its pipeline abandons it, at both ends
            return
    move_to(&shm.streaming, send)


cdef bint stream(ShmEndpoint* shm) noexcept nogil:
    """Write some pieces of the first streaming send. Returns whether any was written."""
    cdef Rendezvous* send = <Rendezvous*>shm.streaming.next
    cdef Step step = Step(shm.peer.our_peer_index, DATA, send.theirs, send)
    cdef int64_t before = send.moved
    cdef int64_t length, _
    cdef BufferView downloaded
    cdef const BufferView* view = send.transfer.view
    if send.downloaded != NULL:
        describe_bytes(&downloaded, send.downloaded, send.rts.nbytes)
        view = &downloaded
    for _ in range(PIECES_PER_ROUND):
        length = min(send.rts.nbytes - send.moved, shm.rings.outbox.buffer_bytes - BUFFER_EXTRA)
        if not write_message(
                shm, RENDEZVOUS_STEP, &step, sizeof(step), NULL, 0, view, send.moved, length):
            break
        send.moved += length
        if send.moved == send.rts.nbytes:
            finish(shm.peer, send, PENDING)
            return True
    return send.moved != before


cdef bint help_receiver(ShmEndpoint* shm) noexcept nogil:
    """Write a piece of the copy that the peer is making from us. Returns whether there was one."""
    cdef SharedCopy* copy = &shm.rings.outbox.control.copy
    if shm.peer.engine.shm.copies or not wants_help(copy):  # our own receives come first
        return False
    cdef int64_t length = claim(copy, SENDER_MAY_HELP) if shm.process.is_writable else 0
    if length and write_claim(
            &shm.process, copy, &(<Rendezvous*>copy.send).rts.source, length):
        shm.peer.engine.shm.bytes_written += length
    return length != 0


# Receiving

cdef void* read_rts(Peer* peer, const void* rts, size_t length) noexcept nogil:
    """Return the handle by which to fetch or release what an RTS offers. NULL fails the peer."""
    cdef size_t head = sizeof(ReadyToSend) - sizeof(Runs) + sizeof(int64_t)
    if peer.shm == NULL or not head <= length < sizeof(ReadyToSend):
        reject(peer)
        return NULL
    cdef Rendezvous* receive = <Rendezvous*>calloc(1, sizeof(Rendezvous))
    if receive == NULL:
        mark_broken(peer, NO_MEMORY)
        return NULL
    memcpy(&receive.rts, rts, length)
    receive.rts.source.count = (length - head) // sizeof(iovec)
    receive.theirs = receive.rts.send
    return handle_of(receive)


cdef int64_t bytes_offered(void* handle) noexcept nogil:
    return receive_of(handle).rts.nbytes


cdef ucp.ucs_status_t on_rts(
        void* argument, const void* header, size_t header_length, void* data, size_t length,
        const ucp.ucp_am_recv_param_t* _param) noexcept nogil:
    """Pass an RTS's envelope on, as UCX would one of its own rendezvous."""
    cdef Engine* engine = <Engine*>argument
    cdef Peer* peer = sender_of(engine, header, header_length)
    cdef void* handle = NULL if peer == NULL else read_rts(peer, data, length)
    cdef ucp.ucp_am_recv_param_t param
    param.recv_attr = ucp.UCP_AM_RECV_ATTR_FLAG_RNDV
    if handle != NULL and engine.handlers[<int>ENVELOPE].call(
            engine, header, header_length, handle, bytes_offered(handle), &param) == ucp.UCS_OK:
        release_by_shm(peer, handle, False)
    return ucp.UCS_OK


cdef inline void* handle_of(Rendezvous* receive) noexcept nogil:
    return <void*>~<uintptr_t>receive  # see ``is_shm_handle``


cdef inline Rendezvous* receive_of(void* handle) noexcept nogil:
    return <Rendezvous*>~<uintptr_t>handle


cdef void release_by_shm(Peer* peer, void* handle, bint refuses) noexcept nogil:
    """End a rendezvous unread. Its send fails if we refuse it, and otherwise succeeds."""
    send_step(peer, REFUSED if refuses else RECEIVED, receive_of(handle))
    free(receive_of(handle))


cdef bint is_withdrawn(const ShmEndpoint* shm, const Rendezvous* receive) noexcept nogil:
    """Whether the sender's buffer may have changed before we had copied it."""
    full_fence()  # the count is read after the data
    return load_acquire(&shm.rings.inbox.control.copy.withdrawals) != receive.rts.withdrawals


cdef bint copy_between_devices(const ShmEndpoint* shm, const Rendezvous* receive) noexcept nogil:
    """Copy a chunk from the sender's device to ours. False if the ring has to bring it."""
    cdef BufferView* view = receive.transfer.view
    return (receive.rts.on_device.process and receive.transfer.exposed
            and view.mem_info != NULL
            and view.mem_info.backend.copy_remote(view, &receive.rts.on_device)
            and not is_withdrawn(shm, receive))


cdef void fetch_by_shm(Peer* peer, void* handle, Transfer* transfer, bint may_help) noexcept nogil:
    """Start to receive an RTS's data. The sender ``may_help`` by writing to the buffer itself."""
    cdef Rendezvous* receive = receive_of(handle)
    cdef ShmEndpoint* shm = <ShmEndpoint*>peer.shm
    cdef Runs target
    if peer.broken:
        free(receive)
        complete(peer.engine, &transfer.operation, peer.departure or PEER_FAILED)
        return
    peer.events_sent += 1
    receive.may_help = may_help
    begin(shm, receive, transfer)
    if receive.rts.nbytes == 0 or copy_between_devices(shm, receive):
        send_step(peer, RECEIVED, receive)
        finish(peer, receive, PENDING)
        return
    target.count = 0
    if receive.rts.source.count and shm.process.is_readable:
        list_runs(&target, transfer.view)
    if target.count and choose_route(&shm.costs, receive.rts.nbytes) == BY_SINGLE_COPY:
        move_to(&shm.copying, receive)
        peer.engine.shm.copies += 1
        if shm.copying.next == &receive.link:
            start_copy(shm)
        return
    if target.count and is_empty(&shm.copying):
        receive.started = now()
    send_step(peer, CLEAR_TO_SEND, receive)


cdef void start_copy(ShmEndpoint* shm) noexcept nogil:
    """Publish the first of the single copies, so that both ends can claim its pieces."""
    cdef Rendezvous* receive = <Rendezvous*>shm.copying.next
    cdef SharedCopy* copy = &shm.rings.inbox.control.copy
    cdef int64_t nbytes = receive.rts.nbytes
    cdef bint may_help = receive.may_help and shm.process.pidfd >= 0
    receive.started = now()
    copy.nbytes, copy.send = nbytes, receive.theirs
    copy.written = copy.has_failed = 0
    list_runs(&copy.target, receive.transfer.view)
    store_release(&copy.piece, min((nbytes + 1) >> may_help, <int64_t>LONGEST_PIECE))
    store_release(&copy.unclaimed, 2 * nbytes + may_help * SENDER_MAY_HELP)


cdef inline void claim_the_rest(Rendezvous* receive, SharedCopy* copy) noexcept nogil:
    receive.moved += exchange_acquire(&copy.unclaimed, 0) >> 1


cdef inline bint sender_is_writing(const Rendezvous* receive, SharedCopy* copy) noexcept nogil:
    """Whether the sender holds a claim, once nothing is unclaimed."""
    return receive.moved + load_acquire(&copy.written) != receive.rts.nbytes


cdef bint advance_copy(ShmEndpoint* shm) noexcept nogil:
    """Read a piece of the first single copy, or finish it. Returns whether anything happened."""
    cdef Rendezvous* receive = <Rendezvous*>shm.copying.next
    cdef SharedCopy* copy = &shm.rings.inbox.control.copy
    cdef int64_t length = claim(copy, 0)
    receive.moved += length
    if length == 0 or read_range(
            &shm.process, &copy.target, &receive.rts.source, receive.moved - length, length):
        shm.peer.engine.shm.bytes_read += length
    else:
        receive.has_failed = True
        claim_the_rest(receive, copy)
    if sender_is_writing(receive, copy):
        return length != 0
    shm.peer.engine.shm.copies -= 1
    if receive.has_failed or copy.has_failed or is_withdrawn(shm, receive):
        receive.moved, receive.started = 0, 0
        move_to(&shm.waiting, receive)
        send_step(shm.peer, CLEAR_TO_SEND, receive)
    else:
        send_step(shm.peer, RECEIVED, receive)
        record_time(&shm.costs, receive.rts.nbytes, BY_SINGLE_COPY, receive.started)
        finish(shm.peer, receive, PENDING)
    if not is_empty(&shm.copying):
        start_copy(shm)
    return True


cdef void on_data(ShmEndpoint* shm, Rendezvous* receive, const char* data,
                  int64_t length) noexcept nogil:
    if length > receive.rts.nbytes - receive.moved:
        reject(shm.peer)
        return
    write_piece(receive.transfer.view, receive.moved, data, length)
    receive.moved += length
    if receive.moved == receive.rts.nbytes:
        record_time(&shm.costs, receive.rts.nbytes, BY_RING, receive.started)
        finish(shm.peer, receive, PENDING)


# Both ends

cdef ucp.ucs_status_t on_step(
        void* engine, const void* header, size_t header_length, void* data, size_t length,
        const ucp.ucp_am_recv_param_t* _param) noexcept nogil:
    cdef Peer* peer = sender_of(<Engine*>engine, header, header_length)
    cdef Step step
    if peer == NULL or peer.shm == NULL:
        return ucp.UCS_OK
    if header_length != sizeof(step):
        reject(peer)
        return ucp.UCS_OK
    memcpy(&step, header, sizeof(step))
    cdef Rendezvous* rendezvous = <Rendezvous*>step.theirs
    if step.kind == CLEAR_TO_SEND:
        rendezvous.theirs = step.ours
    if rendezvous.transfer == NULL:
        if step.kind == CLEAR_TO_SEND:
            send_step(peer, REFUSED, rendezvous)
    elif step.kind == DATA:
        on_data(<ShmEndpoint*>peer.shm, rendezvous, <const char*>data, length)
    elif step.kind == CLEAR_TO_SEND:
        on_clear_to_send(<ShmEndpoint*>peer.shm, rendezvous)
    else:
        finish(peer, rendezvous, PEER_LEFT if step.kind == REFUSED else PENDING)
    return ucp.UCS_OK


cdef int install_rendezvous_handlers(Engine* engine) except -1:
    set_handler(engine, RENDEZVOUS_RTS, on_rts)
    return set_handler(engine, RENDEZVOUS_STEP, on_step)


cdef bint advance_rendezvous(ShmEndpoint* shm) noexcept nogil:
    """Move some data of an endpoint's rendezvous, and return whether anything happened."""
    cdef bint moved = False
    if not is_empty(&shm.streaming) and is_empty(&shm.backlog):
        moved = stream(shm)
    if not is_empty(&shm.copying):
        moved |= advance_copy(shm)
    elif shm.peer.waiting_sends and shm.peer.sends_by_ring:
        moved |= help_receiver(shm)
    return moved


cdef Rendezvous* find_in(ListNode* head, const Transfer* transfer) noexcept nogil:
    cdef ListNode* link = head.next
    while link != head and (<Rendezvous*>link).transfer != transfer:
        link = link.next
    return NULL if link == head else <Rendezvous*>link


cdef void stop_copy(ShmEndpoint* shm) noexcept nogil:
    """Stop the first single copy, and wait until the sender writes no more."""
    cdef Rendezvous* receive = <Rendezvous*>shm.copying.next
    cdef SharedCopy* copy = &shm.rings.inbox.control.copy
    claim_the_rest(receive, copy)
    # Nothing can take back a live sender's claim. It is a debugger's stop that makes this long.
    while sender_is_writing(receive, copy) and not has_ended(&shm.process, 1000000):
        pass


cdef bint abandon_shm_rendezvous(
        ShmEndpoint* shm, Transfer* transfer, int64_t outcome) noexcept nogil:
    """End a transfer's rendezvous at once, and return whether it had one here.

    The other end then fails too, unless it has all the data.
    """
    cdef Rendezvous* rendezvous = find_in(&shm.copying, transfer)
    cdef bint was_copied = rendezvous != NULL and shm.copying.next == &rendezvous.link
    if was_copied:
        stop_copy(shm)
    shm.peer.engine.shm.copies -= rendezvous != NULL
    if rendezvous == NULL:
        rendezvous = find_in(&shm.streaming, transfer)
    if rendezvous != NULL:  # the other end waits for us
        send_step(shm.peer, REFUSED, rendezvous)
    else:
        rendezvous = find_in(&shm.waiting, transfer)
    if rendezvous == NULL:
        return False
    if rendezvous.is_send:
        withdraw_buffers(shm)
    account_for(shm.peer, rendezvous, outcome)
    insert_before(&shm.abandoned, &rendezvous.link)  # the peer may still name it
    if was_copied and not is_empty(&shm.copying):
        start_copy(shm)
    return True


cdef void fail_all(Peer* peer, ListNode* head) noexcept nogil:
    while not is_empty(head):
        finish(peer, <Rendezvous*>head.next, peer.departure or PEER_FAILED)


cdef void fail_rendezvous(ShmEndpoint* shm) noexcept nogil:
    """End all rendezvous of an endpoint that is closing, once the peer can no longer use them."""
    cdef Peer* peer = shm.peer
    cdef ListNode* link
    store_release(<int64_t*>&shm.cookie, 0)  # its reads of our buffers fail from now on
    if peer.waiting_sends and peer.sends_by_ring:
        withdraw_buffers(shm)  # and so do those of our device's
    if not is_empty(&shm.copying):
        stop_copy(shm)
    while not is_empty(&shm.copying):
        peer.engine.shm.copies -= 1
        move_to(&shm.waiting, <Rendezvous*>shm.copying.next)
    fail_all(peer, &shm.waiting)
    fail_all(peer, &shm.streaming)
    while not is_empty(&shm.abandoned):
        link = shm.abandoned.next
        detach(link)
        free(link)


cdef int64_t bytes_in(const ListNode* head) noexcept nogil:
    cdef const ListNode* link = head.next
    cdef int64_t total = 0
    while link != head:
        if not (<Rendezvous*>link).is_send:
            total += (<Rendezvous*>link).rts.nbytes
        link = link.next
    return total


cdef int64_t bytes_fetched_by_shm(const ShmEndpoint* shm) noexcept nogil:
    """Return the size of the messages that an endpoint is receiving by rendezvous."""
    return bytes_in(&shm.waiting) + bytes_in(&shm.copying)
