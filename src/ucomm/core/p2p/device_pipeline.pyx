"""Moves a message from or to device memory. Callers hold the engine's lock.

The envelope is sent and matched like any other. The data follows in chunks, which are ordinary
messages, once the work that its owner had queued on the device has finished. Several chunks are
under way at once, so that packing, moving and unpacking overlap.

Small data is pushed through host memory. For the rest the receiver names the terms: how long a
chunk may be, and whether it should stay in device memory. An empty chunk says that the sender's
device has failed. Chunks on a device lie in blocks of the pool; see ``block_handles``.

Ranks that share a GPU, or a host if either call has a CUDA stream, need no chunks: the receiver
names a handoff as its terms. That takes the GIL, so both ends are *delegated* to
``cuda/delegates``, and come back for chunks if either declines. A receive with a CUDA stream also
delegates the upload of data that has come through host memory.

A message to this rank itself has no chunks. It waits until both its ends are ready to be copied.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from ucomm.core.datatype.view cimport (
    AS_OBJECT, FROM_DEVICE, TAKES_BYTES, Block, Descriptor, Part, Residence, allocate, deallocate,
    describe_bytes, download_part, fits, is_plain_run, make_room, release_part, take_over,
    write_part)
from ucomm.core.p2p.connection cimport Listener
from ucomm.core.p2p.matching cimport (
    Message, deliver, discard, discard_unexpected, is_pushed, origin_of, own_receive,
    prepare_transfer, send_to_self, start_receive, start_send, withdraw_receive)
from ucomm.core.sys.list cimport Key, Link, add_entry, detach, insert_before, remove_entry
from ucomm.core.transport.endpoint cimport (
    abandon_post, fetch, finish_post, mark_absent, mark_broken, post_control)
from ucomm.core.transport.engine cimport (
    CANCELLED, DEVICE_FAILED, DONE, NO_MEMORY, PEER_DEVICE_FAILED, PEER_LEFT, PENDING, Activity,
    Engine, Peer, Transfer, complete, is_idle, is_pending, is_ready, note_event)
from ucomm.core.transport.mem_handles cimport handle_of
from ucomm.core.transport.protocol cimport (
    CHUNKS, CHUNKS_ON_DEVICE, CHUNKS_ON_HOST, CUDA_FAILED, DROPPED, ENQUEUED, NEVER_RECEIVED,
    NO_HANDOFF, NOTICE, OFFERED, RECEIVER_LEADS, SENDER_LEADS, Origin, StreamNotice, stream_context)
from ucomm.core.ucx.cuda_calls cimport ucx_cuda_failures

cdef enum:
    LANES = 3
    CHUNK_BYTES = 4194304
    MOST_UPLOADED = 67108864  # on a CUDA stream; that takes pinned memory for all of it
    LONGEST_NOTICE = 1024

cdef enum:  # how a receiving stream stands for memory
    HAS_ROOM
    WANTS_ROOM
    ROOM_IS_COMING

cdef enum:  # how a stream stands for being delegated
    UNDECIDED
    DELEGATE_WHEN_READY
    WANTS_DELEGATE
    DELEGATED
    NOT_DELEGATED

cdef struct Lane:  # carries every LANES-th chunk
    Transfer transfer
    Part chunk
    Block* block
    char* bounce  # host memory, where no block can be had
    bint in_place  # the chunk is a stretch of the part itself

cdef struct Stream:
    Activity activity
    Delegation delegation  # see ``stream_of``
    int stage
    Listener listener
    Engine* engine
    Peer* peer
    Transfer* whole
    int64_t number
    bint sending
    int64_t chunk_bytes  # 0 until the terms are settled
    bint on_device  # the chunks are
    int64_t earlier_failures  # of UCX's CUDA calls
    bint peer_has_failed
    Descriptor offer
    bint from_device
    int room
    void* rendezvous
    int64_t outcome  # of a failure
    int64_t chunks  # cut short by a failure
    int64_t started  # each of these three counts chunks, and follows the one before
    int64_t passed
    int64_t retired
    Lane lanes[LANES]


cdef Stream* open_stream(
        Transfer* whole, int64_t number, bint (*advance)(Activity*) noexcept nogil) noexcept nogil:
    cdef Stream* stream = <Stream*>calloc(1, sizeof(Stream))
    if stream == NULL:
        whole.peer.broken = True  # or the peer would wait for ever
        mark_absent(whole.peer, NO_MEMORY)
        return NULL
    stream.engine = whole.peer.engine
    stream.peer = whole.peer
    stream.whole = stream.delegation.transfer = whole
    stream.number = number
    stream.sending = stream.delegation.sending = advance == advance_sending
    stream.activity.advance = advance
    insert_before(&stream.engine.activities, &stream.activity.link)
    stream.engine.streams += 1
    return stream


cdef void close_stream(Stream* stream) noexcept nogil:
    cdef Lane* lane
    cdef int index
    for index in range(LANES):
        lane = &stream.lanes[index]
        deallocate(lane.bounce)
        if lane.block != NULL:
            lane.block.residence.backend.give_back(lane.block)
    if stream.listener.entry.link.next != NULL:
        remove_entry(&stream.engine.listeners, &stream.listener.entry)
    detach(&stream.activity.link)
    stream.engine.streams -= 1
    free(stream.delegation.data)
    free(stream)


cdef void finish_stream(Stream* stream) noexcept nogil:
    cdef Engine* engine = stream.engine
    cdef Transfer* whole = stream.whole
    cdef int64_t outcome = stream.outcome
    cdef bint sending = stream.sending
    close_stream(stream)
    if sending:
        whole.failure = whole.failure or outcome
        finish_post(engine, whole)
    else:
        complete(engine, &whole.operation, outcome or DONE)


cdef inline void note_failure(Stream* stream, int64_t outcome) noexcept nogil:
    if stream.outcome == PENDING:
        stream.outcome = outcome


cdef inline Lane* lane_of(Stream* stream, int64_t chunk) noexcept nogil:
    return &stream.lanes[chunk % LANES]


cdef inline void settle_terms(Stream* stream, int64_t chunk_bytes, bint on_device) noexcept nogil:
    stream.chunk_bytes = chunk_bytes
    stream.on_device = on_device
    stream.earlier_failures = ucx_cuda_failures
    stream.chunks = (stream.whole.part.descriptor.nbytes + chunk_bytes - 1) // chunk_bytes


cdef void listen(Stream* stream) noexcept nogil:
    if stream.listener.entry.link.next != NULL:
        return
    stream.listener.entry.key = Key(
        stream_context(stream.peer.slot, stream.number, stream.sending), 0, 0)
    stream.listener.entry.owner = stream
    stream.listener.notify = on_notice
    add_entry(&stream.engine.listeners, &stream.listener.entry)


cdef void tell(
        Stream* stream, int kind, int64_t value, const void* data=NULL,
        size_t length=0) noexcept nogil:
    cdef StreamNotice[LONGEST_NOTICE >> 4] notice
    notice[0] = StreamNotice(kind, value)
    if length:
        memcpy(&notice[1], data, length)
    post_control(
        stream.peer, NOTICE,
        stream_context(stream.peer.our_slot, stream.number, not stream.sending), notice,
        sizeof(StreamNotice) + length)


cdef void on_notice(void* owner, Peer* _sender, const char* data, size_t length) noexcept nogil:
    cdef Stream* stream = <Stream*>owner
    cdef StreamNotice notice
    if length < sizeof(notice):
        return
    memcpy(&notice, data, sizeof(notice))
    data += sizeof(notice)
    length -= sizeof(notice)
    if notice.kind == CUDA_FAILED:
        stream.peer_has_failed = True
        pass_on(stream, CUDA_FAILED, 0, NULL, 0)
    elif notice.kind in (NO_HANDOFF, OFFERED, ENQUEUED):
        pass_on(stream, notice.kind, notice.value, data, length)
    elif not stream.sending or stream.chunk_bytes:
        return
    elif notice.kind in (RECEIVER_LEADS, SENDER_LEADS):
        if stream.stage == UNDECIDED and length == sizeof(Origin):
            memcpy(&stream.delegation.other, data, length)
            if plan_handoff(stream, notice.kind == SENDER_LEADS):
                stream.stage = DELEGATE_WHEN_READY
            else:
                decline(stream)
    elif notice.kind == DROPPED:
        stream.outcome = stream.outcome or DONE
    elif notice.kind == NEVER_RECEIVED or notice.value <= 0:
        note_failure(stream, PEER_LEFT)
    else:
        settle_terms(
            stream, min(notice.value, <int64_t>CHUNK_BYTES), notice.kind == CHUNKS_ON_DEVICE)
        pass_on(stream, NO_HANDOFF, 0, NULL, 0)


cdef Block* block_around(const Part* part) noexcept nogil:
    """The block of the pool that a part lies in, or NULL."""
    return <Block*>part.residence if part.residence != NULL and part.residence.pooled else NULL


cdef inline bint is_stalled(const Stream* stream) noexcept nogil:
    """Whether a CUDA call has failed within UCX, which tells the other end nothing of that."""
    return stream.peer_has_failed or (
        stream.on_device and stream.earlier_failures != ucx_cuda_failures)


cdef void cut_short(Stream* stream) noexcept nogil:
    """Give up the chunks of a stalled stream."""
    cdef Lane* lane
    cdef int64_t chunk
    if not stream.peer_has_failed:
        tell(stream, CUDA_FAILED, 0)
    note_failure(stream, PEER_DEVICE_FAILED if stream.peer_has_failed else DEVICE_FAILED)
    stream.peer_has_failed = stream.on_device = False
    if stream.sending:
        stream.started = stream.passed
    for chunk in range(stream.retired, stream.started):
        lane = lane_of(stream, chunk)
        if not withdraw_receive(stream.engine, &lane.transfer, CANCELLED):
            abandon_post(&lane.transfer, stream.outcome)
    stream.chunks = stream.started


cdef Block* take_registered_block(Engine* engine, Residence* home, int64_t nbytes) noexcept nogil:
    cdef Block* block = home.backend.take_block(home, nbytes, False)
    if block != NULL and handle_of(engine, block) == NULL:
        home.backend.give_back(block)
        return NULL
    return block


cdef bint place_chunk(Stream* stream, Lane* lane, int64_t offset) noexcept nogil:
    """Find the memory that a chunk travels from or to. False when there is none."""
    cdef Part* part = stream.whole.part
    cdef int64_t nbytes = min(stream.chunk_bytes, part.descriptor.nbytes - offset)
    prepare_transfer(&lane.transfer, CHUNKS, stream.number, stream.peer, &lane.chunk)
    describe_bytes(&lane.chunk, part.data + offset, nbytes)
    cdef Block* around = block_around(part) if stream.on_device else NULL
    lane.in_place = is_plain_run(part) or (
        around != NULL and handle_of(stream.engine, around) != NULL)
    if lane.in_place:
        lane.chunk.residence = part.residence
    else:
        if lane.block == NULL and lane.bounce == NULL:
            if stream.on_device:
                lane.block = take_registered_block(stream.engine, part.residence, nbytes)
            if lane.block == NULL and part.residence != NULL:
                lane.block = part.residence.backend.take_block(part.residence, nbytes, True)
            if lane.block == NULL:
                lane.bounce = allocate(nbytes)
        lane.chunk.data = lane.bounce if lane.block == NULL else lane.block.memory
        if lane.block != NULL and not lane.block.pinned:
            lane.chunk.residence = &lane.block.residence
    lane.transfer.exposed = lane.chunk.residence != NULL
    return lane.chunk.data != NULL


cdef inline bint has_failed(const Stream* stream, const Lane* lane) noexcept nogil:
    return (stream.whole.part.residence != NULL and stream.whole.part.residence.failed) or (
        lane.block != NULL and lane.block.residence.failed)


# Delegating

cdef inline Stream* stream_of(Delegation* delegation) noexcept nogil:
    return <Stream*>(<Activity*>delegation - 1)


cdef inline Stream* as_stream(Link* link) noexcept nogil:
    """NULL for another kind of activity, or a message to this rank itself."""
    cdef Activity* activity = <Activity*>link
    if (activity.advance == advance_sending or activity.advance == advance_receiving
            or activity.advance == advance_uploading):
        return <Stream*>link
    return NULL


cdef inline bint may_land(Engine* engine, const Transfer* transfer) noexcept nogil:
    return is_ready(engine, transfer.part) and is_ready(engine, transfer.gate)


cdef inline bint is_one_array(const Transfer* transfer) noexcept nogil:
    """Whether the events of one device array are all that the transfer has to wait for."""
    cdef const Residence* residence = transfer.part.residence
    return (residence != NULL and residence.piece_count == 0 and not residence.mixed
            and transfer.part.descriptor.form != AS_OBJECT
            and (transfer.gate == NULL or transfer.gate.residence == residence))


cdef bint plan_handoff(Stream* stream, bint leads) noexcept nogil:
    """False if the two ends do not suit one."""
    cdef Delegation* delegation = &stream.delegation
    cdef Origin own = origin_of(stream.whole)
    delegation.leads = leads
    delegation.shares_gpu = own.gpu == delegation.other.gpu
    delegation.shares_process = own.process == delegation.other.process
    return own.gpu and delegation.other.gpu and (
        delegation.shares_gpu or delegation.shares_process or own.ordered
        or delegation.other.ordered)


cdef void pass_on(
        Stream* stream, int kind, int64_t value, const char* data, size_t length) noexcept nogil:
    """Keep a notice for the delegate."""
    cdef Delegation* delegation = &stream.delegation
    free(delegation.data)
    delegation.data = NULL
    if length:
        delegation.data = <char*>malloc(length)
        if delegation.data == NULL:
            mark_broken(stream.peer, NO_MEMORY)
            return
        memcpy(delegation.data, data, length)
    delegation.news, delegation.value = kind, value


cdef void decline(Stream* stream) noexcept nogil:
    stream.stage = NOT_DELEGATED
    if stream.sending and not stream.chunk_bytes:
        tell(stream, NO_HANDOFF, 0)


cdef inline bint is_delegating(const Stream* stream) noexcept nogil:
    return UNDECIDED < stream.stage < NOT_DELEGATED


cdef bint advance_delegating(Stream* stream) noexcept nogil:
    cdef Engine* engine = stream.engine
    cdef Delegation* delegation = &stream.delegation
    cdef Errand* errand = <Errand*>engine.handoffs
    cdef bint is_alone = stream.peer.absence_handled and delegation.landed == NULL
    if stream.stage == DELEGATED:
        if delegation.waiter == NULL or not (delegation.news or is_alone):
            return False
        complete(engine, delegation.waiter, DONE)
        delegation.waiter = NULL
        return True
    if engine.parting or is_alone or delegation.news in (NO_HANDOFF, CUDA_FAILED):
        decline(stream)
        return True
    # A stream that waits for a flag may hold up the driver, so it waits long only if asked to.
    if stream.stage == DELEGATE_WHEN_READY and (
            ((stream.whole.ordered or delegation.other.ordered) and is_one_array(stream.whole))
            or may_land(engine, stream.whole)):
        stream.stage = WANTS_DELEGATE
    if stream.stage != WANTS_DELEGATE or errand.is_due:
        return False
    errand.is_due = True
    insert_before(&engine.finished, &errand.operation.link)
    return True


cdef Delegation* claim_delegation(Engine* engine) noexcept nogil:
    """One that wants a delegate, or NULL. ``end_delegation`` must follow."""
    cdef Link* link = engine.activities.next
    while link != &engine.activities and not engine.parting:
        if as_stream(link) != NULL and (<Stream*>link).stage == WANTS_DELEGATE:
            (<Stream*>link).stage = DELEGATED
            (<Errand*>engine.handoffs).claimed += 1
            return &(<Stream*>link).delegation
        link = link.next
    return NULL


cdef void tell_other_end(
        Delegation* delegation, int kind, int64_t value, const char* data,
        size_t length) noexcept nogil:
    if delegation.landed == NULL and stream_of(delegation).engine.worker != NULL:
        tell(stream_of(delegation), kind, value, data, length)


cdef void end_delegation(Delegation* delegation, int64_t outcome) noexcept nogil:
    """With PENDING, the stream moves the data itself after all."""
    cdef Stream* stream = stream_of(delegation)
    cdef Engine* engine = stream.engine
    (<Errand*>engine.handoffs).claimed -= 1
    note_event(engine)
    if stream.activity.link.next == NULL:
        return  # it was abandoned
    if outcome == PENDING:
        decline(stream)
        return
    if stream.sending and outcome == DONE:
        engine.device_bytes_sent += stream.whole.part.descriptor.nbytes
    elif outcome != DONE:
        note_failure(stream, outcome)
    finish_stream(stream)


cdef void abandon_delegations(Engine* engine) noexcept nogil:
    """Nothing will run their delegates any more."""
    cdef Link* link = engine.activities.next
    cdef Stream* stream
    while link != &engine.activities:
        stream = as_stream(link)
        link = link.next
        if stream != NULL and stream.stage == DELEGATED:
            detach(&stream.activity.link)
            mark_broken(stream.peer, CANCELLED)


# Sending

cdef void open_send_stream(Transfer* send, int64_t number, int flags) noexcept nogil:
    cdef Engine* engine = send.peer.engine
    cdef bint loops = send.peer == engine.own_peer
    cdef Stream* stream = open_stream(send, number, advance_looping if loops else advance_sending)
    send.posts += loops
    if stream == NULL:
        send.failure = NO_MEMORY
        finish_post(engine, send)
    elif loops:
        engine.waiting_loops += 1
    elif is_pushed(send.part.descriptor.nbytes, flags & FROM_DEVICE):
        settle_terms(stream, send.part.descriptor.nbytes, False)
    else:
        listen(stream)


cdef bint advance_looping(Activity* activity) noexcept nogil:
    cdef Stream* stream = <Stream*>activity
    cdef Engine* engine = stream.engine
    cdef Transfer* send = stream.whole
    cdef Link* link = engine.activities.next
    while (<Activity*>link).advance != advance_looping:
        link = link.next
    if link != &activity.link or not is_ready(engine, send.part):  # they go in order
        return False
    cdef Transfer* receive = own_receive(engine, send)
    if receive != NULL and not is_ready(engine, receive.gate):
        return False
    engine.waiting_loops -= 1
    close_stream(stream)
    send_to_self(engine, send)
    return True


cdef void pack_chunk(Stream* stream) noexcept nogil:
    cdef Lane* lane = lane_of(stream, stream.started)
    cdef Part* part = stream.whole.part
    cdef int64_t offset = stream.started * stream.chunk_bytes
    stream.started += 1
    if not place_chunk(stream, lane, offset):
        note_failure(stream, NO_MEMORY)
    elif lane.block != NULL:
        part.residence.backend.start_copy(
            lane.block, lane.chunk.data, part, offset, lane.chunk.descriptor.nbytes, True)
    elif not (lane.in_place
              or download_part(lane.chunk.data, part, offset, lane.chunk.descriptor.nbytes)):
        note_failure(stream, DEVICE_FAILED)


cdef void send_chunk(Stream* stream) noexcept nogil:
    cdef Lane* lane = lane_of(stream, stream.passed)
    stream.passed += 1
    if has_failed(stream, lane):
        note_failure(stream, DEVICE_FAILED)
    if stream.outcome != PENDING:
        stream.chunks = stream.started = stream.passed
        describe_bytes(&lane.chunk, NULL, 0)
        lane.transfer.exposed = False
    stream.engine.device_bytes_sent += lane.transfer.exposed * lane.chunk.descriptor.nbytes
    start_send(stream.engine, &lane.transfer)


cdef bint advance_sending(Activity* activity) noexcept nogil:
    cdef Stream* stream = <Stream*>activity
    cdef Engine* engine = stream.engine
    cdef Transfer* whole = stream.whole
    cdef int64_t before = stream.started + stream.passed + stream.retired
    cdef Lane* lane
    if is_delegating(stream):
        return advance_delegating(stream)
    if stream.chunk_bytes == 0:
        if stream.peer_has_failed:
            cut_short(stream)
        if stream.peer.absence_handled:
            note_failure(stream, stream.peer.absence)
        if stream.outcome == PENDING:
            return False
    elif is_stalled(stream):
        cut_short(stream)
    elif stream.started == 0 and not is_ready(engine, whole.part):
        return False
    while stream.started < min(stream.chunks, stream.retired + LANES):
        pack_chunk(stream)
    while stream.passed < stream.started and is_idle(engine, lane_of(stream, stream.passed).block):
        send_chunk(stream)
    while stream.retired < stream.passed:
        lane = lane_of(stream, stream.retired)
        if is_pending(&lane.transfer.operation):
            break
        if lane.transfer.operation.outcome != DONE:
            note_failure(stream, lane.transfer.operation.outcome)
        stream.retired += 1
    if stream.retired < stream.chunks or is_stalled(stream):
        return stream.started + stream.passed + stream.retired != before
    finish_stream(stream)
    return True


cdef void refuse_unwanted_streams(Engine* engine) noexcept nogil:
    """For a rank that will receive nothing more. Two such may be waiting for each other's terms."""
    cdef Link* link = engine.activities.next
    while link != &engine.activities:
        if (<Activity*>link).advance != advance_sending:
            return
        link = link.next
    if engine.streams:
        discard_unexpected(engine)


