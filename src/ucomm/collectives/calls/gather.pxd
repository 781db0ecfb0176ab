from ucomm.collectives.calls.peers cimport Neighbors
from ucomm.collectives.calls.results cimport ListResult
from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team


cdef ListResult gather_payloads(Team team, int kind, int family, x, int root)
cdef Collective init_gather(Team team, int kind, x, int root, Neighbors neighbors, out)
cdef Collective init_gatherv(
    Team team, int kind, x, int root, Neighbors neighbors, recv_counts, out)
