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

from ucomm.collectives.base.queue cimport Queue, Task, disagree, fail
from ucomm.collectives.base.route_messages cimport (
    DECLINE, QUERY, RADIX, VERDICT, VOTE, Ballot, BallotBox, child_count, decline_around,
    first_child, parent_of, post_ballot)
from ucomm.collectives.base.signature cimport BY_VOTE, agree
from ucomm.collectives.shm.protocol cimport Segments, conclude
from ucomm.collectives.shm.segment cimport has_reached
from ucomm.collectives.tasks.request cimport Collective, bind
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.sys.list cimport Link, detach, insert_before, is_empty, make_empty
from ucomm.core.sys.system cimport load_acquire, store_release
from ucomm.core.transport.engine cimport (
    GARBLED, NO_MEMORY, PEER_LEFT, Peer, lock, unlock_after_change)
from ucomm.core.worker.request cimport failure


# Precedes each rank's message on the way up the tree.
cdef struct Record:
    int32_t rank
    int32_t length


cdef inline char* data_of(const Ballot* ballot) noexcept nogil:
    return <char*>(ballot + 1)


cdef inline bint is_unheard(const VoteTask* task, int rank) noexcept nogil:
    """Whether this rank still expects a message from that neighbour in the tree."""
    cdef int child = rank - first_child(task.task.queue.rank)
    return rank == parent_of(task.task.queue.rank) or (
        0 <= child < RADIX and task.unheard >> child & 1)


cdef inline int64_t last_offer(Queue* queue, int rank) noexcept nogil:
    """Return the sequence number of the last agreement that a rank on this host has entered."""
    return load_acquire(&(<Segments*>queue.segments).of[rank].offered.value)


cdef bint awaits(const Task* base, int rank) noexcept nogil:
    """Whether the task is waiting for that rank, for deadlock reports."""
    cdef const VoteTask* task = <const VoteTask*>base
    if base.queue.segments != NULL:
        return last_offer(base.queue, rank) < base.signature.sequence and (
            not has_reached(base.queue, rank, base))
    return is_unheard(task, rank) and (task.has_voted or rank > base.queue.rank)


cdef void count(VoteTask* task, Ballot* ballot) noexcept nogil:
    """Check a child's signature, and combine its summary with ours."""
    cdef Queue* queue = task.task.queue
    cdef const Tally* theirs = <const Tally*>data_of(ballot)
    insert_before(&task.votes, &ballot.link)
    if not agree(&theirs.signature, &task.task.signature):
        disagree(queue, ballot.heading.rank, &theirs.signature)
        return
    task.tally.checksum += theirs.checksum
    task.tally.rounds = max(task.tally.rounds, theirs.rounds)
    task.tally.flags |= theirs.flags
    task.unheard &= ~(1u << (ballot.heading.rank - first_child(queue.rank)))


cdef bint read_ballots(VoteTask* task) noexcept nogil:
    """Handle the messages that have arrived for this agreement. Returns whether there were any."""
    cdef Queue* queue = task.task.queue
    cdef Link* link = queue.ballots.waiting.next
    cdef Ballot* ballot
    cdef bint moved = False
    cdef bint is_from_parent
    while link != &queue.ballots.waiting:
        ballot = <Ballot*>link
        link = link.next
        if ballot.heading.sequence != task.task.signature.sequence:
            continue
        moved = True
        detach(&ballot.link)
        is_from_parent = ballot.heading.rank == parent_of(queue.rank)
        if ballot.length >= sizeof(Tally) and is_unheard(task, ballot.heading.rank):
            if ballot.heading.kind == VOTE and not is_from_parent:
                count(task, ballot)
                continue
            if ballot.heading.kind == VERDICT and is_from_parent and task.verdict == NULL:
                task.verdict = ballot
                continue
        if ballot.heading.kind == DECLINE and task.is_first:
            task.is_declined = True
        elif ballot.heading.kind != QUERY:
            fail(queue, GARBLED, ballot.heading.rank)
        free(ballot)
    return moved


cdef void look_at_neighbor(VoteTask* task, int rank) noexcept nogil:
    """End the wait for a neighbour that has left, failed, or run the call on the host."""
    cdef Queue* queue = task.task.queue
    cdef Peer* peer = queue.peers[rank]
    if task.is_first and queue.segments != NULL and has_reached(queue, rank, &task.task) and (
            last_offer(queue, rank) < task.task.signature.sequence):
        task.is_declined = True
    elif peer.absence_handled and task.is_first and peer.absence == PEER_LEFT:
        task.is_declined = True
    elif peer.absence_handled:
        fail(queue, peer.absence, rank)


cdef bint send_vote(VoteTask* task) noexcept nogil:
    """Send the parent this subtree's summary and messages. False if memory has run out."""
    cdef Queue* queue = task.task.queue
    cdef Record record = Record(queue.rank, task.message_length)
    cdef size_t length = sizeof(Tally) + sizeof(Record) + task.message_length
    cdef Link* link = task.votes.next
    while link != &task.votes:
        length += (<Ballot*>link).length - sizeof(Tally)
        link = link.next
    cdef char* vote = <char*>malloc(length)
    if vote == NULL:
        return False
    memcpy(vote, &task.tally, sizeof(Tally))
    memcpy(vote + sizeof(Tally), &record, sizeof(Record))
    memcpy(vote + sizeof(Tally) + sizeof(Record), task.message, task.message_length)
    length = sizeof(Tally) + sizeof(Record) + task.message_length
    link = task.votes.next
    while link != &task.votes:
        memcpy(vote + length, data_of(<Ballot*>link) + sizeof(Tally),
               (<Ballot*>link).length - sizeof(Tally))
        length += (<Ballot*>link).length - sizeof(Tally)
        link = link.next
    cdef bint sent = post_ballot(&queue.ballots, parent_of(queue.rank), VOTE, vote, length)
    free(vote)
    return sent


