"""Writes the ``--trace`` file as batches arrive, in the Trace Event Format (JSON array form)."""

import errno
import fcntl
import itertools
import json
import os
import stat
from contextlib import suppress

from ucomm.errors import ConfigError
from ucomm.profiling.report.records import ABSENT, Batch, TraceEvent, unpack_records

_END = b"\n]\n"
_FIRST_TRACK = 1 << 21  # above all the processes' numbers, since viewers have one space for both


def open_trace(path: str) -> tuple[int, str]:
    """Open and lock the trace file, and return its descriptor and path.

    If a running job has locked that file, this process's pid is added to the name.
    """
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC, 0o666)
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            if not _lock(descriptor):
                os.close(descriptor)
                stem, extension = os.path.splitext(path)
                return open_trace(f"{stem}.{os.getpid()}{extension}")
            if not _is_replaceable(path):
                os.close(descriptor)
                raise OSError(errno.EEXIST, "that file holds something other than a trace")
            os.ftruncate(descriptor, 0)
    except OSError as error:
        raise ConfigError(f"cannot write the trace to {path!r}: {error.strerror}") from None
    return descriptor, path


def _is_replaceable(path: str) -> bool:
    """Whether a file is empty or an earlier trace.

    If the value of ``--trace`` was left out, the path is that of the user's program.
    """
    with open(path, "rb") as file:
        return file.read(3) in (b"", b"[]", b"[\n{", b"[\n\n")


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some file systems have no locks
        return error.errno != errno.EWOULDBLOCK
    return True


class Timeline:
    """The writer of a trace file.

    A regular file is valid JSON after every batch, so it stays usable if the writer is killed.
    """

    def __init__(self, descriptor: int) -> None:
        self.events = 0
        self.problem = ""
        self._descriptor = descriptor
        self._is_regular_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._length = 0
        self._tracks: dict[tuple[int, int], int] = {}  # by rank and thread
        self._track_ends: dict[int, int] = {}  # of the last event on each track
        self._named: set[int] = set()
        self._serials = itertools.count()

    def add(self, batch: Batch, offset: int) -> None:
        lines = self._metadata(batch)
        self._write(lines + self._format_events(batch, "events", offset))

    def end_rank(self, batch: Batch, offset: int) -> None:
        """Write a rank's unfinished calls, and a marker at the time of its last batch."""
        lines = self._format_events(batch, "unfinished", offset)
        text = "left" if batch["last"] else "last heard from"
        if batch["dropped"]:
            text += f"; {batch['dropped']} events beyond the limit are left out"
        time = _microseconds(batch["moment"] + offset)
        process = f'"pid":{batch["rank"] + 1}'
        self._write([*lines, f'{{"ph":"i","s":"p",{process},"ts":{time},"name":"{text}"}}'])

    def close(self) -> None:
        if not self._length:
            self._write([""])
        if not self._is_regular_file:
            with suppress(OSError):
                os.write(self._descriptor, _END)
        os.close(self._descriptor)

    def _metadata(self, batch: Batch) -> list[str]:
        """The events that name a batch's process and threads, the first time that each is seen."""
        rank, args = batch["rank"], []
        if rank not in self._named:
            self._named.add(rank)
            title = f"rank {rank} on {batch['host']}"
            args.append((0, "process_name", {"name": _well_formed(title)}))
            args.append((0, "process_sort_index", {"sort_index": rank}))
        for thread, name in enumerate(batch["threads"]):
            if (rank, thread) not in self._tracks:
                track = self._tracks[rank, thread] = _FIRST_TRACK + len(self._tracks)
                args.append((track, "thread_name", {"name": _well_formed(name)}))
        return [
            json.dumps({"ph": "M", "pid": rank + 1, "tid": track, "name": name, "args": arg})
            for track, name, arg in args
        ]

    def _format_events(self, batch: Batch, part: str, offset: int) -> list[str]:
        """The trace's lines for a batch's "events" or "unfinished" calls."""
        rank, lines = batch["rank"], []
        names = [f'"pid":{rank + 1},"name":{json.dumps(row[0])}' for row in batch["rows"]]
        algorithms = [row[1] and f',"algorithm":{json.dumps(row[1])}' for row in batch["rows"]]
        texts = [json.dumps(_well_formed(text)) for text in batch["texts"]]
        for event in unpack_records(TraceEvent, batch[part]):
            args = (
                f'"bytes":{max(event.nbytes, 0)}{algorithms[event.row]}{_format_args(event, texts)}'
            )
            start, end = event.start + offset, event.end + offset
            if part == "unfinished":
                args, end = f'{args},"unfinished":true', batch["moment"] + offset
            if event.thread == ABSENT:
                span = f'{names[event.row]},"cat":"request","id2":{{"local":{next(self._serials)}}}'
                lines.append(f'{{"ph":"b",{span},"ts":{_microseconds(start)},"args":{{{args}}}}}')
                lines.append(f'{{"ph":"e",{span},"ts":{_microseconds(end)}}}')
            else:
                track = self._tracks[rank, event.thread]
                # The offset may have changed since the track's last event.
                start = max(start, self._track_ends.get(track, start))
                end = self._track_ends[track] = max(start, end)
                lines.append(
                    f'{{"ph":"X",{names[event.row]},"tid":{track},"ts":{_microseconds(start)},'
                    f'"dur":{_microseconds(end - start)},"args":{{{args}}}}}'
                )
            self.events += 1
        return lines

    def _write(self, lines: list[str]) -> None:
        """Append events. In a regular file, add a closing bracket for the next to overwrite."""
        if self.problem or not lines:
            return
        text = ((",\n" if self._length else "[\n") + ",\n".join(lines)).encode()
        rest = memoryview(text + _END * self._is_regular_file)
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
            self._length += len(text)
            if self._is_regular_file:
                os.lseek(self._descriptor, self._length, os.SEEK_SET)
        except OSError as error:
            self.problem = error.strerror or str(error)
            with suppress(OSError):  # go back to the last whole batch
                os.ftruncate(self._descriptor, self._length)
                os.pwrite(self._descriptor, _END if self._length else b"[]", self._length)


def _format_args(event: TraceEvent, texts: list[str]) -> str:
    args = ""
    if event.context != ABSENT:
        args += f',"comm":"{event.context:x}"' if event.context else ',"comm":"world"'
    if event.ordinal != ABSENT:
        args += f',"collective":{event.ordinal}'
    if event.peer != ABSENT:
        args += f',"peer":{event.peer}'
    if event.tag != ABSENT:
        args += f',"tag":{event.tag if event.tag >= 0 else texts[-2 - event.tag]}'
    if event.error != ABSENT:
        args += f',"error":{texts[event.error]}'
    return args


def _microseconds(nanoseconds: int) -> str:
    return f"{nanoseconds / 1000:.3f}"


def _well_formed(text: str) -> str:
    """A lone surrogate would make strict parsers refuse the whole file."""
    return text.encode(errors="backslashreplace").decode()
