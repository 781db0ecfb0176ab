"""Sends messages, matches them with receives, and delivers them.

Messages match on context, source and tag, in the order sent. Small data goes eagerly, with its
envelope, in fragments that UCX never splits, so that envelopes cannot overtake each other. Large
data, and any data once the sender's credit is used up, goes by rendezvous: it stays with the sender
until it is matched. Any number of sends may wait so. Device data follows its envelope in a
pipeline; see ``device_pipeline``. Callers hold the engine's lock.
"""

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcmp, memcpy

from ucomm.core.datatype.view cimport (
    AS_OBJECT, DESCRIPTOR_HEAD, FOLLOWS, FROM_DEVICE, TAKES_ANYTHING, TAKES_BYTES, Descriptor,
    alloc_recv_buffer, copy_data, copy_descriptor, descriptor_size, download_view, fits,
    has_device_data, pack_view, unpack_view)
from ucomm.core.p2p.discard cimport add_record, is_freed, remove_record, set_freed
from ucomm.core.sys.list cimport (
    Entry, Key, add_entry, find_entry, remove_entry, resize, visit_entries)
from ucomm.core.transport.context_ids cimport (
    AGREEMENT_CONTEXT, CHUNKS, COLLECTIVE_BIT, INTERNAL_BIT, pipeline_context)
from ucomm.core.transport.dispatch cimport fetch, post, post_control, release_rendezvous
from ucomm.core.transport.engine cimport (
    DEVICE_FAILED, DISAGREED, DOES_NOT_FIT, DONE, NO_MEMORY, PENDING, PROTOCOL_ERROR, Engine, Peer,
    Transfer, complete, defer_peer_work, signal_event)
from ucomm.core.transport.peer_state cimport finish_post, mark_broken, reject, sender_of
from ucomm.core.transport.protocol cimport (
    ANY_VALUE, CONTEXT_MESSAGE, CREDIT, DETACHED_HEADER, DROPPED, EAGER_LIMIT,
    ENVELOPE, FEW_WAITING_SENDS, FRAGMENT, MAX_EXTRA_HEADER, MAX_HEADER, NEVER_RECEIVED, Envelope,
    Origin, PipelineControl)
from ucomm.core.transport.ucx_endpoint cimport set_handler
from ucomm.core.ucx cimport ucp

cdef enum:
    PATTERNS = 4  # of receive that can match a message: each wildcard or not

cdef int64_t MAX_BYTES = 1 << 62  # so that sums of lengths cannot overflow


cdef inline Key pattern(const Key* key, int index) noexcept nogil:
    """Return one of the keys under which a receive can match a message: each wildcard or not."""
    return Key(
        key.context,
        <int64_t>ANY_VALUE if index & 1 else key.tag,
        <int64_t>ANY_VALUE if index & 2 else key.source)


cdef inline int pattern_count(const Key* key) noexcept nogil:
    return 1 if key.context & COLLECTIVE_BIT else PATTERNS  # collectives use no wildcards


cdef inline int pattern_of(const Key* receive) noexcept nogil:
    """Return the index for ``pattern`` that makes this key of a receive."""
    if receive.context & COLLECTIVE_BIT:
        return 0
    return (receive.tag == ANY_VALUE) + 2 * (receive.source == ANY_VALUE)


cdef inline bint is_eager_message(const Message* message) noexcept nogil:
    return message.rendezvous == NULL and not message.stream


cdef inline bint same_key(const Transfer* receive, const Message* message) noexcept nogil:
    return receive.extra_header_length == message.extra_header_length and (
        message.extra_header_length == 0
        or memcmp(receive.extra_header, message.extra_header, message.extra_header_length) == 0)


cdef inline bint key_matches(const Transfer* receive, const Message* message) noexcept nogil:
    """Whether the string keys are equal, if there are any. Two may share a hash."""
    return receive.entry.key.tag >= ANY_VALUE or same_key(receive, message)


# Posted receives

cdef inline void unpost(Engine* engine, Transfer* receive) noexcept nogil:
    remove_entry(&engine.receives, &receive.entry)
    engine.receives_by_pattern[pattern_of(&receive.entry.key)] -= 1


