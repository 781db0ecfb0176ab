"""Sets of ranks in the monitor's documents, at a size that does not grow with a regular team.

In JSON such a set is a list of ranks and of runs. A run is a ``[start, stop, step]``, as in
`range`. So the whole job, a host, or a row or column of a grid, is one item.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

_SHORTEST_RUN = 4


def pack_ranks(ranks: Iterable[int]) -> list[int | list[int]]:
    """Return the JSON of a set of ranks."""
    ordered = sorted(set(ranks))
    packed: list[int | list[int]] = []
    first = 0
    while first < len(ordered):
        stop = first + 2
        step = ordered[first + 1] - ordered[first] if stop <= len(ordered) else 0
        while stop < len(ordered) and ordered[stop] - ordered[stop - 1] == step:
            stop += 1
        if stop - first >= _SHORTEST_RUN:
            packed.append([ordered[first], ordered[stop - 1] + 1, step])
            first = stop
        else:
            packed.append(ordered[first])
            first += 1
    return packed


class RankSet:
    """A set of ranks as the monitor keeps it, still in runs."""

    __slots__ = ("_runs",)

    def __init__(self, runs: tuple[range, ...]) -> None:
        self._runs = runs

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._runs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RankSet) and self._runs == other._runs

    def __hash__(self) -> int:
        return hash(self._runs)
