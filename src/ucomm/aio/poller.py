"""Watches sockets and runs callbacks, in whichever event loop is running."""

import os
import select
import socket
import weakref
from asyncio import AbstractEventLoop
from asyncio.events import _get_running_loop
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from logging import getLogger

from ucomm.aio.recv_queue import LOCK

logger = getLogger("ucomm")


class Poller:
    """An epoll set of the process's listening and liveness sockets, and a queue of deferred work.

    The sockets outlive any one event loop. Since they are in one set, a new loop takes them all
    over by adding a single reader.
    """

    def __init__(self, on_new_loop: Callable[[AbstractEventLoop], None]) -> None:
        self._on_new_loop = on_new_loop
        self._loops: weakref.WeakSet[AbstractEventLoop] = weakref.WeakSet()
        self._watched: dict[int, tuple[socket.socket, Callable[[], None]]] = {}
        self._deferred: deque[Callable[[], object]] = deque()
        self._epoll = select.epoll()
        self._wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._epoll.register(self._wakeup_fd, select.EPOLLIN)

    def attach(self, loop: AbstractEventLoop) -> None:
        """Have a loop watch the sockets. The first time, call ``on_new_loop`` with it."""
        with LOCK:
            if loop not in self._loops:
                self._loops.add(loop)
                loop.add_reader(self._epoll.fileno(), self.poll)
                self._on_new_loop(loop)

    def call_soon(self, loop: AbstractEventLoop | None, callback: Callable[[], object]) -> None:
        """Schedule a user's callback in its loop or, if that is closed, in whichever runs."""
        for candidate in loop, _get_running_loop():
            if candidate is not None:
                with suppress(RuntimeError):  # it is closed
                    candidate.call_soon_threadsafe(callback)
                    return
        self.defer(callback)

    def defer(self, work: Callable[[], object]) -> None:
        """Queue work for the next poll. This takes no lock, so ``__del__`` may call it."""
        if self._wakeup_fd >= 0:
            self._deferred.append(work)
            os.eventfd_write(self._wakeup_fd, 1)

    def watch(self, sock: socket.socket, on_readable: Callable[[], None]) -> None:
        self._watched[sock.fileno()] = sock, on_readable
        self._epoll.register(sock, select.EPOLLIN)

    def discard(self, sock: socket.socket) -> None:
        """Close a socket, watched or not."""
        if self._watched.pop(sock.fileno(), None):
            self._epoll.unregister(sock)
        sock.close()

    def poll(self) -> None:
        """Call the handlers of the readable sockets, and then run the deferred work."""
        with LOCK:
            for descriptor, _ in self._epoll.poll(0):
                if descriptor == self._wakeup_fd:
                    os.eventfd_read(self._wakeup_fd)
                elif watched := self._watched.get(descriptor):
                    watched[1]()
        self.run_deferred()

    def run_deferred(self) -> None:
        while self._deferred:
            try:
                with suppress(IndexError):  # another thread has taken the last
                    self._deferred.popleft()()
            except Exception:
                logger.exception("ucomm: a close callback has raised")

    def disown(self) -> None:
        """Close the descriptors in a forked child, which would hide the parent's death."""
        for sock, _ in self._watched.values():
            sock.close()
        self._watched.clear()
        self._epoll.close()
        os.close(self._wakeup_fd)
        self._wakeup_fd = -1
