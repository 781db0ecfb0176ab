"""The launcher for one node of a job with ``--nnodes``, where the user starts one on each host.

The launchers register with the store's monitor, as ranks do, and so learn when another aborts or
dies. Node 0 collects their results, and all exit with the status that it derives.
"""

import itertools
import signal
import socket
import threading
import time
from contextlib import AbstractContextManager, suppress

from ucomm._util import processes
from ucomm._util.timeouts import join_seconds
from ucomm.bootstrap.launcher.job import Launcher, ended_by, signals_to_handle
from ucomm.bootstrap.launcher.job_spec import JobSpec
from ucomm.bootstrap.launcher.node_rendezvous import NodeRendezvous, signal_handler
from ucomm.bootstrap.launcher.output import OutputForwarder
from ucomm.bootstrap.launcher.rank_environment import Node, free_port
from ucomm.bootstrap.launcher.supervisor import (
    FAILED_ELSEWHERE,
    TERMINATION_SIGNALS,
    Exit,
    NodeRanks,
)
from ucomm.bootstrap.monitor import protocol
from ucomm.bootstrap.store.address import parse_address
from ucomm.errors import Error

_TAIL_BYTES = 8192
_LINGER_SECONDS = 2.0


class _Signalled(KeyboardInterrupt):
    """A termination signal has arrived while no rank was running."""


