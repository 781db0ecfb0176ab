"""The part of a rank's exit that needs Python: it finishes pending collectives and calls hooks.

``core/fault/finalize.pyx`` disconnects afterwards, in a C exit handler.
"""

import atexit
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from ucomm._util.format import warn
from ucomm._util.interpreter import uncaught_exception
from ucomm.collectives.tasks.composite import finalize_collectives
from ucomm.collectives.tasks.team import live_teams, snapshot
from ucomm.core.fault.finalize import end_engines
from ucomm.core.worker.debug_state import has_large_transfers
from ucomm.core.worker.wait_any import finish_pipelines
from ucomm.core.worker.worker import Worker
from ucomm.errors import Error
from ucomm.runtime.watchdog import Watchdog

_SECONDS_FOR_THREADS = 1.0

_workers: weakref.WeakSet[Worker] = weakref.WeakSet()
_watchdogs: weakref.WeakSet[Watchdog] = weakref.WeakSet()
_is_failing = False
_final_calls: list[Callable[[], None]] = []

exit_hooks: list[Callable[[Worker | None], None]] = []
"""Called however a rank ends, if Python gets to see it: with its worker, or with None for all."""


def register(worker: Worker, watchdog: Watchdog) -> None:
    """Have a rank's messages delivered before the process ends."""
    _workers.add(worker)
    _watchdogs.add(watchdog)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _leave_before_hard_exit, exitpriority=0)


def workers() -> list[Worker]:
    """List the workers of the ranks that are running in this process."""
    return snapshot(_workers)


def at_finalize(call: Callable[[], None]) -> Callable[[], None]:
    """Have a function called at a successful exit, while it can still start collectives."""
    _final_calls.append(call)
    return call


def run_exit_hooks(worker: Worker | None = None) -> None:
    """Call the `exit_hooks`, for one rank or for all in this process."""
    for call in exit_hooks:
        call(worker)


def mark_failing() -> None:
    """Say that the process is about to exit with an error, so that it waits for no collective."""
    global _is_failing
    _is_failing = True


@atexit.register
def _finish_python_work() -> None:
    """Finish what the program has left pending, unless it is exiting with an error."""
    failing = _is_failing or uncaught_exception() is not None
    for call in [] if failing else _final_calls:
        call()
    sending = [] if failing else list(filter(has_large_transfers, workers()))
    # A send may have outlived every team of its job.
    watchdogs = {watchdog for watchdog in snapshot(_watchdogs) if watchdog.worker in sending}
    for team in snapshot(live_teams):
        try:
            if finalize_collectives(team, failing):
                watchdogs.add(team.job.watchdog)
        except Error as error:
            warn(f"gave up at exit on a collective that was never waited for: {error}")
    for worker in [] if failing else workers():
        with suppress(Error):  # the receivers get errors of their own
            finish_pipelines(worker)
    for watchdog in watchdogs:
        watchdog.send_final_report()
    for worker in workers():
        worker.stop_progress_thread()
    run_exit_hooks()


def _leave_before_hard_exit() -> None:
    """Leave the job in a multiprocessing child, whose ``os._exit`` runs no exit handler."""
    error = sys.exception()
    if error is None or (isinstance(error, SystemExit) and not error.code):
        threading._shutdown()  # type: ignore[attr-defined]  # its threads may still be ranks
        _finish_python_work()
        end_engines(0)
    else:
        run_exit_hooks()
        end_engines(1)
        _limit_lingering_threads()


def _limit_lingering_threads() -> None:
    """Keep a rank's other threads from holding up the job once its main thread has raised."""

    def end_now(*_: object) -> None:
        try:
            end_engines(1)
            sys.stdout.flush()
        finally:
            os._exit(1)

    if sum(not thread.daemon for thread in threading.enumerate()) > 1:
        signal.signal(signal.SIGALRM, end_now)
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_FOR_THREADS)


def _before_waiting_for_threads() -> None:
    """Run before the interpreter joins its threads, which a failed rank must not wait long for."""
    error = uncaught_exception()
    has_peers = any(len(worker.identities) > 1 for worker in workers())
    if has_peers and error is not None and not isinstance(error, KeyboardInterrupt):
        _limit_lingering_threads()


with suppress(RuntimeError):  # the main thread has ended already
    threading._register_atexit(_before_waiting_for_threads)  # type: ignore[attr-defined]
