"""Moves a message from or to device memory, in a pipeline of chunks.

The envelope is sent and matched like any other. The data follows in chunks, which are ordinary
messages, once the work that its owner had queued on the device has finished. Several chunks are
under way at once, so that packing, moving and unpacking overlap.

Small data is pushed through host memory. For the rest the receiver sends a clear-to-send, which
says how long a chunk may be, and whether it should stay in device memory. An empty chunk says that
the sender's device has failed. Chunks on a device lie in registered blocks of the pool.

Ranks that share a GPU, or a host if either call has a CUDA stream, need no chunks; see
``delegation``. Nor does a message to this rank itself. Callers hold the engine's lock.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc
from libc.string cimport memcpy

from ucomm.core.datatype.view cimport (
    AS_OBJECT, FROM_DEVICE, TAKES_BYTES, BufferView, Descriptor, MemInfo, ScratchBlock,
    alloc_recv_buffer, allocate, describe_bytes, download_view, fits, is_plain_run, release_view,
    take_over, unpack_view)
from ucomm.core.p2p.delegation cimport (
    advance_delegating, decline, is_delegating, is_one_array, keep_for_delegate, plan_handoff)
from ucomm.core.p2p.matching cimport (
    Message, cancel_receive, deliver, discard, discard_unexpected, is_pushed, origin_of,
    own_receive, prepare_transfer, send_to_self, start_receive, start_send)
from ucomm.core.p2p.pipeline_state cimport (
    BUFFER_IS_COMING, DELEGATE_WHEN_READY, HAS_BUFFER, NOT_DELEGATED, STAGES, UNDECIDED,
    WANTS_BUFFER, WANTS_DELEGATE, DelegateStarter, Pipeline, Stage, arrays_are_ready,
    close_pipeline, finish_pipeline, pipeline_at, record_failure, send_control)
from ucomm.core.sys.list cimport Key, ListNode, add_entry, insert_before, make_empty
from ucomm.core.transport.context_ids cimport CHUNKS, pipeline_context
from ucomm.core.transport.dispatch cimport abandon_rendezvous, fetch
from ucomm.core.transport.engine cimport (
    CANCELLED, DEVICE_FAILED, DONE, NO_MEMORY, PEER_DEVICE_FAILED, PEER_LEFT, PENDING, Engine, Peer,
    ProgressHook, Transfer, complete, is_idle, is_pending, is_ready)
from ucomm.core.transport.peer_state cimport finish_post, set_peer_state
from ucomm.core.transport.protocol cimport (
    CHUNKS_ON_DEVICE, CHUNKS_ON_HOST, CUDA_FAILED, DROPPED, ENQUEUED, NEVER_RECEIVED, NO_HANDOFF,
    OFFERED, RECEIVER_LEADS, SENDER_LEADS, Origin, PipelineControl)
from ucomm.core.transport.ucx_endpoint cimport handle_of
from ucomm.core.ucx.cuda_calls cimport ucx_cuda_failures

cdef enum:
    CHUNK_BYTES = 4194304
    MAX_UPLOADED_BYTES = 67108864  # on a CUDA stream; that takes pinned memory for all of it


cdef Pipeline* open_pipeline(
        Transfer* transfer, int64_t number,
        bint (*advance)(ProgressHook*) noexcept nogil) noexcept nogil:
    """Start a pipeline for a transfer. NULL when memory has run out, which fails the peer."""
    cdef Pipeline* pipeline = <Pipeline*>calloc(1, sizeof(Pipeline))
    if pipeline == NULL:
        transfer.peer.broken = True  # or the peer would wait for ever
        set_peer_state(transfer.peer, NO_MEMORY)
        return NULL
    pipeline.engine = transfer.peer.engine
    pipeline.peer = transfer.peer
    pipeline.transfer = pipeline.delegation.transfer = transfer
    pipeline.delegation.pipeline = pipeline
    pipeline.number = number
    pipeline.sending = pipeline.delegation.sending = advance == advance_sending
    pipeline.hook.advance = advance
    insert_before(&pipeline.engine.hooks, &pipeline.hook.link)
    insert_before(&pipeline.engine.pipelines, &pipeline.sibling)
    pipeline.engine.pipeline_count += 1
    return pipeline


cdef inline Stage* stage_of(Pipeline* pipeline, int64_t chunk) noexcept nogil:
    return &pipeline.stages[chunk % STAGES]


cdef inline void set_chunking(
        Pipeline* pipeline, int64_t chunk_bytes, bint on_device) noexcept nogil:
    """Fix the size and the memory of the chunks, as the clear-to-send names them."""
    pipeline.chunk_bytes = chunk_bytes
    pipeline.on_device = on_device
    pipeline.earlier_failures = ucx_cuda_failures
    pipeline.chunks = (pipeline.transfer.view.descriptor.nbytes + chunk_bytes - 1) // chunk_bytes


cdef void listen(Pipeline* pipeline) noexcept nogil:
    """Register the handler of the other end's control messages."""
    if pipeline.listener.entry.link.next != NULL:
        return
    pipeline.listener.entry.key = Key(
        pipeline_context(pipeline.peer.peer_index, pipeline.number, pipeline.sending), 0, 0)
    pipeline.listener.entry.owner = pipeline
    pipeline.listener.notify = on_control
    add_entry(&pipeline.engine.control_handlers, &pipeline.listener.entry)