cdef inline Transfer* find_posted_receive(Engine* engine, const Message* message) noexcept nogil:
    """Return the oldest posted receive that matches the message, or NULL."""
    cdef Transfer* oldest = NULL
    cdef Entry* entry
    cdef Key key
    cdef int index
    cdef bint has_wildcards = engine.receives.count != <size_t>engine.receives_by_pattern[0]
    for index in range(pattern_count(&message.key) if has_wildcards else 1):
        if not engine.receives_by_pattern[index]:
            continue
        key = pattern(&message.key, index)
        entry = find_entry(&engine.receives, &key, NULL)
        while entry != NULL and not key_matches(<Transfer*>entry.owner, message):
            entry = find_entry(&engine.receives, &key, entry)
        if entry != NULL and (oldest == NULL or (<Transfer*>entry.owner).order < oldest.order):
            oldest = <Transfer*>entry.owner
    return oldest


cdef inline bint copy_matched_key(Transfer* receive, const Message* message) noexcept nogil:
    """Keep the string key that a wildcard has matched. False when memory has run out."""
    if receive.entry.key.tag == ANY_VALUE and message.key.tag < ANY_VALUE:
        receive.matched_extra_header = <char*>malloc(message.extra_header_length + 1)
        if receive.matched_extra_header == NULL:
            return False
        memcpy(receive.matched_extra_header, message.extra_header, message.extra_header_length)
        receive.extra_header = receive.matched_extra_header
        receive.extra_header_length = message.extra_header_length
    return True


cdef inline bint accept(Engine* engine, Transfer* receive, const Message* message) noexcept nogil:
    """Prepare a receive for the message's data, or else complete it with an error."""
    cdef int64_t error = PENDING
    receive.rank = message.rank
    if receive.collective:
        if not same_key(receive, message):
            error = DISAGREED
        elif (message.key.context == CHUNKS
              and message.descriptor.nbytes > receive.view.descriptor.nbytes):
            error = PROTOCOL_ERROR  # or a chunk could claim any amount of memory
    elif receive.is_probe:
        error = DOES_NOT_FIT
    elif not copy_matched_key(receive, message):
        error = NO_MEMORY
    elif not (fits(receive.view, &message.descriptor) or receive.view.takes == TAKES_ANYTHING
              or receive.view.takes == TAKES_BYTES or message.descriptor.form == AS_OBJECT):
        copy_descriptor(&receive.view.descriptor, &message.descriptor)
        error = DOES_NOT_FIT
    if error == PENDING and not (message.stream
                                 or alloc_recv_buffer(receive.view, &message.descriptor)):
        error = NO_MEMORY
    receive.peer = message.peer
    receive.entry.key.tag = message.key.tag
    if error != PENDING:
        complete(engine, &receive.operation, error)
    return error == PENDING


cdef inline Transfer* match_posted_receive(Engine* engine, const Message* message) noexcept nogil:
    """Take the receive that is to get the message, or NULL. Those that cannot take it end."""
    cdef Transfer* receive
    while True:
        receive = find_posted_receive(engine, message)
        if receive == NULL:
            return NULL
        unpost(engine, receive)
        if accept(engine, receive, message):
            return receive


cdef bint cancel_receive(Engine* engine, Transfer* transfer, int64_t outcome) noexcept nogil:
    """Cancel a receive if nothing has matched it yet, and return whether that was so."""
    if transfer.entry.link.next == NULL:
        return False
    unpost(engine, transfer)
    complete(engine, &transfer.operation, outcome)
    return True


cdef struct CancelFilter:
    Engine* engine
    Peer* peer
    int64_t outcome


cdef void cancel_if_from_peer(Entry* entry, void* argument) noexcept nogil:
    cdef CancelFilter* cancel = <CancelFilter*>argument
    if cancel.peer == NULL or (<Transfer*>entry.owner).peer == cancel.peer:
        cancel_receive(cancel.engine, <Transfer*>entry.owner, cancel.outcome)


