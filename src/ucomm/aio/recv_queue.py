"""Matches receives to messages, in order, so that cancelling a receive loses nothing.

Each receive takes a ticket for its key. The first ticket takes the next message from the engine,
and gives it a buffer. The message leaves the queue only in the step in which a receive returns it.
So if a receive is cancelled, the next one continues with the same message.
"""

import threading
from asyncio import CancelledError, Future, Task, current_task, get_running_loop, sleep
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Self

from ucomm.aio.exceptions import ConnectionLost, UCXError
from ucomm.aio.tags import Key
from ucomm.aio.transport import ProbedMessage, TransportRequest, UcxEndpoint, probe_message
from ucomm.core.buffers.buffer import Buffer
from ucomm.core.worker.asyncio_progress import RequestWatch, cancel_again, loop_progress, wake
from ucomm.errors import ClosedError

GetBuffer = Callable[[ProbedMessage], Buffer]

LOCK = threading.RLock()
"""Guards every queue, channel and connection, since any thread's loop may handle their events."""


class Waiter:
    """An event that one operation sleeps on, and that any thread may notify."""

    __slots__ = "_future", "_is_notified"

    def __init__(self) -> None:
        self._is_notified = False
        self._future: Future[None] | None = None

    def notify(self) -> None:
        self._is_notified = True
        if (future := self._future) is not None:
            wake(future)

    async def wait(self, requests: Sequence[TransportRequest] = ()) -> None:
        """Sleep until notified, or until one of these requests has finished."""
        loop = get_running_loop()
        future = self._future = loop.create_future()
        watches = []
        try:
            for request in requests:
                try:
                    progress = loop_progress(request.ep.worker, loop)
                except ClosedError:  # another thread is closing the connection
                    return await sleep(0)
                progress.keeps_running = True
                watches.append(RequestWatch(progress, request, future))
            if not self._is_notified:
                await future
                for request in requests:
                    request.ep.start_time_slice()
        finally:
            self._is_notified = False
            for watch in watches:
                watch.close()


class RecvTask(Task[Any]):
    """The task behind ``recv_future``, which keeps its message despite a late cancellation.

    Its awaiter may be cancelled after the task has finished, but before it resumes. It then gets
    the message, and is cancelled again at its next ``await``.
    """

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from super().__await__())
        except CancelledError:
            awaiter = current_task()
            if awaiter is None or not self.done() or self.cancelled() or self.exception():
                raise
            self.get_loop().call_soon(cancel_again, awaiter)
            return self.result()


class RecvQueue:
    """The waiting receives, and the matched messages from some peers, by key.

    ``tickets`` has the receives, oldest first. ``matched`` has the messages that have left the
    engine's queue, but that no receive has returned yet.
    """

    def __init__(self, eps: list[UcxEndpoint]) -> None:
        self.eps = eps
        self.matched: dict[Key, deque[ProbedMessage]] = {}
        self.tickets: dict[Key, deque[RecvTicket]] = {}

    def notify(self) -> None:
        for waiting in self.tickets.values():
            waiting[0].notify()

    def probe_message(self, key: Key) -> ProbedMessage | None:
        """Return the next message in the engine. Peers take turns, to be fair."""
        for index, ep in enumerate(self.eps):
            if (message := probe_message(ep, *key)) is not None:
                self.eps.append(self.eps.pop(index))
                return message
        return None

    def peek(self, key: Key) -> ProbedMessage | None:
        return self.matched[key][0] if key in self.matched else self.probe_message(key)

    def add_matched(self, key: Key, message: ProbedMessage) -> None:
        self.matched.setdefault(key, deque()).append(message)

    def pop_matched(self, key: Key) -> None:
        """Forget the first matched message."""
        with LOCK:
            if matched := self.matched.get(key):
                matched.popleft()
                if not matched:
                    del self.matched[key]


class EndpointQueue(RecvQueue):
    """The receive queue of one endpoint, which can end.

    ``end_reason`` is set once nothing more will arrive, and ``is_released`` once we have closed the
    endpoint ourselves. Between the two, what has arrived can still be received.
    """

    def __init__(self, ep: UcxEndpoint) -> None:
        super().__init__([ep])
        self.end_reason: tuple[type[UCXError], str] | None = None
        self.is_released = False
        self.waiters: set[Waiter] = set()  # notified when the endpoint ends

    def error(self, call: str) -> UCXError:
        assert self.end_reason is not None
        return self.end_reason[0](f"{call}: {self.end_reason[1]}")


