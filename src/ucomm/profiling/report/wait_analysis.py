"""Finds whom the ranks waited for in collectives.

A rank's time in a collective, until the last arrival during its stay, is laid to the rank that
arrived then. So the root of a broadcast waits for nobody, and moving the data is nobody's fault.
If the stay failed or never ended, all of it is laid to the first rank that never came.
"""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

_KEPT_ARRIVALS = 1 << 20  # of one rank at one communicator
_KEPT_BEHIND = 1 << 14  # once all have reported them, for requests that are waited for later
_KEPT_STAYS = 1 << 17
_KEPT_TEAMS = 4096


class Stay(NamedTuple):
    rank: int
    call: str
    ordinal: int
    start: int
    end: int
    failed: bool


class _Arrivals:
    """One rank's, in runs. Most are never looked at, so their offsets are added only then."""

    def __init__(self) -> None:
        self.firsts: list[int] = []
        self.runs: list[tuple[array[int], int]] = []
        self.count = 0

    def add(self, first: int, moments: "array[int]", offset: int) -> None:
        if moments:
            self.firsts.append(first)
            self.runs.append((moments, offset))
        self.count = first + len(moments)
        self.forget_before(self.count - _KEPT_ARRIVALS)

    def forget_before(self, ordinal: int) -> None:
        old = max(bisect_right(self.firsts, ordinal) - 1, 0)
        del self.firsts[:old], self.runs[:old]

    def at(self, ordinal: int) -> int | None:
        if (run := bisect_right(self.firsts, ordinal) - 1) >= 0:
            moments, offset = self.runs[run]
            if ordinal - self.firsts[run] < len(moments):
                return moments[ordinal - self.firsts[run]] + offset
        return None


class _Team:
    def __init__(self, members: Sequence[int]) -> None:
        self.arrivals = {rank: _Arrivals() for rank in members}
        self.stays: deque[Stay] = deque(maxlen=_KEPT_STAYS)

    def order_at(self, ordinal: int) -> list[tuple[int, int]]:
        moments = ((arrivals.at(ordinal), rank) for rank, arrivals in self.arrivals.items())
        return sorted((moment, rank) for moment, rank in moments if moment is not None)


class Waiting:
    """``caused`` has, by rank and call, the nanoseconds that the others waited for that rank."""

    def __init__(self, size: int) -> None:
        self.caused: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._size = size
        self._teams: dict[tuple[int, int], _Team] = {}  # the most recently used come last
        self._changed: set[_Team] = set()

    def add(
        self,
        rank: int,
        context: int,
        members: list[int] | None,
        first: int,
        moments: "array[int]",
        offset: int,
        stays: list[Stay],
    ) -> None:
        """Take a rank's news of one communicator."""
        name = context, min(members or [0])  # the parts of a split may share a context
        team = self._teams.pop(name, None) or _Team(members or range(self._size))
        self._teams[name] = team
        team.arrivals[rank].add(first, moments, offset)
        team.stays.extend(stays)
        self._changed.add(team)
        if len(self._teams) > _KEPT_TEAMS:
            del self._teams[next(iter(self._teams))]

    def add_unfinished(self, context: int, stay: Stay) -> None:
        """Take a stay that was still going on at the rank's last report."""
        for (each, _), team in self._teams.items():
            if each == context and stay.rank in team.arrivals:
                team.stays.append(stay)

    def settle(self, tolerance: int, *, is_final: bool = False) -> None:
        """Judge the stays for which all arrivals are known; in the end, all of them."""
        for team in self._teams.values() if is_final else self._changed:
            known = min(arrivals.count for arrivals in team.arrivals.values())
            orders: dict[int, list[tuple[int, int]]] = {}
            for _ in range(len(team.stays)):
                stay = team.stays.popleft()
                if stay.ordinal >= known and not is_final:
                    team.stays.append(stay)
                elif stay.ordinal >= known and stay.failed:
                    absent = (r for r, each in team.arrivals.items() if each.count <= stay.ordinal)
                    self._blame(min(absent), stay, stay.end)
                else:
                    if stay.ordinal not in orders:
                        orders[stay.ordinal] = team.order_at(stay.ordinal)
                    order = orders[stay.ordinal]
                    if come := bisect_right(order, (stay.end + tolerance, self._size)):
                        moment, rank = order[come - 1]
                        self._blame(rank, stay, min(moment, stay.end))
            for arrivals in team.arrivals.values():
                arrivals.forget_before(known - _KEPT_BEHIND)
        self._changed.clear()

    def _blame(self, rank: int, stay: Stay, until: int) -> None:
        if rank != stay.rank and until > stay.start:
            self.caused[rank][stay.call] += until - stay.start