cdef void on_control(void* owner, Peer* _sender, const char* data, size_t length) noexcept nogil:
    """Handle a control message from the other end."""
    cdef Pipeline* pipeline = <Pipeline*>owner
    cdef PipelineControl control_message
    if length < sizeof(control_message):
        return
    memcpy(&control_message, data, sizeof(control_message))
    data += sizeof(control_message)
    length -= sizeof(control_message)
    if control_message.kind == CUDA_FAILED:
        pipeline.peer_has_failed = True
        keep_for_delegate(pipeline, CUDA_FAILED, 0, NULL, 0)
    elif control_message.kind in (NO_HANDOFF, OFFERED, ENQUEUED):
        keep_for_delegate(pipeline, control_message.kind, control_message.value, data, length)
    elif not pipeline.sending or pipeline.chunk_bytes:
        return
    elif control_message.kind in (RECEIVER_LEADS, SENDER_LEADS):
        if pipeline.state == UNDECIDED and length == sizeof(Origin):
            memcpy(&pipeline.delegation.other, data, length)
            if plan_handoff(pipeline, control_message.kind == SENDER_LEADS):
                pipeline.state = DELEGATE_WHEN_READY
            else:
                decline(pipeline)
    elif control_message.kind == DROPPED:
        pipeline.outcome = pipeline.outcome or DONE
    elif control_message.kind == NEVER_RECEIVED or control_message.value <= 0:
        record_failure(pipeline, PEER_LEFT)
    else:
        set_chunking(pipeline, min(control_message.value, <int64_t>CHUNK_BYTES),
                     control_message.kind == CHUNKS_ON_DEVICE)
        keep_for_delegate(pipeline, NO_HANDOFF, 0, NULL, 0)


cdef ScratchBlock* block_around(const BufferView* view) noexcept nogil:
    """Return the block of the pool that a view lies in, or NULL."""
    return <ScratchBlock*>view.mem_info if view.mem_info != NULL and view.mem_info.pooled else NULL


cdef inline bint is_stalled(const Pipeline* pipeline) noexcept nogil:
    """Whether a CUDA call has failed within a transport, which tells the other end nothing."""
    cdef const Transfer* chunk
    cdef int index
    for index in range(STAGES if pipeline.on_device else 0):
        chunk = &pipeline.stages[index].transfer
        if chunk.failure == DEVICE_FAILED and is_pending(&chunk.operation):
            return True
    return pipeline.peer_has_failed or (
        pipeline.on_device and pipeline.earlier_failures != ucx_cuda_failures)


