"""The store's server: one thread, non-blocking sockets."""

import errno
import hmac
import os
import select
import socket
import time
from contextlib import suppress

from ucomm.bootstrap.monitor.jobs import Monitor
from ucomm.bootstrap.store import protocol
from ucomm.bootstrap.store.address import keep_alive
from ucomm.bootstrap.store.kvs import Table

HANDSHAKE_SECONDS = 10.0
MAX_STRANGERS = 512
_ANSWER_BYTES = protocol.NONCE_BYTES + protocol.PROOF_BYTES
_READ_BYTES = 1 << 16
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_HOST_IS_SILENT = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
_SILENT_HOST_SECONDS = 3


class _Peer:
    """One accepted connection."""

    def __init__(self, connection: socket.socket, host: str) -> None:
        self.socket = connection
        self.host = host
        self.nonce = os.urandom(protocol.NONCE_BYTES)
        self.received = bytearray()
        self.unsent = memoryview(b"")


class StoreServer:
    """Serves a `Table` and a `Monitor` to the clients that prove they hold the token."""

    def __init__(self, listener: socket.socket, key: bytes) -> None:
        self._listener = listener
        self._key = key
        self._table: Table[_Peer] = Table(self._send)
        self._monitor: Monitor[_Peer] = Monitor(
            self._send, lambda peer, seconds: keep_alive(peer.socket, seconds)
        )
        self._peers: dict[int, _Peer] = {}
        self._strangers: dict[_Peer, float] = {}  # unproven, with deadlines, oldest first
        self._had_client = False
        self._stopped = False
        self._epoll = select.epoll()
        listener.setblocking(False)
        self._epoll.register(listener, select.EPOLLIN)

    def serve(self) -> None:
        """Serve until `stop` is called."""
        while not self._stopped:
            self._step(None)
        self.close()

    def serve_until_readable(self, descriptor: int) -> None:
        """Serve until a pipe has been written to, or closed."""
        pipe = select.poll()
        pipe.register(descriptor, select.POLLIN)
        self._epoll.register(descriptor, select.EPOLLIN)
        while not pipe.poll(0):
            self._step(None)
        self._epoll.unregister(descriptor)

    def await_first_client(self, seconds: float) -> None:
        """Serve until a client has come, or the time is over."""
        deadline = time.monotonic() + seconds
        while not self._had_client and time.monotonic() < deadline:
            self._step(deadline)

    def serve_until_ranks_have_left(self) -> None:
        """Serve until ranks have enrolled and all gone again, or no client is left."""
        while len(self._peers) > len(self._strangers) and not self._monitor.is_deserted():
            self._step(None)

    def serve_while_used(self) -> None:
        """Serve until the last client has gone."""
        while len(self._peers) > len(self._strangers):
            self._step(None)
        self.close()

    def stop(self) -> None:
        """Make `serve` return; for use from another thread."""
        self._stopped = True
        with suppress(OSError):  # it may have noticed the flag and closed already
            self._listener.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Release this process's descriptors. In a forked child that leaves the parent's alone."""
        self._listener.close()
        self._epoll.close()
        for peer in self._peers.values():
            peer.socket.close()

    def _step(self, deadline: float | None) -> None:
        oldest = next(iter(self._strangers.values()), None)
        limits = deadline, oldest, self._monitor.next_flush
        wake = min((limit for limit in limits if limit is not None), default=None)
        events = self._epoll.poll(None if wake is None else max(wake - time.monotonic(), 0))
        for descriptor, _ in events:
            if peer := self._peers.get(descriptor):
                self._attend(peer)
            elif descriptor == self._listener.fileno():
                self._accept()
        self._monitor.flush_if_due()
        while self._strangers:
            stranger, limit = next(iter(self._strangers.items()))
            if limit > time.monotonic() and len(self._strangers) <= MAX_STRANGERS:
                break
            self._drop(stranger)  # a real client that was merely slow connects again

    def _accept(self) -> None:
        try:
            connection, address = self._listener.accept()
        except OSError as error:
            if error.errno in _OUT_OF_RESOURCES:
                self._make_room()
            return
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        peer = self._peers[connection.fileno()] = _Peer(connection, address[0])
        self._strangers[peer] = time.monotonic() + HANDSHAKE_SECONDS
        self._epoll.register(connection, select.EPOLLIN)
        self._send(peer, protocol.MAGIC + peer.nonce)

    def _make_room(self) -> None:
        if self._strangers:
            self._drop(next(iter(self._strangers)))
        else:
            time.sleep(0.01)  # the listener stays readable; do not spin on it

    def _attend(self, peer: _Peer) -> None:
        try:
            if peer.unsent:
                peer.unsent = peer.unsent[peer.socket.send(peer.unsent, socket.MSG_NOSIGNAL) :]
                if not peer.unsent:
                    peer.unsent = memoryview(b"")
                    self._epoll.modify(peer.socket, select.EPOLLIN)
            elif peer in self._strangers:
                self._receive(peer, _ANSWER_BYTES - len(peer.received))
                if len(peer.received) == _ANSWER_BYTES:
                    self._examine(peer)
                return
            else:
                self._receive(peer, _READ_BYTES)
            # A client that does not read its replies is not heard, which bounds its memory.
            while not peer.unsent and (request := protocol.take_frame(peer.received)):
                desk = self._monitor if request[0] in protocol.MONITOR_REQUESTS else self._table
                desk.handle(peer, request)
        except BlockingIOError:
            pass
        except (OSError, EOFError, protocol.ProtocolError) as error:
            self._drop(peer)
            if getattr(error, "errno", None) in _HOST_IS_SILENT:
                self._hurry_host(peer.host)

    def _hurry_host(self, host: str) -> None:
        """Or a vanished host's other connections would keep the store running for hours."""
        for peer in self._peers.values():
            if peer.host == host and not self._monitor.is_line(peer):
                keep_alive(peer.socket, _SILENT_HOST_SECONDS)

    def _receive(self, peer: _Peer, limit: int) -> None:
        data = peer.socket.recv(limit)
        if not data:
            raise EOFError
        peer.received += data

    def _examine(self, peer: _Peer) -> None:
        nonces = peer.nonce, bytes(peer.received[: protocol.NONCE_BYTES])
        expected = protocol.proof(self._key, b"client", *nonces)
        if not hmac.compare_digest(peer.received[protocol.NONCE_BYTES :], expected):
            self._send(peer, protocol.REFUSED)
            self._drop(peer)
            return
        peer.received.clear()
        del self._strangers[peer]
        self._had_client = True
        self._send(peer, protocol.ADMITTED + protocol.proof(self._key, b"server", *nonces))

    def _send(self, peer: _Peer, data: bytes) -> None:
        if peer.unsent:
            peer.unsent = memoryview(bytes(peer.unsent) + data)
            return
        try:
            sent = peer.socket.send(data, socket.MSG_NOSIGNAL)
        except OSError:
            sent = 0  # full or broken: its next event tells which
        if sent < len(data):
            peer.unsent = memoryview(data)[sent:]
            self._epoll.modify(peer.socket, select.EPOLLOUT)

    def _drop(self, peer: _Peer) -> None:
        self._table.withdraw(peer)
        self._monitor.withdraw(peer)
        self._strangers.pop(peer, None)
        del self._peers[peer.socket.fileno()]
        self._epoll.unregister(peer.socket)
        peer.socket.close()
