"""What two processes share, however many endpoints join them: a pipe and a lifeline.

A link lasts as long as both processes do, so that connecting again costs UCX nothing. Its lifeline
is an idle socket, left over from a handshake, that hangs up when the other process is gone.
"""

import enum
import os
import socket
import struct
from asyncio import AbstractEventLoop
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from ucomm.aio import address_check
from ucomm.aio.channel import KIND_BITS, Channel, Kind, _rescue_message, context_of
from ucomm.aio.exceptions import ConnectionLost, EndpointClosed, UCXUnreachable
from ucomm.aio.probed_message import host_bytes, look
from ucomm.aio.recv_queue import LOCK, Waiter
from ucomm.aio.transport import Pipe, advance
from ucomm.bootstrap.store.address import keep_alive
from ucomm.core.transport.admission import ucx_address
from ucomm.core.worker.asyncio_progress import pump_of, when_finished

if TYPE_CHECKING:
    from ucomm.aio.context import ApplicationContext

_CONTROL_KEY = context_of(0, Kind.CONTROL), 0
_CONTROL_MESSAGE = struct.Struct("<BQ")  # travels as the label of an empty message
_NOTHING = host_bytes(0)
_DRAIN_ROUNDS = 100


class ControlKind(enum.IntEnum):
    """What links tell each other. Words keep their place among the data."""

    CLOSED = 1  # a channel
    ABORTED = 2  # the same, with sends unfinished
    CLOSE_ACK = 3  # the answer to either: nothing more comes on that channel
    PING = 4
    PONG = 5


