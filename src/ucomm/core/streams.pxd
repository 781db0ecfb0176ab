from ucomm.core.engine cimport Engine, Transfer
from ucomm.core.part cimport Descriptor, Part


cdef void install_streams(Engine* engine) noexcept nogil
cdef void refuse_unwanted_streams(Engine* engine) noexcept nogil
cdef Transfer* next_without_room(Engine* engine, Descriptor* wanted) noexcept nogil
cdef void provide_room(Engine* engine, Transfer* receive, const Part* room) noexcept nogil
