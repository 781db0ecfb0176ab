"""A background thread that releases the resources of finished GPU work.

The program may make no further call that would. The thread runs only while there are tasks. It
calls the driver and so can block, which is why ``handoff`` has a watchdog of its own.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from ucomm._util.format import warn

_INTERVAL_SECONDS = 0.1

Task = Callable[[], bool]

_tasks: dict[Task, None] = {}
_wake = threading.Event()
_running = threading.Lock()


def schedule(task: Task, at_once: bool = False) -> None:
    """Call the task ten times a second, until it returns False."""
    _tasks[task] = None
    if at_once:
        _wake.set()
    if _running.acquire(blocking=False):
        with suppress(RuntimeError):  # Python is shutting down
            threading.Thread(target=_run, name="ucomm-cuda", daemon=True).start()


def _run() -> None:
    while True:
        _wake.wait(_INTERVAL_SECONDS)
        _wake.clear()
        _run_tasks()
        if not _tasks:
            _running.release()
            if not (_tasks and _running.acquire(blocking=False)):
                return


def _run_tasks() -> None:
    for task in list(_tasks):
        del _tasks[task]  # first, so that scheduling it meanwhile counts
        try:
            if task():
                _tasks[task] = None
        except Exception as error:
            warn(f"could not release the device resources of a finished call: {error}")
