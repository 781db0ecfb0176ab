"""The queue that runs a team's collectives in call order. Callers hold the engine's lock.

A collective that cannot finish *revokes* the queue: from its sequence number on, every collective
ends with the same error. Each rank passes the revocation on to its neighbours in a sparse graph. In
case those are busy or gone, a rank that waits long *probes* the ranks that it waits for, and they
tell it too.
"""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset

from ucomm.collectives.base.signature cimport (
    SETUP, Signature, agree, extend_history, hears_from_all, is_route_agreement, may_agree)
from ucomm.core.datatype.view cimport BufferView, alloc_recv_buffer, copy_data
from ucomm.core.p2p.connection cimport ControlHandler
from ucomm.core.p2p.matching cimport close_context, open_context
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.list cimport (
    Entry, Key, ListNode, add_entry, detach, find_entry, insert_before, is_empty, make_empty,
    remove_entry)
from ucomm.core.sys.system cimport compare_and_swap, load_acquire
from ucomm.core.transport.dispatch cimport post_control
from ucomm.core.transport.engine cimport (
    ABANDONED, DEVICE_FAILED, DISAGREED, DONE, NO_MEMORY, OUTCOMES, PEER_LEFT, PENDING, Engine,
    Peer, ProgressHook, complete, signal_event)
from ucomm.core.transport.peer_state cimport mark_broken, reject
from ucomm.core.transport.protocol cimport CONTEXT_MESSAGE


cdef struct SignatureProbe:  # a waiting peer's signature, for a collective that is not over here
    ListNode link
    int rank
    Signature signature


cdef struct Tombstone:  # answers for a revoked queue that is gone
    ControlHandler listener
    Revocation revocation


cdef enum:
    ROUNDS_UNTIL_IDLE = 256  # without a move
    IDLE_QUEUES_PER_ROUND = 16
    NEAR_RANKS = 4  # on either side, all of which are neighbours


cdef struct IdleQueues:  # one hook in place of those of the queues that have long stood still
    ProgressHook hook
    ListNode queues
    bint before_sleep  # so the next round must advance them all


cdef void open_queue(CollQueue* queue) noexcept nogil:
    open_context(queue.engine, queue.context)
    make_empty(&queue.tasks)
    make_empty(&queue.probes)
    queue.hook.advance = advance_queue
    queue.hook.announce_sleep = announce_sleep
    queue.listener.entry.key = Key(queue.context, 0, 0)
    queue.listener.entry.owner = queue
    queue.listener.notify = on_message
    add_entry(&queue.engine.control_handlers, &queue.listener.entry)
    open_box(queue)


cdef void close_queue(CollQueue* queue) noexcept nogil:
    remove_entry(&queue.engine.control_handlers, &queue.listener.entry)
    remove_entry(&queue.engine.control_handlers, &queue.route_mailbox.entry)
    close_context(queue.engine, queue.context)
    if queue.revocation.outcome != PENDING and queue.engine.worker != NULL:
        leave_tombstone(queue)
    if queue.hook.link.next != NULL:
        detach(&queue.hook.link)
    free_all(&queue.route_mailbox.waiting)
    free_all(&queue.probes)


cdef void free_all(ListNode* head) noexcept nogil:
    cdef ListNode* link
    while not is_empty(head):
        link = head.next
        detach(link)
        free(link)


cdef void announce_sleep(ProgressHook* hook) noexcept nogil:
    cdef CollQueue* queue = <CollQueue*>hook
    if queue.sleepers == NULL:
        return
    cdef int64_t* word = queue.sleepers + (queue.rank >> 6)
    cdef int64_t bits = load_acquire(word)
    while not compare_and_swap(word, bits, bits | <int64_t>(<uint64_t>1 << (queue.rank & 63))):
        bits = load_acquire(word)


# Running

cdef inline void begin(CollQueue* queue, Task* task) noexcept nogil:
    """Give the task at the head of the queue its sequence number, and record its signature."""
    queue.sequence += 1
    task.signature.sequence = queue.sequence
    task.signature.history = queue.history + task.refusals
    queue.history = extend_history(&task.signature)
    signature_at(queue, queue.sequence)[0] = task.signature
    if not is_empty(&queue.probes):
        answer_probes(queue)
    if not is_empty(&queue.route_mailbox.waiting):
        answer_route_messages(queue)
    if queue.route_mailbox.declines_unasked and not is_route_agreement(&task.signature) and (
            task.signature.root != -1 or not hears_from_all(task.signature.kind)):
        decline_around(&queue.route_mailbox)


