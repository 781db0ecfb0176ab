"""Forks the supervisor's process, and collects from it how the ranks have ended."""

import marshal
import os
import signal
from collections.abc import Callable

from ucomm._util import processes
from ucomm.bootstrap.launcher.supervisor import WATCHED_SIGNALS, Exit


def prepare_to_supervise(size: int) -> None:
    """Set this process up to open the pipes of ``size`` ranks, and to fork their supervisor.

    The supervisor inherits the blocked signals, so it misses none. Should it be killed, this
    process inherits the ranks' descendants, and can end them.
    """
    processes.allow_files(size)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # were it ignored, statuses would be lost
    signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED_SIGNALS)
    processes.adopt_orphans()


class ForkedSupervisor:
    """A forked process that runs ``work``, and sends its result back through a pipe.

    ``work`` gets the parent's pid, and returns the ranks' exits or an error message. The descriptor
    ``report`` becomes readable when the process ends.
    """

    def __init__(self, work: Callable[[int], list[Exit] | str], size: int) -> None:
        self.report, report_end = os.pipe()
        parent = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.close(self.report)
                try:
                    outcome = work(parent)
                except Exception as error:
                    outcome = cannot_start(size, error)
                with open(report_end, "wb") as file:
                    marshal.dump(outcome, file)
            finally:
                os._exit(0)
        os.close(report_end)

    def send_signal(self, number: int) -> None:
        """Send the process a signal, unless it has been collected."""
        if pid := self._pid:
            processes.send(pid, number)

    def collect(self) -> tuple[list[Exit], str]:
        """Wait for the process. Returns the ranks' exits, and an error message or ""."""
        with open(self.report, "rb") as file:
            reported = file.read()
        pid, self._pid = self._pid, 0
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status != 0 or not reported:
            from ucomm.bootstrap.launcher.root_cause import describe_status

            # Children in our own session are not the job's: a shell left them to us by exec.
            processes.end_descendants(spare_session=os.getsid(0))
            return [], f"the job's supervisor process {describe_status(status)}"
        outcome = marshal.loads(reported)
        return ([], outcome) if isinstance(outcome, str) else (outcome, "")


def cannot_start(size: int, error: Exception) -> str:
    hint = "; see the limits in 'ulimit -n' and 'ulimit -u'" if isinstance(error, OSError) else ""
    return f"cannot run {size} ranks: {error}{hint}"
