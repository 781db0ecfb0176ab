"""Works out which ranks the others waited for in collectives.

Wait time is charged to the latest arrival. If rank 0 enters an allreduce at 1 s and rank 3 enters
last, at 4 s, then rank 3 is charged 3 s of rank 0's time. Ranks that enter after rank 0 has left
are not charged, so the root of a broadcast waits for nobody. Nor is anybody charged for moving the
data. If a call failed or never ended, all of its time is charged to the lowest rank that never
arrived.
"""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

_KEPT_ARRIVALS = 1 << 20  # of one rank at one communicator
_KEPT_BEHIND = 1 << 14  # once all have reported them, for requests that are waited for later
_KEPT_INTERVALS = 1 << 17
_KEPT_TEAMS = 4096


class Interval(NamedTuple):
    """The time that one rank has spent in collective number ``ordinal`` of a communicator."""

    rank: int
    call: str
    ordinal: int
    start: int
    end: int
    failed: bool


class _Arrivals:
    """The times at which one rank entered a communicator's collectives, in one run per batch.

    Most are never looked at, so a run's clock offset is added only on lookup.
    """

    def __init__(self) -> None:
        self.firsts: list[int] = []
        self.runs: list[tuple[array[int], int]] = []
        self.count = 0

    def add(self, first: int, timestamps: "array[int]", offset: int) -> None:
        if timestamps:
            self.firsts.append(first)
            self.runs.append((timestamps, offset))
        self.count = first + len(timestamps)
        self.forget_before(self.count - _KEPT_ARRIVALS)

    def forget_before(self, ordinal: int) -> None:
        old = max(bisect_right(self.firsts, ordinal) - 1, 0)
        del self.firsts[:old], self.runs[:old]

    def at(self, ordinal: int) -> int | None:
        if (run := bisect_right(self.firsts, ordinal) - 1) >= 0:
            timestamps, offset = self.runs[run]
            if ordinal - self.firsts[run] < len(timestamps):
                return timestamps[ordinal - self.firsts[run]] + offset
        return None


class _TeamHistory:
    """One communicator's arrivals, and its intervals that have not been charged yet."""

    def __init__(self, members: Sequence[int]) -> None:
        self.arrivals = {rank: _Arrivals() for rank in members}
        self.intervals: deque[Interval] = deque(maxlen=_KEPT_INTERVALS)

    def arrival_order(self, ordinal: int) -> list[tuple[int, int]]:
        """The known arrivals at one collective, as (time, rank), earliest first."""
        timestamps = ((arrivals.at(ordinal), rank) for rank, arrivals in self.arrivals.items())
        return sorted((timestamp, rank) for timestamp, rank in timestamps if timestamp is not None)


class WaitAnalysis:
    """Matches the ranks' arrivals at each collective, and adds up the wait time.

    ``charged`` has, by rank and call, the nanoseconds that the others have waited for that rank.
    """

    def __init__(self, size: int) -> None:
        self.charged: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._size = size
        self._teams: dict[tuple[int, int], _TeamHistory] = {}  # the most recently used come last
        self._changed: set[_TeamHistory] = set()

    def add(
        self,
        rank: int,
        context: int,
        members: list[int] | None,
        first: int,
        timestamps: "array[int]",
        offset: int,
        intervals: list[Interval],
    ) -> None:
        """Add a rank's new arrivals and intervals on one communicator."""
        name = context, min(members or [0])  # the parts of a split may share a context
        team = self._teams.pop(name, None) or _TeamHistory(members or range(self._size))
        self._teams[name] = team
        team.arrivals[rank].add(first, timestamps, offset)
        team.intervals.extend(intervals)
        self._changed.add(team)
        if len(self._teams) > _KEPT_TEAMS:
            del self._teams[next(iter(self._teams))]

    def add_unfinished(self, context: int, interval: Interval) -> None:
        """Add an interval that had not ended at the rank's last batch."""
        for (each, _), team in self._teams.items():
            if each == context and interval.rank in team.arrivals:
                team.intervals.append(interval)

    def analyze(self, tolerance: int, *, is_final: bool = False) -> None:
        """Charge the intervals whose arrivals are all known; with ``is_final``, all intervals."""
        for team in self._teams.values() if is_final else self._changed:
            known = min(arrivals.count for arrivals in team.arrivals.values())
            orders: dict[int, list[tuple[int, int]]] = {}
            for _ in range(len(team.intervals)):
                interval = team.intervals.popleft()
                if interval.ordinal >= known and not is_final:
                    team.intervals.append(interval)
                elif interval.ordinal >= known and interval.failed:
                    absent = (
                        r for r, each in team.arrivals.items() if each.count <= interval.ordinal
                    )
                    self._charge(min(absent), interval, interval.end)
                else:
                    if interval.ordinal not in orders:
                        orders[interval.ordinal] = team.arrival_order(interval.ordinal)
                    order = orders[interval.ordinal]
                    if arrived := bisect_right(order, (interval.end + tolerance, self._size)):
                        timestamp, rank = order[arrived - 1]
                        self._charge(rank, interval, min(timestamp, interval.end))
            for arrivals in team.arrivals.values():
                arrivals.forget_before(known - _KEPT_BEHIND)
        self._changed.clear()

    def _charge(self, rank: int, interval: Interval, until: int) -> None:
        if rank != interval.rank and until > interval.start:
            self.charged[rank][interval.call] += until - interval.start
