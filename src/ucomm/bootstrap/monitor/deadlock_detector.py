"""Turns the reports of a job's stalled ranks into verdicts.

Reports are made at different times, so one set of them proves nothing. A cycle counts once every
rank in it has made a new report, after the cycle was first seen, and no count has changed. Then
there was a moment at which all of them waited, with nothing on its way.
"""

import time
from collections import ChainMap, Counter
from collections.abc import Container
from typing import Any, NamedTuple

from ucomm._util.format import name_ranks
from ucomm.bootstrap.monitor.agreement import Rolls
from ucomm.bootstrap.monitor.wait_graph import Blockers, Report, Snapshot, a_cycle, traffic
from ucomm.bootstrap.store import protocol

_FRESH_INTERVALS = 12  # an older report's rank is paused, or busy under the GIL
_SUSPICION_SECONDS = 2.5  # before a cycle that may yet be broken is logged
_WARNED_RANKS = 4
_LISTED_RANKS = 16
_SLOWEST_BYTES_PER_SECOND = 1 << 20

Waits = dict[int, list[int]]  # their serials, by rank


class _Suspicion(NamedTuple):
    evidence: object
    since: float
    reports_heard: Counter[int]


class Inquiry:
    """One job's stalled ranks. The keys of ``gone`` are its absent ones."""

    def __init__(self, size: int, failure_seconds: float, gone: dict[int, int]) -> None:
        self._finished: dict[int, int] = {}  # parting ranks, which will answer no roll call
        self.rolls = Rolls(ChainMap(gone, self._finished))
        self.cut_off: set[int] = set()
        """Ranks that cannot reach a peer, for the monitor to expel."""
        self.giving_up: set[int] = set()
        """Parting ranks whose collectives can never finish, for the monitor to tell."""
        self._interval = protocol.report_interval(size)
        self._failure_seconds = failure_seconds
        self._gone = gone
        self._reports: dict[int, Report] = {}
        self._heard_at: dict[int, float] = {}
        self._reports_heard: Counter[int] = Counter()
        self._next_review = 0.0
        self._suspicions: dict[bool, _Suspicion] = {}
        self._judged: dict[bool, object] = {}
        self._last_warning = ""
        self._verdicts: dict[int, dict[str, Any]] = {}
        self._verdicts_given = 0
        self._undelivered: dict[tuple[int, int], tuple[object, float]] = {}

    def hear(self, rank: int, report: Report | None) -> dict[str, Any] | None:
        """Take a rank's report, or None for the same again. Return any verdict on its waits."""
        now = time.monotonic()
        self._heard_at[rank] = now
        self._reports_heard[rank] += 1
        if report is not None:
            self._reports.pop(rank, None)
            if report["waits"] or report["parting"]:
                self._reports[rank] = report
            if report["parting"]:
                self._finished[rank] = protocol.LEFT
        if now >= self._next_review or (report is not None and report["parting"]):
            try:
                self._review(now)
            except BaseException:
                self._reports.clear()  # or one malformed report would spoil every request
                raise
            self._next_review = time.monotonic() + max(
                self._interval / 4, 4 * (time.monotonic() - now)
            )
        return self._verdicts.pop(rank, None) or self._introductions(rank)

    def _introductions(self, rank: int) -> dict[str, Any] | None:
        """A parting rank says so only to the peers that are connected to it."""
        report = self._reports.get(rank)
        strangers = [
            other
            for obstacle in (_obstacles(report) if report and self._finished else ())
            for other in obstacle.get("any", ())
            if other in self._finished and report and str(other) not in report["traffic"]
        ]
        return {"kind": "greet", "ranks": strangers} if strangers else None

    def _review(self, now: float) -> None:
        oldest = now - _FRESH_INTERVALS * self._interval
        reports = {
            rank: report
            for rank, report in self._reports.items()
            if rank not in self._gone and (report["parting"] or self._heard_at[rank] > oldest)
        }
        self._find_broken_links(reports, now)
        for certain in True, False:
            blockers = Snapshot(reports, self.rolls.missing, certain=certain).cycles()
            if not blockers:
                self._suspicions.pop(certain, None)
                continue
            evidence = _evidence(reports, blockers)
            suspicion = self._suspicions.get(certain)
            if suspicion is None or suspicion.evidence != evidence:
                suspicion = _Suspicion(evidence, now, self._reports_heard.copy())
                self._suspicions[certain] = suspicion
            # A rank's next report may have been made before now, but not the one after that.
            confirmed = all(
                reports[rank]["parting"]
                or self._reports_heard[rank] >= suspicion.reports_heard[rank] + 2
                for rank in blockers
            )
            is_new = confirmed and evidence != self._judged.get(certain)
            if is_new and self._judge(reports, blockers, certain, now - suspicion.since):
                self._judged[certain] = evidence
            if certain:
                return

    def _judge(
        self, reports: dict[int, Report], blockers: Blockers, certain: bool, age: float
    ) -> bool:
        """False while it is too early to say anything."""
        parting = {rank for rank in blockers if reports[rank]["parting"]}
        shrinking = {
            rank: failed
            for rank in blockers
            for obstacle in _obstacles(reports[rank])
            if "roll" in obstacle and (failed := self._failed_among(obstacle["team"]))
        }
        if shrinking and (held_up := self._held_up(reports, blockers, shrinking)):
            failed = next(iter(shrinking.values()))
            text = (
                f"the job's {name_ranks(failed)} failed, so {name_ranks(shrinking)} called "
                "shrink() instead of going on; call it here too"
            )
            self._give(held_up, "failed", text, failed)
        elif certain and parting:
            self.giving_up |= parting
        elif certain:
            victims = sorted(blockers.keys() | _in_the_same_collectives(reports, blockers))
            self._give(_all_waits(reports, victims), "deadlock", _deadlock_text(reports, blockers))
        elif age < _SUSPICION_SECONDS:
            return False
        elif (text := _suspicion_text(reports, blockers)) != self._last_warning:
            self._last_warning = text
            warned = sorted(blockers.keys() - parting)[:_WARNED_RANKS]
            self._give(_all_waits(reports, warned), "warning", text)
        return True

    def _held_up(
        self, reports: dict[int, Report], blockers: Blockers, shrinking: Container[int]
    ) -> Waits:
        """The waits that most likely keep a shrink from ending. The rest may get their turn."""
        by_doubt: dict[tuple[bool, bool], Waits] = {}
        for rank in blockers:
            for wait in reports[rank]["waits"]:
                obstacles = wait["obstacles"]
                if not any("roll" in obstacle for obstacle in obstacles):
                    is_whole = not any(self._failed_among(each["team"]) for each in obstacles)
                    waits = by_doubt.setdefault((is_whole, rank in shrinking), {})
                    waits.setdefault(rank, []).append(wait["serial"])
        return by_doubt[min(by_doubt)] if by_doubt else {}

    def _failed_among(self, ranks: list[int]) -> list[int]:
        return [rank for rank in ranks if self._gone.get(rank) == protocol.FAILED]

    def _give(self, waits: Waits, kind: str, text: str, failed: list[int] | None = None) -> None:
        self._verdicts_given += 1
        verdict = {"kind": kind, "text": text, "ranks": list(waits), "failed": failed}
        for rank, serials in waits.items():
            self._verdicts[rank] = verdict | {"number": self._verdicts_given, "serials": serials}

    def _find_broken_links(self, reports: dict[int, Report], now: float) -> None:
        """Two waiting ranks that both reach the store, but whose messages never arrive."""
        undelivered = {}
        for sender, report in reports.items():
            for name, ours in () if report["parting"] else report["traffic"].items():
                receiver = int(name)
                if ours is None or receiver not in reports or reports[receiver]["parting"]:
                    continue
                theirs = traffic(reports[receiver], sender)
                if theirs is None:  # only its end of the connection has failed
                    theirs = 0, -1, 0
                if ours[0] <= theirs[1] and not theirs[2]:
                    continue
                earlier, since = self._undelivered.get((sender, receiver), (None, now))
                if earlier != theirs[1:]:
                    since = now
                undelivered[sender, receiver] = theirs[1:], since
                allowed = self._failure_seconds + (ours[2] + theirs[2]) / _SLOWEST_BYTES_PER_SECOND
                if min(self._heard_at[sender], self._heard_at[receiver]) - since > allowed:
                    self.cut_off.add(max(sender, receiver))
        self._undelivered = undelivered


