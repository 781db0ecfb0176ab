from ucomm.collectives.tasks.request cimport Collective, Exchange
from ucomm.collectives.tasks.team cimport Team


cdef Collective broadcast(Team team, x, int root, out)
cdef Collective routed_by_size(Exchange request)
cdef Collective scattering(Team team, parts, int root, out)
cdef Collective row_scattering(Team team, x, counts, int root, out)
