from ucomm.core.transport.engine cimport Engine


cdef void register_engine(Engine* engine) noexcept
cdef void destroy(Engine* engine) noexcept nogil
cdef void leave(Engine* engine) noexcept nogil
