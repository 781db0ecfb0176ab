"""Describes what a rank waits for: to the deadlock detector, in errors, and on SIGUSR1."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from functools import cache
from types import CodeType, FrameType
from typing import Any

from ucomm._util.format import source_line
from ucomm.bootstrap.monitor.rank_sets import pack_ranks
from ucomm.collectives.tasks.diagnostics import queues_of
from ucomm.core.worker import debug_state
from ucomm.core.worker.request import BlockedWait
from ucomm.core.worker.worker import Worker
from ucomm.errors import DeadlockError, RankFailedError

_LISTED_REQUESTS = 20
_LISTED_RANKS = 8
_RANK_FIELDS = frozenset({"any", "team", "needs", "awaits"})
_PASSIVE_THREADS = (
    "ucomm-watchdog",
    "ucomm-store",
    "ucomm-leave",
    "ucomm-profile",
    "ucomm-gpu-check",
    "ucomm-handles",
)
_delegations: list[tuple[CodeType, CodeType]] = []


def note_delegation(caller: Callable[..., Any], callback: Callable[..., Any]) -> None:
    """Note that a thread in ``caller`` waits for ``callback``, which another thread may run.

    It must have at most one run of ``callback`` under way.
    """
    _delegations.append((caller.__code__, callback.__code__))


class WaitReporter:
    """Writes one rank's reports, in the format that ``bootstrap/monitor/wait_graph.py`` describes.

    The store knows only the job's own ``size`` ranks. So a wait that another job could end is
    reported as one that may end by itself.
    """

    def __init__(
        self, worker: Worker, rank: int, size: int, local_workers: Callable[[], list[Worker]]
    ) -> None:
        self._worker = worker
        self._rank = rank
        self._size = size
        self._local_workers = local_workers

    def report(self) -> dict[str, Any]:
        """Return the rank's state, with an entry for each thread whose wait is blocked."""
        busy = debug_state.is_busy(self._worker)
        frames = _other_frames()
        progress_thread = self._worker.progress_thread
        busy |= progress_thread is not None and _runs_python(frames.get(progress_thread.ident or 0))
        waits = _waiting_threads(self._worker)
        described = [
            {
                "serial": wait.serial,
                "text": self.text_of(wait),
                "edges": None if busy else self._edges_of(wait),
            }
            for wait in waits.values()
        ]
        uncertainty, same_process = self._other_threads(frames, waits)
        return self._state() | {
            "waits": described,
            "uncertainty": uncertainty,
            "same_process": same_process,
        }

    def final_report(self) -> dict[str, Any]:
        """Return the rank's state once its program has ended."""
        receives = debug_state.has_receives(self._worker)
        return self._state() | {"finalizing": True, "receives": receives}

    def text_of(self, wait: BlockedWait) -> str:
        """Describe a blocked wait: its call, its communicator and its source line."""
        text = debug_state.describe(wait.request)
        edges = debug_state.wait_for_edges_of(wait.request)
        team = edges[0]["team"] if edges else range(self._size)
        if not self._is_own(team):
            text += ", on a communicator of several jobs"
        elif list(team) != list(range(self._size)):
            listed = ", ".join(map(str, team[:_LISTED_RANKS]))
            more = ", ..." * (len(team) > _LISTED_RANKS)
            text += f", on a communicator of the job's ranks [{listed}{more}]"
        return f"{text}, at {source_line(_other_frames().get(wait.thread))}"

    def error_for(self, wait: BlockedWait, result: dict[str, Any]) -> Exception:
        """Return the exception that a result of the deadlock detector raises in a wait."""
        if result["kind"] == "deadlock":
            return DeadlockError(result["text"])
        edges = debug_state.wait_for_edges_of(wait.request)
        team = edges[0]["team"] if edges else ()
        failed = [rank for rank, peer in enumerate(team) if peer in result["failed"]]
        return RankFailedError(f"{debug_state.describe(wait.request)}: {result['text']}", failed)

    def dump_if_asked(self) -> None:
        """Print the threads' stacks and the pending operations, in one write."""
        if not debug_state.take_dump_request(self._worker):
            return
        lines = [f"ucomm: rank {self._rank} of {self._size}, process {os.getpid()}"]
        waits = {wait.thread: wait for wait in list(self._worker.blocked_waits)}
        names = _thread_names()
        for thread, frame in reversed(_other_frames().items()):
            name = names.get(thread, str(thread))
            if name in _PASSIVE_THREADS or (name == "ucomm-progress" and not _runs_python(frame)):
                continue
            lines.append(f"  thread {name!r}")
            if wait := waits.get(thread):
                seconds = time.monotonic() - wait.began
                lines[-1] += f" has waited {seconds:.0f} s in {self.text_of(wait)}"
            lines += [f"  {line}" for line in "".join(traceback.format_stack(frame)).splitlines()]
        pending = debug_state.pending_requests(self._worker)
        lines += [f"  pending: {debug_state.describe(each)}" for each in pending[:_LISTED_REQUESTS]]
        if len(pending) > _LISTED_REQUESTS:
            lines.append(f"  and {len(pending) - _LISTED_REQUESTS} more pending")
        with suppress(OSError):
            os.write(2, "\n".join([*lines, ""]).encode(errors="backslashreplace"))

    def _is_own(self, peers: Sequence[int]) -> bool:
        """Whether all these peers are ranks of this job."""
        return max(peers, default=0) < self._size

    def _edges_of(self, wait: BlockedWait) -> list[dict[str, Any]] | None:
        """The wait's edges in the wait-for graph; None if it may end by itself."""
        edges = debug_state.wait_for_edges_of(wait.request)
        if edges is None or not all(self._is_own(each["team"]) for each in edges):
            return None
        return _with_packed_ranks(edges)

    def _state(self) -> dict[str, Any]:
        """The part of a report that does not depend on the threads: queues and message counts."""
        queues = {
            name: queue
            for name, queue in queues_of(self._worker).items()
            if self._is_own(queue.get("team", ()))
        }
        traffic = debug_state.traffic_by_peer(self._worker).items()
        return {
            "waits": [],
            "uncertainty": "",
            "same_process": [],
            "finalizing": False,
            "queues": dict(zip(queues, _with_packed_ranks(queues.values()), strict=True)),
            "traffic": {peer: counts for peer, counts in traffic if peer < self._size},
        }

    def _other_threads(
        self, frames: dict[int, FrameType], waits: dict[int, BlockedWait]
    ) -> tuple[str, list[int]]:
        """Return why this process may still act, or "", and its other ranks that are blocked."""
        waiting = dict(waits)
        same_process = []
        job = self._worker.identities[0][0]
        for worker in self._local_workers():
            if worker is not self._worker and worker.identities[:1] == [(job, 0)]:
                theirs = _waiting_threads(worker)
                waiting |= theirs
                same_process += [debug_state.own_peer_index(worker)] * bool(theirs)
        if any(wait.timed for wait in waiting.values()):
            return "a wait has a timeout", same_process
        if callable(signal.getsignal(signal.SIGALRM)) and signal.getitimer(signal.ITIMER_REAL)[0]:
            return "an alarm is set", same_process
        names, delegating = _thread_names(), _delegating_threads(frames, waiting)
        for thread, frame in frames.items():
            name = names.get(thread, str(thread))
            if not (
                thread in waiting
                or thread in delegating
                or name in _PASSIVE_THREADS
                or (name == "ucomm-progress" and not _runs_python(frame))
                or _joins_a_thread(frame, frames)
            ):
                return f"thread {name!r} may yet act", same_process
        return "", same_process


