"""The agreement on whether a collective runs on the GPUs, which also compares the signatures.

It is a reduction to rank 0 along a tree, followed by a broadcast. Each rank contributes a summary,
which is combined on the way, and a message, which is gathered. On rank 0 the request finishes
between the two halves, so that it can act on the messages before it broadcasts the result.

An agreement takes its call's sequence number. A rank with host arrays does not take part, and
*declines* instead (see ``base.route_messages``). The others then give the number back, and join the
host's algorithm, which that rank is already running.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ucomm.collectives.base.queue cimport (
    DECISION, DECLINE, QUERY, RADIX, ROUTE_CHOICE, CollQueue, RouteMailbox, RouteMessage, Task,
    child_count, decline_around, disagree, fail, first_child, parent_of, send_route_message)
from ucomm.collectives.base.signature cimport ROUTE_AGREEMENT, agree, set_algorithm
from ucomm.collectives.shm.protocol cimport ShmTeam, conclude
from ucomm.collectives.shm.segment cimport has_reached
from ucomm.collectives.tasks.request cimport Collective, bind
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.sys.list cimport ListNode, detach, insert_before, is_empty, make_empty
from ucomm.core.sys.system cimport load_acquire, store_release
from ucomm.core.transport.engine cimport (
    NO_MEMORY, PEER_LEFT, PROTOCOL_ERROR, Peer, lock, unlock_after_change)
from ucomm.core.worker.request cimport failure


# Precedes each rank's message on the way up the tree.
cdef struct MessageHeader:
    int32_t rank
    int32_t length


cdef inline char* data_of(const RouteMessage* route_message) noexcept nogil:
    return <char*>(route_message + 1)


cdef inline bint is_expected(const AgreementTask* task, int rank) noexcept nogil:
    """Whether this rank still expects a message from that neighbour in the tree."""
    cdef int child = rank - first_child(task.task.queue.rank)
    return rank == parent_of(task.task.queue.rank) or (
        0 <= child < RADIX and task.pending_children >> child & 1)


cdef inline int64_t last_agreement(CollQueue* queue, int rank) noexcept nogil:
    """Return the sequence number of the last agreement that a rank on this host has entered."""
    return load_acquire(&(<ShmTeam*>queue.segments).of[rank].offered.value)


cdef bint awaits(const Task* base, int rank) noexcept nogil:
    """Whether the task is waiting for that rank, for deadlock reports."""
    cdef const AgreementTask* task = <const AgreementTask*>base
    if base.queue.segments != NULL:
        return last_agreement(base.queue, rank) < base.signature.sequence and (
            not has_reached(base.queue, rank, base))
    return is_expected(task, rank) and (task.has_reported or rank > base.queue.rank)


cdef void combine_report(AgreementTask* task, RouteMessage* route_message) noexcept nogil:
    """Check a child's signature, and combine its summary with ours."""
    cdef CollQueue* queue = task.task.queue
    cdef const RouteSummary* theirs = <const RouteSummary*>data_of(route_message)
    insert_before(&task.reports, &route_message.link)
    if not agree(&theirs.signature, &task.task.signature):
        disagree(queue, route_message.header.rank, &theirs.signature)
        return
    task.summary.checksum += theirs.checksum
    task.summary.rounds = max(task.summary.rounds, theirs.rounds)
    task.summary.flags |= theirs.flags
    task.pending_children &= ~(1u << (route_message.header.rank - first_child(queue.rank)))


