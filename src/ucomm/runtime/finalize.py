"""What must happen while Python still runs, when a rank's process ends.

The rest is in ``core/fault/finalize.pyx``.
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
from ucomm.collectives.tasks.composite import wind_down
from ucomm.collectives.tasks.team import live_teams, snapshot
from ucomm.core.fault.finalize import end_engines
from ucomm.core.worker.debug_state import has_large_transfers
from ucomm.core.worker.wait_any import finish_streams
from ucomm.core.worker.worker import Worker
from ucomm.errors import Error
from ucomm.runtime.watchdog import Watcher

_SECONDS_FOR_THREADS = 1.0

_workers: weakref.WeakSet[Worker] = weakref.WeakSet()
_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
_failure_noted = False
_last_calls: list[Callable[[], None]] = []

last_words: list[Callable[[Worker | None], None]] = []
"""Called however a rank ends, if Python gets to see it: with its worker, or with None for all."""


def watch(worker: Worker, watcher: Watcher) -> None:
    """See to it that the worker's messages are delivered before the process ends."""
    _workers.add(worker)
    _watchers.add(watcher)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _leave_before_hard_exit, exitpriority=0)


def workers() -> list[Worker]:
    """Those of the ranks that are running in this process."""
    return snapshot(_workers)


def before_leaving(call: Callable[[], None]) -> Callable[[], None]:
    """Have a function called at a successful exit, while it can still start collectives."""
    _last_calls.append(call)
    return call


def say_last_words(worker: Worker | None = None) -> None:
    """Call those of `last_words`."""
    for call in last_words:
        call(worker)


def note_failure() -> None:
    """Say that the process is about to exit with an error, so that it waits for no collective."""
    global _failure_noted
    _failure_noted = True


@atexit.register
def _finish_python_work() -> None:
    failing = _failure_noted or uncaught_exception() is not None
    for call in [] if failing else _last_calls:
        call()
    sending = [] if failing else list(filter(has_large_transfers, workers()))
    # A send may have outlived every team of its job.
    watchers = {watcher for watcher in snapshot(_watchers) if watcher.worker in sending}
    for team in snapshot(live_teams):
        try:
            if wind_down(team, failing):
                watchers.add(team.job.watcher)
        except Error as error:
            warn(f"gave up at exit on a collective that was never waited for: {error}")
    for worker in [] if failing else workers():
        with suppress(Error):  # the receivers get errors of their own
            finish_streams(worker)
    for watcher in watchers:
        watcher.part()
    for worker in workers():
        worker.stop_helper()
    say_last_words()


def _leave_before_hard_exit() -> None:
    """A multiprocessing child ends by ``os._exit``, which runs no exit handler."""
    error = sys.exception()
    if error is None or (isinstance(error, SystemExit) and not error.code):
        threading._shutdown()  # type: ignore[attr-defined]  # its threads may still be ranks
        _finish_python_work()
        end_engines(0)
    else:
        say_last_words()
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
    error = uncaught_exception()
    in_company = any(len(worker.identities) > 1 for worker in workers())
    if in_company and error is not None and not isinstance(error, KeyboardInterrupt):
        _limit_lingering_threads()


with suppress(RuntimeError):  # the main thread has ended already
    threading._register_atexit(_before_waiting_for_threads)  # type: ignore[attr-defined]