def _with_packed_ranks(items: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Copy edges or queues for a report. Many of them may list the same team."""
    pack = cache(pack_ranks)
    return [
        item | {name: pack(tuple(item[name])) for name in item.keys() & _RANK_FIELDS}
        for item in items
    ]


def _other_frames() -> dict[int, FrameType]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # a cycle, which would keep the program's variables alive
    return frames


def _waiting_threads(worker: Worker) -> dict[int, BlockedWait]:
    """Each thread's innermost blocked wait, unless it runs other code, such as a signal handler."""
    innermost = {wait.thread: wait for wait in list(worker.blocked_waits)}
    return {thread: wait for thread, wait in innermost.items() if not wait.is_suspended}


def _thread_names() -> dict[int | None, str]:
    return {thread.ident: thread.name for thread in threading.enumerate()}


def _runs_python(frame: FrameType | None) -> bool:
    """Whether a thread whose target is compiled has called back into Python."""
    return frame is not None and frame.f_code is not threading.Thread.run.__code__


def _delegating_threads(frames: dict[int, FrameType], waiting: Container[int]) -> set[int]:
    """Return the threads that cannot act because their callbacks wait on other threads."""
    found: set[int] = set()
    for pair in _delegations:
        callers, callbacks = (
            {thread for thread, frame in frames.items() if _is_in(frame, code)} for code in pair
        )
        # Nothing says whose callback a thread runs, so there must be one for each.
        if sum(thread in waiting for thread in callbacks - callers) >= len(callers - callbacks):
            found |= callers - callbacks
    return found


def _is_in(frame: FrameType, code: CodeType) -> bool:
    return any(each.f_code is code for each, _ in traceback.walk_stack(frame))


def _joins_a_thread(frame: FrameType, frames: dict[int, FrameType]) -> bool:
    """Whether a thread only waits for another to end, and so cannot act before that one does."""
    if frame.f_code.co_filename != threading.Thread.run.__code__.co_filename:
        return False
    if frame.f_code.co_name == "_shutdown":
        main = threading.main_thread()
        return any(not each.daemon and each is not main for each in threading.enumerate())
    if frame.f_code.co_name == "_wait_for_tstate_lock" and frame.f_back is not None:
        frame = frame.f_back
    if frame.f_code is not threading.Thread.join.__code__:
        return False
    return frame.f_locals["timeout"] is None and frame.f_locals["self"].ident in frames
