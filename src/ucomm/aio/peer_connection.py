"""The connection between two processes, and the channels that share it: one for each endpoint.

A connection lasts as long as both processes do, so a further endpoint costs UCX nothing. It keeps
an idle TCP socket from a handshake, its liveness socket, which hangs up when the peer dies.
"""

import enum
import os
import socket
import struct
from asyncio import AbstractEventLoop
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ucomm.aio import address_check
from ucomm.aio.exceptions import ConnectionLost, EndpointClosed, UCXError, UCXUnreachable
from ucomm.aio.poller import Poller
from ucomm.aio.recv_queue import LOCK, EndpointQueue, RecvQueue, Waiter
from ucomm.aio.tags import Key, Kind, channel_of, context_of
from ucomm.aio.transport import Send, UcxEndpoint, host_bytes, probe_message, progress_once
from ucomm.core.transport.admission import ucx_address
from ucomm.core.worker.asyncio_progress import loop_progress, when_finished

_CONTROL_KEY = context_of(0, Kind.CONTROL), 0
_CONTROL_MESSAGE = struct.Struct("<BQ")  # travels as the key of an empty message
_DRAIN_ROUNDS = 100


class ControlKind(enum.IntEnum):
    """The kinds of control message. They are ordered with the data."""

    CLOSED = 1  # the channel with this number is closed
    ABORTED = 2  # the same, with sends unfinished
    CLOSE_ACK = 3  # the answer to either: nothing more comes on that channel
    PING = 4
    PONG = 5


