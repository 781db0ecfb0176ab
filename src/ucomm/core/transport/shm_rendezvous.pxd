from libc.stdint cimport int64_t, intptr_t

from ucomm.core.transport.engine cimport Engine, Peer, Transfer
from ucomm.core.transport.shm_endpoint cimport ShmEndpoint


cdef int install_rendezvous_handlers(Engine* engine) except -1
cdef const char* offer_data(ShmEndpoint* shm, Transfer* transfer, size_t* length) noexcept nogil
cdef void post_rts(ShmEndpoint* shm, const char* header, size_t header_length,
                   Transfer* transfer) noexcept nogil
cdef void withdraw_buffers(ShmEndpoint* shm) noexcept nogil
cdef void* read_rts(Peer* peer, const void* rts, size_t length) noexcept nogil
cdef int64_t bytes_offered(void* handle) noexcept nogil
cdef void fetch_by_shm(Peer* peer, void* handle, Transfer* transfer, bint may_help) noexcept nogil
cdef void release_by_shm(Peer* peer, void* handle, bint refuses) noexcept nogil
cdef bint abandon_shm_rendezvous(
    ShmEndpoint* shm, Transfer* transfer, int64_t outcome) noexcept nogil
cdef bint advance_rendezvous(ShmEndpoint* shm) noexcept nogil
cdef void fail_rendezvous(ShmEndpoint* shm) noexcept nogil
cdef int64_t bytes_fetched_by_shm(const ShmEndpoint* shm) noexcept nogil


cdef inline bint is_shm_handle(const void* handle) noexcept nogil:
    """Whether a rendezvous handle is one of this module's, or else one of UCX's.

    Ours have the highest bit set, which no address of a process has. UCX's may be odd.
    """
    return <intptr_t>handle < 0