cdef void abandon_chunks(Pipeline* pipeline) noexcept nogil:
    """Abandon the chunks of a pipeline that a CUDA failure has stopped."""
    cdef Stage* stage
    cdef int64_t chunk
    if not pipeline.peer_has_failed:
        send_control(pipeline, CUDA_FAILED, 0)
    record_failure(pipeline, PEER_DEVICE_FAILED if pipeline.peer_has_failed else DEVICE_FAILED)
    pipeline.peer_has_failed = pipeline.on_device = False
    if pipeline.sending:
        pipeline.started = pipeline.passed
    for chunk in range(pipeline.retired, pipeline.started):
        stage = stage_of(pipeline, chunk)
        if not cancel_receive(pipeline.engine, &stage.transfer, CANCELLED):
            abandon_rendezvous(&stage.transfer, pipeline.outcome)
    pipeline.chunks = pipeline.started


cdef ScratchBlock* take_registered_block(Engine* engine, MemInfo* mem_info,
                                         int64_t nbytes) noexcept nogil:
    cdef ScratchBlock* block = mem_info.backend.take_block(mem_info, nbytes, False)
    if block != NULL and handle_of(engine, block) == NULL:
        mem_info.backend.give_back(block)
        return NULL
    return block


cdef bint place_chunk(Pipeline* pipeline, Stage* stage, int64_t offset) noexcept nogil:
    """Find the memory that a chunk travels from or to. False when there is none."""
    cdef BufferView* view = pipeline.transfer.view
    cdef int64_t nbytes = min(pipeline.chunk_bytes, view.descriptor.nbytes - offset)
    prepare_transfer(&stage.transfer, CHUNKS, pipeline.number, pipeline.peer, &stage.chunk)
    describe_bytes(&stage.chunk, view.data + offset, nbytes)
    cdef ScratchBlock* block = block_around(view) if pipeline.on_device else NULL
    stage.in_place = is_plain_run(view) or (
        block != NULL and handle_of(pipeline.engine, block) != NULL)
    if stage.in_place:
        stage.chunk.mem_info = view.mem_info
    else:
        if stage.block == NULL and stage.bounce == NULL:
            if pipeline.on_device:
                stage.block = take_registered_block(pipeline.engine, view.mem_info, nbytes)
            if stage.block == NULL and view.mem_info != NULL:
                stage.block = view.mem_info.backend.take_block(view.mem_info, nbytes, True)
            if stage.block == NULL:
                stage.bounce = allocate(nbytes)
        stage.chunk.data = stage.bounce if stage.block == NULL else stage.block.memory
        if stage.block != NULL and not stage.block.pinned:
            stage.chunk.mem_info = &stage.block.mem_info
    stage.transfer.exposed = stage.chunk.mem_info != NULL
    return stage.chunk.data != NULL


cdef inline bint has_failed(const Pipeline* pipeline, const Stage* stage) noexcept nogil:
    cdef const MemInfo* mem_info = pipeline.transfer.view.mem_info
    return (mem_info != NULL
            and mem_info.failed) or (stage.block != NULL and stage.block.mem_info.failed)


# Sending

cdef void open_send_pipeline(Transfer* send, int64_t number, int flags) noexcept nogil:
    cdef Engine* engine = send.peer.engine
    cdef bint is_self_send = send.peer == engine.own_peer
    cdef Pipeline* pipeline = open_pipeline(
        send, number, advance_self_send if is_self_send else advance_sending)
    send.posts += is_self_send
    if pipeline == NULL:
        send.failure = NO_MEMORY
        finish_post(engine, send)
    elif is_self_send:
        engine.waiting_loops += 1
    elif is_pushed(send.view.descriptor.nbytes, flags & FROM_DEVICE):
        set_chunking(pipeline, send.view.descriptor.nbytes, False)
    else:
        listen(pipeline)


