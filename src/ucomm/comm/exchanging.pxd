from ucomm.collectives.collective cimport Collective
from ucomm.collectives.team cimport Team
from ucomm.comm.pattern cimport Neighbors


cdef Collective exchanging(Team team, int kind, Neighbors neighbors, parts, out)
cdef Collective row_exchanging(
    Team team, int kind, Neighbors neighbors, x, counts, recv_counts, out)
cdef Collective view_exchanging(Team team, int kind, Neighbors neighbors, send_views, recv_views)
