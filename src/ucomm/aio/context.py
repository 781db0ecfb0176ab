"""The process's links and sockets, which outlive any one event loop.

All sockets lie in one epoll set, so a loop needs one reader to take over from an earlier one.
"""

import atexit
import os
import select
import socket
import sys
import time
import weakref
from asyncio import AbstractEventLoop
from asyncio.events import _get_running_loop
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from logging import getLogger

from ucomm._util.format import warn
from ucomm._util.host_id import host_identity
from ucomm._util.interpreter import uncaught_exception
from ucomm.aio.config import Scope, Settings
from ucomm.aio.exceptions import ConnectionLost, UCXConfigError
from ucomm.aio.exit_status import fail_at_exit
from ucomm.aio.peer_connection import PeerConnection
from ucomm.aio.recv_queue import LOCK, RecvQueue, Waiter
from ucomm.aio.transport import Pipe, advance
from ucomm.bootstrap.wireup.interfaces import Interface
from ucomm.core.worker.worker import Worker

_FAILING_SECONDS = 10.0  # the most that a process which has raised waits for a silent receiver
_QUARANTINE_SECONDS = 60.0  # until a slot is used again, so that no stray message finds it

logger = getLogger("ucomm")


class ApplicationContext:
    """``forced`` is the mailbox of the forced tags, from every link."""

    def __init__(self) -> None:
        self.forced = RecvQueue([])
        self.connections: dict[bytes, PeerConnection] = {}
        self.closers: set[Callable[[], None]] = set()  # of listeners
        self.allocators: dict[str, Callable[[int], object]] = {}
        self.identity = os.urandom(16)
        self.host = f"{host_identity()} {os.geteuid()}"
        self.chosen: Settings | None = None
        self.is_forked = False
        self._shared: dict[Scope | Interface, tuple[Worker, deque[tuple[float, Pipe]]]] = {}
        self._loops: weakref.WeakSet[AbstractEventLoop] = weakref.WeakSet()
        self._watched: dict[int, tuple[socket.socket, Callable[[], None]]] = {}
        self._deferred: deque[Callable[[], object]] = deque()
        self._epoll = select.epoll()
        self._wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._epoll.register(self._wakeup_fd, select.EPOLLIN)

    @property
    def settings(self) -> Settings:
        if self.chosen is None:
            self.chosen = Settings()
        return self.chosen

    # Loops

    def attach(self, loop: AbstractEventLoop) -> None:
        """Have a loop watch the sockets, and drive the links that there are."""
        with LOCK:
            if loop not in self._loops:
                self._loops.add(loop)
                loop.add_reader(self._epoll.fileno(), self.poll)
                for connection in self.connections.values():
                    connection.attach(loop)

    def call_soon(self, loop: AbstractEventLoop | None, callback: Callable[[], object]) -> None:
        """Call the program back: in its loop, or if that has ended, in whichever runs."""
        for candidate in loop, _get_running_loop():
            if candidate is not None:
                with suppress(RuntimeError):  # it is closed
                    candidate.call_soon_threadsafe(callback)
                    return
        self.defer(callback)

    def defer(self, work: Callable[[], object]) -> None:
        """Safe in ``__del__``, which may run in the middle of anything."""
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
        with LOCK:
            for descriptor, _ in self._epoll.poll(0):
                if descriptor == self._wakeup_fd:
                    os.eventfd_read(self._wakeup_fd)
                elif watched := self._watched.get(descriptor):
                    watched[1]()
        self._run_deferred()

    def _run_deferred(self) -> None:
        while self._deferred:
            try:
                with suppress(IndexError):  # another thread has taken the last
                    self._deferred.popleft()()
            except Exception:
                logger.exception("ucomm: a close callback has raised")

    def progress(self) -> bool:
        """One round, without a loop. Returns whether any link had news."""
        self.poll()
        workers = {connection.pipe.worker for connection in list(self.connections.values())}
        return any([advance(worker) for worker in workers])

    # Links

    def new_connection(
        self, name: bytes, shares_host: bool, own_ip: str, peer_ip: str
    ) -> PeerConnection:
        """A process on this host gets a worker of its own.

        A writer that is killed in mid-message blocks UCX's shared-memory queue for good, so no
        other peer may depend on that queue.
        """
        if shares_host:
            pipe = Pipe(self.settings.new_worker(Scope.HOST))
            pipe.is_local = name.startswith(self.identity)
        else:
            pipe = self._shared_pipe(self.settings.scope_for(own_ip, peer_ip))
        connection = self.connections[name] = PeerConnection(self, name, pipe, shares_host)
        self.forced.pipes.append(pipe)
        self.forced.notify()
        return connection

    def _shared_pipe(self, scope: Scope | Interface) -> Pipe:
        if self.is_forked:
            raise UCXConfigError(
                "this process was forked from one that uses UCX, so it can connect only within "
                "its host; use multiprocessing's 'spawn' method, or fork earlier"
            )
        if scope not in self._shared:
            self._shared[scope] = self.settings.new_worker(scope), deque()
        worker, retired = self._shared[scope]
        if not retired or time.monotonic() < retired[0][0] + _QUARANTINE_SECONDS:
            return Pipe(worker)
        old = retired.popleft()[1]
        pipe = Pipe(worker, old)
        if pipe.slot != old.slot:
            retired.append((time.monotonic(), old))
        return pipe

    def retire(self, connection: PeerConnection) -> None:
        del self.connections[connection.name]
        self.forced.pipes.remove(connection.pipe)
        self.forced.notify()
        if connection.shares_host:
            connection.pipe.worker.leave()
        for worker, retired in self._shared.values():
            if worker is connection.pipe.worker:
                retired.append((time.monotonic(), connection.pipe))

    # Endings

    def deliver(self, *, is_failing: bool = False) -> str:
        """Wait until what was sent no longer depends on this process. Returns why not, if not.

        A receiver that takes nothing for as long as a silent host may is given up, since it may be
        waiting for this process to end.
        """
        self._run_deferred()
        with LOCK:
            undelivered = {
                connection: connection.ping(Waiter()) if connection.needs_ping else 0
                for connection in self.connections.values()
            }
        if not undelivered:
            return ""
        timeout = self.settings.failure_seconds
        timeout = min(timeout, _FAILING_SECONDS) if is_failing else timeout
        last_progress = time.monotonic()
        while undelivered := {
            connection: pings
            for connection, pings in undelivered.items()
            if connection.has_undelivered(pings)
        }:
            if any([advance(connection.pipe.worker) for connection in undelivered]):
                last_progress = time.monotonic()
            elif time.monotonic() > last_progress + timeout:
                return (
                    f"messages may be lost: their receiver has taken none for {timeout:g} s "
                    "(UCOMM_FAILURE_TIMEOUT)"
                )
            else:
                time.sleep(0.001)
            self.progress()
        return ""

    def reset(self) -> None:
        """Close everything, and become another process as far as peers can tell."""
        with LOCK:
            for close in list(self.closers):
                close()
            for connection in list(self.connections.values()):
                for channel in list(connection.channels.values()):
                    if not channel.must_deliver:
                        channel.release(abort=True)
        loss = self.deliver()
        with LOCK:
            for connection in list(self.connections.values()):
                connection.fail()
            for worker, _ in self._shared.values():
                worker.leave()
            self._shared.clear()
            self.forced.matched.clear()
            self.allocators.clear()
            self.identity = os.urandom(16)
            self.host = f"{host_identity()} {os.geteuid()}"
            self.chosen = None
        if loss:
            raise ConnectionLost(f"reset: {loss}")

    def disown(self) -> None:
        """In a forked child; or the parent would seem to live as long as the child does."""
        for sock, _ in self._watched.values():
            sock.close()
        self._watched.clear()
        self._epoll.close()
        os.close(self._wakeup_fd)
        self._wakeup_fd = -1
        for connection in self.connections.values():
            connection.disown()