cdef bint advance_self_send(ProgressHook* hook) noexcept nogil:
    """Copy a message to this rank itself, once both of its ends are ready."""
    cdef Pipeline* pipeline = <Pipeline*>hook
    cdef Engine* engine = pipeline.engine
    cdef Transfer* send = pipeline.transfer
    cdef ListNode* link = engine.hooks.next
    while (<ProgressHook*>link).advance != advance_self_send:
        link = link.next
    if link != &hook.link or not is_ready(engine, send.view):  # they go in order
        return False
    cdef Transfer* receive = own_receive(engine, send)
    if receive != NULL and not is_ready(engine, receive.stream_dependency):
        return False
    engine.waiting_loops -= 1
    close_pipeline(pipeline)
    send_to_self(engine, send)
    return True


cdef void pack_chunk(Pipeline* pipeline) noexcept nogil:
    cdef Stage* stage = stage_of(pipeline, pipeline.started)
    cdef BufferView* view = pipeline.transfer.view
    cdef int64_t offset = pipeline.started * pipeline.chunk_bytes
    pipeline.started += 1
    if not place_chunk(pipeline, stage, offset):
        record_failure(pipeline, NO_MEMORY)
    elif stage.block != NULL:
        view.mem_info.backend.start_copy(stage.block, stage.chunk.data, view, offset,
                                         stage.chunk.descriptor.nbytes, True)
    elif not (stage.in_place
              or download_view(stage.chunk.data, view, offset, stage.chunk.descriptor.nbytes)):
        record_failure(pipeline, DEVICE_FAILED)


cdef void send_chunk(Pipeline* pipeline) noexcept nogil:
    cdef Stage* stage = stage_of(pipeline, pipeline.passed)
    pipeline.passed += 1
    if has_failed(pipeline, stage):
        record_failure(pipeline, DEVICE_FAILED)
    if pipeline.outcome != PENDING:
        pipeline.chunks = pipeline.started = pipeline.passed
        describe_bytes(&stage.chunk, NULL, 0)
        stage.transfer.exposed = False
    pipeline.engine.device_bytes_sent += stage.transfer.exposed * stage.chunk.descriptor.nbytes
    start_send(pipeline.engine, &stage.transfer)


cdef bint advance_sending(ProgressHook* hook) noexcept nogil:
    """Pack, send and retire the chunks that are due. Returns whether anything happened."""
    cdef Pipeline* pipeline = <Pipeline*>hook
    cdef Engine* engine = pipeline.engine
    cdef Transfer* transfer = pipeline.transfer
    cdef int64_t before = pipeline.started + pipeline.passed + pipeline.retired
    cdef Stage* stage
    if is_delegating(pipeline):
        return advance_delegating(pipeline)
    if pipeline.chunk_bytes == 0:
        if pipeline.peer_has_failed:
            abandon_chunks(pipeline)
        if pipeline.peer.departure_handled:
            record_failure(pipeline, pipeline.peer.departure)
        if pipeline.outcome == PENDING:
            return False
    elif is_stalled(pipeline):
        abandon_chunks(pipeline)
    elif pipeline.started == 0 and not is_ready(engine, transfer.view):
        return False
    while pipeline.started < min(pipeline.chunks, pipeline.retired + STAGES):
        pack_chunk(pipeline)
    while pipeline.passed < pipeline.started and is_idle(
            engine, stage_of(pipeline, pipeline.passed).block):
        send_chunk(pipeline)
    while pipeline.retired < pipeline.passed:
        stage = stage_of(pipeline, pipeline.retired)
        if is_pending(&stage.transfer.operation):
            break
        if stage.transfer.operation.outcome != DONE:
            record_failure(pipeline, stage.transfer.operation.outcome)
        pipeline.retired += 1
    if pipeline.retired < pipeline.chunks or is_stalled(pipeline):
        return pipeline.started + pipeline.passed + pipeline.retired != before
    finish_pipeline(pipeline)
    return True


