from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team


cdef Collective init_reduce(Team team, int kind, x, op, int root, out, bint reproducible)
cdef Collective init_reduce_scatter(Team team, x, op, counts, out, bint reproducible)