cdef inline bint is_revoked(const CollQueue* queue) noexcept nogil:
    return queue.revocation.outcome != PENDING and queue.sequence >= queue.revocation.sequence


cdef inline void keep_advancing(CollQueue* queue, bint moved) noexcept nogil:
    """Put a queue with an unfinished task among the engine's hooks, or among the idle queues."""
    cdef ListNode* link = &queue.hook.link
    if moved or queue.engine.polls_device or link.next == NULL:
        if link.next != NULL and queue.idle_rounds >= ROUNDS_UNTIL_IDLE:
            detach(link)
        if link.next == NULL:
            insert_before(&queue.engine.hooks, link)
        queue.idle_rounds = 0
    else:
        queue.idle_rounds += 1
        if queue.idle_rounds == ROUNDS_UNTIL_IDLE:
            set_idle(queue)


cdef bint advance_queue(ProgressHook* hook) noexcept nogil:
    """Advance the first task, and those after it as each finishes. Returns whether any moved."""
    cdef CollQueue* queue = <CollQueue*>hook
    cdef Task* task
    cdef bint moved = False
    while not is_empty(&queue.tasks):
        task = <Task*>queue.tasks.next
        if task.advance == NULL:
            break
        if task.signature.sequence == 0:
            begin(queue, task)
        if not is_revoked(queue):
            moved |= task.advance(task)
        if not task.done:
            if is_revoked(queue) and task.halt != NULL:
                task.halt(task)  # which clears itself once nothing writes to the task's memory
            if not is_revoked(queue) or task.halt != NULL:
                queue.moves += moved
                keep_advancing(queue, moved)
                return moved
        detach(&task.place)
        complete(queue.engine, &task.operation, DONE if task.done else queue.revocation.outcome)
        moved = True
    if hook.link.next != NULL:
        detach(&hook.link)
    return moved


cdef void enqueue(Task* task, Task* before) noexcept nogil:
    """Add a task, last or ahead of the one that keeps its place, and start it if it is first."""
    cdef CollQueue* queue = task.queue
    if before != NULL:
        task.refusals, before.refusals = before.refusals, 0
    elif task.signature.kind != SETUP:
        task.refusals, queue.refusals = queue.refusals, 0
    insert_before(&queue.tasks if before == NULL else &before.place, &task.place)
    if queue.tasks.next == &task.place:
        advance_queue(&queue.hook)


cdef void release_place(Task* task) noexcept nogil:
    """Finish a task that only kept a place."""
    cdef CollQueue* queue = task.queue
    if task.place.next == &queue.tasks:  # no step has taken the refusals, if any are left
        queue.refusals += task.refusals
    else:
        (<Task*>task.place.next).refusals += task.refusals
    detach(&task.place)
    complete(queue.engine, &task.operation, DONE)
    advance_queue(&queue.hook)


cdef BufferView* own_source(ExchangeTask* exchange, const BufferView* target) noexcept nogil:
    """Return the outgoing block for an incoming one that this rank sends to itself."""
    cdef int source = target.position
    cdef int skipped = 0
    if exchange.by_occurrence:
        for source in range(exchange.sends):
            skipped += exchange.views[source].peer == exchange.task.queue.rank
            if skipped > target.position:
                break
    return &exchange.views[source]


cdef bint copy_own_blocks(ExchangeTask* exchange) noexcept nogil:
    """Deliver what this rank sends to itself. False if that failed the queue."""
    cdef CollQueue* queue = exchange.task.queue
    cdef BufferView* targets = exchange.views + exchange.sends
    cdef BufferView* target
    cdef BufferView* source
    cdef int index, rank = queue.rank
    for index in range(exchange.receives):
        target = targets + index
        if target.peer != rank:
            continue
        source = own_source(exchange, target)
        if not (target.owns_data or alloc_recv_buffer(target, &source.descriptor)):
            fail(queue, NO_MEMORY, queue.rank)
            return False
        if not copy_data(target, source):
            fail(queue, DEVICE_FAILED, queue.rank)
            return False
    return True


