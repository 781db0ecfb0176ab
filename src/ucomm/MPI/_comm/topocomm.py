"""The communicators whose ranks have neighbours."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ucomm.comm.communicator import Comm as NativeComm
from ucomm.comm.topology import Cart, Graph
from ucomm.MPI._base import constants
from ucomm.MPI._base.comm_state import CommState, collective
from ucomm.MPI._base.constants import ERR_ARG, ERR_DIMS, ERR_TOPOLOGY
from ucomm.MPI._base.errhandlers import reported
from ucomm.MPI._base.errors import failure, whole_number
from ucomm.MPI._coll.persistent import PersistentNeighborCollectives
from ucomm.MPI._coll.pickled import NeighborObjects
from ucomm.MPI._comm.intracomm import Intracomm
from ucomm.MPI._comm.topo import (
    AdjacentEdges,
    Cartesian,
    Edges,
    integers,
    one_each,
    require_ranks,
    with_proc_null,
)
from ucomm.runtime.cart import Grid


class Topocomm(Intracomm, PersistentNeighborCollectives, NeighborObjects):
    """A communicator with a topology."""

    __slots__ = ()
    _kinds: tuple[int, ...] = (constants.CART, constants.GRAPH, constants.DIST_GRAPH)

    @classmethod
    def _suits(cls, state: CommState) -> bool:
        return state.topology is not None and state.topology.kind in cls._kinds

    def _shape(self, call: str) -> Any:
        state = self._usable(call)
        if not self._suits(state):
            raise failure(ERR_TOPOLOGY, f"{call}: the communicator has no such topology")
        return state.topology

    @property
    def inoutedges(self) -> Edges:
        """The sources and the destinations."""
        sources, destinations = self._shape("inoutedges").edges
        return list(sources), list(destinations)

    @property
    def inedges(self) -> list[int]:
        """The ranks that blocks come from, in order."""
        return self.inoutedges[0]

    @property
    def outedges(self) -> list[int]:
        """The ranks that blocks go to, in order."""
        return self.inoutedges[1]

    @property
    def degrees(self) -> tuple[int, int]:
        """The numbers of sources and of destinations."""
        return self.indegree, self.outdegree

    @property
    def indegree(self) -> int:
        """The number of sources."""
        return len(self.inedges)

    @property
    def outdegree(self) -> int:
        """The number of destinations."""
        return len(self.outedges)


class Cartcomm(Topocomm):
    """Ranks on a grid. The neighbours are, for each axis, one step down and one step up."""

    __slots__ = ()
    _kinds = (constants.CART,)

    def Get_dim(self) -> int:
        """Return the number of axes."""
        return len(self._shape("Get_dim").dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        """Return the dims, the periods, and this rank's coordinates."""
        grid = self._shape("Get_topo").grid
        return list(grid.dims), list(map(int, grid.periods)), list(grid.coords)

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)

    @property
    def dims(self) -> list[int]:
        """The number of ranks along each axis."""
        return self.Get_topo()[0]

    @property
    def periods(self) -> list[int]:
        """Whether each axis wraps around."""
        return self.Get_topo()[1]

    @property
    def coords(self) -> list[int]:
        """This rank's position."""
        return self.Get_topo()[2]

    @reported
    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        """Return the rank at a position, which wraps on periodic axes."""
        grid: Grid = self._shape("Get_cart_rank").grid
        rank = grid.rank_at(integers(one_each(coords, len(grid.dims), "coordinates")))
        if rank is None:
            raise failure(ERR_ARG, f"Get_cart_rank: {coords} is outside the grid of {grid.dims}")
        return rank

    @reported
    def Get_coords(self, rank: int) -> list[int]:
        """Return a rank's position."""
        shape, rank = self._shape("Get_coords"), whole_number(rank)
        require_ranks([rank], shape.size)
        return [int(coord) for coord in np.unravel_index(rank, shape.dims)]

    @reported
    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        """Return the source and the destination for moving data along an axis."""
        grid: Grid = self._shape("Shift").grid
        if not 0 <= direction < len(grid.dims):
            raise failure(ERR_ARG, f"Shift: a grid of {grid.dims} has no axis {direction}")
        source, dest = with_proc_null(grid.shift(int(direction), whole_number(disp)))
        return source, dest

    @collective
    @reported
    def Sub(self, remain_dims: Sequence[bool]) -> "Cartcomm":
        """Return the grid through this rank along the axes that remain."""
        keep = one_each(remain_dims, len(self._shape("Sub").dims), "flags")
        native: Any = self._working("Sub").native
        made: Cartcomm = self._child(
            from_native(native.sub(list(map(bool, keep))))._state, Cartcomm
        )
        return made


