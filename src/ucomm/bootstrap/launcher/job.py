"""`Launcher`, the process that the user starts to run a job.

The launcher forwards the ranks' output, and passes signals on to a supervisor that it forks. The
ranks are the supervisor's children. There are two processes so that if either is killed, the other
can end the job. In a job over ssh, an `SshCoordinator` takes the supervisor's place.
"""

import gc
import marshal
import os
import signal
import sys

from ucomm._util import env_registry, env_vars, processes
from ucomm.bootstrap.launcher.job_spec import AppContext, JobSpec
from ucomm.bootstrap.launcher.output import OutputForwarder
from ucomm.bootstrap.launcher.supervisor import (
    TERMINATION_SIGNALS,
    WATCHED_SIGNALS,
    Exit,
    NodeRanks,
    Supervisor,
)
from ucomm.bootstrap.launcher.supervisor_process import (
    ForkedSupervisor,
    cannot_start,
    prepare_to_supervise,
)
from ucomm.errors import ConfigError, Error

_TIMED_OUT = 124  # the exit status of timeout(1)
_DRAIN_SECONDS = 3.0  # after a signal's grace period, how long blocked output may keep us


class Launcher:
    """Runs one job. It takes over the process's signals, so it needs a process to itself."""

    def __init__(self, spec: JobSpec) -> None:
        self.exits: list[Exit] = []
        """The ranks that ended by themselves, in order."""
        self._spec = spec
        self._node_ranks: NodeRanks | None = None  # if other launchers run the rest of the job
        self._rank_map: dict[str, list[int]] = {}  # each host's ranks, if any are elsewhere
        self._local_names: set[str] = set()
        self._host_of: dict[int, str] = {}
        self._supervisor: ForkedSupervisor | None = None
        self._signal: int | None = None
        self._timed_out = False

    def run(self) -> tuple[int, str]:
        """Run the job to its end; return an exit status and what to tell the user, if anything."""
        processes.block_checkpoint_signals()  # until there is a supervisor to pass them to
        _open_standard_files()
        env_registry.warn_of_unknown()
        try:
            self._map_ranks()
            self._prepare_profile()
        except Error as error:
            return 2, str(error)
        except KeyboardInterrupt:  # a driver can take seconds to list its GPUs
            return ended_by(signal.SIGINT)
        ranks = range(self._spec.size) if self._node_ranks is None else self._node_ranks.ranks
        prepare_to_supervise(len(ranks))
        gc.freeze()  # so that neither process, nor the exit, scans what has been imported
        try:
            forwarder = OutputForwarder(ranks, self._spec.size, self._spec.output)
            self._supervisor = ForkedSupervisor(
                lambda launcher: self._supervise(launcher, forwarder.write_ends), len(ranks)
            )
        except ConfigError as error:
            return 2, str(error)
        except OSError as error:
            return 1, cannot_start(len(ranks), error)
        forwarder.close_write_ends()
        report = self._supervisor.report
        self._handle_signals()
        self._after_start()
        forwarder.copy_until(report, or_error=True)
        if forwarder.error:
            self._signal_supervisor(signal.SIGTERM)
            forwarder.copy_until(report, or_error=False)
        self.exits, problem = self._supervisor.collect()
        if self._spec.timeout and self._signal is None:
            signal.alarm(0)
        forwarder.finish()
        if self._signal is not None:
            # Python drops its handlers as it exits, so a repeat would change our exit status.
            for number in TERMINATION_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
        for number in processes.CHECKPOINT_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        status, message = self._final_status(forwarder, problem)
        if message or self._spec.collector:
            forwarder.stderr.break_line()
        if self._spec.collector:
            self._spec.collector.finish()
            forwarder.stderr.write(self._spec.collector.report())
        return status, message

    def _map_ranks(self) -> None:
        """Map the ranks to hosts. If all run on this host, also choose their GPUs."""
        if self._spec.hosts:
            from ucomm.bootstrap.launcher import hostfile

            rank_map = hostfile.map_ranks(self._spec.hosts, self._spec.size)
            self._local_names = hostfile.local_names(list(rank_map))
            if rank_map.keys() - self._local_names:
                self._rank_map = hostfile.merge_aliases(rank_map, self._local_names)
                self._host_of = {rank: host for host, ranks in rank_map.items() for rank in ranks}
        if self._spec.gpu_request and not self._rank_map:
            from ucomm.bootstrap.launcher import gpu_binding

            self._spec.gpus = gpu_binding.choose_for_option(self._spec.gpu_request)

    def _prepare_profile(self) -> None:
        """Create the profile's collector if one is wanted, in the launcher that has rank 0."""
        os.environ.pop(env_vars.COLLECTED, None)  # an outer launcher's
        if env_registry.is_profiling_requested() and (
            self._node_ranks is None or 0 in self._node_ranks.ranks
        ):
            from ucomm.profiling.report.collector import Collector
            from ucomm.profiling.report.options import ProfileOptions

            options = ProfileOptions.from_environment()
            if options.stats or options.trace:
                self._spec.collector = Collector(options)
                self._spec.variables[env_vars.COLLECTED] = "1"

    def _supervise(self, launcher: int, outputs: list[tuple[int, int]]) -> list[Exit] | str:
        """The body of the forked process: run the ranks, and return their exits or a problem."""
        try:
            if not self._rank_map:
                return Supervisor(self._spec, launcher, self._node_ranks).run(outputs)
            from ucomm.bootstrap.launcher.ssh_coordinator import SshCoordinator

            return SshCoordinator(self._spec, launcher, self._rank_map, self._local_names).run(
                outputs
            )
        finally:
            if self._spec.collector:
                self._spec.collector.finish()  # the store ends with this process

    def _after_start(self) -> None:
        """A hook for subclasses to start threads, which must not exist before the fork."""

    def _handle_signals(self) -> None:
        for number in signals_to_handle(TERMINATION_SIGNALS):
            signal.signal(number, self._on_termination_signal)
        if signals_to_handle((signal.SIGTSTP,)):
            signal.signal(signal.SIGTSTP, self._on_suspend_signal)
        for notice in processes.CHECKPOINT_SIGNALS:
            signal.signal(notice, lambda number, _: self._signal_supervisor(number))
        if self._spec.timeout:
            signal.signal(signal.SIGALRM, self._on_timeout)
            signal.alarm(self._spec.timeout)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, WATCHED_SIGNALS)

    def _on_timeout(self, number: int, frame: object) -> None:
        self._timed_out = True
        self._on_termination_signal(signal.SIGTERM, frame)

    def _on_termination_signal(self, number: int, frame: object) -> None:
        """Pass the signal on, and set a timer that ends the launcher if its output blocks."""
        self._signal_supervisor(number)
        if self._signal is None:
            self._signal = number
            status = _TIMED_OUT if self._timed_out else 128 + number
            signal.signal(signal.SIGALRM, lambda *_: os._exit(status))
            signal.setitimer(signal.ITIMER_REAL, self._spec.grace + _DRAIN_SECONDS)

    def _on_suspend_signal(self, number: int, frame: object) -> None:
        """Handle Ctrl-Z: stop the ranks and then this process, and resume them when it resumes."""
        self._signal_supervisor(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)  # returns when the shell continues us
        signal.signal(signal.SIGTSTP, self._on_suspend_signal)
        self._signal_supervisor(signal.SIGCONT)

    def _signal_supervisor(self, number: int) -> None:
        if self._supervisor is not None:
            self._supervisor.send_signal(number)

    def _final_status(self, forwarder: OutputForwarder, problem: str) -> tuple[int, str]:
        """Return the launcher's exit status and message, once the ranks have ended."""
        if self._timed_out:
            return _TIMED_OUT, f"the job has reached its time limit of {self._spec.timeout} s"
        if self._signal is not None:
            return ended_by(self._signal)
        if problem:
            return 1, problem
        return self._status_from_exits(self.exits, forwarder.error_tails(), forwarder.error)

    def _status_from_exits(
        self, exits: list[Exit], tails: dict[int, bytes], output_error: OSError | None
    ) -> tuple[int, str]:
        """Derive the job's status and message from its ranks' exits and error output."""
        failures = ""
        if any(status != 0 for _, status, _ in exits):
            from ucomm.bootstrap.launcher.root_cause import find_root_cause

            status, failures = find_root_cause(exits, tails, self._host_of)
            # Killed ranks have negative statuses, so the others all succeeded, and there were some.
            if not (self._spec.keep_going and max(each[1] for each in exits) == 0):
                return status, failures
        if isinstance(output_error, BrokenPipeError):
            return 128 + signal.SIGPIPE, ""  # as quiet as any command that is piped into head
        if output_error:
            return 1, f"cannot write the job's output: {output_error.strerror}"
        if len(exits) < len(tails):
            return 1, "the job's supervisor process was told to end it"
        return 0, failures


