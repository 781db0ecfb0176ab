from ucomm.core.sys.list cimport Entry
from ucomm.core.transport.engine cimport Engine, Peer


cdef struct ControlHandler:  # gets the control messages sent to one context
    Entry entry
    void (*notify)(void* owner, Peer* sender, const char* data, size_t length) noexcept nogil


cdef int install_control_handler(Engine* engine) except -1
cdef void serve_deferred_peers(Engine* engine) noexcept nogil
cdef void begin_leaving(Engine* engine) noexcept nogil
cdef bint has_left(Engine* engine) noexcept nogil
cdef void announce_abort(Engine* engine) noexcept nogil
