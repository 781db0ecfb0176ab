"""Turns the arguments of MPI's topology calls into the runtime's ``Topo`` objects."""

import itertools
import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ucomm.MPI._base.comm_state import CommState
from ucomm.MPI._base.constants import (
    ERR_ARG,
    ERR_DIMS,
    ERR_RANK,
    PROC_NULL,
    UNWEIGHTED,
    WEIGHTS_EMPTY,
)
from ucomm.MPI._base.errors import as_int, failure
from ucomm.runtime import team_calls
from ucomm.runtime.cart import Grid
from ucomm.runtime.topology import CartTopo, DistGraphTopo, Ends, Topo, require_same


class GraphTopo(Topo):
    """An undirected graph that every rank knows whole. ``index`` has where each's ``edges`` end."""

    def __init__(self, index: Sequence[int], edges: Sequence[int]) -> None:
        self.argument = self.index, self.edges = integers(index), integers(edges)
        if self.index[:1] == [0] and self.index[-1] == len(self.edges) and len(self.index) > 1:
            del self.index[0]  # mpi4py takes it with or without a leading zero
        self.ranks = range(len(self.index))
        bounds = [0, *self.index]
        if bounds != sorted(bounds) or bounds[-1] != len(self.edges):
            raise failure(ERR_ARG, f"the index {self.index} must rise to {len(self.edges)} edges")
        require_ranks(self.edges, len(self.ranks))
        self.adjacency = [self.edges[low:high] for low, high in itertools.pairwise(bounds)]

    def connect(self, call: str, rank: int, arguments: Sequence[Any]) -> None:
        require_same(call, "the topology", arguments)
        if rank in self.ranks:
            self.sources = self.destinations = self.adjacency[rank]
            edges = [(ends, ends) for ends in self.adjacency]
            self._connect_edges(edges, max(map(len, self.adjacency)))


def cart_topo(call: str, state: CommState, dims: Sequence[int], periods: Any) -> CartTopo:
    """Return a grid of the communicator's first ranks."""
    dims = integers(dims)
    periods = (
        one_each(periods, len(dims), "periods") if np.iterable(periods) else [periods] * len(dims)
    )
    if min(dims, default=1) < 1:
        raise failure(ERR_DIMS, f"the dims {dims} must be positive; see Compute_dims")
    size = prod(dims)
    _require_size(call, state, size)
    return CartTopo(Grid(size, min(state.rank, size - 1), dims, list(map(bool, periods))))


def graph_topo(
    call: str, state: CommState, index: Sequence[int], edges: Sequence[int]
) -> GraphTopo:
    """Return a graph of the communicator's first ranks."""
    topo = GraphTopo(index, edges)
    _require_size(call, state, len(topo.ranks))
    return topo


def dist_graph_topo(
    state: CommState, sources: Any, destinations: Any, sourceweights: Any, destweights: Any
) -> DistGraphTopo:
    """Return a directed graph of all ranks, from this rank's own edges."""
    sources, destinations = (
        [None if rank == PROC_NULL else rank for rank in integers(ranks)]
        for ranks in (sources, destinations)
    )
    require_ranks([rank for rank in sources + destinations if rank is not None], state.size)
    topo = DistGraphTopo(state.size, state.rank, sources, destinations)
    inward = _weights(sourceweights, len(sources))
    outward = _weights(destweights, len(destinations))
    if inward is not None or outward is not None:
        topo.weights = inward or [], outward or []
    return topo


def distribute_edges(
    state: CommState, sources: Any, degrees: Any, destinations: Any, weights: Any
) -> tuple[list[int], list[int], list[int] | None, list[int] | None]:
    """Send each edge to both its ends, and return the arguments of Create_dist_graph_adjacent."""
    degrees = integers(one_each(degrees, len(sources), "degrees"))
    starts = [rank for rank, n in zip(integers(sources), degrees, strict=True) for _ in range(n)]
    ends = integers(one_each(destinations, len(starts), "destinations"))
    require_ranks(starts + ends, state.size)
    weights = _weights(weights, len(ends))
    outgoing: list[Any] = [([], [], weights is not None) for _ in range(state.size)]
    for start, end, weight in zip(starts, ends, weights or [0] * len(ends), strict=True):
        outgoing[end][0].append((start, weight))
        outgoing[start][1].append((end, weight))
    received = team_calls.alltoall(state.team, outgoing)
    inward, outward = ([edge for item in received for edge in item[side]] for side in (0, 1))
    is_weighted = any(item[2] for item in received)
    return (
        [rank for rank, _ in inward],
        [rank for rank, _ in outward],
        [weight for _, weight in inward] if is_weighted else None,
        [weight for _, weight in outward] if is_weighted else None,
    )


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Return ``dims`` with its zeros filled in evenly; a number stands for so many zeros."""
    wanted = integers(dims) if np.iterable(dims) else [0] * operator.index(dims)
    try:
        return list(Grid(as_int(nnodes), 0, wanted, False).dims)
    except ValueError as error:
        raise failure(ERR_DIMS, str(error).replace("cart:", "Compute_dims:")) from None


def integers(values: Any) -> list[int]:
    """Return a sequence as a list of ints. As in mpi4py, None is empty and a bool will do."""
    return [] if values is None else [operator.index(value) for value in values]


def one_each(values: Any, count: int, name: str) -> Any:
    """Return a sequence that must have ``count`` items."""
    if len(values) != count:
        raise ValueError(f"the call needs {count} {name}, but got {len(values)}")
    return values


def with_proc_null(ranks: Ends) -> list[int]:
    """Return the ranks with PROC_NULL for each missing neighbour."""
    return [PROC_NULL if rank is None else rank for rank in ranks]


def require_ranks(ranks: Sequence[int], size: int) -> None:
    """Raise ERR_RANK unless a topology of ``size`` has all these ranks."""
    for rank in ranks:
        if not 0 <= rank < size:
            raise failure(ERR_RANK, f"the topology has the ranks 0 to {size - 1}, not {rank}")


def _require_size(call: str, state: CommState, size: int) -> None:
    if size > state.size:
        raise failure(ERR_ARG, f"{call}: that takes {size} ranks, but there are {state.size}")


def _weights(given: Any, count: int) -> list[int] | None:
    constant = given if isinstance(given, int) else None
    if given is None or constant == UNWEIGHTED:
        return None
    return integers(one_each([] if constant == WEIGHTS_EMPTY else given, count, "weights"))