# Idle queues. A write to shared memory raises no event, so they are still polled, but only a few in
# each round. The round before a sleep polls them all, so none can be left able to move.

cdef void set_idle(CollQueue* queue) noexcept nogil:
    cdef ListNode* hooks = &queue.engine.hooks
    cdef ListNode* link = hooks.next
    while link != hooks and (<ProgressHook*>link).advance != advance_idle_queues:
        link = link.next
    cdef IdleQueues* idle = <IdleQueues*>link
    if link == hooks:
        idle = <IdleQueues*>calloc(1, sizeof(IdleQueues))
        if idle == NULL:
            queue.idle_rounds = 0
            return
        idle.hook.advance, idle.hook.announce_sleep = advance_idle_queues, announce_idle_sleep
        make_empty(&idle.queues)
        insert_before(hooks.next, &idle.hook.link)
    detach(&queue.hook.link)
    insert_before(&idle.queues, &queue.hook.link)


cdef void announce_idle_sleep(ProgressHook* hook) noexcept nogil:
    cdef IdleQueues* idle = <IdleQueues*>hook
    cdef ListNode* link = idle.queues.next
    while link != &idle.queues:
        announce_sleep(<ProgressHook*>link)
        link = link.next
    idle.before_sleep = True


cdef bint advance_idle_queues(ProgressHook* hook) noexcept nogil:
    cdef IdleQueues* idle = <IdleQueues*>hook
    cdef ListNode* last = idle.queues.previous
    cdef ListNode* link = &idle.queues
    cdef int count = 0
    cdef bint moved = False
    while link != last and (idle.before_sleep or count < IDLE_QUEUES_PER_ROUND):
        link = idle.queues.next
        detach(link)
        insert_before(&idle.queues, link)
        moved |= advance_queue(<ProgressHook*>link)
        count += 1
    idle.before_sleep = False
    if is_empty(&idle.queues):
        detach(&hook.link)
        free(idle)
    return moved


# Revoking

cdef void visit_neighbors(CollQueue* queue, Visitor visit, void* argument) noexcept nogil:
    """Visit the ranks 1, 2, 3, 4, 8, 16, ... away on either side, or the next that will do.

    ``visit`` returns whether a rank will. Each rank thus meets the nearest such rank on either
    side, so the graph stays connected however many have failed.
    """
    cdef int side, farthest, distance, stop
    for side in range(-1, 2, 2):
        farthest = (queue.size - (side < 0)) // 2
        distance = stop = 1
        while distance <= farthest:
            if distance == stop:
                stop = stop + 1 if stop < NEAR_RANKS else 2 * stop
            distance = stop if visit(
                queue, (queue.rank + side * distance + queue.size) % queue.size, argument
            ) else distance + 1


cdef bint tell(CollQueue* queue, int rank, void* revocation) noexcept nogil:
    """Send a revocation or a probe. Returns whether the rank is connected, and still there."""
    cdef Peer* peer = queue.peers[rank]
    cdef int64_t sent = peer.events_sent
    post_control(peer, CONTEXT_MESSAGE, queue.context, revocation, sizeof(Revocation))
    return peer.events_sent != sent and peer.departure == PENDING


cdef void revoke(CollQueue* queue, const Revocation* revocation) noexcept nogil:
    cdef ListNode* link = queue.probes.next
    if queue.revocation.outcome != PENDING and revocation.sequence >= queue.revocation.sequence:
        return
    queue.revocation = revocation[0]  # the earliest cause explains the most
    signal_event(queue.engine)
    visit_neighbors(queue, tell, &queue.revocation)
    while link != &queue.probes:
        tell(queue, (<SignatureProbe*>link).rank, &queue.revocation)
        link = link.next


cdef Revocation about_current(CollQueue* queue, int64_t outcome, int rank) noexcept nogil:
    cdef Revocation message
    memset(&message, 0, sizeof(message))
    message.outcome = outcome
    message.sequence = queue.sequence
    message.ranks[0] = rank
    message.signatures[0] = signature_at(queue, queue.sequence)[0]
    return message


