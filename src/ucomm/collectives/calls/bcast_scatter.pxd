from ucomm.collectives.tasks.request cimport Collective, Exchange
from ucomm.collectives.tasks.team cimport Team


cdef Collective init_bcast(Team team, x, int root, out)
cdef Collective sized_bcast(Exchange request)
cdef Collective init_scatter(Team team, parts, int root, out)
cdef Collective init_scatterv(Team team, x, counts, int root, out)
