"""Forwards the ranks' stdout and stderr without mixing their lines (Open MPI's IOF).

Complete lines pass at once. An unfinished line, such as a prompt or a progress bar, is shown after
a short wait, and then other ranks' lines queue until it ends. It is broken only if that takes long.
"""

import os
import select
import time
from collections.abc import Callable, Iterable

from ucomm.errors import ConfigError

TRACEBACK_HEADER = b"Traceback (most recent call last):\n"

_UNFINISHED_SECONDS = 0.1
_TRACEBACK_QUIET_SECONDS = 0.25
_HOLD_SECONDS = 2.0
_HOLD_BYTES = 16 << 20
_READ_BYTES = 1 << 16


class OutputStyle:
    """Where the ranks' output goes, and what its lines start with. ``stream`` is 1 or 2.

    This one leaves the streams where they are. With ``label``, each line starts with its rank.
    """

    merges = False  # whether the ranks' stderr goes to their stdout
    tells_streams_apart = False  # whether the two need their own pipes even to one destination
    copies = False  # whether what goes to a file is shown as well

    def __init__(self, *, label: bool = False) -> None:
        self._label = label

    def prefix(self, rank: int, size: int, stream: int) -> bytes:
        """What a line starts with, if it is written now."""
        return f"[{rank:{len(str(size - 1))}}] ".encode() if self._label else b""

    def path(self, rank: int, stream: int) -> str:
        """The file that a stream goes to; empty for the launcher's own stream."""
        return ""


class Sink:
    """The launcher's own stdout or stderr, or a file, which the ranks' streams share."""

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

    def __init__(
        self, rank: int, sink: Sink, prefix: Callable[[], bytes], *, carries_errors: bool
    ) -> None:
        self.rank = rank
        self.sink = sink
        self.carries_errors = carries_errors
        self.tail = b""  # the latest error output, from which a failure is explained
        self.ended = False
        self._prefix = prefix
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
        if prefix := self._prefix():
            data = data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
        if self.sink.writer is not self:
            self.sink.break_line()
            self.sink.line_began = self.sink.now()
            data = prefix + data
        self.sink.write(data)
        self.sink.writer = None if data.endswith(b"\n") else self


class OutputForwarder:
    """Owns the pipes from the ranks, and copies them to where their `OutputStyle` says.

    ``write_ends`` has each rank's stdout and stderr descriptors.
    """

    def __init__(self, ranks: Iterable[int], size: int, style: OutputStyle) -> None:
        self.stdout = Sink(1)
        self.stderr = self.stdout if os.path.sameopenfile(1, 2) else Sink(2)
        self.write_ends: list[tuple[int, int]] = []
        self._size, self._style = size, style
        self._files: dict[str, Sink] = {}
        self._streams: dict[int, list[RankStream]] = {}  # each pipe has one for each destination
        self._waiting: dict[RankStream, None] = {}  # those with something to write, in turn
        self._poll = select.poll()
        # With one destination a rank gets one pipe, which keeps its output and errors in order.
        shared = style.merges or (self.stderr is self.stdout and not style.tells_streams_apart)
        for rank in ranks:
            output = self._open_pipe(rank, 1, carries_errors=shared)
            errors = output if shared else self._open_pipe(rank, 2, carries_errors=True)
            self.write_ends.append((output, errors))

    @property
    def error(self) -> OSError | None:
        """Why output is being dropped, if it is."""
        sinks = self.stdout, self.stderr, *self._files.values()
        return next((sink.error for sink in sinks if sink.error), None)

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
        for source, streams in self._streams.items():
            while not streams[0].ended:
                self._read(source)
            os.close(source)
        while self._waiting:
            self._flush_due()

    def error_tails(self) -> dict[int, bytes]:
        """The end of each rank's error output."""
        return {each.rank: each.tail for each, *_ in self._streams.values() if each.carries_errors}

    def _open_pipe(self, rank: int, stream: int, *, carries_errors: bool) -> int:
        def prefix() -> bytes:
            return self._style.prefix(rank, self._size, stream)

        sinks = [self._open_file(path)] if (path := self._style.path(rank, stream)) else []
        if not sinks or self._style.copies:
            sinks.append(self.stdout if stream == 1 else self.stderr)
        source, write_end = os.pipe()
        os.set_blocking(source, False)
        self._streams[source] = [
            RankStream(rank, sink, prefix, carries_errors=carries_errors) for sink in sinks
        ]
        self._poll.register(source, select.POLLIN)
        return write_end

    def _open_file(self, path: str) -> Sink:
        path = os.path.abspath(path)
        if path not in self._files:
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
                self._files[path] = Sink(os.open(path, flags, 0o666))
            except OSError as error:
                raise ConfigError(f"cannot write output to {path!r}: {error.strerror}") from None
        return self._files[path]

    def _read(self, source: int) -> None:
        try:
            data = os.read(source, _READ_BYTES)
        except BlockingIOError:  # only in finish(), if a process outside the job holds the pipe
            data = b""
        if not data:
            self._poll.unregister(source)
        for stream in self._streams[source]:
            stream.feed(data)
            self._waiting[stream] = None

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