cdef void tell_children(
        Queue* queue, uint32_t chosen, int kind, const char* data, size_t length) noexcept nogil:
    """Send a message to the children whose bits are set in ``chosen``."""
    cdef BallotBox* box = &queue.ballots
    cdef int index
    for index in range(child_count(queue.rank, queue.size)):
        if chosen >> index & 1 and not post_ballot(
                box, first_child(queue.rank) + index, kind, data, length):
            fail(queue, NO_MEMORY, queue.rank)


cdef bint advance_vote(Task* base) noexcept nogil:
    """Make what progress is possible, and return whether there was any."""
    cdef VoteTask* task = <VoteTask*>base
    cdef Queue* queue = base.queue
    cdef bint moved = read_ballots(task) or not task.has_begun
    cdef int index
    if not task.has_begun:
        task.has_begun = True
        task.tally.signature = base.signature
        if queue.segments != NULL:
            store_release(&(<Segments*>queue.segments).own.offered.value, base.signature.sequence)
        if task.is_first:
            tell_children(queue, task.unheard, QUERY, NULL, 0)
    if not (task.unheard or task.has_voted or task.is_declined):
        task.has_voted = moved = True
        if queue.rank and not send_vote(task):
            fail(queue, NO_MEMORY, queue.rank)
    if task.verdict != NULL:
        tell_children(queue, ~0u, VERDICT, data_of(task.verdict), task.verdict.length)
    base.done = task.verdict != NULL or (queue.rank == 0 and task.has_voted)
    if base.done:
        return queue.segments == NULL or conclude(<Segments*>queue.segments, base, True)
    if queue.rank:
        look_at_neighbor(task, parent_of(queue.rank))
    for index in range(child_count(queue.rank, queue.size)):
        if task.unheard >> index & 1:
            look_at_neighbor(task, first_child(queue.rank) + index)
    if task.is_declined:
        decline_around(&queue.ballots)
        queue.sequence -= 1
        queue.history = base.signature.history
        base.done = moved = True
    return moved


@cython.final
cdef class Vote(Collective):
    """The request of one agreement.

    Its result is None if a rank has declined. Otherwise ``state.summary`` covers all ranks, and the
    result is rank 0's message. On rank 0 itself it is empty, and ``broadcast_result`` must follow.
    """

    def __dealloc__(self):
        cdef Link* link
        free(self.state.verdict)
        while self.state.votes.next != NULL and not is_empty(&self.state.votes):
            link = self.state.votes.next
            detach(link)
            free(link)

    cdef object settle(self):
        cdef Ballot* verdict = self.state.verdict
        self.raise_failure()
        if self.state.is_declined:
            return None
        if verdict == NULL:
            return b""
        self.state.tally = (<Tally*>data_of(verdict))[0]
        return data_of(verdict)[sizeof(Tally):verdict.length]

    cdef list messages(self):
        """On rank 0: return the ranks' messages, in rank order."""
        cdef list messages = [self.message] * self.team.queue.size
        cdef Link* link = self.state.votes.next
        cdef Record record
        cdef char* place
        cdef char* end
        while link != &self.state.votes:
            place = data_of(<Ballot*>link) + sizeof(Tally)
            end = data_of(<Ballot*>link) + (<Ballot*>link).length
            while place + sizeof(Record) <= end:
                memcpy(&record, place, sizeof(Record))
                place += sizeof(Record)
                if not (0 < record.rank < len(messages) and 0 <= record.length <= end - place):
                    raise failure("a vote", GARBLED, (<Ballot*>link).heading.rank)
                messages[record.rank] = place[:record.length]
                place += record.length
            link = link.next
        return messages

    cdef int announce(self, bytes message) except -1:
        """On rank 0: send all ranks the summary as it is now, and this message."""
        cdef bytes verdict = (<char*>&self.state.tally)[:sizeof(Tally)] + message
        lock(self.worker.engine)
        tell_children(self.task.queue, ~0u, VERDICT, verdict, len(verdict))
        unlock_after_change(self.worker.engine)
        return 0


cdef Vote new_vote(Team team, const Tally* tally, bytes message, bint is_first):
    """Create the request of an agreement, for the call whose signature is in the summary."""
    cdef Vote vote = Vote.__new__(Vote)
    cdef VoteTask* task = &vote.state
    bind(vote, &task.task, team, tally.signature.kind, tally.signature.root)
    task.task.signature = tally.signature
    task.task.signature.op |= BY_VOTE << 4
    task.task.advance, task.task.awaits = advance_vote, awaits
    task.tally, task.is_first = tally[0], is_first
    task.unheard = (1u << child_count(team.queue.rank, team.queue.size)) - 1
    make_empty(&task.votes)
    vote.message = message
    task.message, task.message_length = message, len(message)
    return vote
