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
from ucomm.bootstrap.store.connection import Connection, connect_with_retry, time_left
from ucomm.bootstrap.store.server import ClientSocket, StoreServer
from ucomm.errors import ClosedError, ConfigError, TimeoutError, TransportError

_SCHEME = "ucomm://"
_POLL_SECONDS = 0.05
_MAGIC = b"ucomm/m\n"
_LENGTH_BYTES = 4
_MAX_BYTES = 256 << 20


class Port(StoreServer):
    """Listens on an address of this host. Callers wait in the backlog until `accept` is called."""

    def __init__(self, ip: str) -> None:
        secret = os.urandom(16).hex()
        listener = listen(format_address(ip, 0))
        super().__init__(listener, protocol.token_key(secret))
        self.name = f"{_SCHEME}{bound_address(listener)}/{secret}"
        self._accepted: list[socket.socket] = []
        self._lock = threading.RLock()

    def accept(
        self, deadline: float | None, check: Callable[[], None] = lambda: None
    ) -> "JsonSocket":
        """Wait for a caller that has the name. ``check`` may raise, and is called now and then."""
        while True:
            with self._lock:
                if self._stopped:
                    raise ClosedError("the port was closed")
                if not self._accepted:
                    self._poll_once(time.monotonic() + _POLL_SECONDS)
                if self._accepted:
                    return JsonSocket(self._accepted.pop(0))
            check()
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError("nobody has connected in time")

    def close(self) -> None:
        """Turn away those who wait. A forked child's copy of the listener goes too."""
        self.stop()
        with self._lock:
            super().close()
            while self._accepted:
                self._accepted.pop().close()

    def _authenticate(self, client: ClientSocket) -> None:
        super()._authenticate(client)
        if client.socket.fileno() >= 0:
            self._accepted.append(client.socket.dup())
            self._drop(client)


def connect_to_port(name: str, deadline: float | None) -> "JsonSocket":
    """Wait to be admitted. Raises ConfigError or TransportError if there is no such door."""
    address, _, secret = name.removeprefix(_SCHEME).rpartition("/")
    if not (name.startswith(_SCHEME) and address and secret):
        raise ConfigError("that is not the name of a port; pass on what Open_port returned")
    connection = Connection()

    def attempt(family: int, target: SocketAddress) -> None:
        connection.open(family, target, protocol.token_key(secret), deadline)

    try:
        connect_with_retry(address, resolve(address), attempt, deadline, wait_for_server=False)
    except TimeoutError:
        raise TimeoutError(f"nobody has accepted in time at {address}") from None
    except (ConfigError, TransportError) as error:
        cause = str(error).rpartition(": ")[2].partition(";")[0]
        raise TransportError(f"no port of that name is open at {address} ({cause})") from None
    return JsonSocket(socket.socket(fileno=connection.detach(b"")))


class JsonSocket:
    """Carries JSON over a connection, which it owns. It reads not a byte beyond a message."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def __enter__(self) -> "JsonSocket":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def exchange(self, message: object, deadline: float | None = None) -> Any:
        """Send a message while receiving one. Raises TransportError if the other end is gone."""
        body = json.dumps(message).encode()
        unsent = memoryview(_MAGIC + len(body).to_bytes(_LENGTH_BYTES) + body)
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
            return json.loads(received[len(_MAGIC) + _LENGTH_BYTES :])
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
    header = len(_MAGIC) + _LENGTH_BYTES
    length = int.from_bytes(received[len(_MAGIC) : header]) if len(received) >= header else 0
    if not _MAGIC.startswith(received[: len(_MAGIC)]) or length > _MAX_BYTES:
        raise ValueError("what comes from there is not from ucomm")
    return header + length - len(received)
