"""The three kinds of topology, as a communicator's state keeps them."""

import itertools
import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ucomm.collectives.calls.peers import Neighbors
from ucomm.collectives.tasks.team import Team
from ucomm.comm.communicator import Comm, over
from ucomm.comm.topology import new_cart, new_graph, require_matching_edges, require_same
from ucomm.errors import MismatchError
from ucomm.MPI._base import constants
from ucomm.MPI._base.constants import (
    ERR_ARG,
    ERR_DIMS,
    ERR_RANK,
    PROC_NULL,
    UNWEIGHTED,
    WEIGHTS_EMPTY,
)
from ucomm.MPI._base.errors import failure
from ucomm.runtime.cart import Grid

Edges = tuple[list[int], list[int]]
"""A rank's sources and destinations."""


class Shape:
    kind: int
    size: int
    claim: Any
    """What each rank tells the others."""
    flaw = ""
    """Why the neighbour collectives cannot work. MPI lets such a topology be made."""

    def require_room(self, call: str, size: int) -> None:
        if self.size > size:
            raise failure(ERR_ARG, f"{call}: that takes {self.size} ranks, but there are {size}")

    def compare(self, call: str, claims: Sequence[Any]) -> None:
        require_same(call, "the topology", list(claims))

    def _over_edges(self, team: Team, everyone: Sequence[Edges]) -> Comm:
        ends = [
            [[None if rank == PROC_NULL else rank for rank in side] for side in edges]
            for edges in everyone
        ]
        try:
            require_matching_edges(ends)
        except MismatchError as error:
            self.flaw = str(error)
            return over(team)
        sources, destinations = ends[team.rank]
        return new_graph(team, Neighbors(destinations, sources, max(len(out) for _, out in ends)))


class Cartesian(Shape):
    kind = constants.CART

    def __init__(self, dims: Sequence[int], periods: Any) -> None:
        self.dims = integers(dims)
        if not np.iterable(periods):
            periods = [periods] * len(self.dims)
        self.periods = [bool(period) for period in one_each(periods, len(self.dims), "periods")]
        if min(self.dims, default=1) < 1:
            raise failure(ERR_DIMS, f"the dims {self.dims} must be positive; see Compute_dims")
        self.size = prod(self.dims)
        self.claim = self.dims, self.periods

    def over(self, team: Team) -> Comm:
        self.grid = Grid(self.size, team.rank, self.dims, self.periods)
        self.edges = (with_proc_null(self.grid.neighbors),) * 2
        return new_cart(team, self.grid)


class WholeGraph(Shape):
    kind = constants.GRAPH

    def __init__(self, index: Sequence[int], edges: Sequence[int]) -> None:
        self.index, self.ends = integers(index), integers(edges)
        if self.index[:1] == [0] and self.index[-1] == len(self.ends) and len(self.index) > 1:
            del self.index[0]  # mpi4py takes it with or without a leading zero
        self.size = len(self.index)
        cuts = [0, *self.index]
        if cuts != sorted(cuts) or cuts[-1] != len(self.ends):
            raise failure(ERR_ARG, f"the index {self.index} must rise to {len(self.ends)} edges")
        require_ranks(self.ends, self.size)
        self.neighbors = [self.ends[low:high] for low, high in itertools.pairwise(cuts)]
        self.claim = self.index, self.ends

    def over(self, team: Team) -> Comm:
        self.edges = (self.neighbors[team.rank],) * 2
        return self._over_edges(team, [(ends, ends) for ends in self.neighbors])


class AdjacentEdges(Shape):
    kind = constants.DIST_GRAPH

    def __init__(
        self, size: int, sources: Any, destinations: Any, sourceweights: Any, destweights: Any
    ) -> None:
        self.size = size
        self.claim = self.edges = integers(sources), integers(destinations)
        require_ranks([rank for ends in self.edges for rank in ends if rank != PROC_NULL], size)
        weights = [
            weights_of(given, len(ends))
            for given, ends in zip((sourceweights, destweights), self.edges, strict=True)
        ]
        self.weights = None if weights == [None, None] else (weights[0] or [], weights[1] or [])

    def compare(self, call: str, claims: Sequence[Edges]) -> None:
        self._everyone = claims

    def over(self, team: Team) -> Comm:
        return self._over_edges(team, vars(self).pop("_everyone"))


def dealt_edges(
    comm: Comm, sources: Any, degrees: Any, destinations: Any, weights: Any
) -> tuple[list[int], list[int], list[int] | None, list[int] | None]:
    """Tell both ends of each edge. Returns the arguments of Create_dist_graph_adjacent."""
    degrees = integers(one_each(degrees, len(sources), "degrees"))
    starts = [rank for rank, n in zip(integers(sources), degrees, strict=True) for _ in range(n)]
    ends = integers(one_each(destinations, len(starts), "destinations"))
    require_ranks(starts + ends, comm.size)
    weights = weights_of(weights, len(ends))
    news: list[Any] = [([], [], weights is not None) for _ in range(comm.size)]
    for start, end, weight in zip(starts, ends, weights or [0] * len(ends), strict=True):
        news[end][0].append((start, weight))
        news[start][1].append((end, weight))
    arrived = comm.alltoall(news)
    inward, outward = ([edge for item in arrived for edge in item[side]] for side in (0, 1))
    is_weighted = any(item[2] for item in arrived)
    return (
        [rank for rank, _ in inward],
        [rank for rank, _ in outward],
        [weight for _, weight in inward] if is_weighted else None,
        [weight for _, weight in outward] if is_weighted else None,
    )


def integers(values: Any) -> list[int]:
    return [] if values is None else [operator.index(value) for value in values]


def one_each(values: Any, count: int, name: str) -> Any:
    if len(values) != count:
        raise ValueError(f"the call needs {count} {name}, but got {len(values)}")
    return values


def with_proc_null(ranks: Sequence[int | None]) -> list[int]:
    return [PROC_NULL if rank is None else rank for rank in ranks]


def require_ranks(ranks: Sequence[int], size: int) -> None:
    for rank in ranks:
        if not 0 <= rank < size:
            raise failure(ERR_RANK, f"the topology has the ranks 0 to {size - 1}, not {rank}")


def weights_of(given: Any, count: int) -> list[int] | None:
    marker = given if isinstance(given, int) else None
    if given is None or marker == UNWEIGHTED:
        return None
    return integers(one_each([] if marker == WEIGHTS_EMPTY else given, count, "weights"))
