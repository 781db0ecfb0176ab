"""The process-wide state of ``ucomm.aio``, and its handling of exit and fork."""

import atexit
import os
import sys
import time
from asyncio import AbstractEventLoop
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ucomm._util.format import warn
from ucomm._util.host_id import host_identity
from ucomm._util.interpreter import uncaught_exception
from ucomm.aio.config import Scope, Settings
from ucomm.aio.exceptions import ConnectionLost, UCXConfigError
from ucomm.aio.peer_connection import PeerConnection
from ucomm.aio.poller import Poller
from ucomm.aio.recv_queue import LOCK, RecvQueue, Waiter
from ucomm.aio.transport import UcxEndpoint, progress_once
from ucomm.bootstrap.wireup.interfaces import Interface
from ucomm.core.fault.finalize import fail_at_exit
from ucomm.core.worker.worker import Worker

_FAILING_SECONDS = 10.0  # the most that a process which has raised waits for a silent receiver
_QUARANTINE_SECONDS = 60.0  # before a peer index is reused, so that no stray message finds it


class ApplicationContext:
    """The process's settings, listeners, UCX workers, and connections to other processes.

    It outlives any one event loop. ``forced`` queues the messages with forced tags, from all peers.
    """

    def __init__(self) -> None:
        self.forced = RecvQueue([])
        self.connections: dict[bytes, PeerConnection] = {}
        self.closers: set[Callable[[], None]] = set()  # of listeners
        self.allocators: dict[str, Callable[[int], object]] = {}
        self._new_identity()
        self.chosen: Settings | None = None
        self._shared: dict[Scope | Interface, tuple[Worker, deque[tuple[float, UcxEndpoint]]]] = {}
        self.poller = Poller(self._attach_connections)

    def _new_identity(self) -> None:
        self.identity = os.urandom(16)
        self.host = f"{host_identity()} {os.geteuid()}"

    @property
    def settings(self) -> Settings:
        """The settings of ``init``. Reading them first fixes the defaults instead."""
        if self.chosen is None:
            self.chosen = Settings()
        return self.chosen

    def _attach_connections(self, loop: AbstractEventLoop) -> None:
        for connection in self.connections.values():
            connection.attach(loop)

    def progress(self) -> bool:
        """Poll the sockets and workers once, without a loop. Return whether UCX made progress."""
        self.poller.poll()
        workers = {connection.ep.worker for connection in list(self.connections.values())}
        return any([progress_once(worker) for worker in workers])

    # Connections

    def new_connection(
        self, name: bytes, shares_host: bool, own_ip: str, peer_ip: str
    ) -> PeerConnection:
        """Create and register the connection to a process.

        A peer on this host gets a worker of its own. A writer that is killed in mid-message blocks
        UCX's shared-memory queue for good, so no other peer may depend on that queue.
        """
        is_to_itself = name.startswith(self.identity)
        if shares_host:
            ep = UcxEndpoint(self.settings.new_worker(Scope.HOST))
            ep.is_local = is_to_itself
        else:
            ep = self._shared_ep(self.settings.scope_for(own_ip, peer_ip))
        connection = self.connections[name] = PeerConnection(
            name,
            ep,
            self.poller,
            self.forced,
            shares_host=shares_host,
            is_to_itself=is_to_itself,
            on_failure=self._retire,
        )
        self.forced.eps.append(ep)
        self.forced.notify()
        return connection

    def _shared_ep(self, scope: Scope | Interface) -> UcxEndpoint:
        if _is_forked:
            raise UCXConfigError(
                "this process was forked from one that uses UCX, so it can connect only within "
                "its host; use multiprocessing's 'spawn' method, or fork earlier"
            )
        if scope not in self._shared:
            self._shared[scope] = self.settings.new_worker(scope), deque()
        worker, retired = self._shared[scope]
        if not retired or time.monotonic() < retired[0][0] + _QUARANTINE_SECONDS:
            return UcxEndpoint(worker)
        old = retired.popleft()[1]
        ep = UcxEndpoint(worker, old)
        if ep.peer_index != old.peer_index:
            retired.append((time.monotonic(), old))
        return ep

    def _retire(self, connection: PeerConnection) -> None:
        """Forget a connection that has failed, and free its worker or its peer index."""
        del self.connections[connection.name]
        self.forced.eps.remove(connection.ep)
        self.forced.notify()
        if connection.shares_host:
            connection.ep.worker.leave()
        for worker, retired in self._shared.values():
            if worker is connection.ep.worker:
                retired.append((time.monotonic(), connection.ep))

    # Shutting down

    def deliver(self, *, is_failing: bool = False) -> str:
        """Wait until no sent message depends on this process. Return "", or why that failed.

        A receiver that takes nothing for UCOMM_FAILURE_TIMEOUT is given up, since it may be waiting
        for this process to end.
        """
        self.poller.run_deferred()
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
            if any([progress_once(connection.ep.worker) for connection in undelivered]):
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
        """Close everything and take a new identity, so that peers see a new process."""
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
            self._new_identity()
            self.chosen = None
        if loss:
            raise ConnectionLost(f"reset: {loss}")

    def disown(self) -> None:
        """Give up the parent's sockets and connections, in a forked child."""
        self.poller.disown()
        for connection in self.connections.values():
            connection.disown()


_app: ApplicationContext | None = None
_is_forked = False


def get_app_context() -> ApplicationContext:
    """Return the process's context, creating it on first use."""
    global _app
    with LOCK:
        if _app is None:
            _app = ApplicationContext()
            multiprocessing = sys.modules.get("multiprocessing")
            if multiprocessing is not None and multiprocessing.parent_process() is not None:
                from multiprocessing.util import Finalize

                Finalize(None, _deliver_before_hard_exit, exitpriority=0)
        return _app


def _deliver(fail: Callable[[], object], *, is_failing: bool) -> None:
    """Deliver pending messages at exit. On a loss call ``fail``, unless failing already."""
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
    """Deliver in a multiprocessing child, which ends by ``os._exit`` and so skips ``atexit``."""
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