cdef bint read_messages(AgreementTask* task) noexcept nogil:
    """Handle the messages that have arrived for this agreement. Returns whether there were any."""
    cdef CollQueue* queue = task.task.queue
    cdef ListNode* link = queue.route_mailbox.waiting.next
    cdef RouteMessage* route_message
    cdef bint moved = False
    cdef bint is_from_parent
    while link != &queue.route_mailbox.waiting:
        route_message = <RouteMessage*>link
        link = link.next
        if route_message.header.sequence != task.task.signature.sequence:
            continue
        moved = True
        detach(&route_message.link)
        is_from_parent = route_message.header.rank == parent_of(queue.rank)
        if route_message.length >= sizeof(RouteSummary) and is_expected(task,
                                                                        route_message.header.rank):
            if route_message.header.kind == ROUTE_CHOICE and not is_from_parent:
                combine_report(task, route_message)
                continue
            if route_message.header.kind == DECISION and is_from_parent and task.decision == NULL:
                task.decision = route_message
                continue
        if route_message.header.kind == DECLINE and task.is_first:
            task.is_declined = True
        elif route_message.header.kind != QUERY:
            fail(queue, PROTOCOL_ERROR, route_message.header.rank)
        free(route_message)
    return moved


cdef void check_neighbor(AgreementTask* task, int rank) noexcept nogil:
    """End the wait for a neighbour that has left, failed, or run the call on the host."""
    cdef CollQueue* queue = task.task.queue
    cdef Peer* peer = queue.peers[rank]
    if task.is_first and queue.segments != NULL and has_reached(queue, rank, &task.task) and (
            last_agreement(queue, rank) < task.task.signature.sequence):
        task.is_declined = True
    elif peer.departure_handled and task.is_first and peer.departure == PEER_LEFT:
        task.is_declined = True
    elif peer.departure_handled:
        fail(queue, peer.departure, rank)


cdef bint send_report(AgreementTask* task) noexcept nogil:
    """Send the parent this subtree's summary and messages. False if memory has run out."""
    cdef CollQueue* queue = task.task.queue
    cdef MessageHeader header = MessageHeader(queue.rank, task.message_length)
    cdef size_t length = sizeof(RouteSummary) + sizeof(MessageHeader) + task.message_length
    cdef ListNode* link = task.reports.next
    while link != &task.reports:
        length += (<RouteMessage*>link).length - sizeof(RouteSummary)
        link = link.next
    cdef char* agreement = <char*>malloc(length)
    if agreement == NULL:
        return False
    memcpy(agreement, &task.summary, sizeof(RouteSummary))
    memcpy(agreement + sizeof(RouteSummary), &header, sizeof(MessageHeader))
    memcpy(
        agreement + sizeof(RouteSummary) + sizeof(MessageHeader), task.message, task.message_length)
    length = sizeof(RouteSummary) + sizeof(MessageHeader) + task.message_length
    link = task.reports.next
    while link != &task.reports:
        memcpy(agreement + length, data_of(<RouteMessage*>link) + sizeof(RouteSummary),
               (<RouteMessage*>link).length - sizeof(RouteSummary))
        length += (<RouteMessage*>link).length - sizeof(RouteSummary)
        link = link.next
    cdef bint sent = send_route_message(&queue.route_mailbox, parent_of(queue.rank), ROUTE_CHOICE,
                                        agreement, length)
    free(agreement)
    return sent


cdef void send_to_children(CollQueue* queue, uint32_t chosen, int kind, const char* data,
                           size_t length) noexcept nogil:
    """Send a message to the children whose bits are set in ``chosen``."""
    cdef RouteMailbox* box = &queue.route_mailbox
    cdef int index
    for index in range(child_count(queue.rank, queue.size)):
        if chosen >> index & 1 and not send_route_message(box, first_child(queue.rank) + index,
                                                          kind, data, length):
            fail(queue, NO_MEMORY, queue.rank)


