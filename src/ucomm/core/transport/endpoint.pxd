from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from ucomm.core.transport.engine cimport PROTOCOL_ERROR, Engine, Peer, Transfer, defer_peer_work
from ucomm.core.ucx.ucp cimport ucp_am_recv_callback_t, ucs_status_t


cdef enum:
    ALWAYS_COPIED = 4096  # an eager send of up to this many bytes, in one fragment, never waits


cdef void start_catching_log() noexcept nogil
cdef const char* stop_catching_log() noexcept nogil
cdef int check(ucs_status_t status, str action) except -1
cdef int create_strided_datatype(Engine* engine) except -1
cdef int set_handler(Engine* engine, unsigned kind, ucp_am_recv_callback_t handler) except -1
cdef int set_unchecked_handler(
    Engine* engine, unsigned kind, ucp_am_recv_callback_t handler, void* argument) except -1

cdef void connect(Peer* peer, const void* address) noexcept nogil
cdef void connect_back(Peer* peer) noexcept nogil
cdef void close_endpoint(Peer* peer) noexcept nogil
cdef void set_peer_state(Peer* peer, int64_t departure) noexcept nogil
cdef void mark_broken(Peer* peer, int64_t departure) noexcept nogil

cdef void post_by_ucx(
    Peer* peer, unsigned kind, const char* header, size_t header_length, Transfer* transfer,
    int64_t offset, int64_t length, bint rendezvous) noexcept nogil
cdef void post_bytes_by_ucx(Peer* peer, unsigned kind, const void* header, size_t header_length,
                            const void* data, size_t length) noexcept nogil
cdef void release_by_ucx(Peer* peer, void* rendezvous, bint refuses) noexcept nogil
cdef void fetch_by_ucx(Peer* peer, void* rendezvous, Transfer* transfer) noexcept nogil
cdef void abandon_ucx_request(Transfer* transfer, int64_t outcome) noexcept nogil
cdef void orphan_ucx_requests(Peer* peer) noexcept nogil
cdef void finish_post(Engine* engine, Transfer* transfer) noexcept nogil
cdef int64_t bytes_fetched_by_ucx(const Peer* peer) noexcept nogil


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
