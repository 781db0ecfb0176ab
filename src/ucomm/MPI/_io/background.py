"""Carries out a file's nonblocking accesses, one after another, on a thread."""

import threading
from collections import deque
from collections.abc import Callable

# The thread ends when idle, since the deadlock detector takes any thread for one that may yet send.
_IDLE_SECONDS = 0.05


class Background:
    """A queue of functions that raise nothing. The process does not exit before they have run."""

    def __init__(self) -> None:
        self.pending: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._is_running = False

    def submit(self, work: Callable[[], None]) -> None:
        """Have a function called after those before it."""
        with self._changed:
            if not self._is_running:
                threading.Thread(target=self._run, name="ucomm-file", daemon=False).start()
                self._is_running = True
            self.pending.append(work)
            self._changed.notify_all()

    def drain(self) -> None:
        """Wait until all have returned."""
        with self._changed:
            self._changed.wait_for(lambda: not self.pending)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self.pending, _IDLE_SECONDS):
                    self._is_running = False
                    return
            self.pending[0]()
            with self._changed:
                self.pending.popleft()
                self._changed.notify_all()
