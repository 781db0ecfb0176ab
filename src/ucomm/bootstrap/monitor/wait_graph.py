"""Finds the ranks that wait for each other, in one set of reports.

A report is a dict, in which ranks have their numbers in the job:

    waits       one for each waiting thread: ``serial``, ``text``, ``edges``
    doubt       why the rank might yet act by itself; empty if it cannot
    companions  ranks whose threads wait in the same process
    traffic     by peer: ``[told, heard, bytes being fetched]``; None if the rank knows it is gone
    queues      by communicator: the ``sequence`` number of the last collective begun, and how many
                are ``queued``. While one runs, also ``moves``, ``needs``, ``awaits`` and ``team``
    parting     the program has ended, with collectives or large sends that it never waited for
    receives    if parting: whether receives are pending too

A wait ends when any of its obstacles gives way, and has none while its data moves. An obstacle is
a message to or from ``any`` of some ranks, the collectives of a ``queue``, or a ``agreement`` call.
Each names its ``team``.
"""

from collections.abc import Callable, Iterable
from typing import Any

Report = dict[str, Any]
Blockers = dict[int, set[int]]

_NO_TRAFFIC = (0, 0, 0)


def traffic(report: Report, peer: int) -> Any:
    """A report's counts for one peer."""
    return report["traffic"].get(str(peer), _NO_TRAFFIC)


class WaitGraph:
    """``missing_from(agreement)`` lists those who have yet to answer a roll call."""

    def __init__(
        self, reports: dict[int, Report], missing_from: Callable[[str], list[int]], *, certain: bool
    ) -> None:
        self._reports = reports
        self._missing_from = missing_from
        self._certain = certain
        self._blocked = {
            rank for rank, report in reports.items() if not (certain and report["uncertainty"])
        }

    def cycles(self) -> Blockers:
        """The ranks that hold each other up for good, each with those that hold it up.

        All waiting ranks start out as stuck. One is set free when a free rank, or a message on
        its way, could end a wait of its own. Ranks that merely wait for the rest are left out.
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
        """Empty if the rank is free."""
        report = self._reports[rank]
        if report["finalizing"]:
            return {
                other
                for context, queue in report["queues"].items()
                if queue["queued"]
                for other in queue.get("team", ())
                if self._will_never_call(other, context, _last_called(queue))
            }
        same_process = set(report["same_process"] if self._certain else ())
        if not same_process <= self._blocked or not all(wait["edges"] for wait in report["waits"]):
            return set()
        each = [
            self._edge_blockers(rank, item) for wait in report["waits"] for item in wait["edges"]
        ]
        return same_process.union(*each) if all(each) else set()

    def _edge_blockers(self, rank: int, edge: dict[str, Any]) -> set[int]:
        """The stuck ranks that keep an obstacle in place; none if it may give way."""
        if "any" in edge:
            ranks = edge["any"]
            return set(ranks) if self._are_quiescent(rank, ranks) else set()
        if "agreement" in edge:
            return self._blocked.intersection(self._missing_from(edge["agreement"]))
        context = edge["queue"]
        queue = self._reports[rank]["queues"].get(context, {})
        return {
            other
            for other in queue.get("needs", ())
            if self._will_never_call(other, context, queue["sequence"])
        } or self._collective_blockers(rank, context)

    def _will_never_call(self, rank: int, context: str, sequence: int) -> bool:
        """A rank that lacks the communicator may have finished the call and freed it."""
        queue = self._reports[rank]["queues"].get(context) if rank in self._blocked else None
        if queue is None or (queue["queued"] and not self._reports[rank]["finalizing"]):
            return False
        return _last_called(queue) < sequence

    def _collective_blockers(self, rank: int, context: str) -> set[int]:
        """Follow the collective's messages: stuck ranks still pass on what free ones send."""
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
            if report["finalizing"] or "awaits" not in queue:  # it works on, unseen
                return set()
            if not self._are_quiescent(current, queue["awaits"]):
                return set()
            unvisited += set(queue["awaits"]) - reached
            reached.update(queue["awaits"])
        return reached - {rank}

    def _are_quiescent(self, rank: int, others: Iterable[int]) -> bool:
        """Whether the others are stuck, with nothing on its way between them and the rank."""
        for other in others:
            if other not in self._blocked:
                return False
            local = traffic(self._reports[rank], other)
            remote = traffic(self._reports[other], rank)
            if local is None or remote is None or local[2] or remote[2]:
                return False
            if self._reports[other]["finalizing"]:  # whose counts are old
                if local[1] < remote[0] or self._reports[other]["receives"]:
                    return False
            elif (local[0], local[1]) != (remote[1], remote[0]):
                return False
        return True


def _last_called(queue: dict[str, Any]) -> int:
    return int(queue["sequence"] + max(queue["queued"] - 1, 0))


def find_cycle(blockers: Blockers) -> list[int]:
    """One of the cycles, with its first rank again at the end."""
    path = [min(blockers)]
    while path[-1] not in path[:-1]:
        ahead = blockers[path[-1]]
        path.append(next((rank for rank in reversed(path) if rank in ahead), min(ahead)))
    return path[path.index(path[-1]) :]
