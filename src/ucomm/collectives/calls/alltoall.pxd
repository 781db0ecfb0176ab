from ucomm.collectives.calls.peers cimport Neighbors
from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team


cdef Collective exchanging(Team team, int kind, Neighbors neighbors, parts, out)
cdef Collective row_exchanging(
    Team team, int kind, Neighbors neighbors, x, counts, recv_counts, out)
cdef Collective view_exchanging(Team team, int kind, Neighbors neighbors, send_views, recv_views)
