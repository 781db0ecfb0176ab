from ucomm.collectives.calls.peers cimport Neighbors
from ucomm.collectives.calls.results cimport ListResult
from ucomm.collectives.tasks.request cimport Collective, Exchange
from ucomm.collectives.tasks.team cimport Team


cdef Collective init_bcast(Team team, x, int root, out)
cdef Collective sized_bcast(Exchange request)
cdef Collective init_scatter(Team team, int kind, x, counts, int root, out)
cdef ListResult gather_payloads(Team team, int kind, int family, x, int root)
cdef Collective init_gather(Team team, int kind, x, int root, Neighbors neighbors, out)
cdef Collective init_gatherv(
    Team team, int kind, x, int root, Neighbors neighbors, recv_counts, out)
cdef Collective init_alltoall(Team team, int kind, Neighbors neighbors, parts, out)
cdef Collective init_alltoallv(
    Team team, int kind, Neighbors neighbors, x, counts, recv_counts, out)
cdef ListResult init_list_exchange(Team team, int kind, Neighbors neighbors, items, out)
