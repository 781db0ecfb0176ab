from libc.stdint cimport int64_t

from ucomm.collectives.tasks.team cimport Team
from ucomm.core.datatype.view cimport Part


cdef bint send_briefly(Team team, x, dest, tag) except -1
cdef bint send_part_briefly(Team team, Part* part, int64_t dest, int64_t tag) except -1
cdef bint receive_briefly(Team team, source, tag, out) except -1
cdef bint receive_part_briefly(Team team, Part* part, int64_t source, int64_t* tag) except -1
cdef bint can_swap_briefly(Team team, const Part* x, const Part* out, int64_t source) noexcept
cdef bint open_swap_briefly(Team team, x, dest, source, tag, out) except -1