def _all_waits(reports: dict[int, Report], ranks: list[int]) -> Waits:
    return {rank: [wait["serial"] for wait in reports[rank]["waits"]] for rank in ranks}


def _obstacles(report: Report) -> list[dict[str, Any]]:
    return [obstacle for wait in report["waits"] for obstacle in wait["obstacles"] or ()]


def _evidence(reports: dict[int, Report], blockers: Blockers) -> object:
    """All that must not change. Traffic with other ranks may."""
    return [
        (
            rank,
            blockers[rank],
            [(wait["serial"], wait["obstacles"]) for wait in reports[rank]["waits"]],
            reports[rank]["queues"],
            [traffic(reports[rank], other) for other in blockers],
        )
        for rank in blockers
    ]


def _in_the_same_collectives(reports: dict[int, Report], blockers: Blockers) -> set[int]:
    """Ranks outside the cycle, whose collective would be abandoned by those in it."""

    def calls(report: Report) -> set[tuple[str, int]]:
        contexts = {obstacle.get("queue") for obstacle in _obstacles(report)}
        queues = report["queues"].items()
        return {(name, queue["sequence"]) for name, queue in queues if name in contexts}

    doomed = set().union(*(calls(reports[rank]) for rank in blockers))
    return {
        rank
        for rank, report in reports.items()
        if len(report["waits"]) == len(_obstacles(report)) == 1
        and calls(report) & doomed
        and any(blockers.keys() & queue.get("needs", ()) for queue in report["queues"].values())
    }


def _waits_text(reports: dict[int, Report], blockers: Blockers) -> list[str]:
    cycle = a_cycle(blockers)
    shown = list(dict.fromkeys([*cycle, *blockers]))[:_LISTED_RANKS]
    arrows = " -> ".join(map(str, cycle[: _LISTED_RANKS + 1]))
    lines = [f"ranks wait for each other in a cycle: {arrows}"]
    if len(cycle) > _LISTED_RANKS + 1:
        lines[0] += " -> ..."
    for rank in shown:
        texts = [wait["text"] for wait in reports[rank]["waits"]]
        lines += [f"  rank {rank} is in {text}" for text in texts]
        if reports[rank]["parting"]:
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


def _suspicion_text(reports: dict[int, Report], blockers: Blockers) -> str:
    doubts = [f"on rank {rank} {doubt}" for rank in blockers if (doubt := reports[rank]["doubt"])]
    reason = doubts[0] if doubts else "a thread of another rank in the same process may yet act"
    lines = [*_waits_text(reports, blockers), f"This is no error yet, because {reason}."]
    return "possible deadlock: " + "\n".join(lines)
