from libc.stdint cimport int64_t

from ucomm.core.transport.engine cimport Engine


cdef int monitor_peers(Engine* engine, int listener, dict sockets) except -1
cdef void announce_finalizing(Engine* engine) noexcept nogil
cdef void close_peer_sockets(Engine* engine) noexcept nogil
cdef void disown_peer_sockets(Engine* engine) noexcept nogil
cdef void handle_peer_exit(Engine* engine, int peer_index, int64_t departure) noexcept nogil


cdef void monitor_store(Engine* engine, int connection) noexcept nogil
cdef void close_store_socket(Engine* engine) noexcept nogil
cdef void disown_store_socket(Engine* engine) noexcept nogil
