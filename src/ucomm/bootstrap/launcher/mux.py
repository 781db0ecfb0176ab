"""Multiplexes control messages and many byte streams over one pair of pipes, such as ssh's.

Each stream has credit-based flow control: its source is read only while the receiver has room. The
pipes therefore never stay full, so a slow reader of output delays no signal and no report of an
exit. Both ends send heartbeats, to notice a dead host.
"""

import json
import os
import select
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from ucomm._util.framing import ProtocolError, pack_frame, take_frame

INPUT = "input"  # the stream that ends in rank 0's standard input
PollEntry = tuple[int, int, Callable[[], None]]  # a descriptor, poll's events, what to do then

_MESSAGE, _DATA, _CREDIT, _HEARTBEAT = range(1, 5)
_WINDOW_BYTES = 256 << 10
_READ_BYTES = 1 << 16
_MAX_FRAME_BYTES = 32 << 20
_HEARTBEATS_PER_TIMEOUT = 10
_LONGEST_WAIT_SECONDS = 1.0


def output_streams(rank: int, ends: tuple[int, int]) -> dict[str, int]:
    """Map stream names to a rank's stdout and stderr descriptors. A shared pipe gets one name."""
    names = {end: f"{rank}/{number}" for number, end in enumerate(ends)}
    return {name: end for end, name in names.items()}


def poll_once(poll_entries: Iterable[PollEntry], failure_timeout: float) -> None:
    """Wait until a descriptor is ready or a heartbeat is due, and run the ready ones' actions."""
    poll = select.poll()
    actions = {}
    for descriptor, events, action in poll_entries:
        poll.register(descriptor, events)
        actions[descriptor] = action
    seconds = min(failure_timeout / _HEARTBEATS_PER_TIMEOUT, _LONGEST_WAIT_SECONDS)
    for descriptor, _ in poll.poll(seconds * 1000):
        actions[descriptor]()


class Multiplexer:
    """One end of a multiplexed connection. Received messages, which are lists, go to ``inbox``.

    It does nothing by itself: pass its `poll_entries` to `poll_once` in a loop.
    """

    def __init__(self, incoming: int, outgoing: int, failure_timeout: float) -> None:
        self.inbox: list[list[Any]] = []
        self.is_open = True
        self.failure_timeout = failure_timeout
        self.unsent = bytearray()  # what waits for the outgoing pipe
        self.unwritten: dict[str, bytearray] = {}  # what waits for each sink
        self._incoming, self._outgoing = incoming, outgoing
        self._received = bytearray()
        self._sources: dict[str, tuple[int, Callable[[], bool]]] = {}
        self._credit: dict[str, int] = {}
        self._sinks: dict[str, int] = {}
        self._ended: set[str] = set()
        self._last_received = self._last_heartbeat = time.monotonic()
        os.set_blocking(outgoing, False)

    def add_source(
        self, stream: str, source: int, may_read: Callable[[], bool] = lambda: True
    ) -> None:
        """Forward a descriptor's data as a stream, while ``may_read()``. It is not closed."""
        self._sources[stream] = source, may_read
        self._credit[stream] = _WINDOW_BYTES

    def add_sink(self, stream: str, sink: int) -> None:
        """Write a stream to a descriptor, and close that at the stream's end."""
        os.set_blocking(sink, False)
        self._sinks[stream] = sink

    def send(self, *message: object) -> None:
        """Queue a control message, whose items must be fit for JSON."""
        self.unsent += pack_frame(_MESSAGE, [json.dumps(message).encode()])

    def deliver(self, stream: str, data: bytes) -> None:
        """Queue data for a stream's sink. Empty data means the end of the stream."""
        if stream in self._sinks:
            self.unwritten.setdefault(stream, bytearray()).extend(data)
            if not data:
                self._ended.add(stream)

    def drain_sources(self) -> bool:
        """Queue what the sources hold now, as credit allows. Returns whether all are drained."""
        for stream in list(self._sources):
            os.set_blocking(self._sources[stream][0], False)
            while stream in self._sources and self._credit[stream] > 0:
                self._read_source(stream)
        return not self._sources

    def has_timed_out(self) -> bool:
        """Whether nothing, not even a heartbeat, has arrived within the failure timeout."""
        if time.monotonic() - self._last_received <= self.failure_timeout:
            return False
        waiting = select.poll()  # it may be this process that was held up
        waiting.register(self._incoming, select.POLLIN)
        return not waiting.poll(0)

    def poll_entries(self) -> Iterator[PollEntry]:
        """Yield the descriptors to wait for next, and queue a heartbeat if one is due."""
        for stream in list(self.unwritten):
            yield self._sinks[stream], select.POLLOUT, partial(self._write_sink, stream)
        if not self.is_open:
            return
        now = time.monotonic()
        if now - self._last_heartbeat >= self.failure_timeout / _HEARTBEATS_PER_TIMEOUT:
            self._last_heartbeat = now
            self.unsent += pack_frame(_HEARTBEAT)
        yield self._incoming, select.POLLIN, self._receive
        if self.unsent:
            yield self._outgoing, select.POLLOUT, self._transmit
        for stream, (source, may_read) in self._sources.items():
            if self._credit[stream] > 0 and may_read():
                yield source, select.POLLIN, partial(self._read_source, stream)

    def feed(self, data: bytes) -> None:
        """Handle bytes received from the other end. A protocol error closes the connection."""
        self._last_received = time.monotonic()
        self._received += data
        try:
            while frame := take_frame(self._received, _MAX_FRAME_BYTES):
                self._handle(*frame)
        except (ProtocolError, LookupError, ValueError):
            self.is_open = False

    def _handle(self, code: int, fields: list[bytes]) -> None:
        if code == _MESSAGE:
            self.inbox.append(json.loads(fields[0]))
        elif code == _DATA:
            self.deliver(fields[0].decode(), fields[1])
        elif code == _CREDIT:
            self._credit[fields[0].decode()] += int(fields[1])

    def _receive(self) -> None:
        if data := _read(self._incoming, _READ_BYTES):
            self.feed(data)
        else:
            self.is_open = False

    def _transmit(self) -> None:
        try:
            del self.unsent[: os.write(self._outgoing, self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()  # but go on reading, since its last messages may still come

    def _read_source(self, stream: str) -> None:
        source, may_read = self._sources[stream]
        if may_read():
            data = _read(source, min(self._credit[stream], _READ_BYTES))
            self._credit[stream] -= len(data)
            self.unsent += pack_frame(_DATA, [stream.encode(), data])
            if not data:
                del self._sources[stream]

    def _write_sink(self, stream: str) -> None:
        """Write what a sink accepts, and return that much credit to the stream's source."""
        pending = self.unwritten[stream]
        try:
            count = os.write(self._sinks[stream], pending)
        except BlockingIOError:
            return
        except OSError:  # its reader has gone, so the source gets no more credit
            self._ended.add(stream)
            pending.clear()
        else:
            del pending[:count]
            self.unsent += pack_frame(_CREDIT, [stream.encode(), b"%d" % count])
        if not pending:
            del self.unwritten[stream]
            if stream in self._ended:
                os.close(self._sinks.pop(stream))


def _read(descriptor: int, count: int) -> bytes:
    try:
        return os.read(descriptor, count)
    except OSError:
        return b""
