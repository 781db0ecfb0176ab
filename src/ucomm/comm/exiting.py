"""What must happen while Python still runs, when a rank's process ends.

The rest is in ``core/shutdown.pyx``.
"""

import atexit
import os
import signal
import sys
import threading
import weakref

from ucomm.collectives.program import wind_down
from ucomm.collectives.team import live_teams
from ucomm.core.shutdown import end_engines
from ucomm.core.worker import Worker

_SECONDS_FOR_THREADS = 1.0

_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def watch(worker: Worker) -> None:
    """See to it that the worker's messages are delivered before the process ends."""
    _workers.add(worker)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _leave_before_hard_exit, exitpriority=0)


def _uncaught_exception() -> BaseException | None:
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    return error if error.__traceback__.tb_frame.f_back is None else None  # else a tool's record


@atexit.register
def _finish_python_work() -> None:
    failing = _uncaught_exception() is not None
    for team in list(live_teams):
        wind_down(team, failing)
    for worker in list(_workers):
        worker.stop_helper()


def _leave_before_hard_exit() -> None:
    """A multiprocessing child ends by ``os._exit``, which runs no exit handler."""
    error = sys.exception()
    if error is None or (isinstance(error, SystemExit) and not error.code):
        _finish_python_work()
        end_engines(0)
    else:
        end_engines(1)


def end_promptly_on_failure() -> None:
    """Keep a rank's other threads from holding up the job once its main thread has raised."""

    def watch_threads() -> None:
        error = _uncaught_exception()
        lingering = [thread for thread in threading.enumerate() if not thread.daemon]
        if error is not None and not isinstance(error, KeyboardInterrupt) and len(lingering) > 1:
            signal.signal(signal.SIGALRM, end_now)
            signal.setitimer(signal.ITIMER_REAL, _SECONDS_FOR_THREADS)

    def end_now(*_: object) -> None:
        end_engines(1)
        sys.stdout.flush()
        os._exit(1)

    # Unlike atexit's, these functions run before Python waits for the threads.
    threading._register_atexit(watch_threads)  # type: ignore[attr-defined]
