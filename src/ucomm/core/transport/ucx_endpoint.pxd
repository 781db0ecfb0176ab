from libc.stdint cimport int64_t

from ucomm.core.datatype.view cimport ScratchBlock
from ucomm.core.transport.engine cimport Engine, Peer, Transfer
from ucomm.core.ucx.ucp cimport ucp_am_recv_callback_t, ucp_mem_h, ucs_status_t


cdef void limit_rc_fragment(int64_t nbytes) noexcept
cdef bint can_register(const char* data, int64_t nbytes) noexcept nogil


cdef ucp_mem_h handle_of(Engine* engine, const ScratchBlock* block) noexcept nogil
cdef void release_handles(Engine* engine) noexcept nogil


cdef enum:
    ALWAYS_COPIED = 4096  # an eager send of up to this many bytes, in one fragment, never waits


cdef void start_catching_log() noexcept nogil
cdef const char* stop_catching_log() noexcept nogil
cdef int check(ucs_status_t status, str action) except -1
cdef int create_strided_datatype(Engine* engine) except -1
cdef int set_handler(Engine* engine, unsigned kind, ucp_am_recv_callback_t handler) except -1
cdef int set_unchecked_handler(
    Engine* engine, unsigned kind, ucp_am_recv_callback_t handler, void* argument) except -1

cdef bint open_endpoint(Peer* peer, const void* address, int64_t failure) noexcept nogil
cdef void close_endpoint(Peer* peer) noexcept nogil

cdef void post_by_ucx(
    Peer* peer, unsigned kind, const char* header, size_t header_length, Transfer* transfer,
    int64_t offset, int64_t length, bint rendezvous) noexcept nogil
cdef void post_bytes_by_ucx(Peer* peer, unsigned kind, const void* header, size_t header_length,
                            const void* data, size_t length) noexcept nogil
cdef void release_by_ucx(Peer* peer, void* rendezvous, bint refuses) noexcept nogil
cdef void fetch_by_ucx(Peer* peer, void* rendezvous, Transfer* transfer) noexcept nogil
cdef void abandon_ucx_request(Transfer* transfer, int64_t outcome) noexcept nogil
cdef void orphan_ucx_requests(Peer* peer) noexcept nogil
cdef int64_t bytes_fetched_by_ucx(const Peer* peer) noexcept nogil
