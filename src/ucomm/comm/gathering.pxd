from ucomm.collectives.collective cimport Collective
from ucomm.collectives.team cimport Team
from ucomm.comm.pattern cimport Neighbors
from ucomm.comm.results cimport Listing


cdef Listing gather_payloads(Team team, int kind, int family, x, int root)
cdef Collective gathering(Team team, int kind, int family, x, int root, Neighbors neighbors, out)
cdef Collective row_gathering(
    Team team, int kind, int family, x, int root, Neighbors neighbors, recv_counts, out)
