"""Receiving: turns among the receives of one key, and the messages that have begun to land.

A message leaves its mailbox only in the step in which a receive returns it. So a receive can be
cancelled at any pause, and the next one goes on from there.
"""

import threading
from asyncio import CancelledError, Future, Task, current_task, get_running_loop, sleep
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Self

from ucomm.aio.exceptions import ConnectionLost, UCXError
from ucomm.aio.probed_message import Arrival, look
from ucomm.aio.tags import Key
from ucomm.aio.transport import Passage, Pipe
from ucomm.core.buffers.buffer import Buffer
from ucomm.core.worker.asyncio_progress import cancel_again, pump_of, wake
from ucomm.errors import ClosedError

GetBuffer = Callable[[Arrival], Buffer]

LOCK = threading.RLock()
"""Guards every mailbox, channel and link, since any thread's loop may hear their news."""


class Waiter:
    """What one operation sleeps on. It rings for any change that the operation must look at."""

    __slots__ = "_future", "_is_notified"

    def __init__(self) -> None:
        self._is_notified = False
        self._future: Future[None] | None = None

    def notify(self) -> None:
        self._is_notified = True
        if (future := self._future) is not None:
            wake(future)

    async def wait(self, passages: Sequence[Passage] = ()) -> None:
        """Until it rings, or one of these has finished."""
        loop = get_running_loop()
        future = self._future = loop.create_future()
        watched = []
        try:
            for passage in passages:
                try:
                    pump = pump_of(passage.pipe.worker, loop)
                except ClosedError:  # another thread is ending the link
                    return await sleep(0)
                pump.resident = True
                pump.watch(passage, future)
                watched.append((pump, passage))
            if not self._is_notified:
                await future
                for passage in passages:
                    passage.pipe.note_turn()
        finally:
            self._is_notified = False
            for pump, passage in watched:
                pump.forget(passage, future)


class RecvTask(Task[Any]):
    """A receive that runs by itself.

    Its awaiter may be cancelled between its end and the awaiter's next step. Then the message is
    returned, and the cancelling waits until the awaiter next pauses.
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
    """The messages of some pipes. ``matched`` has those that have left the engine's queue."""

    def __init__(self, pipes: list[Pipe]) -> None:
        self.pipes = pipes
        self.matched: dict[Key, deque[Arrival]] = {}
        self.tickets: dict[Key, deque[RecvTicket]] = {}

    def notify(self) -> None:
        for waiting in self.tickets.values():
            waiting[0].notify()

    def look(self, key: Key) -> Arrival | None:
        """The next message in the engine. A pipe that has had one goes last, to be fair."""
        for index, pipe in enumerate(self.pipes):
            if (arrival := look(pipe, *key)) is not None:
                self.pipes.append(self.pipes.pop(index))
                return arrival
        return None

    def peek(self, key: Key) -> Arrival | None:
        return self.matched[key][0] if key in self.matched else self.look(key)

    def add_matched(self, key: Key, arrival: Arrival) -> None:
        self.matched.setdefault(key, deque()).append(arrival)

    def pop_matched(self, key: Key) -> None:
        """Forget the first message that is held."""
        with LOCK:
            if matched := self.matched.get(key):
                matched.popleft()
                if not matched:
                    del self.matched[key]


class EndpointQueue(RecvQueue):
    def __init__(self, pipe: Pipe) -> None:
        super().__init__([pipe])
        self.end_reason: tuple[type[UCXError], str] | None = None
        self.is_released = False
        self.waiters: set[Waiter] = set()  # notified when the endpoint ends

    def error(self, call: str) -> UCXError:
        assert self.end_reason is not None
        return self.end_reason[0](f"{call}: {self.end_reason[1]}")