cdef void refuse_unwanted_pipelines(Engine* engine) noexcept nogil:
    """Discard the unexpected messages of a rank that will receive nothing more.

    Two such ranks may each be waiting for the other's clear-to-send.
    """
    cdef ListNode* link = engine.hooks.next
    while link != &engine.hooks:
        if (<ProgressHook*>link).advance != advance_sending:
            return
        link = link.next
    if engine.pipeline_count:
        discard_unexpected(engine)


# Receiving

cdef inline bint is_uploaded_on_stream(
        const Transfer* receive, const Message* message) noexcept nogil:
    """Whether the message is received in host memory, so that its receive waits for no device."""
    return (receive.ordered and not (message.stream and message.from_device)
            and (message.stream or receive.view.mem_info != NULL)
            and (receive.view.mem_info != NULL or not fits(receive.view, &message.descriptor))
            and message.descriptor.form != AS_OBJECT
            and message.descriptor.nbytes <= MAX_UPLOADED_BYTES)


cdef void open_receive_pipeline(Transfer* receive, const void* matched) noexcept nogil:
    """Take over a receive that has matched a device message, or whose buffer is on a device."""
    cdef const Message* message = <const Message*>matched
    cdef Engine* engine = message.peer.engine
    cdef bint on_stream = is_uploaded_on_stream(receive, message)
    cdef bint in_chunks = message.stream and not on_stream
    cdef Pipeline* pipeline = open_pipeline(
        receive, message.stream, advance_receiving if in_chunks else advance_uploading)
    cdef Stage* stage
    if pipeline == NULL:
        discard(engine, message)
        complete(engine, &receive.operation, NO_MEMORY)
        return
    pipeline.state = UNDECIDED if on_stream or in_chunks else NOT_DELEGATED
    if message.stream:
        pipeline.offer = message.descriptor
        pipeline.from_device = message.from_device
        if message.from_device:
            pipeline.delegation.other = message.origin
        if (message.from_device or on_stream) and not fits(receive.view, &message.descriptor):
            pipeline.buffer_state = WANTS_BUFFER
        elif not alloc_recv_buffer(receive.view, &message.descriptor):
            record_failure(pipeline, NO_MEMORY)
    if in_chunks:
        return
    if message.rendezvous != NULL and not on_stream:
        pipeline.rendezvous = message.rendezvous
        return
    stage = &pipeline.stages[0]
    stage.bounce = allocate(message.descriptor.nbytes)
    describe_bytes(&stage.chunk, stage.bounce, message.descriptor.nbytes)
    stage.chunk.takes = TAKES_BYTES
    prepare_transfer(&stage.transfer, CHUNKS, 0, message.peer, &stage.chunk)
    if stage.bounce == NULL:
        discard(engine, message)
        stage.transfer.operation.outcome = NO_MEMORY
    else:
        deliver(engine, &stage.transfer, message)


cdef bint ask_for_buffer(Pipeline* pipeline) noexcept nogil:
    """Have a thread with the GIL allocate the device array. Returns whether anything happened."""
    cdef Engine* engine = pipeline.engine
    if pipeline.buffer_state == WANTS_BUFFER and engine.finalizing:
        take_buffer(pipeline, NULL)
        return True
    if pipeline.buffer_state == WANTS_BUFFER and engine.gil_work.link.next == NULL:
        insert_before(&engine.finished, &engine.gil_work.link)
        return True
    return False