cdef void end_receives(Engine* engine, Peer* peer, int64_t outcome) noexcept nogil:
    """End the unmatched receives from one peer, or with NULL all of them."""
    cdef CancelFilter cancel = CancelFilter(engine, peer, outcome)
    visit_entries(&engine.receives, cancel_if_from_peer, &cancel)


# Unexpected messages

cdef Message* queue_unexpected(Engine* engine, const Message* message) noexcept nogil:
    """Put a copy of the message in the unexpected queue, with memory for its data."""
    cdef int index
    cdef int entries = pattern_count(&message.key)
    cdef int64_t nbytes = message.descriptor.nbytes if is_eager_message(message) else 0
    cdef Message* queued = <Message*>malloc(
        sizeof(Message) + entries * sizeof(Entry) + nbytes + message.extra_header_length)
    if queued == NULL:
        return NULL
    queued[0] = message[0]
    queued.sender = NULL
    queued.entries = <Entry*>(queued + 1)
    queued.data = <char*>(queued.entries + entries)
    queued.extra_header = queued.data + nbytes
    if message.extra_header_length:
        memcpy(queued.data + nbytes, message.extra_header, message.extra_header_length)
    for index in range(entries):
        queued.entries[index].key = pattern(&message.key, index)
        queued.entries[index].owner = queued
        add_entry(&engine.unexpected, &queued.entries[index])
    signal_event(engine)
    return queued


cdef void remove_unexpected(Engine* engine, Message* message) noexcept nogil:
    cdef int index
    for index in range(pattern_count(&message.key)):
        remove_entry(&engine.unexpected, &message.entries[index])
    if message.peer.filling_message == message:
        message.peer.filling_message = NULL
    if message.sender != NULL:
        complete(engine, &message.sender.operation, DONE)
    free(message)


cdef void move_message(Engine* engine, Message* message, uint64_t context) noexcept nogil:
    """Move an unexpected message to another context, as a matched probe does."""
    cdef int index
    message.key.context = context
    for index in range(PATTERNS):
        remove_entry(&engine.unexpected, &message.entries[index])
        message.entries[index].key.context = context
        add_entry(&engine.unexpected, &message.entries[index])


cdef Message* find_message(Engine* engine, Transfer* receive) noexcept nogil:
    """Return the oldest unexpected message that the receive matches, or NULL."""
    cdef Entry* entry = find_entry(&engine.unexpected, &receive.entry.key, NULL)
    while entry != NULL and not key_matches(receive, <Message*>entry.owner):
        entry = find_entry(&engine.unexpected, &receive.entry.key, entry)
    return NULL if entry == NULL else <Message*>entry.owner


cdef inline void return_credit(const Message* message) noexcept nogil:
    """Count an eager message as consumed, and return its sender's credit once enough is due."""
    cdef Peer* peer = message.peer
    peer.credit_due += credit_used(message.descriptor.nbytes)
    if peer.credit_due < peer.full_credit // 4:
        return
    if not peer.is_connected:
        defer_peer_work(peer)
    else:  # at once, since a receive that finds its message makes no progress afterwards
        post_control(peer, CREDIT, peer.credit_due, NULL, 0)
        peer.credit_due = 0


cdef void refuse_pipeline(const Message* message, int kind) noexcept nogil:
    """Tell the sender of a device message that no clear-to-send will come, and why."""
    cdef PipelineControl control_message = PipelineControl(kind, 0)
    post_control(message.peer, CONTEXT_MESSAGE,
                 pipeline_context(message.peer.our_peer_index, message.stream, True),
                 &control_message, sizeof(control_message))


cdef void discard(Engine* engine, const Message* message) noexcept nogil:
    """Refuse a message because this rank cannot receive any more, which fails its send."""
    if message.rendezvous != NULL:
        release_rendezvous(message.peer, message.rendezvous, True)
    elif message.stream:
        refuse_pipeline(message, NEVER_RECEIVED)


