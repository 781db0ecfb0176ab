from libc.stdint cimport int64_t

from ucomm.core.datatype.view cimport MemInfo, ScratchBlock


cdef ScratchBlock* take_block(MemInfo* home, int64_t nbytes, bint pinned) noexcept nogil
cdef bint drain(void* stream) noexcept nogil
cdef void give_back(ScratchBlock* block) noexcept nogil
cdef bint is_idle(ScratchBlock* block) noexcept nogil
