from libc.stdint cimport int64_t

from ucomm.core.datatype.view cimport BufferView
from ucomm.core.transport.engine cimport Engine, Peer, Transfer
from ucomm.core.transport.inbox_segment cimport InboxAddress


cdef void connect(Peer* peer, const void* address, const InboxAddress* inboxes) noexcept nogil
cdef void connect_back(Peer* peer) noexcept nogil
cdef void post(
    Peer* peer, unsigned kind, const char* header, size_t header_length, Transfer* transfer,
    int64_t offset, int64_t length, bint rendezvous) noexcept nogil
cdef void post_control(
    Peer* peer, int kind, int64_t value, const void* data, size_t length) noexcept nogil
cdef void post_context_message(
    Peer* peer, int64_t context, char* prefix, size_t prefix_length, const BufferView* view,
    int64_t offset, int64_t length) noexcept nogil
cdef void fetch(Peer* peer, void* rendezvous, Transfer* transfer) noexcept nogil
cdef void release_rendezvous(Peer* peer, void* rendezvous, bint refuses) noexcept nogil
cdef bint withdraw_sends(Peer* peer) noexcept nogil
cdef void abandon_rendezvous(Transfer* transfer, int64_t outcome) noexcept nogil
cdef int64_t bytes_being_fetched(const Peer* peer) noexcept nogil
cdef bint has_rendezvous(const Peer* peer) noexcept nogil
cdef void disconnect(Peer* peer) noexcept nogil
cdef bint poll_rings(Engine* engine) noexcept nogil