cdef void drop_message(Engine* engine, Message* message) noexcept nogil:
    """Drop an unexpected message. Unlike after ``discard``, its send succeeds."""
    if message.rendezvous != NULL:
        message.peer.events_sent += 1
        release_rendezvous(message.peer, message.rendezvous, False)
    elif message.stream:
        refuse_pipeline(message, DROPPED)
    else:
        return_credit(message)
    remove_unexpected(engine, message)


cdef void discard_unexpected(Engine* engine) noexcept nogil:
    cdef size_t index
    cdef Message* message
    for index in range(engine.unexpected.width):
        while engine.unexpected.buckets[index].next != &engine.unexpected.buckets[index]:
            message = <Message*>(<Entry*>engine.unexpected.buckets[index].next).owner
            discard(engine, message)
            remove_unexpected(engine, message)


cdef void drop_half_received(Peer* peer) noexcept nogil:
    """Give up the message of a peer whose remaining fragments will never come."""
    if peer.filling_transfer != NULL:
        complete(peer.engine, &(<Transfer*>peer.filling_transfer).operation, peer.departure)
        peer.filling_transfer = NULL
    if peer.filling_message != NULL:
        remove_unexpected(peer.engine, <Message*>peer.filling_message)


# Freed communicators

cdef inline bint has_control_handler(Engine* engine, uint64_t context) noexcept nogil:
    cdef Key key = Key(context & ~COLLECTIVE_BIT, 0, 0)
    return find_entry(&engine.control_handlers, &key, NULL) != NULL


cdef inline bint is_closed(Engine* engine, uint64_t context) noexcept nogil:
    """Whether a context's communicator has been freed.

    An internal context is opened when first needed, so it counts only once its parent is freed.
    """
    if context & INTERNAL_BIT:
        context &= ~AGREEMENT_CONTEXT  # the offers of partitioned sends go with that context
    return is_freed(engine, context & ~INTERNAL_BIT) and not (
        context & INTERNAL_BIT and has_control_handler(engine, context))


cdef void drop_pushed_chunk(Engine* engine, const Message* message) noexcept nogil:
    """Drop the data of a small device message, which comes whether or not that is matched."""
    cdef Key key = Key(CHUNKS, message.stream, message.peer.peer_index)
    cdef Entry* entry
    if message.stream and is_pushed(message.descriptor.nbytes, message.from_device):
        entry = find_entry(&engine.unexpected, &key, NULL)
        if entry == NULL:
            add_record(engine, key, sizeof(Entry))
        else:
            drop_message(engine, <Message*>entry.owner)


cdef inline bint drop_on_arrival(Engine* engine, const Message* message) noexcept nogil:
    """Drop a message if nothing can ever receive it, and return whether that was so."""
    cdef Entry* record
    if message.key.context == CHUNKS:
        record = (
            find_entry(&engine.control_handlers, &message.key, NULL) if message.key.tag else NULL)
        if record == NULL:
            return False
        remove_record(record, engine)
    elif not is_closed(engine, message.key.context):
        return False
    if message.rendezvous != NULL:
        message.peer.events_sent += 1  # it is acknowledged when the handler returns
    elif message.stream and not message.peer.is_connected and not message.peer.broken:
        engine.keeps_unwanted = True
        return False
    elif message.stream:
        drop_pushed_chunk(engine, message)
        refuse_pipeline(message, DROPPED)
    else:
        return_credit(message)
    return True


cdef struct MessageSearch:
    uint64_t context
    Message* found  # linked through `sender`, which no collective's message has


cdef void collect_message(Entry* entry, void* argument) noexcept nogil:
    cdef MessageSearch* search = <MessageSearch*>argument
    if entry.key.context == search.context:
        (<Message*>entry.owner).sender = <Transfer*>search.found
        search.found = <Message*>entry.owner