def ended_by(number: int) -> tuple[int, str]:
    return 128 + number, f"job ended by {signal.Signals(number).name}"


def signals_to_handle(numbers: tuple[int, ...]) -> list[int]:
    """Those of the signals that are not being ignored, as SIGHUP is under nohup.

    SIGINT is always included, because shells ignore it for any job that they start with "&".
    """
    return [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN or n == signal.SIGINT]


def _open_standard_files() -> None:
    """Open /dev/null on any closed standard descriptor, so that no pipe gets its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def main() -> None:
    """Run a job for ``ucomm.spawn``: ``CALLER_PID REPORT_DESCRIPTOR SIZE GPUS COMMAND...``.

    GPUS is a comma-separated list, which may be empty. The job ends with the caller. The report
    is (exits, message), written with marshal.
    """
    caller, report, size = map(int, sys.argv[1:4])
    processes.signal_when_parent_dies(signal.SIGKILL, caller)
    os.set_inheritable(report, False)
    gpus = sys.argv[4].split(",") if sys.argv[4] else None
    launcher = Launcher(JobSpec([AppContext(sys.argv[5:], size)], gpus=gpus))
    status, message = launcher.run()
    with open(report, "wb") as file:
        marshal.dump((launcher.exits, message), file)
    sys.exit(status)
