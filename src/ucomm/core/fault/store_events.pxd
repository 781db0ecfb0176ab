from ucomm.core.transport.engine cimport Engine


cdef void hold_store_line(Engine* engine, int line) noexcept nogil
cdef void cut_store_line(Engine* engine) noexcept nogil
cdef void disown_store_line(Engine* engine) noexcept nogil
