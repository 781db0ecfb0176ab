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
from typing import TYPE_CHECKING, Any, Self

from ucomm.aio.exceptions import ConnectionLost
from ucomm.aio.probed_message import Arrival, look
from ucomm.aio.transport import Passage, Pipe
from ucomm.core.buffers.buffer import Buffer
from ucomm.core.worker.asyncio_progress import cancel_again, pump_of, wake
from ucomm.errors import ClosedError

if TYPE_CHECKING:
    from ucomm.aio.channel import Channel

Key = tuple[int, int]  # a context and a tag
Room = Callable[[Arrival], Buffer]

LOCK = threading.RLock()
"""Guards every mailbox, channel and link, since any thread's loop may hear their news."""


class Bell:
    """What one operation sleeps on. It rings for any change that the operation must look at."""

    __slots__ = "_future", "_has_rung"

    def __init__(self) -> None:
        self._has_rung = False
        self._future: Future[None] | None = None

    def ring(self) -> None:
        self._has_rung = True
        if (future := self._future) is not None:
            wake(future)

    async def pause(self, passages: Sequence[Passage] = ()) -> None:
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
            if not self._has_rung:
                await future
                for passage in passages:
                    passage.pipe.note_turn()
        finally:
            self._has_rung = False
            for pump, passage in watched:
                pump.forget(passage, future)


class Receipt(Task[Any]):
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


class Mailbox:
    """The messages of some pipes. ``held`` has those that have left the engine's queue."""

    def __init__(self, pipes: list[Pipe]) -> None:
        self.pipes = pipes
        self.held: dict[Key, deque[Arrival]] = {}
        self.lines: dict[Key, deque[Turn]] = {}

    def ring(self) -> None:
        for line in self.lines.values():
            line[0].ring()

    def look(self, key: Key) -> Arrival | None:
        """The next message in the engine. A pipe that has had one goes last, to be fair."""
        for index, pipe in enumerate(self.pipes):
            if (arrival := look(pipe, *key)) is not None:
                self.pipes.append(self.pipes.pop(index))
                return arrival
        return None

    def peek(self, key: Key) -> Arrival | None:
        return self.held[key][0] if key in self.held else self.look(key)

    def hold(self, key: Key, arrival: Arrival) -> None:
        self.held.setdefault(key, deque()).append(arrival)

    def let_go(self, key: Key) -> None:
        """Forget the first message that is held."""
        with LOCK:
            if held := self.held.get(key):
                held.popleft()
                if not held:
                    del self.held[key]


