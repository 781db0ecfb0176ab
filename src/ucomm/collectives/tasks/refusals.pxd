from libc.stdint cimport int64_t

from ucomm.collectives.tasks.team cimport Team

cdef int64_t calls_made  # on all teams, whether queued or refused

cdef void count_refusal(Team team) noexcept
cdef void record_call(Team team) noexcept