class RecvTicket(Waiter):
    """One receive's place in the queue for a key, held until its ``with`` block ends.

    If ``channel`` ends, the receive stops waiting for a message, and raises.
    """

    __slots__ = "_began", "_has_waited", "call", "channel", "key", "queue"

    def __init__(
        self, call: str, queue: RecvQueue, key: Key, channel: EndpointQueue | None
    ) -> None:
        super().__init__()
        self.call = call
        self.queue = queue
        self.key = key
        self.channel = channel
        self._began = monotonic()
        self._has_waited = False
        with LOCK:
            queue.tickets.setdefault(key, deque()).append(self)
            if channel is not None:
                channel.waiters.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with LOCK:
            if self.channel is not None:
                self.channel.waiters.discard(self)
            waiting = self.queue.tickets.get(self.key)
            if waiting and self in waiting:
                waiting.remove(self)
                if waiting:
                    waiting[0].notify()
                else:
                    del self.queue.tickets[self.key]

    def try_match(
        self, key: Key, index: int, get_buffer: GetBuffer, is_user_buffer: bool = False
    ) -> ProbedMessage | None:
        """Return matched message number ``index``, or None if it has not arrived.

        A message that is new starts to be received into ``get_buffer(message)``.
        """
        with LOCK:
            matched = self.queue.matched.get(key, ())
            if index < len(matched):
                return matched[index]
            while (message := self.queue.probe_message(key)) is not None:
                if message.start(get_buffer(message), is_user_buffer):
                    message.owner = self
                    self.queue.add_matched(key, message)
                    return message
        return None

    async def match(
        self, index: int, get_buffer: GetBuffer, is_user_buffer: bool = False
    ) -> ProbedMessage:
        """Wait until this ticket is the first, and `try_match` has a message."""
        while True:
            with LOCK:
                self.require_open()
                is_first = self.queue.tickets[self.key][0] is self
                message = None
                if is_first and (self._has_waited or not self._is_overdue()):
                    if not self._has_waited and self.queue is self.channel:
                        self._spin_if_next(index)
                    message = self.try_match(self.key, index, get_buffer, is_user_buffer)
                    if message is not None:
                        if self._has_waited:
                            message.ep.record_wait(self._began)
                        return message
                    self._require_not_ended()
                eps = self.queue.eps if is_first else ()
                probes = [ep.probe(*self.key) for ep in eps if not ep.is_broken]
            try:
                if is_first and self._can_proceed(index):
                    await sleep(0)
                else:
                    await self.wait(probes)
            finally:
                for probe in probes:
                    probe.cancel_probe()
            self._has_waited = True

    def _spin_if_next(self, index: int) -> None:
        if index == len(self.queue.matched.get(self.key, ())):
            self.queue.eps[0].spin_for_message(*self.key)

    def _is_overdue(self) -> bool:
        """Return whether the loop must get to run before another message is taken."""
        return bool(self.queue.eps) and self.queue.eps[-1].is_overdue

    def _can_proceed(self, index: int) -> bool:
        """Return whether a message or the end is there, and we only yield to let the loop run."""
        return not self._has_waited and (
            index < len(self.queue.matched.get(self.key, ()))
            or (self.channel is not None and self.channel.end_reason is not None)
            or any(probe_message(ep, *self.key) for ep in list(self.queue.eps))
        )

    def require_open(self) -> None:
        if self.channel is not None and self.channel.is_released:
            raise self.channel.error(self.call)

    def _require_not_ended(self) -> None:
        if self.channel is not None and self.channel.end_reason is not None:
            raise self.channel.error(self.call)

    async def wait_complete(self, message: ProbedMessage) -> None:
        """Wait for all the data of a matched message. Raises if it is lost."""
        message.spin_while_moving()
        while message.is_under_way:
            self.require_open()
            await self.wait([message])
        self.require_open()
        if not message.has_succeeded:
            raise message.local_error(self.call) or ConnectionLost(
                f"{self.call}: a message of {message.nbytes} bytes is lost, because its sender has "
                "aborted or died before sending all of it"
            )

    async def receive_into(self, target: Buffer) -> int:
        """Receive one message into the user's buffer, and return its size."""
        sizes = []

        def get_buffer(message: ProbedMessage) -> Buffer:
            sizes.append(message.nbytes)
            return target

        await self.receive(get_buffer, is_user_buffer=True)
        return sizes[-1]

    async def receive(self, get_buffer: GetBuffer, is_user_buffer: bool = False) -> Any:
        """Receive one message, and return the array that holds it.

        ``is_user_buffer`` says that ``get_buffer`` returns the user's own memory, which must not be
        written after this call has raised.
        """
        with self:
            message = await self.match(0, get_buffer, is_user_buffer)
            try:
                await self.wait_complete(message)
            except BaseException as error:
                if is_user_buffer and message.owner is self:
                    if not isinstance(error, GeneratorExit):
                        await self._wait_until_redirectable(message)
                    message.divert()
                if isinstance(error, Exception) and not message.is_under_way:
                    self.queue.pop_matched(self.key)
                raise
            result = self.result_of(message, get_buffer)
            self.queue.pop_matched(self.key)
            return result

    def result_of(self, message: ProbedMessage, get_buffer: GetBuffer) -> Any:
        """Return the message's array; a copy of it if a cancelled receive gave it its buffer."""
        return message.result() if message.owner is self else message.copy_to(get_buffer(message))

    async def _wait_until_redirectable(self, message: ProbedMessage) -> None:
        """Wait, despite cancellation, for as long as UCX may write to the user's buffer."""
        while not message.can_be_diverted:
            with suppress(CancelledError):
                await self.wait([message])
