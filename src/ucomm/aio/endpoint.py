"""``Endpoint``, the public API of one end of a connection."""

import asyncio
import itertools
from asyncio import Future, get_running_loop
from asyncio.events import _get_running_loop
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from ucomm.aio import multipart, ucx_info
from ucomm.aio.context import get_app_context
from ucomm.aio.exceptions import EndpointClosed, UCXError
from ucomm.aio.peer_connection import Channel
from ucomm.aio.recv_queue import LOCK, GetBuffer, RecvTask, RecvTicket
from ucomm.aio.tags import Key, Kind, channel_of, context_of, tag_number
from ucomm.aio.transport import ProbedMessage, progress_once, raw_output
from ucomm.core.buffers.buffer import Buffer

_uids = itertools.count(1)


class Flag(int):
    """A truth value that is callable too: UCX-Py has methods where UCXX has properties."""

    _ask: Callable[[], bool]

    def __new__(cls, ask: Callable[[], bool]) -> Self:
        flag = super().__new__(cls, ask())
        flag._ask = ask
        return flag

    def __call__(self) -> bool:
        return self._ask()

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, (bool(self),)

    def __repr__(self) -> str:
        return repr(bool(self))


class TagProbeResult:
    """The result of ``tag_probe``, which is true if a message is waiting.

    ``matched`` says the same. ``length`` is the message's size in bytes, and ``sender_tag`` the tag
    that was asked for. ``handle`` is None unless the probe has removed the message.
    """

    def __init__(self, message: ProbedMessage | None, tag: Any, is_removed: bool) -> None:
        self.matched = message is not None
        self.length = 0 if message is None else message.nbytes
        self.sender_tag = tag
        self.handle = message if is_removed else None

    def __bool__(self) -> bool:
        return self.matched