# Receiving

cdef inline bint is_uploaded_on_stream(
        const Transfer* receive, const Message* message) noexcept nogil:
    """Whether the message lands in host memory first, so that the receive waits for no device."""
    return (receive.ordered and not (message.stream and message.from_device)
            and (message.stream or receive.part.residence != NULL)
            and (receive.part.residence != NULL or not fits(receive.part, &message.descriptor))
            and message.descriptor.form != AS_OBJECT and message.descriptor.nbytes <= MOST_UPLOADED)


cdef void open_receive_stream(Transfer* receive, const void* matched) noexcept nogil:
    """Take over a receive that has matched a stream, or any message if it is into a device."""
    cdef const Message* message = <const Message*>matched
    cdef Engine* engine = message.peer.engine
    cdef bint on_stream = is_uploaded_on_stream(receive, message)
    cdef bint in_chunks = message.stream and not on_stream
    cdef Stream* stream = open_stream(
        receive, message.stream, advance_receiving if in_chunks else advance_uploading)
    cdef Lane* lane
    if stream == NULL:
        discard(engine, message)
        complete(engine, &receive.operation, NO_MEMORY)
        return
    stream.stage = UNDECIDED if on_stream or in_chunks else NOT_DELEGATED
    if message.stream:
        stream.offer = message.descriptor
        stream.from_device = message.from_device
        if message.from_device:
            stream.delegation.other = message.origin
        if (message.from_device or on_stream) and not fits(receive.part, &message.descriptor):
            stream.room = WANTS_ROOM
        elif not make_room(receive.part, &message.descriptor):
            note_failure(stream, NO_MEMORY)
    if in_chunks:
        return
    if message.rendezvous != NULL and not on_stream:
        stream.rendezvous = message.rendezvous
        return
    lane = &stream.lanes[0]
    lane.bounce = allocate(message.descriptor.nbytes)
    describe_bytes(&lane.chunk, lane.bounce, message.descriptor.nbytes)
    lane.chunk.takes = TAKES_BYTES
    prepare_transfer(&lane.transfer, CHUNKS, 0, message.peer, &lane.chunk)
    if lane.bounce == NULL:
        discard(engine, message)
        lane.transfer.operation.outcome = NO_MEMORY
    else:
        deliver(engine, &lane.transfer, message)


