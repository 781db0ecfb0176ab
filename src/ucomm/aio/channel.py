"""One connection: a range of contexts on the link between two processes."""

import enum
import hashlib
import operator
from asyncio import AbstractEventLoop
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ucomm.aio.exceptions import EndpointClosed, UCXError
from ucomm.aio.probed_message import host_bytes, look
from ucomm.aio.recv_queue import LOCK, Key, RecvQueue, Waiter
from ucomm.aio.transport import Pipe, Send
from ucomm.core.buffers.buffer import Buffer
from ucomm.core.worker.asyncio_progress import when_finished

if TYPE_CHECKING:
    from ucomm.aio.peer_connection import PeerConnection

NUMBER_BITS = 56
KIND_BITS = 4


class Kind(enum.IntEnum):
    """Messages of different kinds never match. A context is a channel's number and a kind."""

    PLAIN = 1
    TAGGED = 3
    ACTIVE = 5
    STREAM = 7
    MULTI = 9
    TAGGED_MULTI = 11
    FRAME = 13
    CONTROL = 15


def context_of(number: int, kind: Kind) -> int:
    """Channel 0 is the process's own, for forced tags."""
    return number << KIND_BITS | kind


def tag_number(tag: Any) -> int:
    """The same in every process, unlike ``hash``. Tags that are no small integer get 62 bits."""
    if type(tag) is int and 0 <= tag < 1 << 63:
        return tag
    plain = _plain_tag(tag)
    if isinstance(plain, int) and 0 <= plain < 1 << 63:
        return plain
    digest = hashlib.blake2b(ascii(plain).encode(), digest_size=8).digest()
    return -2 - (int.from_bytes(digest) >> 2)


def _plain_tag(tag: Any) -> object:
    if isinstance(tag, tuple):
        return tuple(map(_plain_tag, tag))
    if isinstance(tag, enum.Enum) or type(tag).__name__ in ("Tag", "UCXXTag"):
        return _plain_tag(tag.value)
    if isinstance(tag, str | bytes):
        return str.__str__(tag) if isinstance(tag, str) else bytes(tag)
    if isinstance(tag, float):
        return int(tag) if tag.is_integer() else float(tag)
    try:
        return None if tag is None else int(operator.index(tag))
    except TypeError:
        raise TypeError(
            f"a tag is a number, a string, bytes or a tuple of those, not {tag!r}"
        ) from None


def _rescue_message(pipe: Pipe, key: Key, queue: RecvQueue, *, keep_losses: bool) -> None:
    """Take the next message from a sender that will not help any more."""
    if (arrival := look(pipe, *key)) is None:
        return
    if arrival.needs_sender:
        arrival.drop()
    else:
        arrival.start(host_bytes(arrival.nbytes), False)
    if keep_losses or not arrival.needs_sender:
        queue.add_matched(key, arrival)


class Channel(RecvQueue):
    """It has an ``end_reason`` once nothing more will come, and ``is_released`` once we have closed it.

    In between, what has arrived can still be received.
    """

    def __init__(self, connection: "PeerConnection", number: int, peer_name: str) -> None:
        super().__init__([connection.pipe])
        self.connection = connection
        self.pipe = connection.pipe
        self.number = number
        self.peer_name = peer_name
        self.transport = ""
        self.socket_addresses: tuple[
            tuple[str, int], ...
        ] = ()  # of the handshake's socket: ours, theirs
        self.plain = context_of(number, Kind.PLAIN)
        self.end_reason: tuple[type[UCXError], str] | None = None
        self.is_released = False
        self.must_deliver = False  # `Endpoint.close` has promised that, for the sends under way
        self.waiters: set[Waiter] = set()
        self.sends: dict[Send, bool] = {}  # those under way, and whether their tags are forced
        self._on_end: tuple[AbstractEventLoop | None, Callable[[], object]] | None = None

    def error(self, call: str) -> UCXError:
        assert self.end_reason is not None
        return self.end_reason[0](f"{call}: {self.end_reason[1]}")

    def end(self, kind: type[UCXError], reason: str) -> None:
        """Only the first reason counts."""
        if self.end_reason is None:
            self.end_reason = kind, reason
        for waiter in self.waiters:
            waiter.notify()
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            self.connection.app.call_soon(*on_end)

    def call_at_end(self, loop: AbstractEventLoop | None, callback: Callable[[], object]) -> None:
        with LOCK:
            self._on_end = loop, callback
            if self.end_reason is not None:
                self.end(*self.end_reason)

    # Sending

    def post(self, call: str, messages: Sequence[tuple[int, int, Buffer]]) -> list[Send]:
        """Start the sends. Returns those that have not succeeded at once."""
        with LOCK:
            if self.end_reason is not None:
                raise self.error(call)
            self.connection.is_flushed = False
            unfinished = []
            for context, tag, payload in messages:
                send = self.pipe.send(context, tag, payload)
                if not send.has_succeeded:
                    unfinished.append(send)
                    if when_finished(send, partial(self._forget_send, send)):
                        self.sends[send] = context >> KIND_BITS == 0
            return unfinished

    def _forget_send(self, send: Send) -> None:
        with LOCK:
            self.sends.pop(send, None)
            self._retire_if_idle()

    async def _wait_for(self, sends: Sequence[Send]) -> None:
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

    async def wait_for_sends(self) -> None:
        """Those that are under way now."""
        await self._wait_for(list(self.sends))

    async def flush(self) -> None:
        await self.finish("flush", list(self.sends))
        if not await self.connection.wait_delivered():
            raise self._send_error("flush")

    async def finish(self, call: str, sends: Sequence[Send]) -> None:
        if sends:
            sends[0].hurry()
        await self._wait_for(sends)
        for send in sends:
            if not send.has_succeeded:
                self.connection.process_events()
                raise send.fault(call) or self._send_error(call)

    def _send_error(self, call: str) -> UCXError:
        with LOCK:
            if self.end_reason is None:
                self.connection.fail()
            return self.error(call)

    # Ending

    def release(self, *, abort: bool) -> None:
        """Close our end. With ``abort``, unfinished sends fail; else they go on."""
        with LOCK:
            aborted = [send for send in self.sends if abort and send.is_under_way]
            for send in aborted:
                send.refused = True
            if aborted or not self.is_released:
                self.connection.send_closed(self.number, bool(aborted))
            if not self.is_released:
                self.is_released = True
                self.matched.clear()
                if self.end_reason is not None and self.end_reason[0] is EndpointClosed:
                    self.end_reason = None
            self.end(EndpointClosed, "the endpoint has been closed")
            self._retire_if_idle()

    def _retire_if_idle(self) -> None:
        if self.is_released and not self.sends:
            with suppress(KeyError):
                del self.connection.channels[self.number]

    def on_peer_closed(self, has_aborted: bool) -> None:
        """The other end will take no more. It may have given up sends of its own."""
        for send, is_forced in self.sends.items():
            send.refused |= send.is_under_way and not is_forced
        if has_aborted and not self.is_released:
            for matched in self.matched.values():
                for arrival in matched:
                    arrival.refused |= arrival.needs_sender and arrival.owner is not None
            for key in self.pipe.queued_keys():
                if key[0] >> KIND_BITS == self.number:
                    _rescue_message(self.pipe, key, self, keep_losses=True)
        self.end(EndpointClosed, f"the other end, {self.peer_name}, has closed the connection")