class NodeLauncher(Launcher):
    """Launcher number ``node`` of ``count``. ``spec`` has one program, with this host's size."""

    def __init__(self, spec: JobSpec, node: int, count: int, token: str) -> None:
        super().__init__(spec)
        self._node, self._count, self._token = node, count, token
        self._nodes: list[tuple[str, range]] = []  # each one's host and ranks
        self._others_departed = threading.Event()
        self._store_lost = False

    def run(self) -> tuple[int, str]:
        """Wait for the other nodes, and then run this node's ranks to the job's end."""
        processes.block_checkpoint_signals()
        try:
            with _interruptible():
                self._rendezvous = NodeRendezvous(
                    self._spec.store, self._token, self._node, self._count
                )
                node_table = self._rendezvous.join(self._spec.size)
                if self._node == 0:
                    self._rendezvous.setdefault("master port", free_port())
                port = self._rendezvous.get("master port", join_seconds())
        except _Signalled as stop:
            return ended_by(stop.args[0])
        except Error as error:
            return 1, str(error)
        ends = itertools.accumulate(size for _, size in node_table)
        for (host, size), end in zip(node_table, ends, strict=True):
            self._nodes.append((host, range(end - size, end)))
        self._host_of = {rank: host for host, ranks in self._nodes for rank in ranks}
        self._spec.programs[0].size = len(self._host_of)
        ranks = list(self._nodes[self._node][1])
        node = Node(self._node, self._count, parse_address(self._spec.store)[0], port)
        store = self._rendezvous.store._numeric_address()
        self._node_ranks = NodeRanks(ranks, store, self._token, node)
        return super().run()

    def _after_start(self) -> None:
        threading.Thread(target=self._watch_events, daemon=True).start()
        if self._spec.collector and self._node_ranks:
            self._spec.collector.start(self._node_ranks.store, self._token, self._spec.size)

    def _watch_events(self) -> None:
        """A thread that reads the monitor's events, and ends the local ranks if the job fails."""
        others = set(range(self._count)) - {self._node}
        with suppress(OSError, Error):
            while others:
                event = self._rendezvous.events.recv(protocol.EVENT.size, socket.MSG_WAITALL)
                if len(event) < protocol.EVENT.size:
                    break
                kind, node, _ = protocol.EVENT.unpack(event)
                if kind == protocol.FAILED:
                    others.discard(node)
                if kind == protocol.ABORTED or (
                    kind == protocol.FAILED and self._is_fatal_loss(node)
                ):
                    self._signal_supervisor(FAILED_ELSEWHERE)
        if others:
            self._store_lost = True
            self._signal_supervisor(FAILED_ELSEWHERE)
        self._others_departed.set()

    def _is_fatal_loss(self, node: int) -> bool:
        """Return whether a launcher's departure ends the job.

        If that launcher has stored no result, this stores one in its place, so that nobody waits
        for it.
        """
        host, ranks = self._nodes[node]
        lost = f"lost the launcher of node {node} on host {host}"
        is_tolerated = self._spec.keep_going and node != 0
        exits = [(rank, -signal.SIGHUP, time.time()) for rank in ranks if is_tolerated]
        result = {"exits": exits, "tails": {}, "problem": "" if is_tolerated else lost}
        problem = self._rendezvous.setdefault(f"result/{node}", result)["problem"]
        if node == 0:
            self._rendezvous.setdefault("status", [1, problem or lost])
        return bool(problem) or node == 0

    def _final_status(self, forwarder: OutputForwarder, problem: str) -> tuple[int, str]:
        """Publish this node's result. Return the whole job's, unless this launcher has failed."""
        own_status, own_message = super()._final_status(forwarder, problem)
        has_own_cause = bool(problem or forwarder.error) or self._signal is not None
        try:
            self._publish(
                forwarder, (own_message or "its output was closed") if has_own_cause else ""
            )
            if has_own_cause:
                return own_status, own_message
            with _interruptible():
                return self._await_job_status()
        except _Signalled as stop:
            return ended_by(stop.args[0])
        except Error:
            if has_own_cause or (self._has_failed() and not self._store_lost):
                return own_status, own_message
            return 1, f"lost the job's store at {self._spec.store}, on host {self._nodes[0][0]}"

    def _has_failed(self) -> bool:
        return any(status != 0 for _, status, _ in self.exits)

    def _publish(self, forwarder: OutputForwarder, problem: str) -> None:
        """Put this node's result in the store, and abort the other nodes if the job has failed."""
        was_ended = len(self.exits) < len(self._nodes[self._node][1])
        tails = forwarder.error_tails() if self._has_failed() or was_ended else {}
        offset = time.time() - time.monotonic()
        result = {
            "exits": [(rank, status, when + offset) for rank, status, when in self.exits],
            "tails": {rank: tail[-_TAIL_BYTES:].decode("latin-1") for rank, tail in tails.items()},
            "problem": problem and f"{self._rendezvous.name}: {problem}",
        }
        self._rendezvous.setdefault(f"result/{self._node}", result)
        if problem or was_ended or (self._has_failed() and not self._spec.keep_going):
            self._rendezvous.monitor.abort(1)

    def _await_job_status(self) -> tuple[int, str]:
        """Return the whole job's status and message, which node 0 derives and stores."""
        if self._node == 0:
            self._rendezvous.setdefault("status", self._status_of_all_nodes())
        status, message = self._rendezvous.get("status")
        if self._node == 0:  # in a container, the store ends with this process
            self._others_departed.wait(_LINGER_SECONDS)
        return status, message

    def _status_of_all_nodes(self) -> tuple[int, str]:
        exits: list[Exit] = []
        tails = dict.fromkeys(self._host_of, b"")
        problems: list[str] = []
        for node in range(self._count):
            result = self._rendezvous.get(f"result/{node}")
            exits += map(tuple, result["exits"])
            tails |= {int(rank): tail.encode("latin-1") for rank, tail in result["tails"].items()}
            problems += filter(None, [result["problem"]])
        return (1, problems[0]) if problems else self._status_from_exits(exits, tails, None)


def _interruptible() -> AbstractContextManager[None]:
    """Make termination signals raise `_Signalled` within the block.

    They need a handler, because the first process of a container would otherwise ignore them.
    """

    def stop(number: int, frame: object) -> None:
        raise _Signalled(number)

    return signal_handler(signals_to_handle(TERMINATION_SIGNALS), stop)