cdef bint ask_for_room(Stream* stream) noexcept nogil:
    """For a stream that has none yet. Returns whether anything happened."""
    cdef Engine* engine = stream.engine
    if stream.room == WANTS_ROOM and engine.parting:
        take_room(stream, NULL)
        return True
    if stream.room == WANTS_ROOM and engine.errand.link.next == NULL:
        insert_before(&engine.finished, &engine.errand.link)
        return True
    return False


cdef bint advance_uploading(Activity* activity) noexcept nogil:
    """A message in host memory waits until the receive's device is ready, or is delegated."""
    cdef Stream* stream = <Stream*>activity
    cdef Engine* engine = stream.engine
    cdef Transfer* whole = stream.whole
    cdef Lane* lane = &stream.lanes[0]
    cdef int64_t outcome = lane.transfer.operation.outcome
    if stream.room != HAS_ROOM:
        return ask_for_room(stream)
    if stream.rendezvous == NULL and outcome == PENDING:
        return False
    if stream.stage == UNDECIDED:
        stream.delegation.landed = lane.bounce
        stream.stage = WANTS_DELEGATE if outcome == DONE and is_one_array(whole) else NOT_DELEGATED
    if is_delegating(stream):
        return advance_delegating(stream)
    if not may_land(engine, whole):
        return False
    if stream.rendezvous != NULL:
        fetch(stream.peer, stream.rendezvous, whole)
        close_stream(stream)
        return True
    if outcome != DONE:
        note_failure(stream, outcome)
    elif stream.outcome == PENDING:
        write_part(whole.part, 0, lane.bounce, lane.chunk.descriptor.nbytes)
    finish_stream(stream)
    return True


