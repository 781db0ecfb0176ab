"""Who sends a part to whom, in each family of exchanges."""

cimport cython
from libc.stdlib cimport free, malloc

from ucomm.collectives.base.queue cimport EVERYONE, NOBODY
from ucomm.collectives.base.signature cimport ALLGATHER, ALLTOALL, GATHER
from ucomm.collectives.calls.results cimport address
from ucomm.collectives.shm.move cimport MAX_SHM_PARTS
from ucomm.collectives.tasks.request cimport Exchange, incoming, outgoing
from ucomm.collectives.tasks.team cimport Team


@cython.final
cdef class Neighbors:
    """A rank's edges, where None is nobody.

    Between two ranks, the k-th part sent is the k-th received, going through the sources in
    ``matching_order``. ``max_degree`` is over all ranks.
    """

    def __init__(self, destinations, sources, max_degree, matching_order=None):
        self.destinations = tuple(destinations)
        self.sources = tuple(sources)
        self.outdegree = len(self.destinations)
        self.indegree = len(self.sources)
        self.fits_directory = max_degree <= MAX_SHM_PARTS
        self.peers = <int*>malloc((self.outdegree + 3 * self.indegree + 1) * sizeof(int))
        if self.peers == NULL:
            raise MemoryError()
        self.positions = self.peers + self.outdegree + self.indegree
        self.order = self.positions + self.indegree
        cdef int index
        for index, rank in enumerate(self.destinations):
            self.peers[index] = NOBODY if rank is None else rank
        seen = {}
        for index, place in enumerate(matching_order or range(self.indegree)):
            rank = self.sources[place]
            self.peers[self.outdegree + index] = NOBODY if rank is None else rank
            self.positions[index] = seen[rank] = seen.get(rank, -1) + 1
            self.order[<int>place] = index

    def __dealloc__(self):
        free(self.peers)


cdef int open_pattern(
        Exchange request, Team team, int kind, int family, int root,
        Neighbors neighbors) except -1:
    """Open a gather, an allgather, an alltoall or an exchange with neighbours."""
    cdef int size = team.queue.size
    cdef int rank = team.queue.rank
    cdef int index
    if family == ALLGATHER or family == GATHER:
        request.open(
            team, kind, family, 1, size if family == ALLGATHER or rank == root else 0, root)
        outgoing(request, 0).peer = EVERYONE if family == ALLGATHER else root
        for index in range(request.state.receives):
            address(incoming(request, index), index, 0)
    elif family == ALLTOALL:
        request.open(team, kind, family, size, size, root)
        for index in range(size):
            outgoing(request, index).peer = index
            address(incoming(request, index), index, rank)
    else:
        request.open(team, kind, family, neighbors.outdegree, neighbors.indegree, root)
        request.state.by_occurrence = True
        request.fits_directory = neighbors.fits_directory
        for index in range(neighbors.outdegree):
            outgoing(request, index).peer = neighbors.peers[index]
        for index in range(neighbors.indegree):
            address(incoming(request, index), neighbors.peers[neighbors.outdegree + index],
                    neighbors.positions[index])
        request.pattern = neighbors
        request.order = neighbors.order
    return 0
