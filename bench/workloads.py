"""Each operation's buffers and its right answer, the same for every library.

A workload marks regions of its buffers with keys. A key stands for a seeded random pattern,
and a region holds the sum of its keys' patterns, so any rank can work out what it must receive.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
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
GRADIENTS, SMALLEST_GRADIENT = 200, 16  # arrays; elements


def _bits(array: Array) -> Array:
    """NumPy compares and changes integers much faster than float16."""
    return array.view(f"u{array.itemsize}")


def _repeats(view: Array, pattern: Array) -> Iterator[tuple[Array, Array]]:
    """Pieces of a view, each with what it holds if the pattern repeats through the whole."""
    if not view.flags.c_contiguous:
        yield view, np.resize(pattern, view.shape)
        return
    flat, rest = view.reshape(-1), view.size % pattern.size
    yield flat[: flat.size - rest].reshape(-1, pattern.size), pattern
    yield flat[flat.size - rest :], pattern[:rest]


@dataclass
class Workload:
    """One rank's send buffer `x` and receive buffer `y`, with what they hold before and after."""

    ranks: int
    x: Array
    y: Array
    inputs: Sequence[Region]
    outputs: Sequence[Region]
    transfers: int = field(default=1, kw_only=True)  # a call's time is divided by this
    # A dict that was received. Its array stands for `y`.
    arrived: list[dict[str, Any]] = field(default_factory=list, kw_only=True)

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
            for piece, contents in _repeats(view, self._pattern(view, keys, seed)):
                piece[...] = contents

    def flip_signs(self) -> None:
        """Rewrite every element of the inputs. A second call restores them."""
        for bits in map(_bits, self.send_parts):
            bits ^= bits.dtype.type(1 << (8 * bits.itemsize - 1))

    def move_into(self, window: Array) -> None:
        """Make this memory stand for the buffer that is the target of a one-sided call."""
        self.inputs = [(window, keys) for _, keys in self.inputs]
        self.outputs = [(window, keys) for _, keys in self.outputs]

    def is_right(self, seed: int) -> bool:
        """Whether the outputs are exactly what the inputs of `fill(seed)` call for."""
        if self.arrived:
            self.y[...] = self.arrived.pop()["array"]
        return all(
            (_bits(piece) == _bits(contents)).all()
            for view, keys in self.outputs
            for piece, contents in _repeats(view, self._pattern(view, keys, seed))
        )

    def _pattern(self, view: Array, keys: Sequence[Key], seed: int) -> Array:
        # Small whole numbers add up exactly, in any order.
        bits = np.finfo(view.dtype).nmant if view.dtype.kind == "f" else 8 * view.itemsize - 2
        limit, length = (1 << bits) // self.ranks, min(view.size, PERIOD)
        patterns = [np.random.default_rng([seed, *key]).integers(1, limit, length) for key in keys]
        return np.sum(patterns, axis=0).astype(view.dtype)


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

    def workload(
        self, sent: Sequence[Key], received: Sequence[Sequence[Key]], uneven: bool = False
    ) -> Workload:
        """A part for each item of `sent` and of `received`. Uneven ones differ by up to 1/8."""
        step = self.count // 16 if uneven else 0

        def count(key: Key) -> int:
            return self.count + ((2 * key[0] + 3 * key[1]) % 5 - 2) * step

        x, send_parts = self.parts([count(key) for key in sent])
        y, recv_parts = self.parts([count(keys[0]) for keys in received])
        inputs = [(part, [key]) for part, key in zip(send_parts, sent, strict=False)]
        return Workload(self.size, x, y, inputs, list(zip(recv_parts, received, strict=False)))

    def transposition(self, sent: Sequence[Key], received: Sequence[Sequence[Key]]) -> Workload:
        """As in a pencil FFT: the parts lie side by side along axis 2 before, and axis 1 after."""
        planes, parts = math.ceil(self.count / BLOCK_SIDE**2), len(sent)
        side = round(math.sqrt(self.count / planes))
        x = np.zeros((planes, side, side * parts), self.dtype)
        y = np.zeros((planes, side * parts, side), self.dtype)
        inputs = zip(np.split(x, parts, axis=2), ([key] for key in sent), strict=True)
        outputs = zip(np.split(y, parts, axis=1), received, strict=True)
        return Workload(self.size, x, y, list(inputs), list(outputs))

    def from_each(self, part: int = 0) -> list[list[Key]]:
        """The same part of every rank, one by one."""
        return [[key] for key in self.of_all(part)]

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
    def own_for_neighbors(self) -> list[Key]:
        """This rank's parts for its left and right neighbour."""
        return [(self.rank, 0), (self.rank, 1)]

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


