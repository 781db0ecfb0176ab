"""The process that ssh starts on each host, like Hydra's proxy or Open MPI's prted.

It runs a `Supervisor` for the host's ranks. It exchanges these messages with the `SshCoordinator`,
through a `Multiplexer` on its standard input and output:

    coordinator: launch, start, then signal...
    proxy:       ready, exit..., finished

If the connection closes or times out, the proxy exits, and its supervisor kills the ranks.
"""

import os
import select
import signal
import struct
import sys
from collections.abc import Callable
from typing import Any

from ucomm._util import processes
from ucomm._util.timeouts import MAX_SETTING_SECONDS
from ucomm.bootstrap.launcher import gpu_binding
from ucomm.bootstrap.launcher.job_spec import AppContext, Binding, JobSpec
from ucomm.bootstrap.launcher.mux import INPUT, Multiplexer, PollEntry, output_streams, poll_once
from ucomm.bootstrap.launcher.rank_environment import Node, free_port
from ucomm.bootstrap.launcher.supervisor import WATCHED_SIGNALS, Exit, NodeRanks, Supervisor
from ucomm.bootstrap.launcher.supervisor_process import (
    ForkedSupervisor,
    cannot_start,
    prepare_to_supervise,
)
from ucomm.bootstrap.store.address import parse_address
from ucomm.bootstrap.store.connection import first_reachable
from ucomm.bootstrap.wireup.interfaces import own_ip_towards
from ucomm.errors import ConfigError, Error

_EXIT = struct.Struct("ii")  # rank, status


class _Proxy:
    """The proxy's event loop. It moves its pipes off descriptors 0 and 1, to keep prints out."""

    def __init__(self) -> None:
        self._ends = os.dup(0), os.dup(1)
        self._mux = Multiplexer(*self._ends, MAX_SETTING_SECONDS)
        self._supervisor: ForkedSupervisor | None = None
        self._problem: str | None = None  # set once the ranks have ended
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def run(self) -> None:
        """Prepare, wait for "start", run the ranks, and send the rest of their output."""
        request = self._await_message()[1]
        self._mux.failure_timeout = request["failure_timeout"]
        try:
            spec, store = _prepare(request)
            store_ip = parse_address(store)[0]
            self._mux.send("ready", own_ip_towards(store_ip), store_ip, free_port())
            node = Node(*self._await_message()[1:])
            node_ranks = NodeRanks(request["ranks"], store, request["token"], node)
            self._supervise(spec, node_ranks, merged=request["merged"])
        except Error as error:
            self._problem = str(error)
        except OSError as error:
            self._problem = cannot_start(len(request["ranks"]), error)
        while not self._mux.drain_sources():
            self._step()
        self._mux.send("finished", self._problem)
        while self._mux.unsent:
            self._step()

    def _step(self, *poll_entries: PollEntry) -> None:
        poll_once([*self._mux.poll_entries(), *poll_entries], self._mux.failure_timeout)
        if not self._mux.is_open or self._mux.has_timed_out():
            raise SystemExit(1)

    def _await_message(self) -> list[Any]:
        while not self._mux.inbox:
            self._step()
        return self._mux.inbox.pop(0)

    def _supervise(self, spec: JobSpec, node_ranks: NodeRanks, *, merged: bool) -> None:
        """Run the ranks to their end, and forward their exits one way and signals the other."""
        exits, exits_end = os.pipe()
        supervisor = self._start(
            spec, node_ranks, merged, lambda *exit: os.write(exits_end, _EXIT.pack(*exit))
        )
        os.close(exits_end)

        def read_exits() -> None:
            if data := os.read(exits, _EXIT.size * 512):
                for rank, status in _EXIT.iter_unpack(data):
                    self._mux.send("exit", rank, status)
            else:
                self._problem = supervisor.collect()[1]

        while self._problem is None:
            while self._mux.inbox:
                supervisor.send_signal(self._mux.inbox.pop(0)[1])
            self._step((exits, select.POLLIN, read_exits))

    def _start(
        self,
        spec: JobSpec,
        node_ranks: NodeRanks,
        merged: bool,
        on_exit: Callable[[int, int], object],
    ) -> ForkedSupervisor:
        """Create the ranks' pipes, attach them to the multiplexer, and fork the supervisor."""
        prepare_to_supervise(len(node_ranks.ranks))
        outputs = []
        for rank in node_ranks.ranks:
            output = os.pipe()
            errors = output if merged else os.pipe()
            outputs.append((output[1], errors[1]))
            for stream, source in output_streams(rank, (output[0], errors[0])).items():
                self._mux.add_source(stream, source)
        rank_input, input_end = os.pipe()
        self._mux.add_sink(INPUT, input_end)

        def work(parent: int) -> list[Exit]:
            os.dup2(rank_input, 0)
            for descriptor in (*self._ends, input_end):
                os.close(descriptor)
            return Supervisor(spec, parent, node_ranks, on_exit).run(outputs)

        supervisor = ForkedSupervisor(work, len(node_ranks.ranks))
        signal.pthread_sigmask(
            signal.SIG_UNBLOCK, set(WATCHED_SIGNALS) - set(processes.CHECKPOINT_SIGNALS)
        )
        for descriptor in {rank_input, *(end for ends in outputs for end in ends)}:
            os.close(descriptor)
        return supervisor


def _prepare(request: dict[str, Any]) -> tuple[JobSpec, str]:
    """Apply a launch request: variables, working directory, GPUs and the route to the store.

    These can fail, so every host does them before any host starts its ranks.
    """
    os.environ.update({**request["defaults"], **os.environ, **request["variables"]})
    programs = [AppContext(**fields) for fields in request["programs"]]
    for program in programs:
        if program.command[0] == request["python"]:
            program.command[0] = sys.executable
    spec = JobSpec(programs, bind=Binding(**request["bind"]), **request["settings"])
    own = {programs[spec.program_index(rank)].directory for rank in request["ranks"]}
    for directory in [*filter(None, own), request["directory"]]:
        try:
            os.chdir(os.path.join(request["directory"], directory))
        except OSError as error:
            raise ConfigError(
                f"cannot enter directory {directory!r}: {error.strerror}; "
                "start the job in one that every host has"
            ) from None
    os.environ["PWD"] = request["directory"]
    if spec.gpu_request:
        spec.gpus = gpu_binding.choose_for_option(spec.gpu_request)
    # The network that ssh has come over is known to work.
    ssh_client = os.environ.get("SSH_CONNECTION", "").partition(" ")[0]
    ips = request["store_ips"]
    if not request["keep_order"]:
        ips.sort(key=lambda ip: ip != ssh_client)
    store = first_reachable(ips, request["store_port"], request["token"])
    return spec, store


def main() -> None:
    """Run the proxy, for the coordinator at the other end of standard input and output."""
    processes.block_checkpoint_signals()
    _Proxy().run()
