from libc.stdint cimport int64_t

from ucomm.collectives.tasks.request cimport Collective, Reduction
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Buffer


cdef Collective reduction(Team team, int kind, x, op, int root, out, bint reproducible)
cdef Collective scattered_reduction(Team team, x, op, counts, out, bint reproducible)
cdef Reduction array_reduction(
    Team team, int kind, int op, int root, Buffer input, Buffer output, int64_t itemsize,
    bint reproducible)