cdef void fail(CollQueue* queue, int64_t outcome, int rank) noexcept nogil:
    """End the current collective, and all later ones, because of the given rank."""
    cdef Revocation revocation = about_current(queue, outcome, rank)
    revoke(queue, &revocation)


cdef void fail_from_next(CollQueue* queue, int64_t outcome, int rank) noexcept nogil:
    """As ``fail``, for the collectives that have not begun."""
    cdef Revocation revocation = about_current(queue, outcome, rank)
    revocation.sequence += 1
    revoke(queue, &revocation)


cdef void abandon(CollQueue* queue) noexcept nogil:
    """End whatever has not finished, because this rank has given up on it."""
    if running_task(queue) == NULL:
        fail_from_next(queue, ABANDONED, queue.rank)
    else:
        fail(queue, ABANDONED, queue.rank)
    advance_queue(&queue.hook)


cdef void revoke_for_failed_rank(CollQueue* queue) noexcept nogil:
    """If a rank has failed, end the collectives that have not begun."""
    cdef int rank
    for rank in range(queue.size):
        if queue.peers[rank].departure not in (PENDING, PEER_LEFT):
            fail_from_next(queue, queue.peers[rank].departure, rank)
            return


cdef void disagree(CollQueue* queue, int rank, const Signature* theirs) noexcept nogil:
    """Revoke the queue because a rank's signature differs from this rank's."""
    cdef Revocation revocation = about_current(queue, DISAGREED, queue.rank)
    cdef const Signature* ours = signature_at(queue, theirs.sequence)
    if ours.sequence == theirs.sequence:
        revocation.signatures[0] = ours[0]
        revocation.sequence = ours.sequence
    revocation.ranks[1] = rank
    revocation.signatures[1] = theirs[0]
    revoke(queue, &revocation)


# Ranks that disagree may all be waiting, so that no signature travels. So a rank that has waited
# long sends its signature as a probe, and the receivers compare it with their own.

cdef void probe_peers(
        CollQueue* queue,
        bint (*is_awaited)(const Task* task, int rank) noexcept nogil) noexcept nogil:
    """Probe the neighbours once, and the awaited ranks whenever those may have changed."""
    cdef Task* task = running_task(queue)
    cdef Revocation probe = about_current(queue, PENDING, queue.rank)
    cdef uint32_t progress = (queue.moves * queue.size + queue.awaited) << 1 | 1
    cdef int rank
    if task == NULL or task.probed_at == progress:
        return
    if not task.probed_at:
        visit_neighbors(queue, tell, &probe)
    task.probed_at = progress
    for rank in range(queue.size):
        if rank != queue.rank and is_awaited(task, rank):
            tell(queue, rank, &probe)


cdef void answer(CollQueue* queue, int rank, const Signature* theirs) noexcept nogil:
    cdef const Signature* ours = signature_at(queue, theirs.sequence)
    if ours.sequence == theirs.sequence and not may_agree(ours, theirs):
        disagree(queue, rank, theirs)


cdef void answer_probes(CollQueue* queue) noexcept nogil:
    cdef ListNode* link = queue.probes.next
    cdef SignatureProbe* probe
    while link != &queue.probes:
        probe = <SignatureProbe*>link
        link = link.next
        if probe.signature.sequence == queue.sequence:
            answer(queue, probe.rank, &probe.signature)
        elif probe.signature.sequence < queue.sequence:
            detach(&probe.link)
            free(probe)


cdef void keep_probe(CollQueue* queue, int rank, const Signature* theirs) noexcept nogil:
    """Keep a probe, once, to compare it in its turn and to tell its sender of a revocation."""
    cdef ListNode* link = queue.probes.next
    while link != &queue.probes:
        if (<SignatureProbe*>link).rank == rank and agree(
                &(<SignatureProbe*>link).signature, theirs):
            return
        link = link.next
    cdef SignatureProbe* probe = <SignatureProbe*>malloc(sizeof(SignatureProbe))
    if probe != NULL:
        probe.rank, probe.signature = rank, theirs[0]
        insert_before(&queue.probes, &probe.link)