class PeerConnection:
    """All that this process has to one other: a UCX endpoint, liveness sockets and channels.

    ``instance_id`` tells it from any earlier connection between the same two processes. ``forced``
    is the process's queue for forced tags.
    """

    def __init__(
        self,
        name: bytes,
        ep: UcxEndpoint,
        poller: Poller,
        forced: RecvQueue,
        *,
        shares_host: bool,
        is_to_itself: bool,
        on_failure: Callable[["PeerConnection"], None],
    ) -> None:
        self.poller = poller
        self.forced = forced
        self._is_to_itself = is_to_itself
        self._on_failure = on_failure
        self.name = name
        self.ep = ep
        self.shares_host = shares_host
        self.instance_id = os.urandom(8)
        self.remote: tuple[bytes, int, bytes] | None = None  # instance id, peer index, address
        self.channels: dict[int, Channel] = {}
        self.liveness_sockets: dict[socket.socket, bool] = {}  # and whether we accepted it
        self.handshakes = 0
        self.is_flushed = True
        self.loop: AbstractEventLoop | None = None
        self._pings: deque[Waiter] = deque()
        self._pings_sent = self.pings_answered = 0

    def attach(self, loop: AbstractEventLoop) -> None:
        """Have the running loop drive this connection from now on."""
        with LOCK:
            if not self.ep.is_disconnected:
                self.poller.attach(loop)
                loop_progress(self.ep.worker, loop).keeps_running = True
            self.loop = loop

    def connect(self, instance_id: bytes, peer_index: int, address: bytes) -> None:
        """Connect to the peer's UCX worker, unless done already. Raises UCXUnreachable."""
        if self.remote is not None:
            return
        if not address_check.is_valid(ucx_address(address), ucx_address(self.ep.worker.address)):
            raise UCXUnreachable("the other side's UCX address is malformed")
        self.remote = instance_id, peer_index, address
        if not self.ep.connect(self.ep.worker.learn_key(address), peer_index):
            self.fail()
            raise UCXUnreachable(
                "UCX has no transport to the other side; see UCX_TLS and UCX_NET_DEVICES"
            )
        self._watch_control()

    # Control messages

    def send_control(self, kind: ControlKind, number: int) -> None:
        header = _CONTROL_MESSAGE.pack(kind, number)
        if self.remote is not None and (send := self.ep.send(*_CONTROL_KEY, b"", header)):
            send.start()

    def ping(self, waiter: Waiter) -> int:
        """Send a ping and return its number. Its answer shows that all before it has arrived."""
        with LOCK:
            self.is_flushed = True
            self._pings.append(waiter)
            self._pings_sent += 1
            self.send_control(ControlKind.PING, 0)
            return self._pings_sent

    async def wait_delivered(self) -> bool:
        """Wait until no sent message depends on this process. Return False on failure."""
        waiter = Waiter()
        count = self.ping(waiter) if self.needs_ping else 0
        while self.pings_answered < count and not self.ep.is_disconnected:
            await waiter.wait()
        return self.pings_answered >= count

    @property
    def needs_ping(self) -> bool:
        """Whether only a ping can show that all sent messages will arrive.

        Data in shared memory outlives its sender, but data in a socket may not.
        """
        if self.ep.is_disconnected or self.ep.transport == "shm":
            return self.ep.has_backlog
        return not self.is_flushed or bool(self._pings)

    def has_undelivered(self, pings: int) -> bool:
        """Return whether exiting now could lose messages sent before ping number ``pings``."""
        with LOCK:
            return not (self.ep.is_disconnected or self._is_to_itself) and (
                (self.needs_ping and self.pings_answered < pings)
                or any(
                    send.is_under_way
                    for channel in self.channels.values()
                    if channel.must_deliver
                    for send in channel.sends
                )
            )

    def _watch_control(self) -> None:
        """Handle the control messages that are there, and arrange to be called for the next."""
        with LOCK:
            while not self.ep.is_disconnected:
                self.process_events()
                if not self.ep.is_disconnected and when_finished(
                    self.ep.probe(*_CONTROL_KEY), self._watch_control
                ):
                    return

    def process_events(self) -> None:
        """Handle the control messages that have arrived, and fail if the UCX endpoint has."""
        with LOCK:
            self._receive_control()
            if self.ep.is_broken:
                self.fail()

    def _receive_control(self) -> None:
        while (message := probe_message(self.ep, *_CONTROL_KEY)) is not None:
            message.drop()
            kind, number = _CONTROL_MESSAGE.unpack(
                message.extra_header.ljust(_CONTROL_MESSAGE.size)[: _CONTROL_MESSAGE.size]
            )
            if kind in (ControlKind.CLOSED, ControlKind.ABORTED):
                if channel := self.channels.get(number):
                    channel.on_peer_closed(kind == ControlKind.ABORTED)
                self.send_control(ControlKind.CLOSE_ACK, number)
            elif kind == ControlKind.CLOSE_ACK and number:
                self._drop_messages(number)
            elif kind == ControlKind.PING:
                self.send_control(ControlKind.PONG, 0)
            elif kind == ControlKind.PONG and self._pings:
                self.pings_answered += 1
                self._pings.popleft().notify()

    def _drop_messages(self, number: int) -> None:
        """Drop a closed channel's unreceived messages.

        This waits for CLOSE_ACK, because until then the sender would take a dropped message for a
        delivered one.
        """
        for key in self.ep.queued_keys():
            if channel_of(key[0]) == number and (message := probe_message(self.ep, *key)):
                message.drop()

    # Liveness

    def add_liveness_socket(self, sock: socket.socket, *, accepted: bool) -> None:
        self.liveness_sockets[sock] = accepted
        self.poller.watch(sock, partial(self._on_socket_readable, sock))

    def _on_socket_readable(self, sock: socket.socket) -> None:
        try:
            if sock.recv(4096):
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        self.poller.discard(sock)
        self.liveness_sockets.pop(sock, None)
        self.fail_if_unmonitored()

    def fail_if_unmonitored(self) -> None:
        """Fail once no liveness socket is left, and no handshake may bring one."""
        if not (self.liveness_sockets or self.handshakes):
            self.fail()

    def disown(self) -> None:
        """Close every channel in a forked child, without touching the parent's queues."""
        self.ep.is_disconnected = True
        self.loop = None
        for channel in self.channels.values():
            channel.end_reason = (
                EndpointClosed,
                "the endpoint belongs to the parent of this process",
            )
            channel.is_released = True

    def fail(self) -> None:
        """End every channel and free the UCX endpoint. Complete messages can still be received."""
        if self.ep.is_disconnected:
            return
        self.ep.disconnect()
        self._receive_control()
        for key in self.ep.queued_keys():
            number = channel_of(key[0])
            if number == 0:
                _rescue_message(self.ep, key, self.forced, keep_losses=False)
            elif (channel := self.channels.get(number)) and not channel.is_released:
                _rescue_message(self.ep, key, channel, keep_losses=True)
        for _ in range(_DRAIN_ROUNDS):
            if not progress_once(self.ep.worker):
                break
        self.ep.drop_all()
        for channel in list(self.channels.values()):
            channel.end(
                ConnectionLost,
                f"the process at {channel.peer_name} has ended, or the connection to it is lost",
            )
        self.channels.clear()
        while self._pings:
            self._pings.popleft().notify()
        for sock in self.liveness_sockets:
            self.poller.discard(sock)
        self.liveness_sockets.clear()
        self.loop = None
        self._on_failure(self)


def _rescue_message(ep: UcxEndpoint, key: Key, queue: RecvQueue, *, keep_losses: bool) -> None:
    """Move the next message out of the engine, when its sender will send no more of it.

    One whose data is still with the sender is lost. With ``keep_losses`` it is queued all the same,
    so that its receive reports the loss.
    """
    if (message := probe_message(ep, *key)) is None:
        return
    if message.needs_sender:
        message.drop()
    else:
        message.start(host_bytes(message.nbytes), False)
    if keep_losses or not message.needs_sender:
        queue.add_matched(key, message)


