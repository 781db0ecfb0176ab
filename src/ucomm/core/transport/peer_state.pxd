from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from ucomm.core.transport.engine cimport (
    DONE, PROTOCOL_ERROR, Engine, Peer, Transfer, complete, defer_peer_work)


cdef void set_peer_state(Peer* peer, int64_t departure) noexcept nogil
cdef void mark_broken(Peer* peer, int64_t departure) noexcept nogil
cdef void mark_unreachable(Peer* peer, int64_t departure) noexcept nogil
cdef void fail_transfer(Peer* peer, Transfer* transfer) noexcept nogil


cdef inline void finish_post(Engine* engine, Transfer* transfer) noexcept nogil:
    """Count one of a transfer's posts as done, and complete the transfer with the last."""
    transfer.posts -= 1
    if transfer.posts == 0:
        complete(engine, &transfer.operation, transfer.failure or DONE)


cdef inline Peer* sender_of(Engine* engine, const void* header, size_t length) noexcept nogil:
    """Return the peer whose index starts a header; NULL if the message is to be ignored."""
    cdef int32_t peer_index
    if length < sizeof(peer_index):
        return NULL
    memcpy(&peer_index, header, sizeof(peer_index))
    if not 0 <= peer_index < engine.peer_count:
        return NULL
    cdef Peer* peer = engine.peers[peer_index]
    return NULL if peer == engine.own_peer or peer.departure == PROTOCOL_ERROR else peer


cdef inline void count_finished(Peer* peer) noexcept nogil:
    """Count one message or rendezvous fewer in flight. The last may let the two ranks close."""
    peer.in_flight -= 1
    if peer.in_flight == 0 and (peer.closed or peer.engine.leaving):
        defer_peer_work(peer)


cdef inline void reject(Peer* peer) noexcept nogil:
    """Fail a peer for a protocol error, after which none of its messages can be trusted."""
    peer.departure = PROTOCOL_ERROR
    mark_broken(peer, PROTOCOL_ERROR)
