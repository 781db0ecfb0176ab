from ucomm.collectives.collective cimport Collective
from ucomm.collectives.team cimport Team


cdef Collective reduction(Team team, int kind, x, op, int root, out, bint reproducible)
cdef Collective scattered_reduction(Team team, x, op, counts, out, bint reproducible)
