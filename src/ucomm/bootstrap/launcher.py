"""Runs a job on this host.

The launcher faces the user: it relays output, and passes signals to the supervisor that it
forks, whose children are the ranks. If either of the two is killed, the other ends the job.
"""

import marshal
import os
import resource
import signal
import sys

from ucomm.bootstrap import processes
from ucomm.bootstrap.output import Relay
from ucomm.bootstrap.plan import Plan, Program
from ucomm.bootstrap.supervisor import ENDING_SIGNALS, WATCHED_SIGNALS, Exit, Supervisor

_DRAIN_SECONDS = 3.0  # after a signal's grace period, how long a stalled reader may keep us


class Launcher:
    """Runs one job. It takes over the process's signals, so it needs a process to itself."""

    def __init__(self, plan: Plan) -> None:
        self.exits: list[Exit] = []
        """The ranks that ended by themselves, in order."""
        self._plan = plan
        self._supervisor: int | None = None
        self._signal: int | None = None

    def run(self) -> tuple[int, str]:
        """Run the job to its end; return an exit status and what to tell the user, if anything."""
        _open_standard_files()
        _allow_files(8 * self._plan.size + (os.cpu_count() or 1) + 256)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # were it ignored, statuses would be lost
        signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED_SIGNALS)
        processes.adopt_orphans()
        try:
            relay = Relay(self._plan.size, label=self._plan.label)
            report = self._fork_supervisor(relay)
        except OSError as error:
            return 1, _cannot_start(self._plan, error)
        self._handle_signals()
        relay.copy_until(report, or_error=True)
        if relay.error:
            self._tell_supervisor(signal.SIGTERM)
            relay.copy_until(report, or_error=False)
        problem = self._collect(report)
        relay.finish()
        if self._signal is not None:
            # Python drops its handlers as it exits, so a repeat would change our exit status.
            for number in ENDING_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        status, message = self._conclude(relay, problem)
        if message:
            relay.stderr.break_line()
        return status, message

    def _fork_supervisor(self, relay: Relay) -> int:
        """Returns the pipe on which it reports, as it ends, the exits or a problem."""
        report, report_end = os.pipe()
        launcher = os.getpid()
        self._supervisor = os.fork()
        if self._supervisor == 0:
            try:
                os.close(report)
                outcome: list[Exit] | str
                try:
                    outcome = Supervisor(self._plan, launcher).run(relay.rank_ends)
                except Exception as error:
                    outcome = _cannot_start(self._plan, error)
                with open(report_end, "wb") as file:
                    marshal.dump(outcome, file)
            finally:
                os._exit(0)
        os.close(report_end)
        relay.close_rank_ends()
        return report

    def _handle_signals(self) -> None:
        for number in (*ENDING_SIGNALS, signal.SIGTSTP):
            # Honour nohup. SIGINT differs: shells ignore it for any job they start with "&".
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:
                signal.signal(number, self._suspend if number == signal.SIGTSTP else self._end)
        signal.signal(signal.SIGUSR1, lambda number, _: self._tell_supervisor(number))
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
            processes.send(self._supervisor, number)

    def _collect(self, report: int) -> str:
        """Wait for the supervisor to end; return its problem, if it had one."""
        with open(report, "rb") as file:
            reported = file.read()
        supervisor, self._supervisor = self._supervisor, None
        assert supervisor is not None
        status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
        if status != 0 or not reported:
            from ucomm.bootstrap.blame import describe_status

            # Children in our own session are not the job's: a shell left them to us by exec.
            processes.end_descendants(spare_session=os.getsid(0))
            return f"the job's supervisor process {describe_status(status)}"
        outcome = marshal.loads(reported)
        if isinstance(outcome, str):
            return outcome
        self.exits = outcome
        return ""

    def _conclude(self, relay: Relay, problem: str) -> tuple[int, str]:
        if self._signal is not None:
            return 128 + self._signal, f"job ended by {signal.Signals(self._signal).name}"
        if problem:
            return 1, problem
        losses = ""
        if any(status != 0 for _, status, _ in self.exits):
            from ucomm.bootstrap.blame import explain

            status, losses = explain(self.exits, relay.error_tails())
            # Killed ranks have negative statuses, so the others all succeeded, and there were some.
            if not (self._plan.keep_going and max(each[1] for each in self.exits) == 0):
                return status, losses
        if isinstance(relay.error, BrokenPipeError):
            return 128 + signal.SIGPIPE, ""  # as quiet as any command that is piped into head
        if relay.error:
            return 1, f"cannot write the job's output: {relay.error.strerror}"
        if len(self.exits) < self._plan.size:
            return 1, "the job's supervisor process was told to end it"
        return 0, losses


def _cannot_start(plan: Plan, error: Exception) -> str:
    hint = "; see the limits in 'ulimit -n' and 'ulimit -u'" if isinstance(error, OSError) else ""
    return f"cannot run {plan.size} ranks: {error}{hint}"


def _open_standard_files() -> None:
    """Fill closed standard descriptors, or a pipe would get one's number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _allow_files(count: int) -> None:
    allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, ceiling), ceiling))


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
