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
from ucomm.aio.channel import KIND_BITS, Channel, Kind, context_of, salvage
from ucomm.aio.exceptions import ConnectionLost, EndpointClosed, UCXUnreachable
from ucomm.aio.probed_message import host_bytes, look
from ucomm.aio.recv_queue import LOCK, Bell
from ucomm.aio.transport import Pipe, advance
from ucomm.bootstrap.store.address import keep_alive
from ucomm.core.transport.admission import ucx_address
from ucomm.core.worker.asyncio_progress import pump_of, when_finished

if TYPE_CHECKING:
    from ucomm.aio.context import Hub

_CONTROL = context_of(0, Kind.CONTROL), 0
_WORD = struct.Struct("<BQ")  # travels as the label of an empty message
_NOTHING = host_bytes(0)
_SETTLING_ROUNDS = 100


class Word(enum.IntEnum):
    """What links tell each other. Words keep their place among the data."""

    CLOSED = 1  # a channel
    ABANDONED = 2  # the same, with sends unfinished
    NOTED = 3  # the answer to either: nothing more comes on that channel
    PING = 4
    PONG = 5


class Link:
    """``stamp`` tells it from any earlier link between the same two processes."""

    def __init__(self, hub: "Hub", name: bytes, pipe: Pipe, shares_host: bool) -> None:
        self.hub = hub
        self.name = name
        self.pipe = pipe
        self.shares_host = shares_host
        self.stamp = os.urandom(8)
        self.other_side: tuple[bytes, int, bytes] | None = None  # its stamp, slot and address
        self.channels: dict[int, Channel] = {}
        self.lifelines: dict[socket.socket, bool] = {}  # and whether we accepted it
        self.handshakes = 0
        self.is_flushed = True
        self.loop: AbstractEventLoop | None = None
        self._pings: deque[Bell] = deque()
        self._pings_sent = self.pings_answered = 0

    def attend(self, loop: AbstractEventLoop) -> None:
        """Have this loop, the running one, drive the link from now on."""
        with LOCK:
            if not self.pipe.severed:
                self.hub.attend(loop)
                pump_of(self.pipe.worker, loop).resident = True
            self.loop = loop

    def connect(self, stamp: bytes, slot: int, address: bytes) -> None:
        """Raises UCXUnreachable if UCX cannot."""
        if self.other_side is not None:
            return
        if not address_check.is_sound(ucx_address(address), ucx_address(self.pipe.worker.address)):
            raise UCXUnreachable("the other side's UCX address is malformed")
        self.other_side = stamp, slot, address
        if not self.pipe.connect(self.pipe.worker.learn_key(address), slot):
            self.fail()
            raise UCXUnreachable(
                "UCX has no transport to the other side; see UCX_TLS and UCX_NET_DEVICES"
            )
        self._listen()

    # Words

    def _tell(self, word: Word, number: int) -> None:
        if self.other_side is not None:
            self.pipe.send(*_CONTROL, _NOTHING, _WORD.pack(word, number))

    def tell_closed(self, number: int, has_abandoned: bool) -> None:
        self._tell(Word.ABANDONED if has_abandoned else Word.CLOSED, number)

    def ping(self, bell: Bell) -> int:
        """When so many pings are answered, all that was sent so far is in the other process."""
        with LOCK:
            self.is_flushed = True
            self._pings.append(bell)
            self._pings_sent += 1
            self._tell(Word.PING, 0)
            return self._pings_sent

    async def confirm(self) -> bool:
        """Wait until what was sent no longer depends on this process. False if the link fails."""
        bell = Bell()
        count = self.ping(bell) if self.needs_ping else 0
        while self.pings_answered < count and not self.pipe.severed:
            await bell.pause()
        return self.pings_answered >= count

    @property
    def needs_ping(self) -> bool:
        """What is in shared memory outlives its sender. What is in a socket may not."""
        if self.pipe.severed or self.pipe.transport == "shm":
            return self.pipe.has_backlog
        return not self.is_flushed or bool(self._pings)

    def owes(self, pings: int) -> bool:
        """Whether the end of this process could lose what was sent before so many pings."""
        is_to_itself = self.name.startswith(self.hub.identity)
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

    def _listen(self) -> None:
        with LOCK:
            while not self.pipe.severed:
                self.heed_news()
                if not self.pipe.severed and when_finished(
                    self.pipe.lookout(*_CONTROL), self._listen
                ):
                    return

    def heed_news(self) -> None:
        with LOCK:
            self._heed_words()
            if self.pipe.is_broken:
                self.fail()

    def _heed_words(self) -> None:
        while (arrival := look(self.pipe, *_CONTROL)) is not None:
            arrival.drop()
            word, number = _WORD.unpack(arrival.label.ljust(_WORD.size)[: _WORD.size])
            if word in (Word.CLOSED, Word.ABANDONED):
                if channel := self.channels.get(number):
                    channel.hear_closing(word == Word.ABANDONED)
                self._tell(Word.NOTED, number)
            elif word == Word.NOTED and number:
                self._drop_messages(number)
            elif word == Word.PING:
                self._tell(Word.PONG, 0)
            elif word == Word.PONG and self._pings:
                self.pings_answered += 1
                self._pings.popleft().ring()

    def _drop_messages(self, number: int) -> None:
        """Only now, since a sender takes a dropped message for a delivered one."""
        for key in self.pipe.queued_keys():
            if key[0] >> KIND_BITS == number and (arrival := look(self.pipe, *key)):
                arrival.drop()

    # Lifelines

    def adopt(self, connection: socket.socket, *, accepted: bool) -> None:
        keep_alive(connection, self.hub.settings.failure_seconds)
        self.lifelines[connection] = accepted
        self.hub.watch(connection, partial(self._check, connection))

    def _check(self, connection: socket.socket) -> None:
        try:
            if connection.recv(4096):
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        self.hub.discard(connection)
        self.lifelines.pop(connection, None)
        self.end_if_loose()

    def end_if_loose(self) -> None:
        if not (self.lifelines or self.handshakes):
            self.fail()

    def disown(self) -> None:
        """In a forked child, which must not touch the parent's queues."""
        self.pipe.disown()
        self.loop = None
        for channel in self.channels.values():
            channel.ending = EndpointClosed, "the endpoint belongs to the parent of this process"
            channel.is_released = True

    def fail(self) -> None:
        """End every channel, and free the pipe. Whole messages stay to be received."""
        if self.pipe.severed:
            return
        self.pipe.sever()
        self._heed_words()
        for key in self.pipe.queued_keys():
            number = key[0] >> KIND_BITS
            if number == 0:
                salvage(self.pipe, key, self.hub.forced, keep_losses=False)
            elif (channel := self.channels.get(number)) and not channel.is_released:
                salvage(self.pipe, key, channel, keep_losses=True)
        for _ in range(_SETTLING_ROUNDS):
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
            self._pings.popleft().ring()
        for connection in self.lifelines:
            self.hub.discard(connection)
        self.lifelines.clear()
        self.loop = None
        self.hub.retire(self)