def _exscan(at: Place) -> Workload:
    work = at.workload(at.own, [at.of_all()[: max(1, at.rank)]])
    if at.rank == 0:
        work.outputs = []
    return work


def _gradients(at: Place) -> Workload:
    """Separate arrays whose sizes are spread evenly on a logarithmic scale, in a mixed order."""
    counts = np.geomspace(SMALLEST_GRADIENT, at.count, GRADIENTS).astype(int)
    np.random.default_rng(0).shuffle(counts)
    inputs = [(np.zeros(n, at.dtype), [(at.rank, part)]) for part, n in enumerate(counts)]
    outputs = [(np.zeros(n, at.dtype), at.of_all(part)) for part, n in enumerate(counts)]
    nothing = np.zeros(0, at.dtype)
    return Workload(at.size, nothing, nothing, inputs, outputs)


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


def _reduce_scatter(at: Place, uneven: bool = False) -> Workload:
    work = at.workload([(0, dest) for dest in range(at.size)], [at.of_all(at.rank)], uneven)
    work.inputs = [
        (part, [key]) for part, key in zip(work.send_parts, at.own_for_each, strict=True)
    ]
    return work


def _gather(at: Place, uneven: bool = False) -> Workload:
    return at.workload(at.own, at.from_each() if at.rank == 0 else [], uneven)


def _scatter(at: Place, uneven: bool = False) -> Workload:
    return at.workload(at.own_for_each if at.rank == 0 else [], [[(0, at.rank)]], uneven)


def _allgather(at: Place, uneven: bool = False) -> Workload:
    return at.workload(at.own, at.from_each(), uneven)


def _alltoall(at: Place, uneven: bool = False) -> Workload:
    return at.workload(at.own_for_each, at.from_each(at.rank), uneven)


def _neighbor_allgather(at: Place, uneven: bool = False) -> Workload:
    return at.workload(at.own, [[((at.rank + step) % at.size, 0)] for step in (-1, 1)], uneven)


def _neighbor_alltoall(at: Place, uneven: bool = False) -> Workload:
    return at.workload(at.own_for_neighbors, at.from_neighbors, uneven)


def _from_left(at: Place) -> Workload:
    return at.workload(at.own, [[((at.rank - 1) % at.size, 0)]])


def _sum(at: Place) -> Workload:
    return at.workload(at.own, [at.of_all()])


_WITH_V_FORM = {
    "reduce_scatter": _reduce_scatter,
    "gather": _gather,
    "scatter": _scatter,
    "allgather": _allgather,
    "alltoall": _alltoall,
    "neighbor_allgather": _neighbor_allgather,
    "neighbor_alltoall": _neighbor_alltoall,
}

_WORKLOADS: dict[str, Callable[[Place], Workload]] = {
    **ONE_SIDED,
    **_WITH_V_FORM,
    **{f"{name}v": partial(make, uneven=True) for name, make in _WITH_V_FORM.items()},
    "oneway": _oneway,
    "send_dict": _oneway,
    "partitioned": _oneway,
    "sendrecv": _from_left,
    "recv": lambda at: at.workload(at.own, [[(0, 0)]] if at.rank == 1 else []),
    "barrier": lambda at: at.workload([], []),
    "bcast": _bcast,
    "allreduce": _sum,
    "allreduce_in_place": _allreduce_in_place,
    "reduce": lambda at: at.workload(at.own, [at.of_all()] if at.rank == 0 else []),
    "scan": lambda at: at.workload(at.own, [at.of_all()[: at.rank + 1]]),
    "exscan": _exscan,
    "gradients": _gradients,
    "alltoallw": lambda at: at.transposition(at.own_for_each, at.from_each(at.rank)),
    "neighbor_alltoallw": lambda at: at.transposition(at.own_for_neighbors, at.from_neighbors),
    "copy": lambda at: at.workload(at.own, [at.own]) if at.rank == 0 else at.workload([], []),
    "copy_on_each": lambda at: at.workload(at.own, [at.own]),
    "requests": _from_left,
    "unexpected": _from_left,
    "communicators": _sum,
    "halo_exchange": _halo_exchange,
}


def make_workload(case: Case, rank: int) -> Workload:
    """Allocate one rank's buffers for a case."""
    count = case.nbytes // np.dtype(case.dtype).itemsize or case.count
    return _WORKLOADS[case.operation](Place(rank, case.ranks, count, case.dtype))
