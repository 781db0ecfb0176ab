from ucomm.core.engine cimport Engine
from ucomm.core.part cimport Block
from ucomm.core.ucp cimport ucp_mem_h


cdef ucp_mem_h handle_of(Engine* engine, const Block* block) noexcept nogil
cdef void release_handles(Engine* engine) noexcept nogil
