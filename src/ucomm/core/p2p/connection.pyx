"""Handles control messages: connecting, returning credit and disconnecting.

A rank leaves without a job-wide barrier. It tells each connected peer LEAVING, which ends that
peer's receives from it. Each side says CLOSED once it has nothing in flight with the other. When
the rank has had CLOSED from all, everything it sent has arrived, and it may go. Callers hold the
engine's lock.
"""

from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ucomm.core.p2p.matching cimport (
    discard_unexpected, drop_closed, drop_half_received, end_receives)
from ucomm.core.sys.list cimport Entry, Key, detach, find_entry, is_empty
from ucomm.core.transport.dispatch cimport connect_back, disconnect, post_control
from ucomm.core.transport.engine cimport (
    CANCELLED, NO_MEMORY, PEER_FAILED, PEER_LEFT, PENDING, Engine, Peer, defer_peer_work,
    signal_event)
from ucomm.core.transport.peer_state cimport mark_broken, reject, sender_of, set_peer_state
from ucomm.core.transport.protocol cimport (
    ABORTING, CLOSED, CONNECT, CONTEXT_MESSAGE, CONTROL, CREDIT, DETACHED_HEADER, DISCARDING,
    LEAVING, MAX_HEADER, Control, checksum)
from ucomm.core.transport.ucx_endpoint cimport set_handler
from ucomm.core.ucx cimport ucp


cdef void dispatch_control(Peer* sender, Control* control, const char* data,
                           size_t length) noexcept nogil:
    """Pass a control message to the ``ControlHandler`` of its context, if there is one."""
    cdef Key key = Key(control.value, 0, 0)
    cdef Entry* entry = find_entry(&sender.engine.control_handlers, &key, NULL)
    if entry != NULL:
        (<ControlHandler*>entry).notify(entry.owner, sender, data, length)


cdef void keep_detached_header(Peer* peer, const void* header, size_t length) noexcept nogil:
    """Keep the header of the peer's next envelope, which has come ahead of that."""
    if not sizeof(peer.peer_index) <= length <= MAX_HEADER or sender_of(peer.engine, header,
                                                                        length) != peer:
        reject(peer)
        return
    if peer.detached_header == NULL:
        peer.detached_header = <char*>malloc(MAX_HEADER)
    if peer.detached_header == NULL:
        mark_broken(peer, NO_MEMORY)
    else:
        memcpy(peer.detached_header, header, length)
        peer.detached_header_length = length


cdef ucp.ucs_status_t on_control(
        void* argument, const void* header, size_t header_length, void* data, size_t length,
        const ucp.ucp_am_recv_param_t* param) noexcept nogil:
    cdef Engine* engine = <Engine*>argument
    cdef Control control
    cdef Peer* peer = sender_of(engine, header, header_length)
    if peer == NULL:
        return ucp.UCS_OK
    if header_length != sizeof(control) or param.recv_attr & ucp.UCP_AM_RECV_ATTR_FLAG_RNDV:
        reject(peer)
        return ucp.UCS_OK
    memcpy(&control, header, sizeof(control))
    if control.kind == CONNECT and length > sizeof(
            engine.secret) and (control.value == checksum(data, length)):
        if not peer.is_connected and peer.address == NULL:
            peer.address = malloc(length)
            if peer.address != NULL:
                memcpy(peer.address, data, length)
        peer.has_connected = True
        if peer.suspicion != PENDING:
            mark_broken(peer, peer.suspicion)
        defer_peer_work(peer)
    elif control.kind == CREDIT and 0 <= control.value <= peer.full_credit - peer.credit:
        peer.credit += control.value
    elif control.kind == CONTEXT_MESSAGE:
        peer.events_received += 1
        dispatch_control(peer, &control, <const char*>data, length)
    elif control.kind == DETACHED_HEADER:
        keep_detached_header(peer, data, length)
    elif control.kind == DISCARDING:
        peer.discarded = True
    elif control.kind == ABORTING:
        peer.failed_second = control.value != 0
        mark_broken(peer, PEER_FAILED)
    elif control.kind == LEAVING or control.kind == CLOSED:
        peer.closed |= control.kind == CLOSED
        set_peer_state(peer, PEER_LEFT)
    else:
        reject(peer)
    return ucp.UCS_OK


cdef int install_control_handler(Engine* engine) except -1:
    return set_handler(engine, CONTROL, on_control)


cdef void run_deferred_work(Engine* engine, Peer* peer) noexcept nogil:
    """Do for one peer what UCX's callbacks must not: connect, disconnect, end receives."""
    if peer.address != NULL:
        connect_back(peer)
        free(peer.address)
        peer.address = NULL
    if peer.credit_due >= peer.full_credit // 4:
        post_control(peer, CREDIT, peer.credit_due, NULL, 0)
        peer.credit_due = 0
    if peer.broken:
        disconnect(peer)
        drop_half_received(peer)
    if peer.departure != PENDING and not peer.departure_handled:
        peer.departure_handled = True
        engine.departures += 1
        end_receives(engine, peer, peer.departure)
    if not peer.is_connected:
        return
    if engine.leaving and not peer.sent_leaving:
        peer.sent_leaving = True
        post_control(peer, LEAVING, 0, NULL, 0)
    if (engine.leaving or peer.closed) and peer.in_flight == 0 and not peer.sent_closed:
        post_control(peer, CLOSED, 0, NULL, 0)
        peer.sent_closed = True


cdef void serve_deferred_peers(Engine* engine) noexcept nogil:
    """Run the deferred work of every peer that has some."""
    cdef Peer* peer
    while not is_empty(&engine.deferred_peers):
        peer = <Peer*>engine.deferred_peers.next
        detach(&peer.deferred)
        run_deferred_work(engine, peer)
    if engine.keeps_unwanted:
        drop_closed(engine)
    signal_event(engine)


cdef void begin_leaving(Engine* engine) noexcept nogil:
    """Stop receiving, and start the disconnect protocol with every connected peer."""
    cdef int peer_index
    engine.leaving = True
    end_receives(engine, NULL, CANCELLED)
    discard_unexpected(engine)
    for peer_index in range(engine.peer_count):
        defer_peer_work(engine.peers[peer_index])


cdef bint has_left(Engine* engine) noexcept nogil:
    """Whether every connected peer has confirmed that nothing is in flight."""
    cdef Peer* peer
    cdef int peer_index
    if engine.unexpected.count:
        discard_unexpected(engine)
    for peer_index in range(engine.peer_count):
        peer = engine.peers[peer_index]
        if peer.is_connected and not (peer.closed and peer.sent_closed and not peer.in_flight):
            return False
    return is_empty(&engine.deferred_peers)


cdef void announce_abort(Engine* engine) noexcept nogil:
    """Tell the peers that this rank has failed, sooner than UCX would. It may not arrive."""
    cdef bint is_second = False
    cdef int peer_index
    for peer_index in range(engine.peer_count):
        is_second |= engine.peers[peer_index].departure not in (PENDING, PEER_LEFT)
    for peer_index in range(engine.peer_count):
        post_control(engine.peers[peer_index], ABORTING, is_second, NULL, 0)