cdef bint read_message(const CollQueue* queue, Revocation* message, const char* data,
                       size_t length) noexcept nogil:
    if length != sizeof(Revocation):
        return False
    memcpy(message, data, length)
    return (PENDING <= message.outcome < OUTCOMES and message.outcome != DONE
            and message.sequence >= 0
            and 0 <= message.ranks[0] < queue.size and 0 <= message.ranks[1] < queue.size)


cdef void on_message(void* owner, Peer* sender, const char* data, size_t length) noexcept nogil:
    cdef CollQueue* queue = <CollQueue*>owner
    cdef Revocation message
    if not read_message(queue, &message, data, length):
        reject(sender)
    elif message.outcome != PENDING:
        revoke(queue, &message)
    elif queue.revocation.outcome != PENDING:
        post_control(sender, CONTEXT_MESSAGE, queue.context, &queue.revocation, sizeof(message))
    else:
        if message.sequence >= queue.sequence:
            keep_probe(queue, message.ranks[0], &message.signatures[0])
        answer(queue, message.ranks[0], &message.signatures[0])


cdef void leave_tombstone(const CollQueue* queue) noexcept nogil:
    """Keep answering probes with the revocation, for ranks that had no queue or endpoint yet."""
    cdef Tombstone* tombstone = <Tombstone*>malloc(sizeof(Tombstone))
    if tombstone != NULL:
        tombstone.revocation = queue.revocation
        tombstone.listener.entry.key = queue.listener.entry.key
        tombstone.listener.entry.owner = tombstone
        tombstone.listener.notify = on_late_message
        add_entry(&queue.engine.control_handlers, &tombstone.listener.entry)


cdef void on_late_message(
        void* owner, Peer* sender, const char* data, size_t length) noexcept nogil:
    cdef Tombstone* tombstone = <Tombstone*>owner
    cdef Revocation message
    if length == sizeof(message):
        memcpy(&message, data, sizeof(message))
        if message.outcome == PENDING:
            post_control(sender, CONTEXT_MESSAGE, tombstone.listener.entry.key.context,
                         &tombstone.revocation, sizeof(message))


# The messages of the route agreement, which comes before a collective on GPUs.
#
# A rank with device arrays can use a GPU route only if all do, which ``cuda/route_agreement`` finds
# out along a tree. A rank with host arrays takes no part, and goes straight to its algorithm. The
# queue declines on its behalf, so that host collectives pay nothing.

cdef extern from "<stdint.h>":
    const uint64_t ROUTE_MESSAGES "UINT64_MAX"  # the context of their control messages

cdef enum:
    BOX_TAG = 1  # boxes are found among the listeners, whose own tag is 0

cdef struct Inbox:  # an engine's. A message may come before its communicator exists here.
    ProgressHook hook
    ControlHandler listener
    Engine* engine
    ListNode unsorted


cdef void on_route_message(void* owner, Peer* sender, const char* data,
                           size_t length) noexcept nogil:
    cdef Inbox* inbox = <Inbox*>owner
    if length < sizeof(RouteHeader):
        reject(sender)
        return
    cdef RouteMessage* route_message = <RouteMessage*>malloc(sizeof(RouteMessage) + length)
    if route_message == NULL:
        mark_broken(sender, NO_MEMORY)
        return
    route_message.sender, route_message.length = sender, length - sizeof(RouteHeader)
    memcpy(&route_message.header, data, sizeof(RouteHeader))
    memcpy(route_message + 1, data + sizeof(RouteHeader), route_message.length)
    insert_before(&inbox.unsorted, &route_message.link)
    signal_event(inbox.engine)
    if inbox.hook.link.next == NULL:  # by then, there is an endpoint to answer on
        insert_before(inbox.engine.hooks.next, &inbox.hook.link)