class Endpoint:
    """One end of a connection. Dropping it closes it.

    Messages are raw bytes; those of one tag keep their order. ``max_message_size`` bounds what a
    receive allocates. ``uid`` is a number that no other endpoint of this process has.
    """

    _ready_channel: Channel | None = None  # `_channel`, once no operation waits in `_connect`
    _channel: Channel | None = None
    _connector: Callable[[], Awaitable[Channel]] | None = None
    _failure: tuple[type[UCXError], str] | None = None  # why it never connected
    _connect_lock: asyncio.Lock | None = None
    _connect_waiters = 0
    _on_end: tuple[asyncio.AbstractEventLoop | None, Callable[[], object]] | None = None
    _forces_tags = False
    _receives = 0
    _last_receive: int | None = None
    max_message_size: int
    uid: int

    def __init__(self) -> None:
        raise TypeError("endpoints come from create_endpoint, get_endpoint and listeners")

    @classmethod
    def _create(cls, source: Channel | Callable[[], Awaitable[Channel]], limit: int) -> Self:
        endpoint = cls.__new__(cls)
        endpoint.uid = next(_uids)
        endpoint.max_message_size = limit
        if isinstance(source, Channel):
            endpoint._ready_channel = endpoint._channel = source
        else:
            endpoint._connector = source
        return endpoint

    def __del__(self) -> None:
        if self._channel is not None and not self._channel.is_released:
            self._channel.connection.poller.defer(partial(self._channel.release, abort=False))

    def __repr__(self) -> str:
        peer = "not connected" if self._channel is None else f"to {self._channel.peer_name}"
        return f"<ucomm.aio.Endpoint {self.uid}, {peer}{', closed' if self.closed else ''}>"

    def __reduce__(self) -> str:
        raise TypeError("an endpoint cannot be pickled or copied")

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._connect("connecting")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _connect(self, call: str) -> Channel:
        """Connect if need be, and return the channel. Callers resume in the order they came."""
        if self._ready_channel is None:
            if self._connect_lock is None or not self._connect_waiters:
                self._connect_lock = asyncio.Lock()
            self._connect_waiters += 1
            try:
                async with self._connect_lock:
                    await self._connect_once()
            finally:
                self._connect_waiters -= 1
                if not self._connect_waiters:
                    self._ready_channel = self._channel
        if self._channel is None:
            assert self._failure is not None
            raise self._failure[0](f"{call}: {self._failure[1]}")
        self._channel.connection.attach(get_running_loop())
        return self._channel

    async def _connect_once(self) -> None:
        if self._channel is None and self._failure is None and self._connector is not None:
            try:
                channel = await self._connector()
            except UCXError as error:
                self._fail(type(error), str(error))
                return
            if self._failure is not None:  # aborted meanwhile
                channel.release(abort=True)
                return
            self._channel = channel
            if self._on_end is not None:
                channel.call_at_end(*self._on_end)

    def _fail(self, kind: type[UCXError], reason: str) -> None:
        if self._failure is None:
            self._failure = kind, reason
            if self._on_end is not None:
                get_app_context().poller.call_soon(*self._on_end)

    def _ready(self) -> Channel | None:
        """Return the channel if it can be used at once, or None if `_connect` must run first."""
        channel = self._ready_channel
        return channel if channel and channel.connection.loop is get_running_loop() else None

    def _key(self, channel: Channel, tag: Any, force_tag: bool, is_multi: bool = False) -> Key:
        number = 0 if self._forces_tags or (force_tag and tag is not None) else channel.number
        if tag is not None:
            kind = Kind.TAGGED_MULTI if is_multi else Kind.TAGGED
            return context_of(number, kind), tag_number(tag)
        return self._untagged(channel, Kind.MULTI if is_multi else Kind.PLAIN)

    def _untagged(self, channel: Channel, kind: Kind) -> Key:
        if self._forces_tags:
            raise ValueError("an endpoint from a worker address carries only tagged messages")
        return context_of(channel.number, kind), 0

    def _ticket(self, call: str, channel: Channel, key: Key) -> RecvTicket:
        """Queue a receive: on the channel, or for a forced tag on the process's own queue."""
        is_own = channel_of(key[0]) == channel.number
        return RecvTicket(call, channel if is_own else channel.connection.forced, key, channel)

    def _count_receive(self, result: Any = None) -> Any:
        self._receives += 1
        if self._receives == self._last_receive and self._channel is not None:
            self._channel.release(abort=False)
        return result

    # Sending

    async def send(self, buffer: Any, tag: Any = None, force_tag: bool = False) -> None:
        """Send the bytes of a host or device buffer, and return once it may be reused.

        A forced tag belongs to the other process as a whole, and not to this endpoint.
        """
        channel = self._ready() or await self._connect("send")
        is_plain = tag is None and not self._forces_tags
        context, number = (channel.plain, 0) if is_plain else self._key(channel, tag, force_tag)
        if (send := channel.post("send", context, number, buffer)) is not None:
            await channel.finish("send", [send])

    async def send_obj(self, obj: Any, tag: Any = None) -> None:
        """Send a buffer for ``recv_obj``. Nothing is pickled."""
        await self.send(obj, tag)

    async def send_multi(
        self, buffers: Sequence[Any], tag: Any = None, force_tag: bool = False
    ) -> None:
        """Send a list of host and device buffers as one message, for ``recv_multi``."""
        channel = self._ready() or await self._connect("send_multi")
        messages = multipart.messages_for(buffers, self._key(channel, tag, force_tag, True))
        with LOCK:  # so that the endpoint cannot end between the frames and their header
            posted = [channel.post("send_multi", *message) for message in messages]
        if sends := [send for send in posted if send is not None]:
            await channel.finish("send_multi", sends)

    async def am_send(self, buffer: Any) -> None:
        """Send an active message, for ``am_recv``."""
        await self._send_as("am_send", Kind.ACTIVE, buffer)

    async def stream_send(self, buffer: Any) -> None:
        """Add bytes to the endpoint's stream."""
        await self._send_as("stream_send", Kind.STREAM, buffer)

    async def _send_as(self, call: str, kind: Kind, buffer: Any) -> None:
        channel = self._ready() or await self._connect(call)
        if (send := channel.post(call, *self._untagged(channel, kind), buffer)) is not None:
            await channel.finish(call, [send])

    # Receiving

    async def recv(self, buffer: Any, tag: Any = None, force_tag: bool = False) -> int:
        """Receive a message into the start of a buffer, and return its size in bytes.

        If the buffer is too small, UCXMsgTruncated is raised and the message stays.
        """
        channel = self._ready() or await self._connect("recv")
        is_plain = tag is None and not self._forces_tags
        key = (channel.plain, 0) if is_plain else self._key(channel, tag, force_tag)
        if (
            force_tag
            or self._forces_tags
            or channel.is_released
            or key in channel.tickets
            or key in channel.matched
            or (nbytes := channel.ep.receive_at_once(*key, buffer)) < 0
        ):
            target = raw_output(buffer)
            nbytes = await self._ticket("recv", channel, key).receive_into(target)
        self._count_receive()
        return nbytes

    def recv_future(self, tag: Any = None, force_tag: bool = False) -> Future[Any]:
        """Start a receive that allocates what arrives, and return its future.

        The result is a bytearray where bytes were sent, and else an array like the sender's.
        """
        call = "recv_future"
        get_buffer = multipart.with_size_limit(call, self.max_message_size, ProbedMessage.new_array)
        loop, channel, ticket = get_running_loop(), self._ready_channel, None
        if channel is not None:  # then it takes its place now, ahead of later receives
            channel.connection.attach(loop)
            ticket = self._ticket(call, channel, self._key(channel, tag, force_tag))
        task = RecvTask(self._receive_new(call, get_buffer, tag, force_tag, ticket), loop=loop)
        if ticket is not None:
            task.add_done_callback(ticket.__exit__)  # even if it never starts
        return task

    async def _receive_new(
        self,
        call: str,
        get_buffer: GetBuffer,
        tag: Any,
        force_tag: bool,
        ticket: RecvTicket | None = None,
    ) -> Any:
        if ticket is None:
            channel = self._ready() or await self._connect(call)
            ticket = self._ticket(call, channel, self._key(channel, tag, force_tag))
        return self._count_receive(await ticket.receive(get_buffer))

    async def recv_obj(self, tag: Any = None, allocator: Callable[[int], Any] = bytearray) -> Any:
        """Receive a message of any size into ``allocator(nbytes)``, and return that."""
        get_buffer = multipart.with_size_limit(
            "recv_obj", self.max_message_size, lambda message: raw_output(allocator(message.nbytes))
        )
        return await self._receive_new("recv_obj", get_buffer, tag, False)

    async def recv_multi(self, tag: Any = None, force_tag: bool = False) -> list[Any]:
        """Receive what ``send_multi`` sent, as arrays of bytes, each on the host or the device."""
        channel = self._ready() or await self._connect("recv_multi")
        ticket = self._ticket("recv_multi", channel, self._key(channel, tag, force_tag, True))
        received = await multipart.receive_frames(ticket, self.max_message_size)
        self._count_receive()
        return received

    async def am_recv(self) -> Any:
        """Receive an active message, as an array of bytes or what a registered allocator makes."""
        channel = self._ready() or await self._connect("am_recv")

        def allocate(message: ProbedMessage) -> Buffer:
            kind = "cuda" if message.is_from_device else "host"
            if (allocator := get_app_context().allocators.get(kind)) is None:
                return message.new_bytes()
            return raw_output(allocator(message.nbytes))

        get_buffer = multipart.with_size_limit("am_recv", self.max_message_size, allocate)
        ticket = self._ticket("am_recv", channel, self._untagged(channel, Kind.ACTIVE))
        return self._count_receive(await ticket.receive(get_buffer))

    async def stream_recv(self, buffer: Any) -> None:
        """Fill the whole buffer from the endpoint's stream, however its bytes were sent."""
        channel = self._ready() or await self._connect("stream_recv")
        target = raw_output(buffer)
        ticket = self._ticket("stream_recv", channel, self._untagged(channel, Kind.STREAM))
        await multipart.fill_from_stream(ticket, target, self.max_message_size)

    # Probing

    def tag_probe(
        self, tag: Any = None, force_tag: bool = False, remove: bool = False
    ) -> TagProbeResult:
        """Report, without waiting, whether a message is there that no receive is taking.

        With ``remove``, only ``recv_with_handle`` can receive it from then on.
        """
        if (channel := self._channel) is None:
            return TagProbeResult(None, tag, False)
        message = self._probe("tag_probe", channel, self._key(channel, tag, force_tag), remove)
        return TagProbeResult(message, tag, remove)

    def am_probe(self) -> bool:
        """Return, without waiting, whether an active message is there."""
        return (channel := self._channel) is not None and bool(
            self._probe("am_probe", channel, self._untagged(channel, Kind.ACTIVE), False)
        )

    def _has_frames(self) -> bool:
        channel = self._channel
        with LOCK:
            return bool(
                channel
                and not channel.is_released
                and channel.peek(self._untagged(channel, Kind.MULTI))
            )

    def _probe(self, call: str, channel: Channel, key: Key, remove: bool) -> ProbedMessage | None:
        progress_once(channel.ep.worker)
        with LOCK, self._ticket(call, channel, key) as ticket:
            if channel.is_released or len(ticket.queue.tickets[key]) > 1:
                return None
            if not remove:
                return ticket.queue.peek(key)
            message = ticket.try_match(
                key, 0, multipart.with_size_limit(call, self.max_message_size)
            )
            ticket.queue.pop_matched(key)
            return message

    async def recv_with_handle(self, buffer: Any, probe_result: TagProbeResult) -> None:
        """Receive the message that ``tag_probe(remove=True)`` has set aside."""
        message = getattr(probe_result, "handle", None)
        if message is None:
            raise ValueError("recv_with_handle needs an unused match of tag_probe(remove=True)")
        channel, target = await self._connect("recv_with_handle"), raw_output(buffer)
        with RecvTicket("recv_with_handle", channel, (0, id(message)), channel) as ticket:
            await ticket.wait_complete(message)
            message.copy_to(target)
        probe_result.handle = None
        self._count_receive()

    # Closing

    @property
    def closed(self) -> Flag:
        """Whether either side has closed it, or it has failed. It can be read or called.

        What had arrived before the other side closed can still be received.
        """
        return Flag(self._has_ended)

    def _has_ended(self) -> bool:
        return (self._failure if self._channel is None else self._channel.end_reason) is not None

    @property
    def alive(self) -> bool:
        """The opposite of ``closed``."""
        return not self._has_ended()

    @property
    def transport(self) -> str:
        """The UCX transport in use, such as "shm" or "tcp"; empty until it has connected."""
        return "" if self._channel is None else self._channel.transport

    def ucx_info(self) -> str:
        """Describe the connection, and the UCX worker that carries it."""
        with LOCK:
            if self._channel is None or self._channel.ep.is_disconnected:
                return repr(self)
            return f"{self!r} by {self.transport}\n{ucx_info.describe(self._channel.ep.worker)[1]}"

    def cuda_support(self) -> bool:
        """Return whether UCX moves device memory. If not, it is staged through the host."""
        return get_app_context().settings.info.moves_device_memory

    async def flush(self) -> None:
        """Wait until all that was sent so far is in the other process, or sure to get there."""
        channel = self._ready() or await self._connect("flush")
        if channel.is_released:
            raise channel.error("flush")
        await channel.flush()

    async def close(self, period: int = 10**10, max_attempts: int = 1) -> None:
        """Close the endpoint, and wait for the delivery of what was sent.

        Sends that wait for their receives get ``max_attempts`` times ``period`` nanoseconds, and
        then go on in the background. The process's exit waits for them.
        """
        try:
            await asyncio.sleep(0)  # for tasks that were started in order to send
            if self._connect_waiters:
                with suppress(UCXError):
                    await self._connect("close")
        finally:
            self._release(abort=False)
        if (channel := self._channel) is not None:
            channel.must_deliver = True
            channel.connection.attach(get_running_loop())
            with suppress(TimeoutError, UCXError):
                async with asyncio.timeout(period * max_attempts / 1e9):
                    await channel.flush()
            if channel.ep.has_backlog:
                await channel.connection.wait_delivered()

    def abort(self, period: int = 10**10, max_attempts: int = 1) -> None:
        """Close the endpoint at once, and fail its unfinished sends. The arguments are ignored."""
        self._release(abort=True)

    def _release(self, *, abort: bool) -> None:
        if self._channel is None:
            self._fail(EndpointClosed, "the endpoint has been closed")
        else:
            self._channel.release(abort=abort)

    def close_after_n_recv(self, n: int, count_from_ep_creation: bool = False) -> None:
        """Close the endpoint once ``n`` more receives have finished, or ``n`` in all."""
        last = n if count_from_ep_creation else self._receives + n
        if self._last_receive is not None:
            raise UCXError(f"the endpoint is set to close after receive {self._last_receive}")
        if last < self._receives:
            raise UCXError(f"cannot close after receive {last}, since {self._receives} are done")
        self._last_receive = last
        if last == self._receives:
            self._release(abort=False)

    def set_close_callback(
        self,
        callback_func: Callable[..., object],
        cb_args: Sequence[Any] | None = None,
        cb_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Have a function called once, in this loop, when the endpoint has ended in any way."""
        self._on_end = (
            _get_running_loop(),
            partial(callback_func, *cb_args or (), **cb_kwargs or {}),
        )
        if self._channel is not None:
            self._channel.call_at_end(*self._on_end)
            self._on_end = None
        elif self._failure is not None:
            get_app_context().poller.call_soon(*self._on_end)
