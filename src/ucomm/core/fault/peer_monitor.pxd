from libc.stdint cimport int64_t

from ucomm.core.transport.engine cimport Engine


cdef int monitor_peers(Engine* engine, int listener, dict sockets) except -1
cdef void announce_parting(Engine* engine) noexcept nogil
cdef void cut_lifelines(Engine* engine) noexcept nogil
cdef void disown_lifelines(Engine* engine) noexcept nogil
cdef void handle_peer_exit(Engine* engine, int slot, int64_t absence) noexcept nogil
