from ucomm.core.transport.engine cimport Engine


cdef void monitor_store(Engine* engine, int connection) noexcept nogil
cdef void cut_store_line(Engine* engine) noexcept nogil
cdef void disown_store_line(Engine* engine) noexcept nogil