class Channel(EndpointQueue):
    """One endpoint's share of a connection: a range of context ids, and the sends under way."""

    def __init__(self, connection: PeerConnection, number: int, peer_name: str) -> None:
        super().__init__(connection.ep)
        self.connection = connection
        self.ep = connection.ep
        self.number = number
        self.peer_name = peer_name
        self.transport = ""
        self.socket_addresses: tuple[tuple[str, int], ...] = ()  # the handshake's: ours, theirs
        self.plain = context_of(number, Kind.PLAIN)
        self.must_deliver = False  # set by `Endpoint.close`: exit waits for the sends
        self.sends: dict[Send, bool] = {}  # those under way, and whether their tags are forced
        self._on_end: tuple[AbstractEventLoop | None, Callable[[], object]] | None = None

    def end(self, kind: type[UCXError], reason: str) -> None:
        """Mark the channel as ended, wake its waiters, and call back. The first reason counts."""
        if self.end_reason is None:
            self.end_reason = kind, reason
        for waiter in self.waiters:
            waiter.notify()
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            self.connection.poller.call_soon(*on_end)

    def call_at_end(self, loop: AbstractEventLoop | None, callback: Callable[[], object]) -> None:
        with LOCK:
            self._on_end = loop, callback
            if self.end_reason is not None:
                self.end(*self.end_reason)

    # Sending

    def post(self, call: str, context: int, tag: int, buffer: Any) -> Send | None:
        """Start a send, and return it unless it has succeeded at once."""
        if self.end_reason is not None:
            raise self.error(call)
        self.connection.is_flushed = False
        if (send := self.ep.send(context, tag, buffer)) is None:
            return None
        with LOCK:  # so that a send which waits for its receive is aborted if the channel ends
            send.is_aborted = self.end_reason is not None
            self.connection.is_flushed = False
            send.start()
            if when_finished(send, partial(self._forget_send, send)):
                self.sends[send] = channel_of(context) == 0
        return send

    def _forget_send(self, send: Send) -> None:
        with LOCK:
            self.sends.pop(send, None)
            self._retire_if_idle()

    async def wait_for(self, sends: Sequence[Send]) -> None:
        """Wait for these sends, whatever their outcome."""
        waiter = Waiter()
        with LOCK:
            self.waiters.add(waiter)
        try:
            for send in sends:
                while send.is_under_way:
                    await waiter.wait([send])
        finally:
            with LOCK:
                self.waiters.discard(waiter)

    async def flush(self) -> None:
        await self.finish("flush", list(self.sends))
        if not await self.connection.wait_delivered():
            raise self._send_error("flush")

    async def finish(self, call: str, sends: Sequence[Send]) -> None:
        """Wait for these sends, and raise if one has failed."""
        if sends:
            sends[0].spin_while_moving()
        await self.wait_for(sends)
        for send in sends:
            if not send.has_succeeded:
                self.connection.process_events()
                raise send.local_error(call) or self._send_error(call)

    def _send_error(self, call: str) -> UCXError:
        with LOCK:
            if self.end_reason is None:
                self.connection.fail()
            return self.error(call)

    # Closing

    def release(self, *, abort: bool) -> None:
        """Close our end. With ``abort``, unfinished sends fail; otherwise they go on."""
        with LOCK:
            aborted = [send for send in self.sends if abort and send.is_under_way]
            for send in aborted:
                send.is_aborted = True
            if aborted or not self.is_released:
                kind = ControlKind.ABORTED if aborted else ControlKind.CLOSED
                self.connection.send_control(kind, self.number)
            if not self.is_released:
                self.is_released = True
                self.matched.clear()
                if self.end_reason is not None and self.end_reason[0] is EndpointClosed:
                    self.end_reason = None
            self.end(EndpointClosed, "the endpoint has been closed")
            self._retire_if_idle()

    def _retire_if_idle(self) -> None:
        if self.is_released and not self.sends:
            self.connection.channels.pop(self.number, None)

    def on_peer_closed(self, has_aborted: bool) -> None:
        """Fail our sends to an end that has closed; and if it aborted, its unfinished ones."""
        for send, is_forced in self.sends.items():
            send.is_aborted |= send.is_under_way and not is_forced
        if has_aborted and not self.is_released:
            for matched in self.matched.values():
                for message in matched:
                    message.is_aborted |= message.needs_sender and message.owner is not None
            for key in self.ep.queued_keys():
                if channel_of(key[0]) == self.number:
                    _rescue_message(self.ep, key, self, keep_losses=True)
        self.end(EndpointClosed, f"the other end, {self.peer_name}, has closed the connection")
