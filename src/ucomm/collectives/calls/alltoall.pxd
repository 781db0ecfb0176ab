from ucomm.collectives.calls.peers cimport Neighbors
from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team


cdef Collective init_alltoall(Team team, int kind, Neighbors neighbors, parts, out)
cdef Collective init_alltoallv(
    Team team, int kind, Neighbors neighbors, x, counts, recv_counts, out)
cdef Collective init_alltoallw(Team team, int kind, Neighbors neighbors, send_views, recv_views)
