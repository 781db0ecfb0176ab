"""Who sends a block to whom, in each collective that moves data."""

cimport cython
from libc.stdlib cimport free, malloc

from ucomm.collectives.base.queue cimport EVERYONE, NOBODY
from ucomm.collectives.base.signature cimport ALLTOALL, BCAST, GATHER, NEIGHBOR_ALLTOALL, SCATTER
from ucomm.collectives.shm.move cimport MAX_SHM_BLOCKS
from ucomm.collectives.tasks.request cimport (
    Exchange, incoming, open_table, outgoing)
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.datatype.view cimport BufferView
from ucomm.core.sys cimport always_inline  # no-cython-lint


@cython.final
cdef class Neighbors:
    """The ranks that this one sends to and receives from in a neighbourhood collective.

    None stands for nobody. Between two ranks, the k-th block sent is the k-th received, going
    through the sources in ``matching_order``. ``max_degree`` is over all ranks.
    """

    def __init__(self, destinations, sources, max_degree, matching_order=None):
        self.destinations = tuple(destinations)
        self.sources = tuple(sources)
        self.outdegree = len(self.destinations)
        self.indegree = len(self.sources)
        self.fits_directory = max_degree <= MAX_SHM_BLOCKS
        self.peers = <int*>malloc((self.outdegree + 3 * self.indegree + 1) * sizeof(int))
        if self.peers == NULL:
            raise MemoryError()
        self.positions = self.peers + self.outdegree + self.indegree
        self.order = self.positions + self.indegree
        cdef int index
        for index, rank in enumerate(self.destinations):
            self.peers[index] = NOBODY if rank is None else rank
        seen = {}
        for index, edge in enumerate(matching_order or range(self.indegree)):
            rank = self.sources[edge]
            self.peers[self.outdegree + index] = NOBODY if rank is None else rank
            self.positions[index] = seen[rank] = seen.get(rank, -1) + 1
            self.order[<int>edge] = index

    def __dealloc__(self):
        free(self.peers)


cdef inline void set_source(BufferView* block, int peer, int position) noexcept:
    block.peer = peer
    block.position = position


cdef int open_exchange(
        Exchange request, Team team, int kind, int root, Neighbors neighbors) except -1:
    """Give a new request its table of blocks, each with its peer and as yet no memory.

    With ``neighbors``, the blocks travel along those edges, whatever the kind of call.
    """
    if neighbors is not None:
        return open_edges(request, team, kind, root, neighbors)
    cdef int family = family_of(kind)
    cdef int size = team.queue.size
    cdef int rank = team.queue.rank
    cdef int sends = 1, receives = size
    cdef int index
    if family == BCAST:
        return open_bcast(request, team, root, False)
    if family == SCATTER:
        sends, receives = size if rank == root else 0, 1
    elif family == ALLTOALL:
        sends = size
    elif family == GATHER and rank != root:
        receives = 0
    open_table(request, team, kind, family, sends, receives, root)
    cdef BufferView* blocks = request.state.views
    cdef bint has_block_for_each = family == SCATTER or family == ALLTOALL
    if has_block_for_each:
        for index in range(sends):
            blocks[index].peer = index
    else:
        blocks[0].peer = root if family == GATHER else EVERYONE
    blocks += sends
    for index in range(receives):
        set_source(blocks + index, root if family == SCATTER else index, rank * has_block_for_each)
    return 0


cdef int open_bcast(Exchange request, Team team, int root, bint root_receives) except -1:
    """As ``open_exchange``, for a broadcast whose root may want a copy too."""
    cdef bint is_root = team.queue.rank == root
    open_table(request, team, BCAST, BCAST, is_root, root_receives or not is_root, root)
    if is_root:
        outgoing(request, 0).peer = EVERYONE
    if request.state.receives:
        set_source(incoming(request, 0), root, 0)
    return 0


cdef int open_edges(Exchange request, Team team, int kind, int root, Neighbors neighbors) except -1:
    cdef int outdegree = neighbors.outdegree
    cdef int index
    open_table(request, team, kind, NEIGHBOR_ALLTOALL, outdegree, neighbors.indegree, root)
    request.state.by_occurrence = True
    request.fits_directory = neighbors.fits_directory
    for index in range(outdegree):
        outgoing(request, index).peer = neighbors.peers[index]
    for index in range(neighbors.indegree):
        set_source(
            incoming(request, index), neighbors.peers[outdegree + index],
            neighbors.positions[index])
    request.neighbors = neighbors
    request.order = neighbors.order
    return 0
