"""A launcher that runs one host's part of a job, beside one on each of the other hosts.

Each holds a line to the store's monitor, as ranks do, and so hears when another gives up or is
lost. Node 0 collects their results, and all end with its verdict.
"""

import itertools
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ucomm._util import processes
from ucomm.bootstrap.launcher.job import Launcher, ended_by, heeded_signals
from ucomm.bootstrap.launcher.job_spec import Plan
from ucomm.bootstrap.launcher.node_rendezvous import Meeting
from ucomm.bootstrap.launcher.output import Relay, Sink
from ucomm.bootstrap.launcher.supervisor import ENDING_SIGNALS, FAILED_ELSEWHERE, Exit, Share
from ucomm.bootstrap.store import protocol
from ucomm.errors import Error

_TAIL_BYTES = 8192
_PARTING_SECONDS = 2.0


class _Signalled(KeyboardInterrupt):
    """A signal that ends the job has come while no rank was running."""


class NodeLauncher(Launcher):
    """Launcher ``node`` of ``count``. The plan has one program, sized for this host."""

    def __init__(self, plan: Plan, node: int, count: int, token: str) -> None:
        super().__init__(plan)
        self._node, self._count, self._token = node, count, token
        self._nodes: list[tuple[str, range]] = []  # each one's host and ranks
        self._others_gone = threading.Event()
        self._store_lost = False

    def run(self) -> tuple[int, str]:
        """Meet the others, and then run the job to its end."""
        processes.outlast_notices()
        try:
            with _interruptible():
                self._meeting = Meeting(
                    self._plan.store, self._token, self._node, self._count, _say
                )
                roster = self._meeting.attend(self._plan.size)
        except _Signalled as stop:
            return ended_by(stop.args[0])
        except Error as error:
            return 1, str(error)
        ends = itertools.accumulate(size for _, size in roster)
        for (host, size), end in zip(roster, ends, strict=True):
            self._nodes.append((host, range(end - size, end)))
        self._host_of = {rank: host for host, ranks in self._nodes for rank in ranks}
        self._plan.programs[0].size = len(self._host_of)
        ranks = list(self._nodes[self._node][1])
        self._share = Share(ranks, self._meeting.store._numeric_address(), self._token)
        return super().run()

    def _after_start(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()
        if self._plan.collector and self._share:
            self._plan.collector.start(self._share.store, self._token, self._plan.size)

    def _watch(self) -> None:
        """End this host's ranks when the job has failed elsewhere."""
        others = set(range(self._count)) - {self._node}
        with suppress(OSError, Error):
            while others:
                bulletin = self._meeting.line.recv(protocol.BULLETIN_BYTES, socket.MSG_WAITALL)
                if len(bulletin) < protocol.BULLETIN_BYTES:
                    break
                kind, node, _ = protocol.unpack_bulletin(bulletin)
                if kind == protocol.FAILED:
                    others.discard(node)
                if kind == protocol.ABORTED or (
                    kind == protocol.FAILED and self._is_fatal_loss(node)
                ):
                    self._tell_supervisor(FAILED_ELSEWHERE)
        if others:
            self._store_lost = True
            self._tell_supervisor(FAILED_ELSEWHERE)
        self._others_gone.set()

    def _is_fatal_loss(self, node: int) -> bool:
        """Leave a result for a launcher that has gone, should it have left none itself."""
        host, ranks = self._nodes[node]
        lost = f"lost the launcher of node {node} on host {host}"
        bearable = self._plan.keep_going and node != 0
        exits = [(rank, -signal.SIGHUP, time.time()) for rank in ranks if bearable]
        result = {"exits": exits, "tails": {}, "problem": "" if bearable else lost}
        problem = self._meeting.claim(f"result/{node}", result)["problem"]
        if node == 0:
            self._meeting.claim("verdict", [1, problem or lost])
        return bool(problem) or node == 0

    def _conclude(self, relay: Relay, problem: str) -> tuple[int, str]:
        own_status, own_message = super()._conclude(relay, problem)
        has_own_cause = bool(problem or relay.error) or self._signal is not None
        try:
            self._publish(relay, (own_message or "its output was closed") if has_own_cause else "")
            if has_own_cause:
                return own_status, own_message
            with _interruptible():
                return self._await_verdict()
        except _Signalled as stop:
            return ended_by(stop.args[0])
        except Error:
            if has_own_cause or (self._has_failed() and not self._store_lost):
                return own_status, own_message
            return 1, f"lost the job's store at {self._plan.store}, on host {self._nodes[0][0]}"

    def _has_failed(self) -> bool:
        return any(status != 0 for _, status, _ in self.exits)

    def _publish(self, relay: Relay, problem: str) -> None:
        """Leave this node's result in the store, and end the job if that calls for it."""
        was_ended = len(self.exits) < len(self._nodes[self._node][1])
        tails = relay.error_tails() if self._has_failed() or was_ended else {}
        offset = time.time() - time.monotonic()
        result = {
            "exits": [(rank, status, moment + offset) for rank, status, moment in self.exits],
            "tails": {rank: tail[-_TAIL_BYTES:].decode("latin-1") for rank, tail in tails.items()},
            "problem": problem and f"{self._meeting.name}: {problem}",
        }
        self._meeting.claim(f"result/{self._node}", result)
        if problem or was_ended or (self._has_failed() and not self._plan.keep_going):
            self._meeting.monitor.abort(1)

    def _await_verdict(self) -> tuple[int, str]:
        if self._node == 0:
            self._meeting.claim("verdict", self._judge_all())
        status, message = self._meeting.get("verdict")
        if self._node == 0:  # in a container, the store ends with this process
            self._others_gone.wait(_PARTING_SECONDS)
        return status, message

    def _judge_all(self) -> tuple[int, str]:
        exits: list[Exit] = []
        tails = dict.fromkeys(self._host_of, b"")
        problems: list[str] = []
        for node in range(self._count):
            result = self._meeting.get(f"result/{node}")
            exits += map(tuple, result["exits"])
            tails |= {int(rank): tail.encode("latin-1") for rank, tail in result["tails"].items()}
            problems += filter(None, [result["problem"]])
        return (1, problems[0]) if problems else self._judge(exits, tails, None)


def _say(text: str) -> None:
    Sink(2).write(f"ucomm.run: {text}\n".encode(errors="replace"))


@contextmanager
def _interruptible() -> Iterator[None]:
    """Have the signals that end a job raise. A container's first process would ignore them."""

    def stop(number: int, frame: object) -> None:
        raise _Signalled(number)

    before = {number: signal.signal(number, stop) for number in heeded_signals(ENDING_SIGNALS)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
