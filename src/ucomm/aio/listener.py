"""``Listener``, and the socket behind it that accepts clients and runs their handlers."""

import asyncio
import errno
import inspect
import os
import socket
import warnings
from asyncio import AbstractEventLoop, Task
from asyncio.events import _get_running_loop
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from ucomm.aio import handshake
from ucomm.aio.context import ApplicationContext
from ucomm.aio.endpoint import Endpoint, Flag
from ucomm.aio.exceptions import UCXConfigError, UCXError
from ucomm.aio.poller import logger
from ucomm.bootstrap.store.address import format_address

Handler = Callable[[Endpoint], object]

MAX_HANDSHAKES = 4096
_ACCEPTS_PER_POLL = 64

_tasks: set[Task[None]] = set()  # a loop keeps only weak references to them


def _bind(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, _, _, _, target = min(found, key=lambda entry: entry[0])
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(target, family=family, backlog=65535, dualstack_ipv6=both)
    except (OSError, ValueError) as error:
        problem = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UCXConfigError(f"cannot listen on {format_address(host, port)}: {problem}") from error


class ListenSocket:
    """A listening socket that runs the handshake, and then the user's handler, for each client.

    Both run in ``loop`` or, once that is closed, in any other. This is apart from ``Listener`` so
    that dropping a listener closes it, although the poller refers to its socket.
    """

    def __init__(
        self,
        app: ApplicationContext,
        handler: Handler,
        address: tuple[str, int],
        key: bytes,
        seconds: float,
        max_message_size: int,
    ) -> None:
        self.socket = _bind(*address)
        self.socket.setblocking(False)
        self.ip, self.port = self.socket.getsockname()[:2]
        self.loop = _get_running_loop()
        self.active_clients = 0
        self._app = app
        self._handler = handler
        self._key = key
        self._seconds = seconds
        self._max_message_size = max_message_size
        self._handshakes: dict[socket.socket, None] = {}  # oldest first
        self._spare_file = open(os.devnull, "rb", 0)  # noqa: SIM115
        app.closers.add(self.close)
        app.poller.watch(self.socket, self._accept)

    def close(self) -> None:
        self._app.closers.discard(self.close)
        self._app.poller.discard(self.socket)
        self._spare_file.close()

    def _accept(self) -> None:
        if self.loop is None or self.loop.is_closed():
            self.loop = _get_running_loop()
        for _ in range(0 if self.loop is None else _ACCEPTS_PER_POLL):
            try:
                accepted, peer = self.socket.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    self._refuse_one()
                return
            if len(self._handshakes) >= MAX_HANDSHAKES:
                oldest = next(iter(self._handshakes))
                del self._handshakes[oldest]
                with suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            self._handshakes[accepted] = None
            self._app.poller.call_soon(self.loop, partial(self._start, accepted, peer))

    def _refuse_one(self) -> None:
        """Accept and close a client with the spare descriptor, or it would keep the loop busy."""
        logger.warning("ucomm: no file descriptor is left for a client; raise `ulimit -n`")
        self._spare_file.close()
        with suppress(OSError):
            self.socket.accept()[0].close()
        with suppress(OSError):
            self._spare_file = open(os.devnull, "rb", 0)  # noqa: SIM115

    def _start(self, accepted: socket.socket, peer: tuple[Any, ...]) -> None:
        sock = handshake.HandshakeSocket(self._app, accepted)
        task = sock.loop.create_task(self._serve(sock, peer[:2]))
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        task.add_done_callback(lambda _: self._end_handshake(sock))  # even if it never starts

    def _end_handshake(self, sock: handshake.HandshakeSocket) -> None:
        self._handshakes.pop(sock.socket, None)
        sock.close()

    async def _serve(self, sock: handshake.HandshakeSocket, peer: tuple[str, int]) -> None:
        name = format_address(*peer)
        try:
            handshake.configure_socket(sock.socket)
            sock.record_addresses()
            async with asyncio.timeout(self._seconds):
                channel = await handshake.accept(sock, self._key, name)
        except (OSError, UCXError) as error:
            log = logger.warning if isinstance(error, UCXConfigError) else logger.info
            log("ucomm: turned away the client at %s: %s", name, str(error) or "it is too slow")
            return
        finally:
            self._end_handshake(sock)
        endpoint = Endpoint._create(channel, self._max_message_size)
        self.active_clients += 1
        try:
            outcome = self._handler(endpoint)
            if inspect.isawaitable(outcome):
                await outcome
        except Exception as error:
            is_hang_up = channel.end_reason is not None and isinstance(error, channel.end_reason[0])
            log = logger.info if is_hang_up else logger.error
            log("ucomm: the handler of the client at %s has raised", name, exc_info=True)
            channel.release(abort=False)
        finally:
            self.active_clients -= 1


class Listener:
    """Accepts connections until it is closed or dropped. Its endpoints outlive it."""

    _listen_socket: ListenSocket

    def __init__(self) -> None:
        raise TypeError("listeners come from create_listener")

    @classmethod
    def _create(cls, listen_socket: ListenSocket) -> Self:
        listener = cls.__new__(cls)
        listener._listen_socket = listen_socket
        return listener

    def __del__(self) -> None:
        if hasattr(self, "_listen_socket"):  # which it lacks if `__init__` has refused it
            self.close()

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return f"<ucomm.aio.Listener on {format_address(self.ip, self.port)}{state}>"

    def __reduce__(self) -> str:
        raise TypeError("a listener cannot be pickled or copied")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    @property
    def ip(self) -> str:
        """The address that it is bound to."""
        return str(self._listen_socket.ip)

    @property
    def port(self) -> int:
        """The port that it is bound to."""
        return int(self._listen_socket.port)

    @property
    def closed(self) -> Flag:
        """Whether it is closed. It can be read, as in UCXX, or called, as in UCX-Py."""
        return Flag(lambda: self._listen_socket.socket.fileno() < 0)

    @property
    def active_clients(self) -> int:
        """How many of its handlers are running."""
        return self._listen_socket.active_clients

    def close(self) -> None:
        """Stop listening."""
        self._listen_socket.close()


def current_or_default_loop() -> AbstractEventLoop | None:
    """Return the running loop, or else the one that ``get_event_loop`` would return."""
    if loop := _get_running_loop():
        return loop
    with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
        loop = asyncio.get_event_loop()
        return None if loop.is_closed() else loop
    return None