cdef bint advance_uploading(ProgressHook* hook) noexcept nogil:
    """Copy a message from host memory once the receive's device is ready, or delegate that."""
    cdef Pipeline* pipeline = <Pipeline*>hook
    cdef Engine* engine = pipeline.engine
    cdef Transfer* transfer = pipeline.transfer
    cdef Stage* stage = &pipeline.stages[0]
    cdef int64_t outcome = stage.transfer.operation.outcome
    if pipeline.buffer_state != HAS_BUFFER:
        return ask_for_buffer(pipeline)
    if pipeline.rendezvous == NULL and outcome == PENDING:
        return False
    if pipeline.state == UNDECIDED:
        pipeline.delegation.host_data = stage.bounce
        pipeline.state = (
            WANTS_DELEGATE if outcome == DONE and is_one_array(transfer) else NOT_DELEGATED)
    if is_delegating(pipeline):
        return advance_delegating(pipeline)
    if not arrays_are_ready(engine, transfer):
        return False
    if pipeline.rendezvous != NULL:
        fetch(pipeline.peer, pipeline.rendezvous, transfer)
        close_pipeline(pipeline)
        return True
    if outcome != DONE:
        record_failure(pipeline, outcome)
    elif pipeline.outcome == PENDING:
        unpack_view(transfer.view, 0, stage.bounce, stage.chunk.descriptor.nbytes)
    finish_pipeline(pipeline)
    return True


cdef Transfer* next_without_buffer(Engine* engine, Descriptor* wanted) noexcept nogil:
    """Return a receive that needs a new device array, or NULL. ``provide_buffer`` must follow."""
    cdef ListNode* link = engine.pipelines.next
    while link != &engine.pipelines:
        if pipeline_at(link).buffer_state == WANTS_BUFFER:
            pipeline_at(link).buffer_state = BUFFER_IS_COMING
            wanted[0] = pipeline_at(link).offer
            return pipeline_at(link).transfer
        link = link.next
    return NULL


cdef void take_buffer(Pipeline* pipeline, const BufferView* buffer) noexcept nogil:
    cdef BufferView* view = pipeline.transfer.view
    pipeline.buffer_state = HAS_BUFFER
    if buffer != NULL:
        take_over(view, buffer, &pipeline.offer)
    elif not alloc_recv_buffer(view, &pipeline.offer):
        record_failure(pipeline, NO_MEMORY)


cdef void provide_buffer(Engine* engine, Transfer* receive,
                         const BufferView* buffer) noexcept nogil:
    """Give a receive its new array. With NULL the data goes to host memory, and is not lost."""
    cdef ListNode* link = engine.pipelines.next
    while pipeline_at(link).transfer != receive:
        link = link.next
    take_buffer(pipeline_at(link), buffer)


cdef void consider_handoff(Pipeline* pipeline) noexcept nogil:
    """Propose a handoff, if both ends suit one.

    One rank leads whichever way the data goes, so that the GPU need not switch processes.
    """
    cdef const MemInfo* mem_info = pipeline.transfer.view.mem_info
    cdef bint leads = pipeline.engine.own_peer.peer_index < pipeline.peer.peer_index
    cdef Origin own
    pipeline.state = NOT_DELEGATED
    if (pipeline.from_device and pipeline.outcome == PENDING and not pipeline.engine.finalizing
            and mem_info != NULL and not mem_info.mixed and plan_handoff(pipeline, leads)):
        pipeline.state = DELEGATE_WHEN_READY
        own = origin_of(pipeline.transfer)
        listen(pipeline)
        send_control(pipeline, RECEIVER_LEADS if leads else SENDER_LEADS, 0, &own, sizeof(own))


cdef void send_clear_to_send(Pipeline* pipeline) noexcept nogil:
    """Tell the sender how to cut the data into chunks."""
    cdef BufferView* view = pipeline.transfer.view
    cdef bint on_device = (pipeline.from_device and pipeline.peer.takes_device_memory
                           and view.mem_info != NULL and not view.mem_info.mixed)
    if pipeline.outcome == PENDING:
        set_chunking(pipeline, min(view.descriptor.nbytes, CHUNK_BYTES), on_device)
    if not is_pushed(pipeline.offer.nbytes, pipeline.from_device):
        listen(pipeline)
        send_control(
            pipeline, CHUNKS_ON_DEVICE if on_device else CHUNKS_ON_HOST, pipeline.chunk_bytes)


