"""Detects deadlocks from the periodic wait reports of a job's blocked ranks.

The reports are made at different times, so a cycle in one set of them proves nothing. A cycle is
confirmed once every rank in it has made a new report after the cycle was first seen, and no message
count has changed. Then there was a moment at which all of them waited with nothing in flight.

The same reports also reveal two live ranks that cannot reach each other.
"""

import time
from collections import ChainMap, Counter
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from ucomm._util.format import name_ranks
from ucomm.bootstrap.monitor import protocol
from ucomm.bootstrap.monitor.agreement import Agreements
from ucomm.bootstrap.monitor.wait_graph import (
    Blockers,
    Report,
    Traffic,
    WaitGraph,
    find_cycle,
    traffic,
)

_FRESH_INTERVALS = 12  # older reports are ignored: the rank is stopped, or holds the GIL
_WARNING_DELAY_SECONDS = 2.5  # before a cycle that may yet be broken is logged
_WARNED_RANKS = 4
_LISTED_RANKS = 16
_SLOWEST_BYTES_PER_SECOND = 1 << 20

Waits = dict[int, list[int]]  # the serial numbers of waits, by rank


class _CandidateCycle(NamedTuple):
    """A cycle that awaits confirmation, with each rank's number of reports when it was found."""

    fingerprint: object
    since: float
    report_counts: Counter[int]