_app: ApplicationContext | None = None
_is_forked = False


def get_app_context() -> ApplicationContext:
    global _app
    with LOCK:
        if _app is None:
            _app = ApplicationContext()
            _app.is_forked = _is_forked
            multiprocessing = sys.modules.get("multiprocessing")
            if multiprocessing is not None and multiprocessing.parent_process() is not None:
                from multiprocessing.util import Finalize

                Finalize(None, _deliver_before_hard_exit, exitpriority=0)
        return _app


def _deliver(fail: Callable[[], object], *, is_failing: bool) -> None:
    is_delivered = False
    try:
        if _app is not None and (loss := _app.deliver(is_failing=is_failing)):
            warn(loss)
        else:
            is_delivered = True
    finally:  # also after Ctrl-C, which by itself leaves the exit status at 0
        if not (is_delivered or is_failing):
            fail()


@atexit.register
def _deliver_at_exit() -> None:
    _deliver(fail_at_exit, is_failing=uncaught_exception() is not None)


def _deliver_before_hard_exit() -> None:
    """A multiprocessing child ends by ``os._exit``, which runs no exit handler."""
    from multiprocessing.util import Finalize

    def fail() -> None:
        for stream in sys.stdout, sys.stderr:
            with suppress(Exception):
                stream.flush()
        os._exit(1)

    error = sys.exception()
    is_failing = error is not None and not (isinstance(error, SystemExit) and not error.code)
    _deliver(lambda: Finalize(None, fail, exitpriority=-sys.maxsize), is_failing=is_failing)


def _forget_parent() -> None:
    global _app, _is_forked
    LOCK._at_fork_reinit()  # type: ignore[attr-defined]
    if _app is not None:
        _is_forked |= bool(_app._shared)
        _app.disown()
        _app = None


os.register_at_fork(after_in_child=_forget_parent)