cdef bint sort_route_messages(ProgressHook* hook) noexcept nogil:
    cdef Inbox* inbox = <Inbox*>hook
    cdef ListNode* link = inbox.unsorted.next
    cdef RouteMessage* route_message
    cdef CollQueue* queue
    cdef Entry* box
    cdef Key key
    while link != &inbox.unsorted:
        route_message = <RouteMessage*>link
        link = link.next
        key = Key(route_message.header.context, BOX_TAG, 0)
        box = find_entry(&inbox.engine.control_handlers, &key, NULL)
        if box == NULL:
            continue
        detach(&route_message.link)
        queue = <CollQueue*>box.owner
        if 0 <= route_message.header.rank < queue.size and queue.peers[
                route_message.header.rank] == route_message.sender:
            insert_before(&queue.route_mailbox.waiting, &route_message.link)
            answer_route_messages(queue)
        else:
            reject(route_message.sender)
            free(route_message)
    if hook.link.next != NULL:
        detach(&hook.link)
    return True


cdef Inbox* inbox_of(Engine* engine) noexcept nogil:
    cdef Key key = Key(ROUTE_MESSAGES, 0, 0)
    cdef Entry* entry = find_entry(&engine.control_handlers, &key, NULL)
    if entry != NULL:
        return <Inbox*>entry.owner
    cdef Inbox* inbox = <Inbox*>calloc(1, sizeof(Inbox))  # which lasts, as the engine does
    if inbox != NULL:
        inbox.engine = engine
        inbox.hook.advance = sort_route_messages
        make_empty(&inbox.unsorted)
        inbox.listener.entry.key, inbox.listener.entry.owner = key, inbox
        inbox.listener.notify = on_route_message
        add_entry(&engine.control_handlers, &inbox.listener.entry)
    return inbox


cdef void open_box(CollQueue* queue) noexcept nogil:
    """Start taking a communicator's messages."""
    cdef RouteMailbox* box = &queue.route_mailbox
    cdef Inbox* inbox = inbox_of(queue.engine)
    make_empty(&box.waiting)
    box.entry.key, box.entry.owner = Key(queue.context, BOX_TAG, 0), queue
    add_entry(&queue.engine.control_handlers, &box.entry)
    if inbox != NULL and not is_empty(&inbox.unsorted) and inbox.hook.link.next == NULL:
        sort_route_messages(&inbox.hook)


cdef bint send_route_message(RouteMailbox* box, int rank, int kind, const char* data,
                             size_t length) noexcept nogil:
    """Send a message about the current collective. False when memory has run out."""
    cdef CollQueue* queue = <CollQueue*>box.entry.owner
    cdef RouteHeader* header = <RouteHeader*>malloc(sizeof(RouteHeader) + length)
    if header == NULL:
        return False
    header[0] = RouteHeader(queue.context, queue.sequence, kind, queue.rank)
    if length:
        memcpy(header + 1, data, length)
    post_control(queue.peers[rank], CONTEXT_MESSAGE, ROUTE_MESSAGES, header,
                 sizeof(RouteHeader) + length)
    free(header)
    return True


cdef void decline(CollQueue* queue, int rank, int64_t sequence) noexcept nogil:
    cdef RouteHeader header = RouteHeader(queue.context, sequence, DECLINE, queue.rank)
    post_control(queue.peers[rank], CONTEXT_MESSAGE, ROUTE_MESSAGES, &header, sizeof(RouteHeader))


cdef void decline_around(RouteMailbox* box) noexcept nogil:
    """Tell this rank's neighbours in the tree that the current collective stays off the GPUs."""
    cdef CollQueue* queue = <CollQueue*>box.entry.owner
    cdef int index
    if queue.rank:
        decline(queue, parent_of(queue.rank), queue.sequence)
    for index in range(child_count(queue.rank, queue.size)):
        decline(queue, first_child(queue.rank) + index, queue.sequence)


cdef void answer_route_messages(CollQueue* queue) noexcept nogil:
    """Decline the messages about collectives that have begun here without a route agreement."""
    cdef bint is_voting = is_route_agreement(signature_at(queue, queue.sequence))
    cdef ListNode* link = queue.route_mailbox.waiting.next
    cdef RouteMessage* route_message
    while link != &queue.route_mailbox.waiting:
        route_message = <RouteMessage*>link
        link = link.next
        if route_message.header.sequence <= queue.sequence - is_voting:
            if route_message.header.kind != DECLINE:
                decline(queue, route_message.header.rank, route_message.header.sequence)
            detach(&route_message.link)
            free(route_message)
