from libc.stdint cimport int64_t

from ucomm.collectives.cuda.attempt cimport Attempt


cdef bytes offer(Attempt attempt, int64_t round, int64_t rounds)
cdef int lead_offers(Attempt attempt, int64_t round, int64_t rounds) except -1
cdef bint take_verdict(Attempt attempt) except -1
