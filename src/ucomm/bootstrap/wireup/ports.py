"""Connections between the processes of different jobs.

A door listens like a store and admits like one, by a challenge. Its name holds its address and
its secret, so whoever has the name may come in, and nobody else is listened to.
"""

import json
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ucomm.bootstrap.store import protocol
from ucomm.bootstrap.store.address import (
    SocketAddress,
    bound_address,
    format_address,
    listen,
    resolve,
)
from ucomm.bootstrap.store.connection import Connection, connect_patiently, time_left
from ucomm.bootstrap.store.server import StoreServer, _Peer
from ucomm.errors import ClosedError, ConfigError, TimeoutError, TransportError

_SCHEME = "ucomm://"
_LOOK_SECONDS = 0.05
_GREETING = b"ucomm/m\n"
_LENGTH_BYTES = 4
_MOST_BYTES = 256 << 20


class Door(StoreServer):
    """Listens on an address of this host. Callers wait in the backlog until `admit` is called."""

    def __init__(self, ip: str) -> None:
        secret = os.urandom(16).hex()
        listener = listen(format_address(ip, 0))
        super().__init__(listener, protocol.token_key(secret))
        self.name = f"{_SCHEME}{bound_address(listener)}/{secret}"
        self._admitted: list[socket.socket] = []
        self._turn = threading.RLock()

    def admit(self, deadline: float | None, check: Callable[[], None] = lambda: None) -> "Channel":
        """Wait for a caller that has the name. ``check`` may raise, and is called now and then."""
        while True:
            with self._turn:
                if self._stopped:
                    raise ClosedError("the port was closed")
                if not self._admitted:
                    self._step(time.monotonic() + _LOOK_SECONDS)
                if self._admitted:
                    return Channel(self._admitted.pop(0))
            check()
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError("nobody has connected in time")

    def close(self) -> None:
        """Turn away those who wait. A forked child's copy of the listener goes too."""
        self.stop()
        with self._turn:
            super().close()
            while self._admitted:
                self._admitted.pop().close()

    def _examine(self, peer: _Peer) -> None:
        super()._examine(peer)
        if peer.socket.fileno() >= 0:
            self._admitted.append(peer.socket.dup())
            self._drop(peer)


def knock(name: str, deadline: float | None) -> "Channel":
    """Wait to be admitted. Raises ConfigError or TransportError if there is no such door."""
    address, _, secret = name.removeprefix(_SCHEME).rpartition("/")
    if not (name.startswith(_SCHEME) and address and secret):
        raise ConfigError("that is not the name of a port; pass on what Open_port returned")
    connection = Connection()

    def attempt(family: int, target: SocketAddress) -> None:
        connection.open(family, target, protocol.token_key(secret), deadline)

    try:
        connect_patiently(address, resolve(address), attempt, deadline, await_start=False)
    except TimeoutError:
        raise TimeoutError(f"nobody has accepted in time at {address}") from None
    except (ConfigError, TransportError) as error:
        cause = str(error).rpartition(": ")[2].partition(";")[0]
        raise TransportError(f"no port of that name is open at {address} ({cause})") from None
    return Channel(socket.socket(fileno=connection.detach(b"")))


class Channel:
    """Carries JSON over a connection, which it owns. It reads not a byte beyond a message."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def exchange(self, ours: object, deadline: float | None = None) -> Any:
        """Send a message while receiving one. Raises TransportError if the other end is gone."""
        body = json.dumps(ours).encode()
        unsent = memoryview(_GREETING + len(body).to_bytes(_LENGTH_BYTES) + body)
        received = bytearray()
        try:
            while (missing := _missing_from(received)) or unsent:
                self._await(select.POLLIN * bool(missing) | select.POLLOUT * bool(unsent), deadline)
                with suppress(BlockingIOError):
                    if unsent:
                        flags = socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
                        unsent = unsent[self.socket.send(unsent, flags) :]
                with suppress(BlockingIOError):
                    if missing and not (data := self.socket.recv(missing, socket.MSG_DONTWAIT)):
                        raise TransportError("the other side has closed the connection")
                    received += data if missing else b""
            return json.loads(received[len(_GREETING) + _LENGTH_BYTES :])
        except TimeoutError:
            raise
        except (OSError, ValueError) as error:
            raise TransportError(f"the connection to the other side has failed: {error}") from None

    def _await(self, events: int, deadline: float | None) -> None:
        poller = select.poll()
        poller.register(self.socket, events)
        seconds = time_left(deadline)
        if not poller.poll(None if seconds is None else 1000 * seconds):
            raise TimeoutError("the other side has not answered in time")


def _missing_from(received: bytearray) -> int:
    """How many more bytes surely belong to a message."""
    header = len(_GREETING) + _LENGTH_BYTES
    length = int.from_bytes(received[len(_GREETING) : header]) if len(received) >= header else 0
    if not _GREETING.startswith(received[: len(_GREETING)]) or length > _MOST_BYTES:
        raise ValueError("what comes from there is not from ucomm")
    return header + length - len(received)
