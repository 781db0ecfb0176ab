"""Forwards the ranks' stdout and stderr without mixing their lines (Open MPI's IOF).

Complete lines pass at once. An unfinished line, such as a prompt or a progress bar, is shown after
a short wait, and then other ranks' lines queue until it ends. It is broken only if that takes long.
"""

import os
import select
import time
from collections.abc import Iterable

TRACEBACK_HEADER = b"Traceback (most recent call last):\n"

_UNFINISHED_SECONDS = 0.1
_TRACEBACK_QUIET_SECONDS = 0.25
_HOLD_SECONDS = 2.0
_HOLD_BYTES = 16 << 20
_READ_BYTES = 1 << 16


class Sink:
    """The launcher's own stdout or stderr, which the ranks' streams share."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.error: OSError | None = None
        self.writer: RankStream | None = None  # whose unfinished line was written last
        self.line_began = 0.0
        self._blocked_seconds = 0.0

    def now(self) -> float:
        """The time on a clock that stops while `write` is blocked.

        A slow reader is no fault of a rank, so it must not make that rank's line time out.
        """
        return time.monotonic() - self._blocked_seconds

    def write(self, data: bytes) -> None:
        """Write everything. After an error, output is dropped."""
        began = time.monotonic()
        rest = memoryview(data)
        while rest and self.error is None:
            try:
                rest = rest[os.write(self.descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self.descriptor], [])
            except OSError as error:
                self.error = error
        self._blocked_seconds += time.monotonic() - began

    def break_line(self) -> None:
        """End the unfinished line, if there is one."""
        if self.writer is not None:
            self.write(b"\n")
            self.writer = None


def print_error(message: str) -> None:
    """Write one of the launcher's own messages to stderr, which may be closed or nonblocking."""
    Sink(2).write(f"{message}\n".encode(errors="replace"))


class RankStream:
    """Buffers one rank's stdout or stderr, and decides when to write it to the sink."""

    def __init__(self, rank: int, sink: Sink, label: bytes, *, carries_errors: bool) -> None:
        self.rank = rank
        self.sink = sink
        self.carries_errors = carries_errors
        self.tail = b""  # the latest error output, from which a failure is explained
        self.ended = False
        self._label = label
        self._pending = bytearray()
        self._complete_bytes = 0  # how much of _pending is complete lines
        self._in_traceback = False
        self._waiting_since = self._last_received = 0.0

    def feed(self, data: bytes) -> None:
        """Add data that was read from the pipe. Empty data means that the pipe has closed."""
        self.ended = not data
        self._last_received = self.sink.now()
        if not self._pending:
            self._waiting_since = self._last_received
        searched = max(len(self._pending) - len(TRACEBACK_HEADER), 0)
        self._pending += data
        self._complete_bytes = self._pending.rfind(b"\n", searched) + 1 or self._complete_bytes
        if self.carries_errors:
            self.tail = (self.tail + data)[-_READ_BYTES:]
            self._in_traceback |= self._pending.find(TRACEBACK_HEADER, searched) >= 0

    def is_empty(self) -> bool:
        """Whether everything that was read has been written."""
        return not self._pending

    def due(self) -> float | None:
        """When to call `flush`, on the sink's clock; None if that depends on more input."""
        if len(self._pending) > _HOLD_BYTES:
            return 0.0
        writer = self.sink.writer
        if self.ended:
            due = 0.0
        elif self._in_traceback:  # Python writes one in many pieces
            due = self._last_received + _TRACEBACK_QUIET_SECONDS
            due = min(due, self._waiting_since + _HOLD_SECONDS)
        elif self._complete_bytes or writer is self:
            due = 0.0
        else:
            due = self._waiting_since + _UNFINISHED_SECONDS
        if writer is None or writer is self or writer.ended:
            return due
        if self._complete_bytes or self.ended or self.rank == 0:  # rank 0 may be asking for input
            return max(due, self.sink.line_began + _HOLD_SECONDS)
        return None

    def flush(self) -> None:
        """Write the complete lines, or else the unfinished one."""
        count = self._complete_bytes or len(self._pending)
        data = bytes(self._pending[:count])
        del self._pending[:count]
        self._complete_bytes, self._in_traceback = 0, False
        self._waiting_since = self.sink.now()
        if self._label:
            data = data[:-1].replace(b"\n", b"\n" + self._label) + data[-1:]
        if self.sink.writer is not self:
            self.sink.break_line()
            self.sink.line_began = self.sink.now()
            data = self._label + data
        self.sink.write(data)
        self.sink.writer = None if data.endswith(b"\n") else self