cdef void drop_queued(Engine* engine, uint64_t context) noexcept nogil:
    """Drop a communicator's unexpected messages, and those of its collectives."""
    cdef Key anything = Key(context, ANY_VALUE, ANY_VALUE)
    cdef Entry* entry = find_entry(&engine.unexpected, &anything, NULL)
    cdef MessageSearch search = MessageSearch(context | COLLECTIVE_BIT, NULL)
    cdef size_t width = engine.unexpected.width
    cdef Message* message
    while entry != NULL:
        drop_pushed_chunk(engine, <Message*>entry.owner)
        drop_message(engine, <Message*>entry.owner)
        entry = find_entry(&engine.unexpected, &anything, NULL)
    while width > 16 * (engine.unexpected.count + 1):
        width //= 4
    if width < engine.unexpected.width:
        resize(&engine.unexpected, width)  # or an earlier flood would slow every search
    visit_entries(&engine.unexpected, collect_message, &search)
    while search.found != NULL:
        message = search.found
        search.found, message.sender = <Message*>message.sender, NULL
        drop_pushed_chunk(engine, message)
        drop_message(engine, message)


cdef void find_closed(Entry* entry, void* found) noexcept nogil:
    cdef uint64_t context = entry.key.context
    if context != CHUNKS and is_closed((<Message*>entry.owner).peer.engine, context):
        (<uint64_t*>found)[0] = context & ~COLLECTIVE_BIT


cdef void drop_closed(Engine* engine) noexcept nogil:
    """Drop the messages that were kept only because their sender could not yet be answered."""
    cdef uint64_t context
    engine.keeps_unwanted = False
    while True:
        context = CHUNKS
        visit_entries(&engine.unexpected, find_closed, &context)
        if context == CHUNKS:
            return
        drop_queued(engine, context)


cdef void open_context(Engine* engine, uint64_t context) noexcept nogil:
    """Keep a communicator's messages again, if an interrupted call has made it once before."""
    if not context & INTERNAL_BIT:
        set_freed(engine, context, False)


cdef void close_context(Engine* engine, uint64_t context) noexcept nogil:
    """Drop a communicator's messages, now and as they arrive. Remove its handler first."""
    if engine.worker == NULL or engine.leaving or engine.progress_thread_stopping:
        return  # the rank is ending, which discards them all and fails the sends that wait
    if context == AGREEMENT_CONTEXT or has_control_handler(engine, context):
        return  # another team has the context, or will have
    if not context & INTERNAL_BIT:
        set_freed(engine, context, True)
        drop_queued(engine, context)
    if is_closed(engine, context | INTERNAL_BIT):
        drop_queued(engine, context | INTERNAL_BIT)
        drop_queued(engine, context | INTERNAL_BIT | AGREEMENT_CONTEXT)


# Arrival

cdef void deliver(Engine* engine, Transfer* receive, const Message* message) noexcept nogil:
    """Move a matched message's data into the receive, or start doing so."""
    if message.stream or receive.stream_dependency != NULL or (receive.view.mem_info != NULL
                                                               and not receive.exposed):
        engine.open_receive_pipeline(receive, message)
        return
    if message.rendezvous != NULL:
        fetch(message.peer, message.rendezvous, receive)
        return
    unpack_view(receive.view, 0, message.data, message.arrived)
    return_credit(message)
    if message.arrived == message.descriptor.nbytes:
        complete(engine, &receive.operation, DONE)
    else:
        message.peer.filling_transfer = receive


cdef inline bint read_header(Message* message, const char* header, size_t length) noexcept nogil:
    """Parse an envelope, a descriptor and a key. False if their lengths break the protocol."""
    cdef Envelope envelope
    cdef size_t used = sizeof(envelope) + DESCRIPTOR_HEAD
    if length < used:
        return False
    memcpy(&envelope, header, sizeof(envelope))
    memcpy(&message.descriptor, header + sizeof(envelope), DESCRIPTOR_HEAD)
    used = sizeof(envelope) + descriptor_size(&message.descriptor)
    if message.descriptor.flags & FROM_DEVICE:
        if length < used + sizeof(Origin):
            return False
        length -= sizeof(Origin)
        memcpy(&message.origin, header + length, sizeof(Origin))
    if not used <= length <= used + MAX_EXTRA_HEADER:
        return False
    memcpy(&message.descriptor, header + sizeof(envelope), used - sizeof(envelope))  # unaligned
    message.key = Key(envelope.context, envelope.tag, envelope.peer_index)
    message.rank = envelope.rank
    message.extra_header = header + used
    message.extra_header_length = length - used
    return envelope.rank >= 0 and (envelope.tag != ANY_VALUE or envelope.context & COLLECTIVE_BIT)


