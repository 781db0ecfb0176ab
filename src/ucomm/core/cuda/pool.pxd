from libc.stdint cimport int64_t

from ucomm.core.datatype.view cimport Block, Residence


cdef Block* take_block(Residence* home, int64_t nbytes, bint pinned) noexcept nogil
cdef bint drain(void* stream) noexcept nogil
cdef void give_back(Block* block) noexcept nogil
cdef bint is_idle(Block* block) noexcept nogil