class Graphcomm(Topocomm):
    """Ranks on a graph that each of them knows whole."""

    __slots__ = ()
    _kinds = (constants.GRAPH,)

    def Get_topo(self) -> tuple[list[int], list[int]]:
        """Return the index and the edges."""
        shape = self._shape("Get_topo")
        return list(shape.index), list(shape.ends)

    def Get_dims(self) -> tuple[int, int]:
        """Return the numbers of nodes and of edges."""
        return self.nnodes, self.nedges

    @reported
    def Get_neighbors(self, rank: int) -> list[int]:
        """Return a rank's neighbours."""
        shape, rank = self._shape("Get_neighbors"), whole_number(rank)
        require_ranks([rank], shape.size)
        return list(shape.neighbors[rank])

    def Get_neighbors_count(self, rank: int) -> int:
        """Return how many neighbours a rank has."""
        return len(self.Get_neighbors(rank))

    dims = property(Get_dims)
    topo = property(Get_topo)
    neighbors, nneighbors = Topocomm.outedges, Topocomm.outdegree

    @property
    def index(self) -> list[int]:
        """Where each node's edges end."""
        return self.Get_topo()[0]

    @property
    def edges(self) -> list[int]:
        """All nodes' neighbours, one after another."""
        return self.Get_topo()[1]

    @property
    def nnodes(self) -> int:
        """The number of nodes."""
        return len(self.index)

    @property
    def nedges(self) -> int:
        """The number of edges."""
        return len(self.edges)


class Distgraphcomm(Topocomm):
    """Ranks on a directed graph, of which each knows its own edges."""

    __slots__ = ()
    _kinds = (constants.DIST_GRAPH,)

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        """Return the numbers of sources and of destinations, and whether there are weights."""
        return *self.degrees, self._shape("Get_dist_neighbors_count").weights is not None

    def Get_dist_neighbors(self) -> tuple[list[int], list[int], Edges | None]:
        """Return the sources, the destinations, and the weights of both or None."""
        weights = self._shape("Get_dist_neighbors").weights
        return *self.inoutedges, weights and (list(weights[0]), list(weights[1]))


CLASSES = {kind._kinds[0]: kind for kind in (Cartcomm, Graphcomm, Distgraphcomm)}


def from_native(comm: NativeComm) -> Intracomm:
    state = CommState(comm)
    if isinstance(comm, Cart):
        state.topology = Cartesian(comm.dims, comm.periods)
        state.topology.over(state.team)
    elif isinstance(comm, Graph):
        edges = with_proc_null(comm.sources), with_proc_null(comm.destinations)
        state.topology = AdjacentEdges(comm.size, *edges, None, None)
    return (Intracomm if state.topology is None else CLASSES[state.topology.kind])._of(state)


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Return ``dims`` with its zeros filled in evenly; a number stands for so many zeros."""
    wanted = integers(dims) if np.iterable(dims) else [0] * operator.index(dims)
    try:
        return list(Grid(whole_number(nnodes), 0, wanted, False).dims)
    except ValueError as error:
        raise failure(ERR_DIMS, str(error).replace("cart:", "Compute_dims:")) from None