cdef inline bint lengths_agree(const Message* message) noexcept nogil:
    cdef int64_t nbytes = message.descriptor.nbytes
    if message.descriptor.flags & FOLLOWS:
        return message.rendezvous == NULL and message.arrived == 0 and 0 < nbytes < MAX_BYTES
    if message.rendezvous != NULL:
        return message.arrived == nbytes
    return message.arrived <= nbytes <= EAGER_LIMIT


cdef ucp.ucs_status_t on_envelope(
        void* argument, const void* header, size_t header_length, void* data, size_t length,
        const ucp.ucp_am_recv_param_t* param) noexcept nogil:
    """Handle the start of a message: deliver it, drop it, or queue it as unexpected."""
    cdef Engine* engine = <Engine*>argument
    cdef Message message
    cdef Message* queued
    message.peer = sender_of(engine, header, header_length)
    if message.peer == NULL:
        return ucp.UCS_OK
    message.peer.events_received += 1
    message.data = <char*>data
    message.rendezvous = data if param.recv_attr & ucp.UCP_AM_RECV_ATTR_FLAG_RNDV else NULL
    message.arrived = length
    if message.peer.detached_header_length:
        header, header_length = message.peer.detached_header, message.peer.detached_header_length
        message.peer.detached_header_length = 0
    if message.peer.unfilled or not (
            read_header(&message, <const char*>header, header_length) and lengths_agree(&message)):
        reject(message.peer)
        return ucp.UCS_OK
    message.peer.filled = length
    message.stream = 0
    if message.descriptor.flags & FOLLOWS:
        message.peer.pipelines_received += 1
        message.stream = message.peer.pipelines_received
        message.from_device = message.descriptor.flags & FROM_DEVICE
        message.descriptor.flags &= ~(FOLLOWS | FROM_DEVICE)
    else:
        message.peer.unfilled = message.descriptor.nbytes - message.arrived

    cdef Transfer* receive = match_posted_receive(engine, &message)
    if receive != NULL:
        deliver(engine, receive, &message)
    elif drop_on_arrival(engine, &message):
        return ucp.UCS_OK
    else:
        queued = queue_unexpected(engine, &message)
        if queued == NULL:
            mark_broken(message.peer, NO_MEMORY)  # it must not look as if this was never sent
            return ucp.UCS_OK
        if is_eager_message(&message):
            memcpy(queued.data, data, length)
            if <int64_t>length < message.descriptor.nbytes:
                message.peer.filling_message = queued
    return ucp.UCS_OK if message.rendezvous == NULL else ucp.UCS_INPROGRESS


cdef ucp.ucs_status_t on_fragment(
        void* argument, const void* header, size_t header_length, void* data, size_t length,
        const ucp.ucp_am_recv_param_t* param) noexcept nogil:
    """Handle the next bytes of a peer's latest eager message."""
    cdef Engine* engine = <Engine*>argument
    cdef Peer* peer = sender_of(engine, header, header_length)
    if peer == NULL:
        return ucp.UCS_OK
    if length > <size_t>peer.unfilled or param.recv_attr & ucp.UCP_AM_RECV_ATTR_FLAG_RNDV:
        reject(peer)
        return ucp.UCS_OK
    cdef Transfer* receive = <Transfer*>peer.filling_transfer
    cdef Message* message = <Message*>peer.filling_message
    cdef int64_t offset = peer.filled
    peer.events_received += 1
    peer.filled += length
    peer.unfilled -= length
    if receive != NULL:
        unpack_view(receive.view, offset, <const char*>data, length)
        if peer.unfilled == 0:
            peer.filling_transfer = NULL
            complete(engine, &receive.operation, DONE)
    elif message != NULL:
        memcpy(message.data + offset, data, length)
        message.arrived = peer.filled
        if peer.unfilled == 0:
            peer.filling_message = NULL
    return ucp.UCS_OK


