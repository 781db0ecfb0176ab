from libc.stdint cimport int64_t

from ucomm.collectives.cuda.operands cimport Operands
from ucomm.collectives.cuda.work cimport GpuAttempt


cdef int choose_staged(Operands operands, bint is_local) except -1
cdef bytes offer(GpuAttempt attempt, int64_t round, int64_t rounds)
cdef int lead_offers(GpuAttempt attempt, int64_t round, int64_t rounds) except -1
cdef bint apply_result(GpuAttempt attempt) except -1
