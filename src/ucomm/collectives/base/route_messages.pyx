"""The messages of the route agreement, which comes before a collective on GPUs.

A rank with device arrays can use a GPU route only if all do, which ``cuda/route_agreement`` finds
out along a tree. A rank with host arrays takes no part, and goes straight to its algorithm. This
module declines on its behalf, so that host collectives pay nothing. Callers hold the engine's lock.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from ucomm.collectives.base.signature cimport is_vote
from ucomm.core.p2p.connection cimport Listener
from ucomm.core.sys.list cimport (
    Entry, Key, Link, add_entry, detach, find_entry, insert_before, is_empty, make_empty,
    remove_entry)
from ucomm.core.transport.endpoint cimport mark_broken, post_control, reject
from ucomm.core.transport.engine cimport NO_MEMORY, Activity, Engine, Peer, note_event
from ucomm.core.transport.protocol cimport NOTICE


cdef extern from "<stdint.h>":
    const uint64_t BALLOTS "UINT64_MAX"  # the context of their control messages

cdef enum:
    BOX_TAG = 1  # boxes are found among the listeners, whose own tag is 0

cdef struct Inbox:  # an engine's. A message may come before its communicator exists here.
    Activity activity
    Listener listener
    Engine* engine
    Link unsorted


cdef void on_ballot(void* owner, Peer* sender, const char* data, size_t length) noexcept nogil:
    cdef Inbox* inbox = <Inbox*>owner
    if length < sizeof(Heading):
        reject(sender)
        return
    cdef Ballot* ballot = <Ballot*>malloc(sizeof(Ballot) + length)
    if ballot == NULL:
        mark_broken(sender, NO_MEMORY)
        return
    ballot.sender, ballot.length = sender, length - sizeof(Heading)
    memcpy(&ballot.heading, data, sizeof(Heading))
    memcpy(ballot + 1, data + sizeof(Heading), ballot.length)
    insert_before(&inbox.unsorted, &ballot.link)
    note_event(inbox.engine)
    if inbox.activity.link.next == NULL:  # by then, there is an endpoint to answer on
        insert_before(inbox.engine.activities.next, &inbox.activity.link)


cdef bint sort_ballots(Activity* activity) noexcept nogil:
    cdef Inbox* inbox = <Inbox*>activity
    cdef Link* link = inbox.unsorted.next
    cdef Ballot* ballot
    cdef BallotBox* box
    cdef Key key
    while link != &inbox.unsorted:
        ballot = <Ballot*>link
        link = link.next
        key = Key(ballot.heading.context, BOX_TAG, 0)
        box = <BallotBox*>find_entry(&inbox.engine.listeners, &key, NULL)
        if box == NULL:
            continue
        detach(&ballot.link)
        if 0 <= ballot.heading.rank < box.size and box.peers[ballot.heading.rank] == ballot.sender:
            insert_before(&box.waiting, &ballot.link)
            answer_ballots(box)
        else:
            reject(ballot.sender)
            free(ballot)
    if activity.link.next != NULL:
        detach(&activity.link)
    return True


cdef Inbox* inbox_of(Engine* engine) noexcept nogil:
    cdef Key key = Key(BALLOTS, 0, 0)
    cdef Entry* entry = find_entry(&engine.listeners, &key, NULL)
    if entry != NULL:
        return <Inbox*>entry.owner
    cdef Inbox* inbox = <Inbox*>calloc(1, sizeof(Inbox))  # which lasts, as the engine does
    if inbox != NULL:
        inbox.engine = engine
        inbox.activity.advance = sort_ballots
        make_empty(&inbox.unsorted)
        inbox.listener.entry.key, inbox.listener.entry.owner = key, inbox
        inbox.listener.notify = on_ballot
        add_entry(&engine.listeners, &inbox.listener.entry)
    return inbox


cdef void open_box(BallotBox* box) noexcept nogil:
    """Start taking a communicator's messages. The caller has filled in its ranks and context."""
    cdef Inbox* inbox = inbox_of(box.engine)
    make_empty(&box.waiting)
    box.entry.key.tag = BOX_TAG
    add_entry(&box.engine.listeners, &box.entry)
    if inbox != NULL and not is_empty(&inbox.unsorted) and inbox.activity.link.next == NULL:
        sort_ballots(&inbox.activity)


cdef void close_box(BallotBox* box) noexcept nogil:
    cdef Link* link
    remove_entry(&box.engine.listeners, &box.entry)
    while not is_empty(&box.waiting):
        link = box.waiting.next
        detach(link)
        free(link)


cdef bint post_ballot(
        BallotBox* box, int rank, int kind, const char* data, size_t length) noexcept nogil:
    """Send a message about the current collective. False when memory has run out."""
    cdef Heading* heading = <Heading*>malloc(sizeof(Heading) + length)
    if heading == NULL:
        return False
    heading[0] = Heading(box.entry.key.context, box.sequence[0], kind, box.rank)
    if length:
        memcpy(heading + 1, data, length)
    post_control(box.peers[rank], NOTICE, BALLOTS, heading, sizeof(Heading) + length)
    free(heading)
    return True


cdef void decline(BallotBox* box, int rank, int64_t sequence) noexcept nogil:
    cdef Heading heading = Heading(box.entry.key.context, sequence, DECLINE, box.rank)
    post_control(box.peers[rank], NOTICE, BALLOTS, &heading, sizeof(Heading))


cdef void decline_around(BallotBox* box) noexcept nogil:
    """Tell this rank's neighbours in the tree that the current collective stays off the GPUs."""
    cdef int index
    if box.rank:
        decline(box, parent_of(box.rank), box.sequence[0])
    for index in range(child_count(box.rank, box.size)):
        decline(box, first_child(box.rank) + index, box.sequence[0])


cdef void answer_ballots(BallotBox* box) noexcept nogil:
    """Decline the messages about collectives that have begun here without a route agreement."""
    cdef int64_t sequence = box.sequence[0]
    cdef bint is_voting = is_vote(&box.remembered[<size_t>sequence % box.remembered_count])
    cdef Link* link = box.waiting.next
    cdef Ballot* ballot
    while link != &box.waiting:
        ballot = <Ballot*>link
        link = link.next
        if ballot.heading.sequence <= sequence - is_voting:
            if ballot.heading.kind != DECLINE:
                decline(box, ballot.heading.rank, ballot.heading.sequence)
            detach(&ballot.link)
            free(ballot)