class Turn(Bell):
    """One receive's place in the line for a key, which it keeps until its block ends.

    The end of ``channel`` ends the wait for a message.
    """

    __slots__ = "_began", "_has_paused", "call", "channel", "key", "mailbox"

    def __init__(self, call: str, mailbox: Mailbox, key: Key, channel: "Channel | None") -> None:
        super().__init__()
        self.call = call
        self.mailbox = mailbox
        self.key = key
        self.channel = channel
        self._began = monotonic()
        self._has_paused = False
        with LOCK:
            mailbox.lines.setdefault(key, deque()).append(self)
            if channel is not None:
                channel.bells.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with LOCK:
            if self.channel is not None:
                self.channel.bells.discard(self)
            line = self.mailbox.lines.get(self.key)
            if line and self in line:
                line.remove(self)
                if line:
                    line[0].ring()
                else:
                    del self.mailbox.lines[self.key]

    def has_begun(self, key: Key, index: int, room: Room, is_lent: bool = False) -> Arrival | None:
        """The message at that index, given ``room(message)`` unless it has a place already."""
        with LOCK:
            held = self.mailbox.held.get(key, ())
            if index < len(held):
                return held[index]
            while (arrival := self.mailbox.look(key)) is not None:
                if arrival.start(room(arrival), is_lent):
                    arrival.owner = self
                    self.mailbox.hold(key, arrival)
                    return arrival
        return None

    async def begin(self, index: int, room: Room, is_lent: bool = False) -> Arrival:
        """Wait for our turn, and for `has_begun`."""
        while True:
            with LOCK:
                self.require_open()
                is_first = self.mailbox.lines[self.key][0] is self
                arrival = None
                if is_first and (self._has_paused or not self._is_overdue()):
                    if not self._has_paused and self.mailbox is self.channel:
                        self._expect(index)
                    arrival = self.has_begun(self.key, index, room, is_lent)
                    if arrival is not None:
                        if self._has_paused:
                            arrival.pipe.note_pause(self._began)
                        return arrival
                    self._require_hope()
                pipes = self.mailbox.pipes if is_first else ()
                lookouts = [pipe.lookout(*self.key) for pipe in pipes if not pipe.is_broken]
            try:
                if is_first and self._is_waiting_already(index):
                    await sleep(0)
                else:
                    await self.pause(lookouts)
            finally:
                for lookout in lookouts:
                    lookout.recall()
            self._has_paused = True

    def _expect(self, index: int) -> None:
        if index == len(self.mailbox.held.get(self.key, ())):
            self.mailbox.pipes[0].expect(*self.key)

    def _is_overdue(self) -> bool:
        return bool(self.mailbox.pipes) and self.mailbox.pipes[-1].is_overdue

    def _is_waiting_already(self, index: int) -> bool:
        """Whether we were only kept from a message, or from the end, for the loop's sake."""
        return not self._has_paused and (
            index < len(self.mailbox.held.get(self.key, ()))
            or (self.channel is not None and self.channel.ending is not None)
            or any(look(pipe, *self.key) for pipe in list(self.mailbox.pipes))
        )

    def require_open(self) -> None:
        if self.channel is not None and self.channel.is_released:
            raise self.channel.error(self.call)

    def _require_hope(self) -> None:
        if self.channel is not None and self.channel.ending is not None:
            raise self.channel.error(self.call)

    async def land(self, arrival: Arrival) -> None:
        """Wait for all of a message that has begun. Raises if it is lost."""
        arrival.hurry()
        while arrival.is_under_way:
            self.require_open()
            await self.pause([arrival])
        self.require_open()
        if not arrival.has_succeeded:
            raise self.loss(arrival)

    def loss(self, arrival: Arrival) -> BaseException:
        if fault := arrival.fault(self.call):
            return fault
        return ConnectionLost(
            f"{self.call}: a message of {arrival.nbytes} bytes is lost, because its sender has "
            "aborted or died before sending all of it"
        )

    async def receive_into(self, target: Buffer) -> int:
        """An ordinary receive into the caller's buffer. Returns the size of the message."""
        sizes = []

        def room(arrival: Arrival) -> Buffer:
            sizes.append(arrival.nbytes)
            return target

        await self.receive(room, is_lent=True)
        return sizes[-1]

    async def receive(self, room: Room, is_lent: bool = False) -> Any:
        """The whole of an ordinary receive. With ``is_lent``, the room is the caller's buffer."""
        with self:
            arrival = await self.begin(0, room, is_lent)
            try:
                await self.land(arrival)
            except BaseException as error:
                if is_lent and arrival.owner is self:
                    if not isinstance(error, GeneratorExit):
                        await self._outlast(arrival)
                    arrival.divert()
                if isinstance(error, Exception) and not arrival.is_under_way:
                    self.mailbox.let_go(self.key)
                raise
            result = self.result_of(arrival, room)
            self.mailbox.let_go(self.key)
            return result

    def result_of(self, arrival: Arrival, room: Room) -> Any:
        return arrival.result() if arrival.owner is self else arrival.copy_to(room(arrival))

    async def _outlast(self, arrival: Arrival) -> None:
        """Where UCX has a buffer's address, the caller gets it back only after the transfer."""
        while not arrival.can_be_diverted:
            with suppress(CancelledError):
                await self.pause([arrival])