cdef bint advance_agreement(Task* base) noexcept nogil:
    """Make what progress is possible, and return whether there was any."""
    cdef AgreementTask* task = <AgreementTask*>base
    cdef CollQueue* queue = base.queue
    cdef bint moved = read_messages(task) or not task.has_begun
    cdef int index
    if not task.has_begun:
        task.has_begun = True
        task.summary.signature = base.signature
        if queue.segments != NULL:
            store_release(&(<ShmTeam*>queue.segments).own.offered.value, base.signature.sequence)
        if task.is_first:
            send_to_children(queue, task.pending_children, QUERY, NULL, 0)
    if not (task.pending_children or task.has_reported or task.is_declined):
        task.has_reported = moved = True
        if queue.rank and not send_report(task):
            fail(queue, NO_MEMORY, queue.rank)
    if task.decision != NULL:
        send_to_children(queue, ~0u, DECISION, data_of(task.decision), task.decision.length)
    base.done = task.decision != NULL or (queue.rank == 0 and task.has_reported)
    if base.done:
        return queue.segments == NULL or conclude(<ShmTeam*>queue.segments, base, True)
    if queue.rank:
        check_neighbor(task, parent_of(queue.rank))
    for index in range(child_count(queue.rank, queue.size)):
        if task.pending_children >> index & 1:
            check_neighbor(task, first_child(queue.rank) + index)
    if task.is_declined:
        decline_around(&queue.route_mailbox)
        queue.sequence -= 1
        queue.history = base.signature.history
        base.done = moved = True
    return moved


@cython.final
cdef class RouteAgreement(Collective):
    """The request of one agreement.

    Its result is None if a rank has declined. Otherwise ``state.summary`` covers all ranks, and the
    result is rank 0's message. On rank 0 itself it is empty, and ``broadcast_result`` must follow.
    """

    def __dealloc__(self):
        cdef ListNode* link
        free(self.state.decision)
        while self.state.reports.next != NULL and not is_empty(&self.state.reports):
            link = self.state.reports.next
            detach(link)
            free(link)

    cdef object finalize(self):
        cdef RouteMessage* decision = self.state.decision
        self.raise_failure()
        if self.state.is_declined:
            return None
        if decision == NULL:
            return b""
        self.state.summary = (<RouteSummary*>data_of(decision))[0]
        return data_of(decision)[sizeof(RouteSummary):decision.length]

    cdef list messages(self):
        """On rank 0: return the ranks' messages, in rank order."""
        cdef list messages = [self.message] * self.team.queue.size
        cdef ListNode* link = self.state.reports.next
        cdef MessageHeader header
        cdef char* place
        cdef char* end
        while link != &self.state.reports:
            place = data_of(<RouteMessage*>link) + sizeof(RouteSummary)
            end = data_of(<RouteMessage*>link) + (<RouteMessage*>link).length
            while place + sizeof(MessageHeader) <= end:
                memcpy(&header, place, sizeof(MessageHeader))
                place += sizeof(MessageHeader)
                if not (0 < header.rank < len(messages) and 0 <= header.length <= end - place):
                    raise failure("a route agreement", PROTOCOL_ERROR,
                                  (<RouteMessage*>link).header.rank)
                messages[header.rank] = place[:header.length]
                place += header.length
            link = link.next
        return messages

    cdef int broadcast_result(self, bytes message) except -1:
        """On rank 0: send all ranks the summary as it is now, and this message."""
        cdef bytes decision = (<char*>&self.state.summary)[:sizeof(RouteSummary)] + message
        lock(self.worker.engine)
        send_to_children(self.task.queue, ~0u, DECISION, decision, len(decision))
        unlock_after_change(self.worker.engine)
        return 0


cdef RouteAgreement new_agreement(
        Team team, const RouteSummary* summary, bytes message, bint is_first):
    """Create the request of an agreement, for the call whose signature is in the summary."""
    cdef RouteAgreement agreement = RouteAgreement.__new__(RouteAgreement)
    cdef AgreementTask* task = &agreement.state
    bind(agreement, &task.task, team, summary.signature.kind, summary.signature.root)
    task.task.signature = summary.signature
    set_algorithm(&task.task.signature, ROUTE_AGREEMENT)
    task.task.advance, task.task.awaits = advance_agreement, awaits
    task.summary, task.is_first = summary[0], is_first
    task.pending_children = (1u << child_count(team.queue.rank, team.queue.size)) - 1
    make_empty(&task.reports)
    agreement.message = message
    task.message, task.message_length = message, len(message)
    return agreement
