from ucomm.core.transport.engine cimport Engine


cdef void monitor_store(Engine* engine, int connection) noexcept nogil
cdef void close_store_socket(Engine* engine) noexcept nogil
cdef void disown_store_socket(Engine* engine) noexcept nogil
