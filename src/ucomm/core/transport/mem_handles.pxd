from ucomm.core.datatype.view cimport ScratchBlock
from ucomm.core.transport.engine cimport Engine
from ucomm.core.ucx.ucp cimport ucp_mem_h


cdef ucp_mem_h handle_of(Engine* engine, const ScratchBlock* block) noexcept nogil
cdef void release_handles(Engine* engine) noexcept nogil
