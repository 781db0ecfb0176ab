"""Communicators whose ranks have neighbours: grids and graphs."""

cimport cython

from ucomm._util.arguments cimport rank_argument
from ucomm.collectives.base.signature cimport (
    NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALL, NEIGHBOR_ALLTOALLV,
    NEIGHBOR_ALLTOALLW)
from ucomm.collectives.calls.alltoall cimport init_alltoall, init_alltoallv, init_alltoallw
from ucomm.collectives.calls.gather cimport init_gather, init_gatherv
from ucomm.collectives.calls.peers cimport Neighbors
from ucomm.collectives.tasks.composite cimport start
from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team
from ucomm.comm.communicator cimport Comm, collective_scope
from ucomm.comm.halo cimport init_halo_exchange
from ucomm.comm.message_comm cimport team_of
from ucomm.core.worker.request cimport deadline_of

from ucomm.comm.communicator import collective
from ucomm.errors import MismatchError
from ucomm.runtime.cart import Grid
from ucomm.runtime.comm_create import init_topology
from ucomm.runtime.topology import CartTopo, DistGraphTopo


cdef class Topology(Comm):
    """A communicator in which each rank sends to its destinations and receives from its sources."""

    cdef Neighbors neighbors
    cdef readonly object _topo

    def _like(self, team):
        return topology_of(team, self._topo)

    @property
    def sources(self):
        """The ranks that parts come from, in order; None where a neighbour is missing."""
        return self.neighbors.sources

    @property
    def destinations(self):
        """The ranks that parts go to, in order; None where a neighbour is missing."""
        return self.neighbors.destinations

    @collective
    def neighbor_allgather(self, x, *, out=None, stream=None, timeout=None):
        """Send ``x`` to every destination, and return a part per source, as ``allgather`` does."""
        cdef double deadline = deadline_of(timeout)
        _scope = collective_scope(self, stream, True)
        return start(init_gather(
            team_of(self), NEIGHBOR_ALLGATHER, x, -1, self.neighbors, out)).run(deadline)

    @collective
    def ineighbor_allgather(self, x, *, out=None, stream=None):
        """Start ``neighbor_allgather``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return start(init_gather(
            team_of(self), NEIGHBOR_ALLGATHER, x, -1, self.neighbors, out)).release_to_caller()

    @collective
    def neighbor_allgatherv(self, x, *, recv_counts=None, out=None, stream=None, timeout=None):
        """Like ``allgatherv``, with the rows of each source."""
        cdef double deadline = deadline_of(timeout)
        _scope = collective_scope(self, stream, True)
        return start(init_gatherv(
            team_of(self), NEIGHBOR_ALLGATHERV, x, -1, self.neighbors, recv_counts, out)
        ).run(deadline)

    @collective
    def ineighbor_allgatherv(self, x, *, recv_counts=None, out=None, stream=None):
        """Start ``neighbor_allgatherv``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return start(init_gatherv(
            team_of(self), NEIGHBOR_ALLGATHERV, x, -1, self.neighbors, recv_counts, out)
        ).release_to_caller()

    @collective
    def neighbor_alltoall(self, parts, *, out=None, stream=None, timeout=None):
        """Like ``alltoall``, with a part for each destination and a part from each source."""
        cdef double deadline = deadline_of(timeout)
        _scope = collective_scope(self, stream, True)
        return start(init_alltoall(
            team_of(self), NEIGHBOR_ALLTOALL, self.neighbors, parts, out)).run(deadline)

    @collective
    def ineighbor_alltoall(self, parts, *, out=None, stream=None):
        """Start ``neighbor_alltoall``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return start(init_alltoall(
            team_of(self), NEIGHBOR_ALLTOALL, self.neighbors, parts, out)).release_to_caller()

    @collective
    def neighbor_alltoallv(self, x, counts, *, recv_counts=None, out=None, stream=None,
                           timeout=None):
        """Like ``alltoallv``, with a count for each destination and for each source."""
        cdef double deadline = deadline_of(timeout)
        _scope = collective_scope(self, stream, True)
        return start(init_alltoallv(
            team_of(self), NEIGHBOR_ALLTOALLV, self.neighbors, x, counts, recv_counts, out)
        ).run(deadline)

    @collective
    def ineighbor_alltoallv(self, x, counts, *, recv_counts=None, out=None, stream=None):
        """Start ``neighbor_alltoallv``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return start(init_alltoallv(
            team_of(self), NEIGHBOR_ALLTOALLV, self.neighbors, x, counts, recv_counts, out)
        ).release_to_caller()

    @collective
    def neighbor_alltoallw(self, send_views, recv_views, *, stream=None, timeout=None):
        """Like ``alltoallw``, with a view for each destination and for each source."""
        cdef double deadline = deadline_of(timeout)
        _scope = collective_scope(self, stream, True)
        return start(init_alltoallw(
            team_of(self), NEIGHBOR_ALLTOALLW, self.neighbors, send_views, recv_views)
        ).run(deadline)

    @collective
    def ineighbor_alltoallw(self, send_views, recv_views, *, stream=None):
        """Start ``neighbor_alltoallw``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return start(init_alltoallw(
            team_of(self), NEIGHBOR_ALLTOALLW, self.neighbors, send_views, recv_views)
        ).release_to_caller()


@cython.final
cdef class Cart(Topology):
    """Ranks on a grid. The neighbours are, for each axis, one step down and then one step up."""

    cdef object grid
    cdef dict halos

    @property
    def dims(self):
        """The number of ranks along each axis."""
        return self.grid.dims

    @property
    def periods(self):
        """Whether each axis wraps around."""
        return self.grid.periods

    @property
    def coords(self):
        """This rank's position."""
        return self.grid.coords

    def shift(self, axis, step=1):
        """Return ``(source, dest)`` for moving data along an axis; None past an edge."""
        return self.grid.shift(axis, step)

    @collective
    def sub(self, keep, *, timeout=None):
        """Return the grid through this rank along the axes for which ``keep`` is true."""
        cdef double deadline = deadline_of(timeout)
        return start(self.init_sub(keep)).run(deadline)

    @collective
    def isub(self, keep):
        """Start ``sub``, and return its Request."""
        return start(self.init_sub(keep)).release_to_caller()

    cdef Collective init_sub(self, keep):
        return init_topology(team_of(self), "sub", self._topo.sub(self.rank, keep), topology_of)

    @collective
    def halo_exchange(self, grid, width=1, *, bint corners=False, stream=None, timeout=None):
        """Fill, in place, the ghost cells at both ends of the first ``len(dims)`` axes.

        ``width`` is one number or one per axis. Cells beyond an edge that is not periodic are left
        alone, and so are the corners unless asked for. Returns ``grid``.
        """
        cdef double deadline = deadline_of(timeout)
        _scope = collective_scope(self, stream, True)
        return start(init_halo_exchange(
            team_of(self), self.grid, self.halos, grid, width, corners)).run(deadline)

    @collective
    def ihalo_exchange(self, grid, width=1, *, bint corners=False, stream=None):
        """Start ``halo_exchange``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return start(init_halo_exchange(
            team_of(self), self.grid, self.halos, grid, width, corners)).release_to_caller()


@cython.final
cdef class Graph(Topology):
    """Ranks joined by directed edges, which may repeat or loop back."""


def topology_of(Team team, topo):
    """Return the Cart or the Graph of a team and its ``Topo``."""
    cdef Topology comm
    if topo.flaw:
        raise MismatchError(topo.flaw)
    if topo.grid is None:
        comm = Graph.__new__(Graph)
    else:
        comm = Cart.__new__(Cart)
        (<Cart>comm).grid, (<Cart>comm).halos = topo.grid, {}
    comm.adopt(team)
    comm._topo, comm.neighbors = topo, topo.neighbors
    return comm


def init_cart(Team team, dims, periods):
    """Return the collective of ``Comm.cart``."""
    topo = CartTopo(Grid(team.size, team.rank, dims, periods))
    return init_topology(team, "cart", topo, topology_of)


def init_graph(Team team, sources, destinations):
    """Return the collective of ``Comm.graph``."""
    sources = edge_list(sources, team.size, "sources")
    topo = DistGraphTopo(team.size, sources, edge_list(destinations, team.size, "destinations"))
    return init_topology(team, "graph", topo, topology_of)


cdef list edge_list(ranks, int size, str name):
    try:
        ranks = list(ranks)
    except TypeError:
        raise TypeError(f"graph: {name} must be a sequence of ranks, not {ranks!r}") from None
    return [
        None if rank is None else rank_argument(rank, size, "graph", f"an entry of {name}")
        for rank in ranks]
