from libc.stdint cimport int64_t

from ucomm.collectives.cuda.attempt cimport GpuAttempt


cdef bytes offer(GpuAttempt attempt, int64_t round, int64_t rounds)
cdef int lead_offers(GpuAttempt attempt, int64_t round, int64_t rounds) except -1
cdef bint apply_result(GpuAttempt attempt) except -1