cdef Transfer* next_without_room(Engine* engine, Descriptor* wanted) noexcept nogil:
    """A receive that needs a new device array. The caller must go on to ``provide_room``."""
    cdef Link* link = engine.activities.next
    while link != &engine.activities:
        if as_stream(link) != NULL and (<Stream*>link).room == WANTS_ROOM:
            (<Stream*>link).room = ROOM_IS_COMING
            wanted[0] = (<Stream*>link).offer
            return (<Stream*>link).whole
        link = link.next
    return NULL


cdef void take_room(Stream* stream, const Part* room) noexcept nogil:
    cdef Part* part = stream.whole.part
    stream.room = HAS_ROOM
    if room != NULL:
        take_over(part, room, &stream.offer)
    elif not make_room(part, &stream.offer):
        note_failure(stream, NO_MEMORY)


cdef void provide_room(Engine* engine, Transfer* receive, const Part* room) noexcept nogil:
    """With NULL, the data lands in host memory, so that it is not lost."""
    cdef Link* link = engine.activities.next
    while as_stream(link) == NULL or (<Stream*>link).whole != receive:
        link = link.next
    take_room(<Stream*>link, room)


cdef void consider_handoff(Stream* stream) noexcept nogil:
    """One rank leads whichever way the data goes, so that the GPU need not switch processes."""
    cdef const Residence* residence = stream.whole.part.residence
    cdef bint leads = stream.engine.own_peer.slot < stream.peer.slot
    cdef Origin own
    stream.stage = NOT_DELEGATED
    if (stream.from_device and stream.outcome == PENDING and not stream.engine.parting
            and residence != NULL and not residence.mixed and plan_handoff(stream, leads)):
        stream.stage = DELEGATE_WHEN_READY
        own = origin_of(stream.whole)
        listen(stream)
        tell(stream, RECEIVER_LEADS if leads else SENDER_LEADS, 0, &own, sizeof(own))


