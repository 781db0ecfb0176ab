from ucomm.core.datatype.view cimport BufferView, Descriptor
from ucomm.core.transport.engine cimport Engine, Transfer


cdef int install_pipelines(Engine* engine) except -1
cdef void refuse_unwanted_pipelines(Engine* engine) noexcept nogil
cdef Transfer* next_without_buffer(Engine* engine, Descriptor* wanted) noexcept nogil
cdef void provide_buffer(Engine* engine, Transfer* receive, const BufferView* buffer) noexcept nogil
