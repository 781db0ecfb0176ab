"""Communicators whose ranks have neighbours: grids and graphs."""

cimport cython

from ucomm._util.arguments cimport rank_argument
from ucomm.collectives.base.signature cimport (
    CART, GRAPH, NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALL, NEIGHBOR_ALLTOALLV,
    NEIGHBOR_ALLTOALLW)
from ucomm.collectives.calls.alltoall cimport exchanging, row_exchanging, view_exchanging
from ucomm.collectives.calls.gather cimport gathering, row_gathering
from ucomm.collectives.calls.peers cimport Neighbors
from ucomm.collectives.calls.repeats cimport Repeats, views_key
from ucomm.collectives.tasks.composite cimport start
from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team
from ucomm.comm.communicator cimport Comm, collective_scope
from ucomm.comm.halo cimport halo_exchanging
from ucomm.comm.message_comm cimport team_of
from ucomm.core.worker.request cimport deadline_of
from ucomm.runtime.comm_create cimport deriving

from collections import Counter

from ucomm.comm.communicator import collective
from ucomm.errors import MismatchError
from ucomm.runtime.cart import Grid


cdef class Topology(Comm):
    """A communicator in which each rank sends to its destinations and receives from its sources."""

    cdef Neighbors neighbors

    @property
    def _neighbors(self):
        return self.neighbors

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
        cdef Repeats repeats = self.repeats
        result = repeats.run_again(NEIGHBOR_ALLGATHER, x, out, None, None, deadline)
        if result is not repeats:
            return result
        _scope = collective_scope(self, stream, True)
        return repeats.run_first(
            gathering(
                team_of(self), NEIGHBOR_ALLGATHER, NEIGHBOR_ALLTOALL, x, -1, self.neighbors, out),
            x, out, None, None, deadline)

    @collective
    def ineighbor_allgather(self, x, *, out=None, stream=None):
        """Start ``neighbor_allgather``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return start(gathering(
            team_of(self), NEIGHBOR_ALLGATHER, NEIGHBOR_ALLTOALL, x, -1, self.neighbors, out)
        ).release_to_caller()

    @collective
    def neighbor_allgatherv(self, x, *, recv_counts=None, out=None, stream=None, timeout=None):
        """Like ``allgatherv``, with the rows of each source."""
        cdef double deadline = deadline_of(timeout)
        cdef Repeats repeats = self.repeats
        option = [recv_counts]
        result = repeats.run_again(NEIGHBOR_ALLGATHERV, x, out, None, option, deadline)
        if result is not repeats:
            return result
        _scope = collective_scope(self, stream, True)
        return repeats.run_first(
            row_gathering(
                team_of(self), NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALL, x, -1, self.neighbors,
                recv_counts, out),
            x, out, None, option, deadline)

    @collective
    def ineighbor_allgatherv(self, x, *, recv_counts=None, out=None, stream=None):
        """Start ``neighbor_allgatherv``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return start(row_gathering(
            team_of(self), NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALL, x, -1, self.neighbors,
            recv_counts, out)).release_to_caller()

    @collective
    def neighbor_alltoall(self, parts, *, out=None, stream=None, timeout=None):
        """Like ``alltoall``, with a part for each destination and a part from each source."""
        cdef double deadline = deadline_of(timeout)
        cdef Repeats repeats = self.repeats
        result = repeats.run_again(NEIGHBOR_ALLTOALL, parts, out, None, None, deadline)
        if result is not repeats:
            return result
        _scope = collective_scope(self, stream, True)
        return repeats.run_first(
            exchanging(team_of(self), NEIGHBOR_ALLTOALL, self.neighbors, parts, out),
            parts, out, None, None, deadline)

    @collective
    def ineighbor_alltoall(self, parts, *, out=None, stream=None):
        """Start ``neighbor_alltoall``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return start(exchanging(
            team_of(self), NEIGHBOR_ALLTOALL, self.neighbors, parts, out)).release_to_caller()

    @collective
    def neighbor_alltoallv(self, x, counts, *, recv_counts=None, out=None, stream=None,
                           timeout=None):
        """Like ``alltoallv``, with a count for each destination and for each source."""
        cdef double deadline = deadline_of(timeout)
        cdef Repeats repeats = self.repeats
        option = [counts, recv_counts]
        result = repeats.run_again(NEIGHBOR_ALLTOALLV, x, out, None, option, deadline)
        if result is not repeats:
            return result
        _scope = collective_scope(self, stream, True)
        return repeats.run_first(
            row_exchanging(
                team_of(self), NEIGHBOR_ALLTOALLV, self.neighbors, x, counts, recv_counts, out),
            x, out, None, option, deadline)

    @collective
    def ineighbor_alltoallv(self, x, counts, *, recv_counts=None, out=None, stream=None):
        """Start ``neighbor_alltoallv``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return start(row_exchanging(
            team_of(self), NEIGHBOR_ALLTOALLV, self.neighbors, x, counts, recv_counts, out)
        ).release_to_caller()

    @collective
    def neighbor_alltoallw(self, send_views, recv_views, *, stream=None, timeout=None):
        """Like ``alltoallw``, with a view for each destination and for each source."""
        cdef double deadline = deadline_of(timeout)
        cdef Repeats repeats = self.repeats
        key = views_key(send_views, recv_views)
        result = repeats.run_again(NEIGHBOR_ALLTOALLW, send_views, recv_views, key, None, deadline)
        if result is not repeats:
            return result
        _scope = collective_scope(self, stream, True)
        return repeats.run_first(
            view_exchanging(
                team_of(self), NEIGHBOR_ALLTOALLW, self.neighbors, send_views, recv_views),
            send_views, recv_views, key, None, deadline)

    @collective
    def ineighbor_alltoallw(self, send_views, recv_views, *, stream=None):
        """Start ``neighbor_alltoallw``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return start(view_exchanging(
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
        return start(self.cutting(keep)).run(deadline)

    @collective
    def isub(self, keep):
        """Start ``sub``, and return its Request."""
        return start(self.cutting(keep)).release_to_caller()

    cdef Collective cutting(self, keep):
        keep = self.grid.flags("sub: keep", keep)
        ranks, dims, periods = self.grid.sub(keep)
        grid = Grid(len(ranks), ranks.index(self.rank), dims, periods)

        def finish(derive, claims):
            require_same("sub", "keep", claims)
            return new_cart(derive(ranks), grid)

        return deriving(team_of(self), CART, keep, finish)

    @collective
    def halo_exchange(self, grid, width=1, *, bint corners=False, stream=None, timeout=None):
        """Fill, in place, the ghost cells at both ends of the first ``len(dims)`` axes.

        ``width`` is one number or one per axis. Cells beyond an edge that is not periodic are left
        alone, and so are the corners unless asked for. Returns ``grid``.
        """
        cdef double deadline = deadline_of(timeout)
        _scope = collective_scope(self, stream, True)
        return start(halo_exchanging(
            team_of(self), self.grid, self.halos, grid, width, corners)).run(deadline)

    @collective
    def ihalo_exchange(self, grid, width=1, *, bint corners=False, stream=None):
        """Start ``halo_exchange``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return start(halo_exchanging(
            team_of(self), self.grid, self.halos, grid, width, corners)).release_to_caller()

    def _like(self, team):
        return new_cart(team, self.grid)


