"""Process topologies: which ranks are a rank's neighbours. Both APIs keep one of these objects."""

from collections import Counter
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from math import prod
from typing import Any

from ucomm.collectives.calls.peers import Neighbors
from ucomm.errors import MismatchError
from ucomm.runtime.cart import Grid

Ends = Sequence[int | None]
"""The ranks at the other ends of a rank's edges. None is a missing neighbour."""


class Topo:
    """One rank's view of a topology. It is complete once `team_calls.init_topology` has run."""

    ranks: Sequence[int]
    """Its members, as ranks of the team that it is made from."""
    argument: Any
    """What this rank passed, which the others check against their own."""
    sources: Ends
    destinations: Ends
    grid: Grid | None = None
    is_distributed = False
    """Whether each rank knows only its own edges."""
    neighbors: Neighbors | None = None
    """The edges, in the form that the neighbour collectives take."""
    flaw = ""
    """Why there are no ``neighbors``. MPI lets a program make a graph whose edges do not match."""

    def connect(self, call: str, rank: int, arguments: Sequence[Any]) -> None:
        """Check every rank's ``argument``, and set ``neighbors`` or ``flaw``."""
        raise NotImplementedError

    def _connect_edges(self, edges: Sequence[tuple[Ends, Ends]], max_degree: int) -> None:
        """`connect` for a graph. ``edges`` has every rank's, unless they are known to match."""
        self.flaw = _describe_unmatched_edge(edges)
        if not self.flaw:
            self.neighbors = Neighbors(self.destinations, self.sources, max_degree)


class CartTopo(Topo):
    """A grid. The neighbours are, for each axis, one step down and then one step up."""

    grid: Grid

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.ranks = range(prod(grid.dims))
        self.argument, self._argument_name = (grid.dims, grid.periods), "dims and periods"
        self.sources = self.destinations = ends = grid.neighbors
        # What a rank sends down arrives from above, which matters when one rank is both neighbours.
        self.neighbors = Neighbors(ends, ends, len(ends), [edge ^ 1 for edge in range(len(ends))])

    def sub(self, rank: int, keep: Iterable[object]) -> "CartTopo":
        """Return the grid through ``rank`` along the axes for which ``keep`` is true."""
        flags = self.grid.flags("sub: keep", keep)
        ranks, dims, periods = self.grid.sub(flags)
        topo = CartTopo(Grid(len(ranks), ranks.index(rank), dims, periods))
        topo.ranks, topo.argument, topo._argument_name = ranks, flags, "keep"
        return topo

    def connect(self, call: str, rank: int, arguments: Sequence[Any]) -> None:
        require_same(call, self._argument_name, arguments)


class DistGraphTopo(Topo):
    """A directed graph of ``size`` ranks, each of which names its own edges, in and out."""

    is_distributed = True
    weights: tuple[list[int], list[int]] | None = None
    all_edges: Sequence[tuple[Ends, Ends]] = ()
    """Every rank's sources and destinations, gathered only if they do not match."""

    def __init__(self, size: int, rank: int, sources: Ends, destinations: Ends) -> None:
        self.ranks = range(size)
        self.sources, self.destinations = sources, destinations
        # The ranks' checksums add up to 0 if both ends list every edge.
        checksum = sum(_hash_edge(rank, dest) for dest in destinations if dest is not None)
        checksum -= sum(_hash_edge(source, rank) for source in sources if source is not None)
        self.argument = len(destinations), checksum

    def connect(self, call: str, rank: int, arguments: Sequence[Any]) -> None:
        self._connect_edges(self.all_edges, max(degree for degree, _ in arguments))


def require_same(call: str, name: str, arguments: Sequence[Any]) -> None:
    """Raise MismatchError unless every rank has passed the same value for ``name``."""
    for rank, argument in enumerate(arguments):
        if argument != arguments[0]:
            raise MismatchError(
                f"{call}: rank 0 passed {name} {arguments[0]}, but rank {rank} passed {argument}; "
                "every rank must pass the same"
            )


def _hash_edge(source: int, dest: int) -> int:
    return int.from_bytes(blake2b(b"%d %d" % (source, dest), digest_size=8).digest(), "little")


def _describe_unmatched_edge(edges: Sequence[tuple[Ends, Ends]]) -> str:
    """Name an edge that only one of its ends lists, given each rank's sources and destinations."""
    sent: Counter[tuple[int, int]] = Counter()
    expected: Counter[tuple[int, int]] = Counter()
    for rank, (sources, destinations) in enumerate(edges):
        sent.update((rank, dest) for dest in destinations if dest is not None)
        expected.update((source, rank) for source in sources if source is not None)
    for source, dest in (sent - expected) + (expected - sent):
        return (
            f"graph: rank {source} lists {sent[source, dest]} edges to rank {dest}, but rank "
            f"{dest} lists {expected[source, dest]} from rank {source}; both ends must list "
            "every edge"
        )
    return ""