class DeadlockDetector:
    """Holds the latest wait report of each rank of a job, and decides what to tell the ranks.

    ``departed`` is the monitor's table of left and failed ranks. A *result* for a rank is a dict
    whose ``kind`` is one of these:

        deadlock  its waits can never end, and must raise DeadlockError
        failed    its waits keep a shrink from ending, and must raise RankFailedError
        warning   it is in a cycle that another thread or a timeout may still break
        connect   it waits for finalizing ranks, and must connect to learn that they are leaving
    """

    def __init__(self, size: int, failure_seconds: float, departed: dict[int, int]) -> None:
        self._finalizing: dict[int, int] = {}  # these will join no agreement
        self.agreements = Agreements(ChainMap(departed, self._finalizing))
        self.unreachable: set[int] = set()
        """Ranks that cannot reach a peer, for the monitor to evict."""
        self.must_give_up: set[int] = set()
        """Finalizing ranks whose collectives can never finish, for the monitor to tell."""
        self._interval = protocol.report_interval(size)
        self._failure_seconds = failure_seconds
        self._departed = departed
        self._reports: dict[int, Report] = {}
        self._reported_at: dict[int, float] = {}
        self._report_counts: Counter[int] = Counter()
        self._next_check = 0.0
        self._candidates: dict[bool, _CandidateCycle] = {}
        self._resolved: dict[bool, object] = {}
        self._last_warning = ""
        self._results: dict[int, dict[str, Any]] = {}
        self._result_count = 0
        self._undelivered: dict[tuple[int, int], tuple[tuple[int, int], float]] = {}

    def add_report(self, rank: int, report: Report | None) -> dict[str, Any] | None:
        """Record a rank's report, and return a result for that rank if there is one.

        A report of None means that nothing has changed since the last.
        """
        now = time.monotonic()
        self._reported_at[rank] = now
        self._report_counts[rank] += 1
        if report is not None:
            self._reports.pop(rank, None)
            if report["waits"] or report["finalizing"]:
                self._reports[rank] = report
            if report["finalizing"]:
                self._finalizing[rank] = protocol.LEFT
        if now >= self._next_check or (report is not None and report["finalizing"]):
            try:
                self._check(now)
            except BaseException:
                self._reports.clear()  # or one malformed report would spoil every request
                raise
            self._next_check = time.monotonic() + max(
                self._interval / 4, 4 * (time.monotonic() - now)
            )
        return self._results.pop(rank, None) or self._connect_hint(rank)

    def _connect_hint(self, rank: int) -> dict[str, Any] | None:
        """The ``connect`` result, if the rank waits for unconnected ranks that are finalizing.

        A finalizing rank notifies only its connected peers, so the wait would otherwise never end.
        """
        report = self._reports.get(rank)
        unconnected = [
            other
            for edge in (_edges(report) if report and self._finalizing else ())
            for other in edge.get("any", ())
            if other in self._finalizing and report and str(other) not in report["traffic"]
        ]
        return {"kind": "connect", "ranks": unconnected} if unconnected else None

    def _check(self, now: float) -> None:
        """Look for cycles in the recent reports, and resolve one that is confirmed.

        The first pass counts only ranks that cannot proceed by themselves, and may find a deadlock.
        If it finds no cycle, the second counts all blocked ranks, and may find cause for a warning.
        """
        oldest = now - _FRESH_INTERVALS * self._interval
        reports = {
            rank: report
            for rank, report in self._reports.items()
            if rank not in self._departed
            and (report["finalizing"] or self._reported_at[rank] > oldest)
        }
        self._find_broken_connections(reports, now)
        for certain in True, False:
            blockers = WaitGraph(reports, self.agreements.missing, certain=certain).cycles()
            if not blockers:
                self._candidates.pop(certain, None)
                continue
            fingerprint = _fingerprint(reports, blockers)
            candidate = self._candidates.get(certain)
            if candidate is None or candidate.fingerprint != fingerprint:
                candidate = _CandidateCycle(fingerprint, now, self._report_counts.copy())
                self._candidates[certain] = candidate
            # A rank's next report may have been made before now, but not the one after that.
            confirmed = all(
                reports[rank]["finalizing"]
                or self._report_counts[rank] >= candidate.report_counts[rank] + 2
                for rank in blockers
            )
            is_new = confirmed and fingerprint != self._resolved.get(certain)
            if is_new and self._resolve(reports, blockers, certain, now - candidate.since):
                self._resolved[certain] = fingerprint
            if certain:
                return

    def _resolve(
        self, reports: dict[int, Report], blockers: Blockers, certain: bool, age: float
    ) -> bool:
        """Publish the result for a confirmed cycle; False if it is too early for a warning."""
        finalizing = {rank for rank in blockers if reports[rank]["finalizing"]}
        shrinking = {
            rank: failed
            for rank in blockers
            for edge in _edges(reports[rank])
            if "agreement" in edge and (failed := self._failed_among(edge["team"]))
        }
        if shrinking and (blocking := self._waits_blocking_shrink(reports, blockers, shrinking)):
            failed = next(iter(shrinking.values()))
            text = (
                f"the job's {name_ranks(failed)} failed, so {name_ranks(shrinking)} called "
                "shrink() instead of going on; call it here too"
            )
            self._publish(blocking, "failed", text, failed)
        elif certain and finalizing:
            self.must_give_up |= finalizing
        elif certain:
            affected = sorted(blockers.keys() | _in_the_same_collectives(reports, blockers))
            self._publish(
                _all_waits(reports, affected), "deadlock", _deadlock_text(reports, blockers)
            )
        elif age < _WARNING_DELAY_SECONDS:
            return False
        elif (text := _warning_text(reports, blockers)) != self._last_warning:
            self._last_warning = text
            warned = sorted(blockers.keys() - finalizing)[:_WARNED_RANKS]
            self._publish(_all_waits(reports, warned), "warning", text)
        return True

    def _waits_blocking_shrink(
        self, reports: dict[int, Report], blockers: Blockers, shrinking: Container[int]
    ) -> Waits:
        """Choose the waits to fail, so that their ranks can join a pending shrink.

        Waits on a communicator with a failed rank come first, and among those the waits of ranks
        that are not in the shrink yet. If that does not help, a later check chooses the next group.
        """
        by_priority: dict[tuple[bool, bool], Waits] = {}
        for rank in blockers:
            for wait in reports[rank]["waits"]:
                edges = wait["edges"]
                if not any("agreement" in edge for edge in edges):
                    is_intact = not any(self._failed_among(each["team"]) for each in edges)
                    waits = by_priority.setdefault((is_intact, rank in shrinking), {})
                    waits.setdefault(rank, []).append(wait["serial"])
        return by_priority[min(by_priority)] if by_priority else {}

    def _failed_among(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if self._departed.get(rank) == protocol.FAILED]

    def _publish(self, waits: Waits, kind: str, text: str, failed: list[int] | None = None) -> None:
        """Keep a result for each rank of ``waits``, to be returned with its next report."""
        self._result_count += 1
        result = {"kind": kind, "text": text, "ranks": list(waits), "failed": failed}
        for rank, serials in waits.items():
            self._results[rank] = result | {"number": self._result_count, "serials": serials}

    def _find_broken_connections(self, reports: dict[int, Report], now: float) -> None:
        """Find pairs of blocked ranks that reach the store, but whose messages do not arrive.

        If nothing arrives for the failure timeout, the higher rank is marked as unreachable.
        """
        undelivered = {}
        for sender, report in reports.items():
            for receiver in () if report["finalizing"] else map(int, report["traffic"]):
                local = traffic(report, receiver)
                if local is None or receiver not in reports or reports[receiver]["finalizing"]:
                    continue
                remote = traffic(reports[receiver], sender)
                if remote is None:  # only its end of the connection has failed
                    remote = Traffic(sent=0, received=-1, fetching=0)
                if local.sent <= remote.received and not remote.fetching:
                    continue
                progress = remote.received, remote.fetching
                earlier, since = self._undelivered.get((sender, receiver), (None, now))
                if earlier != progress:
                    since = now
                undelivered[sender, receiver] = progress, since
                in_transfer = local.fetching + remote.fetching
                allowed = self._failure_seconds + in_transfer / _SLOWEST_BYTES_PER_SECOND
                if min(self._reported_at[sender], self._reported_at[receiver]) - since > allowed:
                    self.unreachable.add(max(sender, receiver))
        self._undelivered = undelivered


