"""What runs on each host of a job that was started with a list of hosts.

It speaks to the `Conductor` through a `Tunnel` on its standard input and output:

    conductor: order, start, then signal...
    agent:     ready, exit..., finished

When the tunnel closes or falls silent, the agent exits, and its supervisor kills the ranks.
"""

import os
import select
import signal
import struct
import sys
from collections.abc import Callable
from typing import Any

from ucomm._util import processes
from ucomm.bootstrap.launcher import gpu_binding
from ucomm.bootstrap.launcher.job_spec import Plan, Program
from ucomm.bootstrap.launcher.mux import INPUT, Interest, Tunnel, attend, output_streams
from ucomm.bootstrap.launcher.supervisor import WATCHED_SIGNALS, Exit, Share, Supervisor
from ucomm.bootstrap.launcher.supervisor_process import ForkedSupervisor, cannot_start
from ucomm.bootstrap.store import protocol
from ucomm.bootstrap.store.reachability import first_reachable
from ucomm.errors import ConfigError, Error

_EXIT = struct.Struct("ii")  # rank, status


class _Agent:
    def __init__(self) -> None:
        self._ends = os.dup(0), os.dup(1)
        self._tunnel = Tunnel(*self._ends, protocol.MAX_FAILURE_SECONDS)
        self._supervisor: ForkedSupervisor | None = None
        self._problem: str | None = None  # set once the ranks have ended
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def run(self) -> None:
        order = self._await_message()[1]
        self._tunnel.silence_seconds = order["silence_seconds"]
        try:
            plan, share = _prepare(order)
            self._tunnel.send("ready")
            self._await_message()
            self._supervise(plan, share, merged=order["merged"])
        except Error as error:
            self._problem = str(error)
        except OSError as error:
            self._problem = cannot_start(len(order["ranks"]), error)
        while not self._tunnel.drain_sources():
            self._step()
        self._tunnel.send("finished", self._problem)
        while self._tunnel.has_unsent:
            self._step()

    def _step(self, *interests: Interest) -> None:
        attend([*self._tunnel.interests(), *interests], self._tunnel.silence_seconds)
        if not self._tunnel.is_open or self._tunnel.is_silent():
            raise SystemExit(1)

    def _await_message(self) -> list[Any]:
        while not self._tunnel.inbox:
            self._step()
        return self._tunnel.inbox.pop(0)

    def _supervise(self, plan: Plan, share: Share, *, merged: bool) -> None:
        exits, exits_end = os.pipe()
        supervisor = self._start(
            plan, share, merged, lambda *exit: os.write(exits_end, _EXIT.pack(*exit))
        )
        os.close(exits_end)

        def hear() -> None:
            if news := os.read(exits, _EXIT.size * 512):
                for rank, status in _EXIT.iter_unpack(news):
                    self._tunnel.send("exit", rank, status)
            else:
                self._problem = supervisor.collect()[1]

        while self._problem is None:
            while self._tunnel.inbox:
                supervisor.tell(self._tunnel.inbox.pop(0)[1])
            self._step((exits, select.POLLIN, hear))

    def _start(
        self, plan: Plan, share: Share, merged: bool, on_exit: Callable[[int, int], object]
    ) -> ForkedSupervisor:
        processes.allow_files(len(share.ranks))
        outputs = []
        for rank in share.ranks:
            output = os.pipe()
            errors = output if merged else os.pipe()
            outputs.append((output[1], errors[1]))
            for stream, source in output_streams(rank, (output[0], errors[0])).items():
                self._tunnel.add_source(stream, source)
        rank_input, input_end = os.pipe()
        self._tunnel.add_sink(INPUT, input_end)

        def work(parent: int) -> list[Exit]:
            os.dup2(rank_input, 0)
            for descriptor in (*self._ends, input_end):
                os.close(descriptor)
            return Supervisor(plan, parent, share, on_exit).run(outputs)

        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED_SIGNALS)
        processes.adopt_orphans()
        supervisor = ForkedSupervisor(work, len(share.ranks))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, set(WATCHED_SIGNALS) - set(processes.NOTICES))
        for descriptor in {rank_input, *(end for ends in outputs for end in ends)}:
            os.close(descriptor)
        return supervisor


def _prepare(order: dict[str, Any]) -> tuple[Plan, Share]:
    """Do all that can fail, before any host starts its ranks."""
    os.environ.update(order["variables"])
    programs = [Program(**fields) for fields in order["programs"]]
    for program in programs:
        if program.command[0] == order["python"]:
            program.command[0] = sys.executable
    plan = Plan(programs, **order["settings"])
    own = {programs[plan.program_index(rank)].directory for rank in order["ranks"]}
    for directory in [*filter(None, own), order["directory"]]:
        try:
            os.chdir(os.path.join(order["directory"], directory))
        except OSError as error:
            raise ConfigError(
                f"cannot enter directory {directory!r}: {error.strerror}; "
                "start the job in one that every host has"
            ) from None
    os.environ["PWD"] = order["directory"]
    if plan.gpu_request:
        plan.gpus = gpu_binding.choose_as_asked(plan.gpu_request)
    # The network that ssh has come over is known to work.
    ssh_client = os.environ.get("SSH_CONNECTION", "").partition(" ")[0]
    ips = order["store_ips"]
    if not order["keep_order"]:
        ips.sort(key=lambda ip: ip != ssh_client)
    store = first_reachable(ips, order["store_port"], order["token"])
    return plan, Share(order["ranks"], store, order["token"])


def main() -> None:
    """Serve the conductor that is at the other end of standard input and output."""
    processes.outlast_notices()
    _Agent().run()