class PeerConnection:
    """``instance_id`` tells it from any earlier link between the same two processes."""

    def __init__(
        self, app: "ApplicationContext", name: bytes, pipe: Pipe, shares_host: bool
    ) -> None:
        self.app = app
        self.name = name
        self.pipe = pipe
        self.shares_host = shares_host
        self.instance_id = os.urandom(8)
        self.remote: tuple[bytes, int, bytes] | None = None  # its stamp, slot and address
        self.channels: dict[int, Channel] = {}
        self.liveness_sockets: dict[socket.socket, bool] = {}  # and whether we accepted it
        self.handshakes = 0
        self.is_flushed = True
        self.loop: AbstractEventLoop | None = None
        self._pings: deque[Waiter] = deque()
        self._pings_sent = self.pings_answered = 0

    def attach(self, loop: AbstractEventLoop) -> None:
        """Have this loop, the running one, drive the link from now on."""
        with LOCK:
            if not self.pipe.severed:
                self.app.attach(loop)
                pump_of(self.pipe.worker, loop).resident = True
            self.loop = loop

    def connect(self, instance_id: bytes, slot: int, address: bytes) -> None:
        """Raises UCXUnreachable if UCX cannot."""
        if self.remote is not None:
            return
        if not address_check.is_valid(ucx_address(address), ucx_address(self.pipe.worker.address)):
            raise UCXUnreachable("the other side's UCX address is malformed")
        self.remote = instance_id, slot, address
        if not self.pipe.connect(self.pipe.worker.learn_key(address), slot):
            self.fail()
            raise UCXUnreachable(
                "UCX has no transport to the other side; see UCX_TLS and UCX_NET_DEVICES"
            )
        self._watch_control()

    # Words

    def _send_control(self, kind: ControlKind, number: int) -> None:
        if self.remote is not None:
            self.pipe.send(*_CONTROL_KEY, _NOTHING, _CONTROL_MESSAGE.pack(kind, number))

    def send_closed(self, number: int, has_aborted: bool) -> None:
        self._send_control(ControlKind.ABORTED if has_aborted else ControlKind.CLOSED, number)

    def ping(self, waiter: Waiter) -> int:
        """When so many pings are answered, all that was sent so far is in the other process."""
        with LOCK:
            self.is_flushed = True
            self._pings.append(waiter)
            self._pings_sent += 1
            self._send_control(ControlKind.PING, 0)
            return self._pings_sent

    async def wait_delivered(self) -> bool:
        """Wait until what was sent no longer depends on this process. False if the link fails."""
        waiter = Waiter()
        count = self.ping(waiter) if self.needs_ping else 0
        while self.pings_answered < count and not self.pipe.severed:
            await waiter.wait()
        return self.pings_answered >= count

    @property
    def needs_ping(self) -> bool:
        """What is in shared memory outlives its sender. What is in a socket may not."""
        if self.pipe.severed or self.pipe.transport == "shm":
            return self.pipe.has_backlog
        return not self.is_flushed or bool(self._pings)

    def has_undelivered(self, pings: int) -> bool:
        """Whether the end of this process could lose what was sent before so many pings."""
        is_to_itself = self.name.startswith(self.app.identity)
        with LOCK:
            return not (self.pipe.severed or is_to_itself) and (
                (self.needs_ping and self.pings_answered < pings)
                or any(
                    send.is_under_way
                    for channel in self.channels.values()
                    if channel.must_deliver
                    for send in channel.sends
                )
            )

    def _watch_control(self) -> None:
        with LOCK:
            while not self.pipe.severed:
                self.process_events()
                if not self.pipe.severed and when_finished(
                    self.pipe.lookout(*_CONTROL_KEY), self._watch_control
                ):
                    return

    def process_events(self) -> None:
        with LOCK:
            self._receive_control()
            if self.pipe.is_broken:
                self.fail()

    def _receive_control(self) -> None:
        while (arrival := look(self.pipe, *_CONTROL_KEY)) is not None:
            arrival.drop()
            kind, number = _CONTROL_MESSAGE.unpack(
                arrival.label.ljust(_CONTROL_MESSAGE.size)[: _CONTROL_MESSAGE.size]
            )
            if kind in (ControlKind.CLOSED, ControlKind.ABORTED):
                if channel := self.channels.get(number):
                    channel.on_peer_closed(kind == ControlKind.ABORTED)
                self._send_control(ControlKind.CLOSE_ACK, number)
            elif kind == ControlKind.CLOSE_ACK and number:
                self._drop_messages(number)
            elif kind == ControlKind.PING:
                self._send_control(ControlKind.PONG, 0)
            elif kind == ControlKind.PONG and self._pings:
                self.pings_answered += 1
                self._pings.popleft().notify()

    def _drop_messages(self, number: int) -> None:
        """Only now, since a sender takes a dropped message for a delivered one."""
        for key in self.pipe.queued_keys():
            if key[0] >> KIND_BITS == number and (arrival := look(self.pipe, *key)):
                arrival.drop()

    # Lifelines

    def add_liveness_socket(self, sock: socket.socket, *, accepted: bool) -> None:
        keep_alive(sock, self.app.settings.failure_seconds)
        self.liveness_sockets[sock] = accepted
        self.app.watch(sock, partial(self._on_socket_readable, sock))

    def _on_socket_readable(self, sock: socket.socket) -> None:
        try:
            if sock.recv(4096):
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        self.app.discard(sock)
        self.liveness_sockets.pop(sock, None)
        self.fail_if_unmonitored()

    def fail_if_unmonitored(self) -> None:
        if not (self.liveness_sockets or self.handshakes):
            self.fail()

    def disown(self) -> None:
        """In a forked child, which must not touch the parent's queues."""
        self.pipe.disown()
        self.loop = None
        for channel in self.channels.values():
            channel.end_reason = (
                EndpointClosed,
                "the endpoint belongs to the parent of this process",
            )
            channel.is_released = True

    def fail(self) -> None:
        """End every channel, and free the pipe. Whole messages stay to be received."""
        if self.pipe.severed:
            return
        self.pipe.sever()
        self._receive_control()
        for key in self.pipe.queued_keys():
            number = key[0] >> KIND_BITS
            if number == 0:
                _rescue_message(self.pipe, key, self.app.forced, keep_losses=False)
            elif (channel := self.channels.get(number)) and not channel.is_released:
                _rescue_message(self.pipe, key, channel, keep_losses=True)
        for _ in range(_DRAIN_ROUNDS):
            if not advance(self.pipe.worker):
                break
        self.pipe.empty()
        for channel in list(self.channels.values()):
            channel.end(
                ConnectionLost,
                f"the process at {channel.peer_name} has ended, or the connection to it is lost",
            )
        self.channels.clear()
        while self._pings:
            self._pings.popleft().notify()
        for sock in self.liveness_sockets:
            self.app.discard(sock)
        self.liveness_sockets.clear()
        self.loop = None
        self.app.retire(self)