cdef void name_terms(Stream* stream) noexcept nogil:
    cdef Part* part = stream.whole.part
    cdef bint on_device = (
        stream.from_device and stream.peer.takes_device_memory and part.residence != NULL
        and not part.residence.mixed)
    if stream.outcome == PENDING:
        settle_terms(stream, min(part.descriptor.nbytes, CHUNK_BYTES), on_device)
    if not is_pushed(stream.offer.nbytes, stream.from_device):
        listen(stream)
        tell(stream, CHUNKS_ON_DEVICE if on_device else CHUNKS_ON_HOST, stream.chunk_bytes)


cdef void expect_chunk(Stream* stream) noexcept nogil:
    cdef Lane* lane = lane_of(stream, stream.started)
    if not place_chunk(stream, lane, stream.started * stream.chunk_bytes):
        stream.peer.broken = True  # nothing else would stop the sender
        mark_absent(stream.peer, NO_MEMORY)
        lane.transfer.operation.outcome = NO_MEMORY
    else:
        start_receive(stream.engine, &lane.transfer)
    stream.started += 1


cdef void unpack_chunk(Stream* stream) noexcept nogil:
    cdef Lane* lane = lane_of(stream, stream.passed)
    cdef Part* part = stream.whole.part
    cdef int64_t offset = stream.passed * stream.chunk_bytes
    cdef int64_t outcome = lane.transfer.operation.outcome
    cdef int64_t later
    stream.passed += 1
    if outcome != DONE or lane.chunk.owns_data:  # an empty chunk does not fit
        note_failure(stream, PEER_DEVICE_FAILED if outcome == DONE else outcome)
        release_part(&lane.chunk)
        stream.chunks = stream.started
        for later in range(stream.passed, stream.started):
            withdraw_receive(stream.engine, &lane_of(stream, later).transfer, CANCELLED)
    elif lane.block != NULL:
        part.residence.backend.start_copy(
            lane.block, lane.chunk.data, part, offset, lane.chunk.descriptor.nbytes, False)
    elif not lane.in_place:
        write_part(part, offset, lane.chunk.data, lane.chunk.descriptor.nbytes)


