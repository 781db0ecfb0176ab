"""Runs a job.

The launcher faces the user: it relays output, and passes signals to the supervisor that it
forks, whose children are the ranks. If either of the two is killed, the other ends the job.
In a job that spans hosts, a conductor takes the supervisor's place.
"""

import marshal
import os
import signal
import sys

from ucomm._util import env_registry, env_vars, processes
from ucomm.bootstrap.launcher.job_spec import Plan, Program
from ucomm.bootstrap.launcher.output import Relay
from ucomm.bootstrap.launcher.supervisor import (
    ENDING_SIGNALS,
    WATCHED_SIGNALS,
    Exit,
    Share,
    Supervisor,
)
from ucomm.bootstrap.launcher.supervisor_process import ForkedSupervisor, cannot_start
from ucomm.errors import Error

_DRAIN_SECONDS = 3.0  # after a signal's grace period, how long a stalled reader may keep us


class Launcher:
    """Runs one job. It takes over the process's signals, so it needs a process to itself."""

    def __init__(self, plan: Plan) -> None:
        self.exits: list[Exit] = []
        """The ranks that ended by themselves, in order."""
        self._plan = plan
        self._share: Share | None = None  # if other launchers run the rest of the job
        self._layout: dict[str, list[int]] = {}  # each host's ranks, if any are elsewhere
        self._own_names: set[str] = set()
        self._host_of: dict[int, str] = {}
        self._supervisor: ForkedSupervisor | None = None
        self._signal: int | None = None

    def run(self) -> tuple[int, str]:
        """Run the job to its end; return an exit status and what to tell the user, if anything."""
        processes.outlast_notices()  # until there is a supervisor to pass them to
        _open_standard_files()
        env_registry.warn_of_unknown()
        try:
            self._place_ranks()
            self._prepare_profile()
        except Error as error:
            return 2, str(error)
        except KeyboardInterrupt:  # a driver can take seconds to list its GPUs
            return ended_by(signal.SIGINT)
        ranks = range(self._plan.size) if self._share is None else self._share.ranks
        processes.allow_files(len(ranks))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # were it ignored, statuses would be lost
        signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED_SIGNALS)
        processes.adopt_orphans()
        try:
            relay = Relay(ranks, self._plan.size, label=self._plan.label)
            self._supervisor = ForkedSupervisor(
                lambda launcher: self._supervise(launcher, relay.rank_ends), len(ranks)
            )
        except OSError as error:
            return 1, cannot_start(len(ranks), error)
        relay.close_rank_ends()
        report = self._supervisor.report
        self._handle_signals()
        self._after_start()
        relay.copy_until(report, or_error=True)
        if relay.error:
            self._tell_supervisor(signal.SIGTERM)
            relay.copy_until(report, or_error=False)
        self.exits, problem = self._supervisor.collect()
        relay.finish()
        if self._signal is not None:
            # Python drops its handlers as it exits, so a repeat would change our exit status.
            for number in ENDING_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
        for number in processes.NOTICES:
            signal.signal(number, signal.SIG_IGN)
        status, message = self._conclude(relay, problem)
        if message or self._plan.collector:
            relay.stderr.break_line()
        if self._plan.collector:
            self._plan.collector.finish()
            relay.stderr.write(self._plan.collector.report())
        return status, message

    def _place_ranks(self) -> None:
        """Find out whether any ranks run elsewhere; if not, find this host's GPUs."""
        if self._plan.hosts:
            from ucomm.bootstrap.launcher import hostfile

            layout = hostfile.deal(self._plan.hosts, self._plan.size)
            self._own_names = hostfile.own_names(list(layout))
            if layout.keys() - self._own_names:
                self._layout = hostfile.merge(layout, self._own_names)
                self._host_of = {rank: host for host, ranks in layout.items() for rank in ranks}
        if self._plan.gpu_request and not self._layout:
            from ucomm.bootstrap.launcher import gpu_binding as gpus

            self._plan.gpus = gpus.choose_as_asked(self._plan.gpu_request)

    def _prepare_profile(self) -> None:
        """Of several launchers, rank 0's collects."""
        os.environ.pop(env_vars.COLLECTED, None)  # an outer launcher's
        if env_registry.asks_for_profile() and (self._share is None or 0 in self._share.ranks):
            from ucomm.profiling.report.collector import Collector
            from ucomm.profiling.report.options import Wishes

            wishes = Wishes.from_environment()
            if wishes.stats or wishes.trace:
                self._plan.collector = Collector(wishes)
                self._plan.variables[env_vars.COLLECTED] = "1"

    def _supervise(self, launcher: int, outputs: list[tuple[int, int]]) -> list[Exit] | str:
        try:
            if not self._layout:
                return Supervisor(self._plan, launcher, self._share).run(outputs)
            from ucomm.bootstrap.launcher.ssh_coordinator import Conductor

            return Conductor(self._plan, launcher, self._layout, self._own_names).run(outputs)
        finally:
            if self._plan.collector:
                self._plan.collector.finish()  # the store ends with this process

    def _after_start(self) -> None:
        """A hook for what must not be running when the supervisor is forked."""

    def _handle_signals(self) -> None:
        for number in heeded_signals((*ENDING_SIGNALS, signal.SIGTSTP)):
            signal.signal(number, self._suspend if number == signal.SIGTSTP else self._end)
        for notice in processes.NOTICES:
            signal.signal(notice, lambda number, _: self._tell_supervisor(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, WATCHED_SIGNALS)

    def _end(self, number: int, frame: object) -> None:
        self._tell_supervisor(number)
        if self._signal is None:
            self._signal = number
            signal.signal(signal.SIGALRM, lambda *_: os._exit(128 + number))
            signal.setitimer(signal.ITIMER_REAL, self._plan.grace + _DRAIN_SECONDS)

    def _suspend(self, number: int, frame: object) -> None:
        self._tell_supervisor(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)  # returns when the shell continues us
        signal.signal(signal.SIGTSTP, self._suspend)
        self._tell_supervisor(signal.SIGCONT)

    def _tell_supervisor(self, number: int) -> None:
        if self._supervisor is not None:
            self._supervisor.tell(number)

    def _conclude(self, relay: Relay, problem: str) -> tuple[int, str]:
        if self._signal is not None:
            return ended_by(self._signal)
        if problem:
            return 1, problem
        return self._judge(self.exits, relay.error_tails(), relay.error)

    def _judge(
        self, exits: list[Exit], tails: dict[int, bytes], output_error: OSError | None
    ) -> tuple[int, str]:
        losses = ""
        if any(status != 0 for _, status, _ in exits):
            from ucomm.bootstrap.launcher.root_cause import explain

            status, losses = explain(exits, tails, self._host_of)
            # Killed ranks have negative statuses, so the others all succeeded, and there were some.
            if not (self._plan.keep_going and max(each[1] for each in exits) == 0):
                return status, losses
        if isinstance(output_error, BrokenPipeError):
            return 128 + signal.SIGPIPE, ""  # as quiet as any command that is piped into head
        if output_error:
            return 1, f"cannot write the job's output: {output_error.strerror}"
        if len(exits) < len(tails):
            return 1, "the job's supervisor process was told to end it"
        return 0, losses


def ended_by(number: int) -> tuple[int, str]:
    """The exit status and message for a signal."""
    return 128 + number, f"job ended by {signal.Signals(number).name}"


def heeded_signals(numbers: tuple[int, ...]) -> list[int]:
    """Honour nohup. SIGINT differs: shells ignore it for any job that they start with "&"."""
    return [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN or n == signal.SIGINT]


def _open_standard_files() -> None:
    """Fill closed standard descriptors, or a pipe would get one's number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def main() -> None:
    """Run a job for another program: ``CALLER_PID REPORT_DESCRIPTOR SIZE GPUS COMMAND...``.

    GPUS is a comma-separated list, which may be empty. The job ends with the caller. The report
    is (exits, message), written with marshal.
    """
    caller, report, size = map(int, sys.argv[1:4])
    processes.signal_when_parent_dies(signal.SIGKILL, caller)
    os.set_inheritable(report, False)
    gpus = sys.argv[4].split(",") if sys.argv[4] else None
    launcher = Launcher(Plan([Program(sys.argv[5:], size)], gpus=gpus))
    status, message = launcher.run()
    with open(report, "wb") as file:
        marshal.dump((launcher.exits, message), file)
    sys.exit(status)
