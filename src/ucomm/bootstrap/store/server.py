"""The store's server: a single-threaded epoll loop over nonblocking sockets."""

import errno
import os
import select
import socket
import time
from contextlib import suppress

from ucomm._util import auth
from ucomm._util.framing import ProtocolError, pack_frame, take_frame
from ucomm.bootstrap.monitor.jobs import Monitor
from ucomm.bootstrap.monitor.protocol import MONITOR_REQUESTS
from ucomm.bootstrap.store import protocol
from ucomm.bootstrap.store.address import keep_alive
from ucomm.bootstrap.store.kvs import KeyValueTable

HANDSHAKE_SECONDS = 10.0
MAX_UNAUTHENTICATED = 512
_RESPONSE_BYTES = auth.NONCE_BYTES + auth.PROOF_BYTES
_READ_BYTES = 1 << 16
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_HOST_IS_SILENT = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
_SILENT_HOST_SECONDS = 3


class ClientSocket:
    """One accepted connection, with its challenge and its buffers."""

    def __init__(self, connection: socket.socket, host: str, key: bytes) -> None:
        self.socket = connection
        self.host = host
        self.challenge = auth.Challenge(key, is_server=True)
        self.received = bytearray()
        self.unsent = memoryview(b"")


class StoreServer:
    """Serves a `KeyValueTable` and a `Monitor` to the clients that hold the token.

    Unauthenticated connections are limited in number and in time, so they cannot exhaust it.

    The first of ``listeners`` is for good. The others are on addresses at which other hosts may
    arrive, and a client has the unused ones closed once all hosts have.
    """

    def __init__(self, listeners: list[socket.socket], key: bytes) -> None:
        self._first_listener = listeners[0]
        self._listeners = {listener.fileno(): listener for listener in listeners}
        self._used_ips: set[str] = set()  # our addresses at which a client has proved the token
        self._key = key
        self._table = KeyValueTable(self._send)
        self._monitor = Monitor(
            self._send, lambda client, seconds: keep_alive(client.socket, seconds)
        )
        self._clients: dict[int, ClientSocket] = {}
        self._unauthenticated: dict[ClientSocket, float] = {}  # deadlines, oldest first
        self._stopped = False
        self._epoll = select.epoll()
        for listener in listeners:
            listener.setblocking(False)
            self._epoll.register(listener, select.EPOLLIN)

    def serve(self) -> None:
        """Serve until `stop` is called."""
        try:
            while not self._stopped:
                self._poll_once(None)
        finally:
            self.close()  # should it ever fail, the ranks get errors instead of silence

    def serve_while_used(self, hold: int, seconds: float, ranks_done_fds: list[int]) -> None:
        """Serve until the pipe ``hold`` is readable, and then until the last client has gone.

        The first client gets ``seconds`` to come. ``ranks_done_fds`` are closed once all registered
        ranks have left or failed.
        """
        pipe = select.poll()
        pipe.register(hold, select.POLLIN)
        self._epoll.register(hold, select.EPOLLIN)
        while not pipe.poll(0):
            self._poll_once(None)
        self._epoll.unregister(hold)
        deadline = time.monotonic() + seconds
        while not self._used_ips and time.monotonic() < deadline:
            self._poll_once(deadline)
        while len(self._clients) > len(self._unauthenticated):
            while ranks_done_fds and self._monitor.have_all_ranks_departed():
                os.close(ranks_done_fds.pop())
            self._poll_once(None)
        self.close()

    def stop(self) -> None:
        """Make `serve` return; for use from another thread."""
        self._stopped = True
        with suppress(OSError):  # it may have noticed the flag and closed already
            self._first_listener.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close this process's descriptors. In a forked child, the parent's stay usable."""
        for listener in self._listeners.values():
            listener.close()
        self._epoll.close()
        for client in self._clients.values():
            client.socket.close()

    def _poll_once(self, deadline: float | None) -> None:
        """Wait for sockets until the deadline, serve the ready ones, and run the timers."""
        oldest = next(iter(self._unauthenticated.values()), None)
        limits = deadline, oldest, self._monitor.next_flush
        wake = min((limit for limit in limits if limit is not None), default=None)
        events = self._epoll.poll(None if wake is None else max(wake - time.monotonic(), 0))
        for descriptor, _ in events:
            if client := self._clients.get(descriptor):
                self._serve_client(client)
            elif listener := self._listeners.get(descriptor):
                self._accept(listener)
        self._monitor.flush_if_due()
        while self._unauthenticated:
            client, limit = next(iter(self._unauthenticated.items()))
            if limit > time.monotonic() and len(self._unauthenticated) <= MAX_UNAUTHENTICATED:
                break
            self._drop(client)  # a real client that was merely slow connects again

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, address = listener.accept()
        except OSError as error:
            if error.errno in _OUT_OF_RESOURCES:
                self._free_descriptor()
            return
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        client = self._clients[connection.fileno()] = ClientSocket(
            connection, address[0], self._key
        )
        self._unauthenticated[client] = time.monotonic() + HANDSHAKE_SECONDS
        self._epoll.register(connection, select.EPOLLIN)
        self._send(client, protocol.MAGIC + client.challenge.nonce)

    def _free_descriptor(self) -> None:
        """Drop the oldest unauthenticated connection, after accept has run out of resources."""
        if self._unauthenticated:
            self._drop(next(iter(self._unauthenticated)))
        else:
            time.sleep(0.01)  # the listener stays readable; do not spin on it

    def _serve_client(self, client: ClientSocket) -> None:
        """Send a client its pending output, or else read its input and handle it."""
        try:
            if client.unsent:
                sent = client.socket.send(client.unsent, socket.MSG_NOSIGNAL)
                client.unsent = client.unsent[sent:]
                if not client.unsent:
                    client.unsent = memoryview(b"")
                    self._epoll.modify(client.socket, select.EPOLLIN)
            elif client in self._unauthenticated:
                self._receive(client, _RESPONSE_BYTES - len(client.received))
                if len(client.received) == _RESPONSE_BYTES:
                    self._authenticate(client)
                return
            else:
                self._receive(client, _READ_BYTES)
            # A client that does not read its replies is not served, which bounds its memory.
            while not client.unsent and (
                request := take_frame(client.received, protocol.MAX_FRAME_BYTES)
            ):
                if request[0] == protocol.CLOSE_UNUSED_LISTENERS:
                    self._close_unused_listeners()
                    self._send(client, pack_frame(protocol.DONE))
                elif request[0] not in MONITOR_REQUESTS:
                    self._table.handle(client, request)
                elif (reply := self._monitor.handle(client, request)) is not None:
                    self._send(client, pack_frame(protocol.DONE, reply))
        except BlockingIOError:
            pass
        except (OSError, EOFError, ProtocolError) as error:
            self._drop(client)
            if getattr(error, "errno", None) in _HOST_IS_SILENT:
                self._probe_host(client.host)

    def _close_unused_listeners(self) -> None:
        for descriptor, listener in list(self._listeners.items())[1:]:
            if listener.getsockname()[0] not in self._used_ips:
                del self._listeners[descriptor]
                self._epoll.unregister(listener)
                listener.shutdown(socket.SHUT_RDWR)  # a forked process may have a copy
                listener.close()

    def _probe_host(self, host: str) -> None:
        """Shorten the keepalive of all connections from a host that has stopped answering.

        Otherwise its idle connections would keep the store running for hours. Liveness sockets keep
        the limit that their job has chosen.
        """
        for client in self._clients.values():
            if client.host == host and not self._monitor.is_registered(client):
                keep_alive(client.socket, _SILENT_HOST_SECONDS)

    def _receive(self, client: ClientSocket, limit: int) -> None:
        data = client.socket.recv(limit)
        if not data:
            raise EOFError
        client.received += data

    def _authenticate(self, client: ClientSocket) -> None:
        """Check a client's complete response to the challenge, and accept or drop the client."""
        response = bytes(client.received)
        nonce, proof = response[: auth.NONCE_BYTES], response[auth.NONCE_BYTES :]
        if not client.challenge.verify(nonce, proof):
            self._send(client, auth.REFUSED)
            self._drop(client)
            return
        client.received.clear()
        del self._unauthenticated[client]
        self._used_ips.add(client.socket.getsockname()[0])
        self._send(client, auth.ACCEPTED + client.challenge.prove(nonce))
        self._on_authenticated(client)

    def _on_authenticated(self, client: ClientSocket) -> None:
        """A hook for subclasses, called once a client has proved that it holds the token."""

    def _send(self, client: ClientSocket, data: bytes) -> None:
        """Send without blocking, and buffer what does not fit."""
        if client.unsent:
            client.unsent = memoryview(bytes(client.unsent) + data)
            return
        try:
            sent = client.socket.send(data, socket.MSG_NOSIGNAL)
        except OSError:
            sent = 0  # full or broken: its next event tells which
        if sent < len(data):
            client.unsent = memoryview(data)[sent:]
            self._epoll.modify(client.socket, select.EPOLLOUT)

    def _drop(self, client: ClientSocket) -> None:
        self._table.cancel(client)
        self._monitor.disconnect(client)
        self._unauthenticated.pop(client, None)
        del self._clients[client.socket.fileno()]
        self._epoll.unregister(client.socket)
        client.socket.close()
