"""The messages of the route agreement, which comes before a collective on GPUs.

A rank with device arrays can use a GPU route only if all do, which ``cuda/route_agreement`` finds
out along a tree. A rank with host arrays takes no part, and goes straight to its algorithm. This
module declines on its behalf, so that host collectives pay nothing. Callers hold the engine's lock.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from ucomm.collectives.base.signature cimport is_route_agreement
from ucomm.core.p2p.connection cimport ControlHandler
from ucomm.core.sys.list cimport (
    Entry, Key, ListNode, add_entry, detach, find_entry, insert_before, is_empty, make_empty,
    remove_entry)
from ucomm.core.transport.dispatch cimport post_control
from ucomm.core.transport.engine cimport NO_MEMORY, Engine, Peer, ProgressHook, signal_event
from ucomm.core.transport.peer_state cimport mark_broken, reject
from ucomm.core.transport.protocol cimport CONTEXT_MESSAGE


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
    cdef RouteMailbox* box
    cdef Key key
    while link != &inbox.unsorted:
        route_message = <RouteMessage*>link
        link = link.next
        key = Key(route_message.header.context, BOX_TAG, 0)
        box = <RouteMailbox*>find_entry(&inbox.engine.control_handlers, &key, NULL)
        if box == NULL:
            continue
        detach(&route_message.link)
        if 0 <= route_message.header.rank < box.size and box.peers[
                route_message.header.rank] == route_message.sender:
            insert_before(&box.waiting, &route_message.link)
            answer_route_messages(box)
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


cdef void open_box(RouteMailbox* box) noexcept nogil:
    """Start taking a communicator's messages. The caller has filled in its ranks and context."""
    cdef Inbox* inbox = inbox_of(box.engine)
    make_empty(&box.waiting)
    box.entry.key.tag = BOX_TAG
    add_entry(&box.engine.control_handlers, &box.entry)
    if inbox != NULL and not is_empty(&inbox.unsorted) and inbox.hook.link.next == NULL:
        sort_route_messages(&inbox.hook)


cdef void close_box(RouteMailbox* box) noexcept nogil:
    cdef ListNode* link
    remove_entry(&box.engine.control_handlers, &box.entry)
    while not is_empty(&box.waiting):
        link = box.waiting.next
        detach(link)
        free(link)


cdef bint send_route_message(RouteMailbox* box, int rank, int kind, const char* data,
                             size_t length) noexcept nogil:
    """Send a message about the current collective. False when memory has run out."""
    cdef RouteHeader* header = <RouteHeader*>malloc(sizeof(RouteHeader) + length)
    if header == NULL:
        return False
    header[0] = RouteHeader(box.entry.key.context, box.sequence[0], kind, box.rank)
    if length:
        memcpy(header + 1, data, length)
    post_control(box.peers[rank], CONTEXT_MESSAGE, ROUTE_MESSAGES, header,
                 sizeof(RouteHeader) + length)
    free(header)
    return True


cdef void decline(RouteMailbox* box, int rank, int64_t sequence) noexcept nogil:
    cdef RouteHeader header = RouteHeader(box.entry.key.context, sequence, DECLINE, box.rank)
    post_control(box.peers[rank], CONTEXT_MESSAGE, ROUTE_MESSAGES, &header, sizeof(RouteHeader))


cdef void decline_around(RouteMailbox* box) noexcept nogil:
    """Tell this rank's neighbours in the tree that the current collective stays off the GPUs."""
    cdef int index
    if box.rank:
        decline(box, parent_of(box.rank), box.sequence[0])
    for index in range(child_count(box.rank, box.size)):
        decline(box, first_child(box.rank) + index, box.sequence[0])


cdef void answer_route_messages(RouteMailbox* box) noexcept nogil:
    """Decline the messages about collectives that have begun here without a route agreement."""
    cdef int64_t sequence = box.sequence[0]
    cdef bint is_voting = is_route_agreement(
        &box.remembered[<size_t>sequence % box.remembered_count])
    cdef ListNode* link = box.waiting.next
    cdef RouteMessage* route_message
    while link != &box.waiting:
        route_message = <RouteMessage*>link
        link = link.next
        if route_message.header.sequence <= sequence - is_voting:
            if route_message.header.kind != DECLINE:
                decline(box, route_message.header.rank, route_message.header.sequence)
            detach(&route_message.link)
            free(route_message)
