from ucomm.core.transport.engine cimport Engine


cdef int begin_listening(Engine* engine, bytes key) except -1
cdef void end_listening() noexcept
cdef bytes with_key(Engine* engine, bytes address)
cdef bytes take_key(Engine* engine, bytes address)
cdef void forget_keys(Engine* engine) noexcept