def _all_waits(reports: dict[int, Report], ranks: list[int]) -> Waits:
    return {rank: [wait["serial"] for wait in reports[rank]["waits"]] for rank in ranks}


def _edges(report: Report) -> list[dict[str, Any]]:
    return [edge for wait in report["waits"] for edge in wait["edges"] or ()]


def _fingerprint(reports: dict[int, Report], blockers: Blockers) -> object:
    """The state that must not change while a cycle is confirmed. Other ranks' traffic may."""
    return [
        (
            rank,
            blockers[rank],
            [(wait["serial"], wait["edges"]) for wait in reports[rank]["waits"]],
            reports[rank]["queues"],
            [traffic(reports[rank], other) for other in blockers],
        )
        for rank in blockers
    ]


def _in_the_same_collectives(reports: dict[int, Report], blockers: Blockers) -> set[int]:
    """The ranks outside a cycle that wait in a collective which ranks of the cycle will abandon."""

    def calls(report: Report) -> set[tuple[str, int]]:
        contexts = {edge.get("queue") for edge in _edges(report)}
        queues = report["queues"].items()
        return {(name, queue["sequence"]) for name, queue in queues if name in contexts}

    abandoned = set().union(*(calls(reports[rank]) for rank in blockers))
    return {
        rank
        for rank, report in reports.items()
        if len(report["waits"]) == len(_edges(report)) == 1
        and calls(report) & abandoned
        and any(blockers.keys() & queue.get("needs", ()) for queue in report["queues"].values())
    }


def _waits_text(reports: dict[int, Report], blockers: Blockers) -> list[str]:
    """The lines of a message that show a cycle, and the call that each of its ranks is in."""
    cycle = find_cycle(blockers)
    shown = list(dict.fromkeys([*cycle, *blockers]))[:_LISTED_RANKS]
    arrows = " -> ".join(map(str, cycle[: _LISTED_RANKS + 1]))
    lines = [f"ranks wait for each other in a cycle: {arrows}"]
    if len(cycle) > _LISTED_RANKS + 1:
        lines[0] += " -> ..."
    for rank in shown:
        texts = [wait["text"] for wait in reports[rank]["waits"]]
        lines += [f"  rank {rank} is in {text}" for text in texts]
        if reports[rank]["finalizing"]:
            lines.append(f"  rank {rank} has finished, but has collectives pending")
    if len(blockers) > len(shown):
        lines.append(f"  and {len(blockers) - len(shown)} more ranks")
    return lines


def _deadlock_text(reports: dict[int, Report], blockers: Blockers) -> str:
    remedy = (
        "Nothing can end these waits. Use sendrecv or isend where ranks send to each other, and "
        "call collectives in the same order on every rank."
    )
    return "\n".join([*_waits_text(reports, blockers), remedy])


def _warning_text(reports: dict[int, Report], blockers: Blockers) -> str:
    reasons = [
        f"on rank {rank} {text}" for rank in blockers if (text := reports[rank]["uncertainty"])
    ]
    reason = reasons[0] if reasons else "a thread of another rank in the same process may yet act"
    lines = [*_waits_text(reports, blockers), f"This is no error yet, because {reason}."]
    return "possible deadlock: " + "\n".join(lines)