cdef bint advance_receiving(Activity* activity) noexcept nogil:
    cdef Stream* stream = <Stream*>activity
    cdef Engine* engine = stream.engine
    cdef Transfer* whole = stream.whole
    cdef int64_t before = stream.started + stream.passed + stream.retired
    if stream.room != HAS_ROOM:
        return ask_for_room(stream)
    if stream.stage == UNDECIDED:
        consider_handoff(stream)
    if is_delegating(stream):
        return advance_delegating(stream)
    if stream.chunk_bytes == 0:
        if not may_land(engine, whole):
            return False
        name_terms(stream)
    elif is_stalled(stream):
        cut_short(stream)
    while stream.started < min(stream.chunks, stream.retired + LANES):
        expect_chunk(stream)
    while stream.passed < stream.started and not is_pending(
            &lane_of(stream, stream.passed).transfer.operation):
        unpack_chunk(stream)
    while stream.retired < stream.passed and is_idle(engine, lane_of(stream, stream.retired).block):
        if has_failed(stream, lane_of(stream, stream.retired)):
            note_failure(stream, DEVICE_FAILED)
        stream.retired += 1
    if stream.retired < stream.chunks or is_stalled(stream):
        return stream.started + stream.passed + stream.retired != before
    finish_stream(stream)
    return True


cdef int install_streams(Engine* engine) except -1:
    from ucomm.core.worker.device_work import new_errand  # which needs this module

    engine.handoffs = <void*><size_t>new_errand(<size_t>engine)
    engine.open_send_stream = open_send_stream
    engine.open_receive_stream = open_receive_stream
    return 0