class OutputForwarder:
    """Owns the pipes from the ranks, and copies them to this process's stdout and stderr.

    ``write_ends`` has each rank's stdout and stderr descriptors.
    """

    def __init__(self, ranks: Iterable[int], size: int, *, label: bool) -> None:
        self.stdout = Sink(1)
        # With one destination a rank gets one pipe, which keeps its output and errors in order.
        self.stderr = self.stdout if os.path.sameopenfile(1, 2) else Sink(2)
        self.write_ends: list[tuple[int, int]] = []
        self._streams: dict[int, RankStream] = {}
        self._waiting: dict[RankStream, None] = {}  # those with something to write, in turn
        self._poll = select.poll()
        for rank in ranks:
            prefix = f"[{rank:{len(str(size - 1))}}] ".encode() if label else b""
            output = self._open_pipe(rank, self.stdout, prefix)
            shared = self.stderr is self.stdout
            errors = output if shared else self._open_pipe(rank, self.stderr, prefix)
            self.write_ends.append((output, errors))

    @property
    def error(self) -> OSError | None:
        """Why output is being dropped, if it is."""
        return self.stdout.error or self.stderr.error

    def close_write_ends(self) -> None:
        for descriptor in {end for ends in self.write_ends for end in ends}:
            os.close(descriptor)

    def copy_until(self, descriptor: int, *, or_error: bool) -> None:
        """Copy output until ``descriptor`` is readable or, if asked, output cannot be written."""
        self._poll.register(descriptor, select.POLLIN)
        ready: list[int] = []
        while descriptor not in ready:
            seconds = self._flush_due()
            if or_error and self.error:
                return
            ready = [fd for fd, _ in self._poll.poll(None if seconds is None else seconds * 1000)]
            for source in ready:
                if source != descriptor:
                    self._read(source)
        self._poll.unregister(descriptor)

    def finish(self) -> None:
        """Copy what is left in the pipes, without waiting for more."""
        for source, stream in self._streams.items():
            while not stream.ended:
                self._read(source)
            os.close(source)
        while self._waiting:
            self._flush_due()

    def error_tails(self) -> dict[int, bytes]:
        """The end of each rank's error output."""
        return {each.rank: each.tail for each in self._streams.values() if each.carries_errors}

    def _open_pipe(self, rank: int, sink: Sink, label: bytes) -> int:
        source, write_end = os.pipe()
        os.set_blocking(source, False)
        self._streams[source] = RankStream(rank, sink, label, carries_errors=sink is self.stderr)
        self._poll.register(source, select.POLLIN)
        return write_end

    def _read(self, source: int) -> None:
        try:
            data = os.read(source, _READ_BYTES)
        except BlockingIOError:  # only in finish(), if a process outside the job holds the pipe
            data = b""
        if not data:
            self._poll.unregister(source)
        self._streams[source].feed(data)
        self._waiting[self._streams[source]] = None

    def _flush_due(self) -> float | None:
        """Write all that is due; return the seconds until more will be."""
        while True:
            waits = []
            wrote = False
            # An unfinished line that is on show goes first: its end frees the others.
            for stream in sorted(self._waiting, key=lambda s: s.sink.writer is not s):
                if stream.is_empty():
                    del self._waiting[stream]
                elif (due := stream.due()) is None:
                    continue
                elif (wait := due - stream.sink.now()) > 0:
                    waits.append(wait)
                else:
                    stream.flush()
                    wrote = True
            if not wrote:
                return min(waits, default=None)
