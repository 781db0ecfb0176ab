"""Each operation's buffers and its right answer, the same for every library.

A workload marks regions of its buffers with keys. A key stands for a seeded random pattern,
and a region holds the sum of its keys' patterns, so any rank can work out what it must receive.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.cases import Case

Array = NDArray[Any]
Key = tuple[int, int]  # the rank that supplies the data, and which of its parts
Region = tuple[Array, Sequence[Key]]

PERIOD = 65521  # a prime, so a chunk that lands in the wrong place never matches
BLOCK_SIDE = 64  # of the two inner axes of an alltoallw block
GRID_COLUMNS = 1024


@dataclass
class Workload:
    """One rank's send buffer `x` and receive buffer `y`, with what they hold before and after."""

    ranks: int
    x: Array
    y: Array
    inputs: Sequence[Region]
    outputs: Sequence[Region]
    transfers: int = field(default=1, kw_only=True)  # a call's time is divided by this

    @property
    def send_parts(self) -> list[Array]:
        """The input views: one per rank in the all-to-all operations."""
        return [view for view, _ in self.inputs]

    @property
    def recv_parts(self) -> list[Array]:
        """The output views, likewise."""
        return [view for view, _ in self.outputs]

    def fill(self, seed: int) -> None:
        """Spoil the outputs and write the inputs."""
        for view, _ in self.outputs:
            view[...] = 0
        for view, keys in self.inputs:
            view[...] = self._contents(view, keys, seed)

    def move_into(self, window: Array) -> None:
        """Make this memory stand for the buffer that is the target of a one-sided call."""
        self.inputs = [(window, keys) for _, keys in self.inputs]
        self.outputs = [(window, keys) for _, keys in self.outputs]

    def is_right(self, seed: int) -> bool:
        """Whether the outputs are exactly what the inputs of `fill(seed)` call for."""
        return all(
            np.array_equal(view, self._contents(view, keys, seed)) for view, keys in self.outputs
        )

    def _contents(self, view: Array, keys: Sequence[Key], seed: int) -> Array:
        # Small whole numbers add up exactly, in any order.
        bits = np.finfo(view.dtype).nmant if view.dtype.kind == "f" else 8 * view.itemsize - 2
        limit, length = (1 << bits) // self.ranks, min(view.size, PERIOD)
        patterns = [np.random.default_rng([seed, *key]).integers(1, limit, length) for key in keys]
        return np.resize(np.sum(patterns, axis=0).astype(view.dtype), view.shape)


@dataclass(frozen=True)
class Place:
    """A rank's view of a case."""

    rank: int
    size: int
    count: int  # elements in one part
    dtype: str

    def parts(self, counts: Sequence[int]) -> tuple[Array, list[Array]]:
        """A flat buffer and its consecutive parts."""
        whole = np.zeros(sum(counts), self.dtype)
        return whole, np.split(whole, np.cumsum(counts)[:-1])

    def workload(self, sent: Sequence[Key], received: Sequence[Sequence[Key]]) -> Workload:
        """Equal parts, one for each item of `sent` and of `received`."""
        x, send_parts = self.parts([self.count] * len(sent))
        y, recv_parts = self.parts([self.count] * len(received))
        inputs = [(part, [key]) for part, key in zip(send_parts, sent, strict=False)]
        return Workload(self.size, x, y, inputs, list(zip(recv_parts, received, strict=False)))

    def exchange(self, x: Array, y: Array, sent: list[Array], received: list[Array]) -> Workload:
        """View `d` of those that rank `s` sends becomes view `s` of those that `d` receives."""
        inputs = [(view, [(self.rank, dest)]) for dest, view in enumerate(sent)]
        outputs = [(view, [(source, self.rank)]) for source, view in enumerate(received)]
        return Workload(self.size, x, y, inputs, outputs)

    def of_all(self, part: int = 0) -> list[Key]:
        """The same part of every rank."""
        return [(rank, part) for rank in range(self.size)]

    @property
    def own(self) -> list[Key]:
        """This rank's only part."""
        return [(self.rank, 0)]

    @property
    def own_for_each(self) -> list[Key]:
        """This rank's part for each rank."""
        return [(self.rank, dest) for dest in range(self.size)]

    @property
    def from_neighbors(self) -> list[list[Key]]:
        """On a ring: what the left neighbour sends right, then what the right one sends left."""
        return [[((self.rank - 1) % self.size, 1)], [((self.rank + 1) % self.size, 0)]]


