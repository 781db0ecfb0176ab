"""Ports, as in MPI_Open_port: authenticated TCP connections between the ranks of different jobs.

A port's name holds its address and a random secret. Connections are authenticated as at a store, so
only a process that was given the name can connect.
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

from ucomm._util.auth import token_key
from ucomm._util.framing import ProtocolError, frame_size, pack_frame, take_frame
from ucomm._util.timeouts import time_left
from ucomm.bootstrap.store.address import bound_address, format_address, listen, resolve
from ucomm.bootstrap.store.connection import Connection, connect_with_retry
from ucomm.bootstrap.store.server import ClientSocket, StoreServer
from ucomm.errors import ClosedError, ConfigError, TimeoutError, TransportError

_SCHEME = "ucomm://"
_POLL_SECONDS = 0.05
_MAGIC = b"ucomm/m\n"
_JSON = 1  # the only frame code
_MAX_BYTES = 256 << 20
_NOT_UCOMM = "what comes from there is not from ucomm"


class Port(StoreServer):
    """A listening port on one of this host's addresses. ``name`` is what a client needs.

    It reuses the store's server for the handshake, and takes each socket away as soon as it is
    authenticated. Clients wait in the listen backlog until `accept` is called.
    """

    def __init__(self, ip: str) -> None:
        secret = os.urandom(16).hex()
        listener = listen(format_address(ip, 0))
        super().__init__([listener], token_key(secret))
        self.name = f"{_SCHEME}{bound_address(listener)}/{secret}"
        self._accepted: list[socket.socket] = []
        self._lock = threading.RLock()

    def accept(
        self, deadline: float | None, check: Callable[[], None] = lambda: None
    ) -> "JsonSocket":
        """Wait for an authenticated client. ``check`` is called periodically, and may raise."""
        while True:
            with self._lock:
                if self._stopped:
                    raise ClosedError("the port was closed")
                if not self._accepted:
                    self._poll_once(time.monotonic() + _POLL_SECONDS)
                if self._accepted:
                    return JsonSocket(self._accepted.pop(0))
            check()
            if time_left(deadline) == 0:
                raise TimeoutError("nobody has connected in time")

    def close(self) -> None:
        """Close the port and its waiting connections. That also ends a forked child's listener."""
        self.stop()
        with self._lock:
            super().close()
            while self._accepted:
                self._accepted.pop().close()

    def _on_authenticated(self, client: ClientSocket) -> None:
        self._accepted.append(client.socket.dup())
        self._drop(client)


def connect_to_port(name: str, deadline: float | None) -> "JsonSocket":
    """Connect to a port, and wait until its owner accepts.

    Raises ConfigError for a malformed name, and TransportError if no such port is open.
    """
    address, _, secret = name.removeprefix(_SCHEME).rpartition("/")
    if not (name.startswith(_SCHEME) and address and secret):
        raise ConfigError("that is not the name of a port; pass on what Open_port returned")
    connection = Connection()
    try:
        connect_with_retry(connection, address, resolve(address), token_key(secret), deadline)
    except TimeoutError:
        raise TimeoutError(f"nobody has accepted in time at {address}") from None
    except (ConfigError, TransportError) as error:
        cause = str(error).rpartition(": ")[2].partition(";")[0]
        raise TransportError(f"no port of that name is open at {address} ({cause})") from None
    return JsonSocket(socket.socket(fileno=connection.detach(b"")))


class JsonSocket:
    """Exchanges JSON messages over a socket, which it owns.

    It never reads beyond a message, because with MPI_Comm_join the program goes on using the
    socket.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def __enter__(self) -> "JsonSocket":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def exchange(self, message: object, deadline: float | None = None) -> Any:
        """Send a message while receiving one. Raises TransportError if the other end is gone."""
        unsent = memoryview(_MAGIC + pack_frame(_JSON, [json.dumps(message).encode()]))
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
            match take_frame(received[len(_MAGIC) :], _MAX_BYTES):
                case code, [body] if code == _JSON:
                    return json.loads(body)
            raise ProtocolError(_NOT_UCOMM)
        except TimeoutError:
            raise
        except (OSError, ProtocolError, ValueError) as error:
            raise TransportError(f"the connection to the other side has failed: {error}") from None

    def _await(self, events: int, deadline: float | None) -> None:
        poller = select.poll()
        poller.register(self.socket, events)
        seconds = time_left(deadline)
        if not poller.poll(None if seconds is None else 1000 * seconds):
            raise TimeoutError("the other side has not answered in time")


def _missing_from(received: bytearray) -> int:
    """How many more bytes are known to belong to the message that is being received."""
    if not _MAGIC.startswith(received[: len(_MAGIC)]):
        raise ProtocolError(_NOT_UCOMM)
    header = received[len(_MAGIC) : 2 * len(_MAGIC)]  # enough for the length, and cheap to copy
    return len(_MAGIC) + frame_size(header, _MAX_BYTES) - len(received)