@cython.final
cdef class Graph(Topology):
    """Ranks joined by directed edges, which may repeat or loop back."""

    def _like(self, team):
        return new_graph(team, self.neighbors)


cpdef Cart new_cart(Team team, grid):
    cdef Cart cart = Cart.__new__(Cart)
    cart.adopt(team)
    cart.grid = grid
    cart.halos = {}
    # What a rank sends down arrives from above, which matters when one rank is both neighbours.
    crossed = [place ^ 1 for place in range(len(grid.neighbors))]
    cart.neighbors = Neighbors(grid.neighbors, grid.neighbors, len(grid.neighbors), crossed)
    return cart


cpdef Graph new_graph(Team team, Neighbors neighbors):
    cdef Graph graph = Graph.__new__(Graph)
    graph.adopt(team)
    graph.neighbors = neighbors
    return graph


cpdef int require_same(str call, str name, list claims) except -1:
    for rank, claim in enumerate(claims):
        if claim != claims[0]:
            raise MismatchError(
                f"{call}: rank 0 passed {name} {claims[0]}, but rank {rank} passed {claim}; "
                "every rank must pass the same")
    return 0


def making_cart(Team team, dims, periods):
    grid = Grid(team.size, team.rank, dims, periods)

    def finish(derive, claims):
        require_same("cart", "dims and periods", claims)
        return new_cart(derive(range(team.size)), grid)

    return deriving(team, CART, (grid.dims, grid.periods), finish)


cdef list edge_list(ranks, int size, str name):
    try:
        ranks = list(ranks)
    except TypeError:
        raise TypeError(f"graph: {name} must be a sequence of ranks, not {ranks!r}") from None
    return [
        None if rank is None else rank_argument(rank, size, "graph", f"an entry of {name}")
        for rank in ranks]


cpdef int require_matching_edges(list claims) except -1:
    sent = Counter([
        (rank, dest) for rank, (_, ends) in enumerate(claims) for dest in ends if dest is not None])
    expected = Counter([
        (source, rank) for rank, (ends, _) in enumerate(claims) for source in ends
        if source is not None])
    for source, dest in (sent - expected) + (expected - sent):
        raise MismatchError(
            f"graph: rank {source} lists {sent[source, dest]} edges to rank {dest}, but rank "
            f"{dest} lists {expected[source, dest]} from rank {source}; both ends must list "
            "every edge")
    return 0


def making_graph(Team team, sources, destinations):
    sources = edge_list(sources, team.size, "sources")
    destinations = edge_list(destinations, team.size, "destinations")

    def finish(derive, claims):
        require_matching_edges(claims)
        max_degree = max([len(ends) for _, ends in claims])
        return new_graph(derive(range(team.size)), Neighbors(destinations, sources, max_degree))

    return deriving(team, GRAPH, (sources, destinations), finish)
