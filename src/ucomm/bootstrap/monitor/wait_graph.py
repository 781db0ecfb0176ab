"""The wait-for graph of a job's blocked ranks, and the search for cycles in it.

It is built from one *wait report* per rank. That is a dict, in which ranks are world ranks:

    waits         one per blocked thread: a ``serial`` number, a ``text`` and its ``edges``
    uncertainty   why the rank may still proceed by itself, such as a timeout; else empty
    same_process  other ranks that are blocked in threads of the same process
    traffic       by peer: the three counts of `Traffic`; None if it has departed
    queues        by communicator: the ``sequence`` number of the last collective begun, and how
                  many are ``queued``. While one runs, also its count of ``moves``, the ranks whose
                  call it ``needs``, the ranks that it ``awaits`` right now, and its ``team``
    finalizing    the program has ended, with collectives or large sends still pending
    receives      if finalizing: whether receives are pending too

A wait ends when any one of its edges is satisfied, and has no edges while its data moves. An edge
is a message to or from ``any`` of some ranks, the collectives of a ``queue``, or an ``agreement``.
Each edge also lists the ranks of its communicator, as ``team``. All these sets of ranks travel as
``rank_sets.py`` describes.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

Report = dict[str, Any]
Blockers = dict[int, set[int]]


class Traffic(NamedTuple):
    """A rank's counts for one peer, of the events that could end a wait."""

    sent: int
    received: int
    fetching: int
    """The bytes of rendezvous transfers in progress."""


def traffic(report: Report, peer: int) -> Traffic | None:
    """A report's counts for one peer; None if the rank knows that the peer has departed."""
    counts = report["traffic"].get(str(peer), (0, 0, 0))
    return None if counts is None else Traffic(*counts)


class WaitGraph:
    """The wait-for graph of one set of reports.

    ``missing_from(name)`` lists the ranks that an agreement still waits for. With ``certain``, a
    rank that may proceed by itself counts as running.
    """

    def __init__(
        self, reports: dict[int, Report], missing_from: Callable[[str], list[int]], *, certain: bool
    ) -> None:
        self._reports = reports
        self._missing_from = missing_from
        self._certain = certain
        self._absent: dict[Hashable, set[int]] = {}
        self._blocked = {
            rank for rank, report in reports.items() if not (certain and report["uncertainty"])
        }

    def cycles(self) -> Blockers:
        """Return the ranks that block each other, each with the ranks that it waits for.

        All waiting ranks start out as blocked. A rank is removed if a running rank, or a message in
        flight, could end one of its waits. Ranks that wait for a cycle but are not part of one are
        left out of the result.
        """
        blockers: Blockers = {}
        count = -1
        while count != len(self._blocked):
            count = len(self._blocked)
            for rank in list(self._blocked):
                blockers[rank] = self._blockers_of(rank)
                if not blockers[rank]:
                    self._blocked.remove(rank)
        involved = self._blocked
        while (awaited := set().union(*(blockers[rank] for rank in involved))) != involved:
            involved = awaited
        return {rank: blockers[rank] for rank in sorted(involved)}

    def _blockers_of(self, rank: int) -> set[int]:
        """The blocked ranks that a rank waits for; empty if it can proceed."""
        report = self._reports[rank]
        if report["finalizing"]:
            return {
                other
                for context, queue in report["queues"].items()
                if queue["queued"]
                for other in self._absent_from(context, _last_called(queue), queue.get("team", ()))
            }
        same_process = set(report["same_process"] if self._certain else ())
        if not same_process <= self._blocked or not all(wait["edges"] for wait in report["waits"]):
            return set()
        each = [
            self._edge_blockers(rank, item) for wait in report["waits"] for item in wait["edges"]
        ]
        return same_process.union(*each) if all(each) else set()

    def _edge_blockers(self, rank: int, edge: dict[str, Any]) -> set[int]:
        """The blocked ranks that keep an edge unsatisfied; empty if it may yet be satisfied."""
        if "any" in edge:
            ranks = edge["any"]
            return set(ranks) if self._are_quiescent(rank, ranks) else set()
        if "agreement" in edge:
            return self._blocked.intersection(self._missing_from(edge["agreement"]))
        context = edge["queue"]
        queue = self._reports[rank]["queues"].get(context, {})
        absent = queue and self._absent_from(context, queue["sequence"], queue.get("needs", ()))
        return absent or self._collective_blockers(rank, context)

    def _absent_from(self, context: str, sequence: int, ranks: Iterable[int]) -> set[int]:
        """Those of the ranks that `_will_never_call`. All in a call ask this, so it is kept."""
        key = context, sequence, ranks if isinstance(ranks, Hashable) else tuple(ranks)
        if key not in self._absent:
            self._absent[key] = {
                rank for rank in ranks if self._will_never_call(rank, context, sequence)
            }
        return self._absent[key] & self._blocked

    def _will_never_call(self, rank: int, context: str, sequence: int) -> bool:
        """Whether a blocked rank has not called collective number ``sequence`` of a communicator.

        This is False for a rank without that communicator, which may have finished the call and
        freed it.
        """
        queue = self._reports[rank]["queues"].get(context) if rank in self._blocked else None
        if queue is None or (queue["queued"] and not self._reports[rank]["finalizing"]):
            return False
        return _last_called(queue) < sequence

    def _collective_blockers(self, rank: int, context: str) -> set[int]:
        """The ranks that a running collective depends on, directly or not, if all are blocked.

        The whole chain matters, because a blocked rank still forwards what a running rank sends to
        it.
        """
        own = self._reports[rank]["queues"].get(context, {})
        if "awaits" not in own:
            return set()
        reached, unvisited = {rank}, [rank]
        while unvisited:
            current = unvisited.pop()
            report = self._reports[current]
            queue = report["queues"].get(context, {"queued": 0})
            if not queue["queued"]:
                continue
            if report["finalizing"] or "awaits" not in queue:  # it may still progress
                return set()
            if not self._are_quiescent(current, queue["awaits"]):
                return set()
            unvisited += set(queue["awaits"]) - reached
            reached.update(queue["awaits"])
        return reached - {rank}

    def _are_quiescent(self, rank: int, others: Iterable[int]) -> bool:
        """Whether the others are all blocked, with no message in flight to or from the rank."""
        for other in others:
            if other not in self._blocked:
                return False
            local = traffic(self._reports[rank], other)
            remote = traffic(self._reports[other], rank)
            if local is None or remote is None or local.fetching or remote.fetching:
                return False
            if self._reports[other]["finalizing"]:  # its counts are no longer updated
                if local.received < remote.sent or self._reports[other]["receives"]:
                    return False
            elif (local.sent, local.received) != (remote.received, remote.sent):
                return False
        return True


def _last_called(queue: dict[str, Any]) -> int:
    """The sequence number of the last collective that a rank has called, begun or not."""
    return int(queue["sequence"] + max(queue["queued"] - 1, 0))


def find_cycle(blockers: Blockers) -> list[int]:
    """Return one cycle, with its first rank repeated at the end."""
    path = [min(blockers)]
    while path[-1] not in path[:-1]:
        ahead = blockers[path[-1]]
        path.append(next((rank for rank in reversed(path) if rank in ahead), min(ahead)))
    return path[path.index(path[-1]) :]
