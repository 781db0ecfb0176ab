"""Marks a peer as having left or failed, and fails the transfers that wait for it.

All transports share this. Callers hold the engine's lock.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from posix.unistd cimport sleep

from ucomm.core.sys.threads cimport start_native_thread
from ucomm.core.transport.engine cimport (
    PENDING, Engine, Peer, Transfer, defer_peer_work, lock, unlock_after_change)

cdef enum:
    SUSPICION_SECONDS = 1  # to wait for the store's report on an unreachable peer

# The argument of a suspicion timer. It has the peer's index, because the Peer may be freed with its
# worker meanwhile. An Engine never is.
cdef struct SuspectedPeer:
    Engine* engine
    int peer_index


cdef void set_peer_state(Peer* peer, int64_t departure) noexcept nogil:
    """Set a peer's state to left or failed, unless it is set, and fail its parked sends."""
    cdef Transfer* send
    if peer.departure == PENDING:
        peer.departure = departure
    while peer.parked_sends != NULL:
        send = <Transfer*>peer.parked_sends
        peer.parked_sends = send.next_parked
        send.failure = peer.departure
        finish_post(peer.engine, send)
    defer_peer_work(peer)


cdef void mark_broken(Peer* peer, int64_t departure) noexcept nogil:
    """As ``set_peer_state``, and use the endpoint no more."""
    peer.broken = True
    set_peer_state(peer, departure)


cdef void mark_unreachable(Peer* peer, int64_t departure) noexcept nogil:
    """Handle a transport error on a peer's endpoint.

    A peer that has never connected to us may just have ended normally. Only the store or a liveness
    socket can tell, so the peer is merely *suspected* for a second before it counts as failed.
    """
    cdef Engine* engine = peer.engine
    if peer.departure == PENDING and not peer.has_connected and (
            engine.store_socket >= 0 or engine.peer_sockets != NULL) and (
            peer.suspicion != PENDING or start_suspicion_timer(peer)):
        peer.suspicion = peer.suspicion or departure
        peer.broken = True
        peer.fragment = peer.fragment or engine.fragment  # sends are still cut into these
        defer_peer_work(peer)
    else:
        mark_broken(peer, departure)


cdef bint start_suspicion_timer(Peer* peer) noexcept nogil:
    cdef SuspectedPeer* suspect = <SuspectedPeer*>malloc(sizeof(SuspectedPeer))
    if suspect != NULL:
        suspect[0] = SuspectedPeer(peer.engine, peer.peer_index)
        if start_native_thread(confirm_suspicion, suspect):
            return True
    free(suspect)
    return False


cdef void* confirm_suspicion(void* argument) noexcept nogil:
    """Thread body: after a second, mark a suspected peer as failed if its state is still open."""
    cdef SuspectedPeer suspect = (<SuspectedPeer*>argument)[0]
    cdef Peer* peer
    free(argument)
    sleep(SUSPICION_SECONDS)
    lock(suspect.engine)
    if suspect.engine.worker != NULL:
        peer = suspect.engine.peers[suspect.peer_index]
        set_peer_state(peer, peer.suspicion)
    unlock_after_change(suspect.engine)
    return NULL


cdef void fail_transfer(Peer* peer, Transfer* transfer) noexcept nogil:
    """Fail a transfer on a broken endpoint with the peer's state; park it until that is known."""
    if peer.departure != PENDING:
        transfer.failure = peer.departure
    elif transfer.failure == PENDING:
        transfer.failure = peer.suspicion
        transfer.posts += 1
        transfer.next_parked = <Transfer*>peer.parked_sends
        peer.parked_sends = transfer