def _oneway(at: Place) -> Workload:
    work = at.workload(at.own, [[(1 - at.rank, 0)]])
    work.transfers = 2
    return work


def _bcast(at: Place) -> Workload:
    x = np.zeros(at.count, at.dtype)
    whole = [(x, [(0, 0)])]
    return Workload(at.size, x, x, whole if at.rank == 0 else [], whole)


def _allreduce_in_place(at: Place) -> Workload:
    x = np.zeros(at.count, at.dtype)
    return Workload(at.size, x, x, [(x, at.own)], [(x, at.of_all())])


def _alltoallv(at: Place) -> Workload:
    def count(source: int, dest: int) -> int:
        return at.count + ((2 * source + 3 * dest) % 5 - 2) * (at.count // 16)

    x, sent = at.parts([count(at.rank, dest) for dest in range(at.size)])
    y, received = at.parts([count(source, at.rank) for source in range(at.size)])
    return at.exchange(x, y, sent, received)


def _alltoallw(at: Place) -> Workload:
    """The transpose of a pencil FFT: whole along axis 2 before, along axis 1 after."""
    planes = at.count // BLOCK_SIDE**2
    x = np.zeros((planes, BLOCK_SIDE, BLOCK_SIDE * at.size), at.dtype)
    y = np.zeros((planes, BLOCK_SIDE * at.size, BLOCK_SIDE), at.dtype)
    return at.exchange(x, y, np.split(x, at.size, axis=2), np.split(y, at.size, axis=1))


def _halo_exchange(at: Place) -> Workload:
    grid = np.zeros((at.count, GRID_COLUMNS), at.dtype)
    owned: list[Region] = [
        (grid[:, 1], [(at.rank, 0)]),
        (grid[:, -2], [(at.rank, 1)]),
        (grid[:, 2:-2], [(at.rank, 2)]),
    ]
    ghosts = zip((grid[:, 0], grid[:, -1]), at.from_neighbors, strict=True)
    return Workload(at.size, grid, grid, owned, [*ghosts, *owned])


def _putting(at: Place) -> Workload:
    return at.workload(at.own, []) if at.rank == 0 else at.workload([], [[(0, 0)]])


def _getting(at: Place) -> Workload:
    return at.workload([], [[(1, 0)]]) if at.rank == 0 else at.workload(at.own, [])


ONE_SIDED = {
    f"{operation}{flavor}": _putting if operation == "put" else _getting
    for operation in ("put", "get", "fetch_and_op")
    for flavor in ("", "_existing")
}


def _gathered(at: Place) -> list[list[Key]]:
    return [[key] for key in at.of_all()]


_WORKLOADS: dict[str, Callable[[Place], Workload]] = {
    **ONE_SIDED,
    "oneway": _oneway,
    "recv": lambda at: at.workload(at.own, [[(0, 0)]] if at.rank == 1 else []),
    "barrier": lambda at: at.workload([], []),
    "bcast": _bcast,
    "allreduce": lambda at: at.workload(at.own, [at.of_all()]),
    "allreduce_in_place": _allreduce_in_place,
    "reduce": lambda at: at.workload(at.own, [at.of_all()] if at.rank == 0 else []),
    "scan": lambda at: at.workload(at.own, [at.of_all()[: at.rank + 1]]),
    "reduce_scatter": lambda at: at.workload(at.own_for_each, [at.of_all(at.rank)]),
    "gather": lambda at: at.workload(at.own, _gathered(at) if at.rank == 0 else []),
    "scatter": lambda at: at.workload(at.own_for_each if at.rank == 0 else [], [[(0, at.rank)]]),
    "allgather": lambda at: at.workload(at.own, _gathered(at)),
    "alltoall": lambda at: at.workload(at.own_for_each, [[key] for key in at.of_all(at.rank)]),
    "alltoallv": _alltoallv,
    "alltoallw": _alltoallw,
    "neighbor_alltoall": lambda at: at.workload([(at.rank, 0), (at.rank, 1)], at.from_neighbors),
    "halo_exchange": _halo_exchange,
}


def make_workload(case: Case, rank: int) -> Workload:
    """Allocate one rank's buffers for a case."""
    count = case.nbytes // np.dtype(case.dtype).itemsize
    return _WORKLOADS[case.operation](Place(rank, case.ranks, count, case.dtype))