cdef int install_message_handlers(Engine* engine) except -1:
    set_handler(engine, ENVELOPE, on_envelope)
    return set_handler(engine, FRAGMENT, on_fragment)


# Starting transfers

cdef void start_receive(Engine* engine, Transfer* transfer) noexcept nogil:
    """Match a receive with an unexpected message, or else post it."""
    cdef Message* message = find_message(engine, transfer)
    cdef Peer* peer = transfer.peer
    if message != NULL:
        if accept(engine, transfer, message):
            deliver(engine, transfer, message)
            remove_unexpected(engine, message)
    elif peer != NULL and peer.departure_handled:
        complete(engine, &transfer.operation, peer.departure)
    else:
        engine.receives_posted += 1
        transfer.order = engine.receives_posted
        engine.receives_by_pattern[pattern_of(&transfer.entry.key)] += 1
        add_entry(&engine.receives, &transfer.entry)


cdef Transfer* own_receive(Engine* engine, const Transfer* send) noexcept nogil:
    """Return the receive that a send to this rank itself would match, or NULL."""
    cdef Message message
    message.key = send.entry.key
    message.extra_header = send.extra_header
    message.extra_header_length = send.extra_header_length
    return find_posted_receive(engine, &message)


cdef inline bint self_send_uses_device(Engine* engine, const Transfer* send) noexcept nogil:
    cdef Transfer* receive = own_receive(engine, send)
    return send.view.mem_info != NULL or (receive != NULL and receive.stream_dependency != NULL)


cdef void send_to_self(Engine* engine, Transfer* transfer) noexcept nogil:
    """Copy a message to this rank itself.

    Only a synchronous send waits for the receive, which may be this thread's next call.
    """
    cdef int64_t outcome = copy_to_self(engine, transfer)
    if outcome != PENDING:
        complete(engine, &transfer.operation, outcome)


cdef inline int64_t copy_to_self(Engine* engine, Transfer* transfer) noexcept nogil:
    cdef Message message
    message.key = transfer.entry.key
    message.peer = transfer.peer
    message.rank = transfer.rank
    message.descriptor = transfer.view.descriptor
    message.extra_header = transfer.extra_header
    message.extra_header_length = transfer.extra_header_length
    message.rendezvous = NULL
    message.stream = 0
    message.arrived = message.descriptor.nbytes
    cdef Transfer* receive = match_posted_receive(engine, &message)
    cdef int64_t outcome
    if receive != NULL:
        outcome = DONE if copy_data(receive.view, transfer.view) else DEVICE_FAILED
        complete(engine, &receive.operation, outcome)
        return outcome
    cdef Message* queued = queue_unexpected(engine, &message)
    if queued == NULL:
        return NO_MEMORY
    if transfer.view.mem_info == NULL:
        pack_view(queued.data, transfer.view, 0, message.descriptor.nbytes)
    elif not download_view(queued.data, transfer.view, 0, message.descriptor.nbytes):
        remove_unexpected(engine, queued)
        return DEVICE_FAILED
    if transfer.synchronous:
        queued.sender = transfer
    return PENDING if transfer.synchronous else DONE


cdef Origin origin_of(const Transfer* transfer) noexcept nogil:
    """Describe this end of a device message, so that both ends can plan a handoff."""
    cdef Origin origin = Origin(
        0, 0, transfer.ordered and transfer.view.descriptor.form != AS_OBJECT)
    if transfer.request != NULL and transfer.peer.shares_memory:
        locate_origin(&origin, transfer.view.mem_info)
    return origin


cdef inline size_t send_detached_header(
        Peer* peer, const char* header, size_t length) noexcept nogil:
    """Send a header ahead of its envelope. Returns the length that the envelope's own keeps."""
    post_control(peer, DETACHED_HEADER, 0, header, length)
    return sizeof(int32_t)


cdef inline size_t fit_header(Peer* peer, const char* header, size_t length) noexcept nogil:
    """Detach a header that exceeds UCX's limit, which its release builds would overrun."""
    if <int64_t>length <= peer.engine.fragment:
        return length
    return send_detached_header(peer, header, length)


