from libc.stdint cimport int64_t

from ucomm.core.transport.engine cimport Peer


cdef void limit_rc_fragment(int64_t nbytes) noexcept
cdef void learn_transport(Peer* peer) noexcept nogil
cdef bint can_register(const char* data, int64_t nbytes) noexcept nogil
cdef bint must_pack(
    const Peer* peer, const char* data, int64_t nbytes, bint rendezvous) noexcept nogil