cdef void expect_chunk(Pipeline* pipeline) noexcept nogil:
    cdef Stage* stage = stage_of(pipeline, pipeline.started)
    if not place_chunk(pipeline, stage, pipeline.started * pipeline.chunk_bytes):
        pipeline.peer.broken = True  # nothing else would stop the sender
        set_peer_state(pipeline.peer, NO_MEMORY)
        stage.transfer.operation.outcome = NO_MEMORY
    else:
        start_receive(pipeline.engine, &stage.transfer)
    pipeline.started += 1


cdef void unpack_chunk(Pipeline* pipeline) noexcept nogil:
    cdef Stage* stage = stage_of(pipeline, pipeline.passed)
    cdef BufferView* view = pipeline.transfer.view
    cdef int64_t offset = pipeline.passed * pipeline.chunk_bytes
    cdef int64_t outcome = stage.transfer.operation.outcome
    cdef int64_t later
    pipeline.passed += 1
    if outcome != DONE or stage.chunk.owns_data:  # an empty chunk does not fit
        record_failure(pipeline, PEER_DEVICE_FAILED if outcome == DONE else outcome)
        release_view(&stage.chunk)
        pipeline.chunks = pipeline.started
        for later in range(pipeline.passed, pipeline.started):
            cancel_receive(pipeline.engine, &stage_of(pipeline, later).transfer, CANCELLED)
    elif stage.block != NULL:
        view.mem_info.backend.start_copy(stage.block, stage.chunk.data, view, offset,
                                         stage.chunk.descriptor.nbytes, False)
    elif not stage.in_place:
        unpack_view(view, offset, stage.chunk.data, stage.chunk.descriptor.nbytes)


cdef bint advance_receiving(ProgressHook* hook) noexcept nogil:
    """Post, unpack and retire the chunks that are due. Returns whether anything happened."""
    cdef Pipeline* pipeline = <Pipeline*>hook
    cdef Engine* engine = pipeline.engine
    cdef Transfer* transfer = pipeline.transfer
    cdef int64_t before = pipeline.started + pipeline.passed + pipeline.retired
    if pipeline.buffer_state != HAS_BUFFER:
        return ask_for_buffer(pipeline)
    if pipeline.state == UNDECIDED:
        consider_handoff(pipeline)
    if is_delegating(pipeline):
        return advance_delegating(pipeline)
    if pipeline.chunk_bytes == 0:
        if not arrays_are_ready(engine, transfer):
            return False
        send_clear_to_send(pipeline)
    elif is_stalled(pipeline):
        abandon_chunks(pipeline)
    while pipeline.started < min(pipeline.chunks, pipeline.retired + STAGES):
        expect_chunk(pipeline)
    while pipeline.passed < pipeline.started and not is_pending(
            &stage_of(pipeline, pipeline.passed).transfer.operation):
        unpack_chunk(pipeline)
    while pipeline.retired < pipeline.passed and is_idle(
            engine, stage_of(pipeline, pipeline.retired).block):
        if has_failed(pipeline, stage_of(pipeline, pipeline.retired)):
            record_failure(pipeline, DEVICE_FAILED)
        pipeline.retired += 1
    if pipeline.retired < pipeline.chunks or is_stalled(pipeline):
        return pipeline.started + pipeline.passed + pipeline.retired != before
    finish_pipeline(pipeline)
    return True


cdef int install_pipelines(Engine* engine) except -1:
    engine.handoffs = calloc(1, sizeof(DelegateStarter))  # like the engine, it is never freed
    if engine.handoffs == NULL:
        raise MemoryError()
    make_empty(&engine.pipelines)
    engine.open_send_pipeline = open_send_pipeline
    engine.open_receive_pipeline = open_receive_pipeline
    return 0