cdef void send_device_envelope(
        Engine* engine, Transfer* transfer, char* header, size_t header_length) noexcept nogil:
    """Send a device message's envelope at once, so that it keeps its place in the order."""
    cdef int flags = FOLLOWS
    cdef Origin origin
    if engine.moves_device_memory and not transfer.view.mem_info.mixed and (
            transfer.view.descriptor.nbytes > EAGER_LIMIT or transfer.stays_on_device):
        flags |= FROM_DEVICE
        origin = origin_of(transfer)
        memcpy(header + header_length, &origin, sizeof(origin))
        header_length += sizeof(origin)
    (<Descriptor*>(header + sizeof(Envelope))).flags |= flags
    header_length = fit_header(transfer.peer, header, header_length)
    post(transfer.peer, ENVELOPE, header, header_length, transfer, 0, 0, False)
    transfer.peer.pipelines_sent += 1
    engine.open_send_pipeline(transfer, transfer.peer.pipelines_sent, flags)


cdef inline int64_t fragment_length(const Peer* peer, size_t header_length,
                                    int64_t left) noexcept nogil:
    """Return how many of the bytes that are left go in the next fragment.

    In a ring, fragments are of whole cache lines, and about equal. An answer of the same size then
    finds all of each bounce buffer in its sender's cache.
    """
    cdef int64_t capacity = max(0, peer.fragment - <int64_t>header_length)
    if left <= capacity or not peer.sends_by_ring:
        return min(left, capacity)
    return (left // (left // (capacity & -64) + 1) + 63) & -64


cdef void start_send(Engine* engine, Transfer* transfer) noexcept nogil:
    """Send a message: to this rank itself, through a pipeline, by rendezvous or eagerly."""
    cdef Peer* peer = transfer.peer
    cdef int64_t nbytes = transfer.view.descriptor.nbytes
    cdef Envelope[MAX_HEADER >> 4] storage  # aligned, and more than enough
    cdef char* header = <char*>storage
    cdef int32_t peer_index = peer.our_peer_index
    cdef int64_t offset, length
    if peer.departure != PENDING:
        complete(engine, &transfer.operation, peer.departure)
        return
    if transfer.entry.key.context != CHUNKS:
        peer.messages_sent += 1
        peer.bytes_sent += nbytes
    if peer == engine.own_peer:
        if engine.waiting_loops or self_send_uses_device(engine, transfer):
            engine.open_send_pipeline(transfer, 0, 0)
        else:
            send_to_self(engine, transfer)
        return

    storage[0] = Envelope(peer_index, transfer.rank, transfer.entry.key.context,
                          transfer.entry.key.tag)
    cdef size_t header_length = sizeof(Envelope) + copy_descriptor(
        header + sizeof(Envelope), &transfer.view.descriptor)
    if transfer.extra_header_length:
        memcpy(header + header_length, transfer.extra_header, transfer.extra_header_length)
        header_length += transfer.extra_header_length

    transfer.posts = 1  # so that it cannot complete between fragments
    if has_device_data(transfer.view) and not transfer.exposed:
        send_device_envelope(engine, transfer, header, header_length)  # which will finish it
        return
    header_length = fit_header(peer, header, header_length)
    if transfer.exposed or not is_eager(transfer):
        if (peer.waiting_sends >= FEW_WAITING_SENDS and header_length > sizeof(peer_index)
                and not peer.sends_by_ring):
            header_length = send_detached_header(peer, header, header_length)
        post(peer, ENVELOPE, header, header_length, transfer, 0, nbytes, True)
    else:
        peer.credit -= credit_used(nbytes)
        offset = fragment_length(peer, header_length, nbytes)
        post(peer, ENVELOPE, header, header_length, transfer, 0, offset, False)
        while offset < nbytes:
            length = fragment_length(peer, sizeof(peer_index), nbytes - offset)
            post(peer, FRAGMENT, <char*>&peer_index, sizeof(peer_index), transfer, offset, length,
                 False)
            offset += length
    finish_post(engine, transfer)
