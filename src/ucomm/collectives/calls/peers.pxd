cimport cython

from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLTOALL, ALLTOALLV, ALLTOALLW, BCAST, EXSCAN, GATHER, GATHERV, NEIGHBOR_ALLGATHER,
    NEIGHBOR_ALLTOALL, NEIGHBOR_ALLTOALLW, REDUCE, REDUCE_SCATTER, SCAN, SCATTER, SCATTERV)
from ucomm.collectives.tasks.request cimport Exchange
from ucomm.collectives.tasks.team cimport Team


@cython.final
cdef class Neighbors:
    cdef readonly tuple destinations
    cdef readonly tuple sources
    cdef int outdegree
    cdef int indegree
    cdef int* peers  # the destinations, then the source of each incoming block
    cdef int* positions  # of each incoming block, among those that its source sends to this rank
    cdef int* order  # the incoming block of each source
    cdef bint fits_directory  # no rank has more edges than shared memory can list


cdef int open_exchange(
    Exchange request, Team team, int kind, int root, Neighbors neighbors) except -1
cdef int open_bcast(Exchange request, Team team, int root, bint root_receives) except -1


cdef inline int family_of(int kind) noexcept:
    """The collective whose pattern of peers a call has. A reduction's is that of its operands."""
    if kind == BCAST:
        return BCAST
    if kind in (SCATTER, SCATTERV):
        return SCATTER
    if kind in (GATHER, GATHERV, REDUCE):
        return GATHER
    if kind in (ALLTOALL, ALLTOALLV, ALLTOALLW, REDUCE_SCATTER):
        return ALLTOALL
    if kind == NEIGHBOR_ALLTOALL or NEIGHBOR_ALLGATHER <= kind <= NEIGHBOR_ALLTOALLW:
        return NEIGHBOR_ALLTOALL
    return ALLGATHER


cdef inline bint has_root(int kind) noexcept:
    return family_of(kind) in (BCAST, SCATTER, GATHER)


cdef inline int operand_count(Team team, int kind, int root) noexcept:
    """How many ranks, from rank 0 on, contribute to this rank's result; 0 if it gets none."""
    if kind == SCAN or kind == EXSCAN:
        return team.queue.rank + (kind == SCAN)
    return team.queue.size if kind != REDUCE or team.queue.rank == root else 0