class RecvTicket(Waiter):
    """One receive's place in the line for a key, which it keeps until its block ends.

    The end of ``channel`` ends the wait for a message.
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
    ) -> Arrival | None:
        """The message at that index, given ``get_buffer(message)`` unless it has a place already."""
        with LOCK:
            matched = self.queue.matched.get(key, ())
            if index < len(matched):
                return matched[index]
            while (arrival := self.queue.look(key)) is not None:
                if arrival.start(get_buffer(arrival), is_user_buffer):
                    arrival.owner = self
                    self.queue.add_matched(key, arrival)
                    return arrival
        return None

    async def match(
        self, index: int, get_buffer: GetBuffer, is_user_buffer: bool = False
    ) -> Arrival:
        """Wait for our turn, and for `try_match`."""
        while True:
            with LOCK:
                self.require_open()
                is_first = self.queue.tickets[self.key][0] is self
                arrival = None
                if is_first and (self._has_waited or not self._is_overdue()):
                    if not self._has_waited and self.queue is self.channel:
                        self._spin_if_next(index)
                    arrival = self.try_match(self.key, index, get_buffer, is_user_buffer)
                    if arrival is not None:
                        if self._has_waited:
                            arrival.pipe.note_pause(self._began)
                        return arrival
                    self._require_not_ended()
                pipes = self.queue.pipes if is_first else ()
                lookouts = [pipe.lookout(*self.key) for pipe in pipes if not pipe.is_broken]
            try:
                if is_first and self._can_proceed(index):
                    await sleep(0)
                else:
                    await self.wait(lookouts)
            finally:
                for lookout in lookouts:
                    lookout.recall()
            self._has_waited = True

    def _spin_if_next(self, index: int) -> None:
        if index == len(self.queue.matched.get(self.key, ())):
            self.queue.pipes[0].expect(*self.key)

    def _is_overdue(self) -> bool:
        return bool(self.queue.pipes) and self.queue.pipes[-1].is_overdue

    def _can_proceed(self, index: int) -> bool:
        """Whether we were only kept from a message, or from the end, for the loop's sake."""
        return not self._has_waited and (
            index < len(self.queue.matched.get(self.key, ()))
            or (self.channel is not None and self.channel.end_reason is not None)
            or any(look(pipe, *self.key) for pipe in list(self.queue.pipes))
        )

    def require_open(self) -> None:
        if self.channel is not None and self.channel.is_released:
            raise self.channel.error(self.call)

    def _require_not_ended(self) -> None:
        if self.channel is not None and self.channel.end_reason is not None:
            raise self.channel.error(self.call)

    async def wait_complete(self, arrival: Arrival) -> None:
        """Wait for all of a message that has begun. Raises if it is lost."""
        arrival.hurry()
        while arrival.is_under_way:
            self.require_open()
            await self.wait([arrival])
        self.require_open()
        if not arrival.has_succeeded:
            raise self.lost_error(arrival)

    def lost_error(self, arrival: Arrival) -> BaseException:
        if fault := arrival.fault(self.call):
            return fault
        return ConnectionLost(
            f"{self.call}: a message of {arrival.nbytes} bytes is lost, because its sender has "
            "aborted or died before sending all of it"
        )

    async def receive_into(self, target: Buffer) -> int:
        """An ordinary receive into the caller's buffer. Returns the size of the message."""
        sizes = []

        def get_buffer(arrival: Arrival) -> Buffer:
            sizes.append(arrival.nbytes)
            return target

        await self.receive(get_buffer, is_user_buffer=True)
        return sizes[-1]

    async def receive(self, get_buffer: GetBuffer, is_user_buffer: bool = False) -> Any:
        """The whole of an ordinary receive. With ``is_user_buffer``, the room is the caller's buffer."""
        with self:
            arrival = await self.match(0, get_buffer, is_user_buffer)
            try:
                await self.wait_complete(arrival)
            except BaseException as error:
                if is_user_buffer and arrival.owner is self:
                    if not isinstance(error, GeneratorExit):
                        await self._wait_until_redirectable(arrival)
                    arrival.divert()
                if isinstance(error, Exception) and not arrival.is_under_way:
                    self.queue.pop_matched(self.key)
                raise
            result = self.result_of(arrival, get_buffer)
            self.queue.pop_matched(self.key)
            return result

    def result_of(self, arrival: Arrival, get_buffer: GetBuffer) -> Any:
        return arrival.result() if arrival.owner is self else arrival.copy_to(get_buffer(arrival))

    async def _wait_until_redirectable(self, arrival: Arrival) -> None:
        """Where UCX has a buffer's address, the caller gets it back only after the transfer."""
        while not arrival.can_be_diverted:
            with suppress(CancelledError):
                await self.wait([arrival])
