"""``ucomm.spawn``: runs a function on every rank of a new job, from any Python program.

The call and the results pass through temporary files. ``spawn_main`` is what the ranks run.
"""

import codecs
import locale
import marshal
import operator
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any, Literal, TypeVar

from ucomm._util.format import name_ranks
from ucomm._util.interpreter import helper_command
from ucomm._util.timeouts import deadline_after
from ucomm.bootstrap.launcher.gpu_binding import choose as choose_gpus
from ucomm.bootstrap.launcher.root_cause import describe_status
from ucomm.bootstrap.launcher.supervisor import Exit
from ucomm.comm.spawn_main import Failure, dump, rank_command
from ucomm.errors import Error, RankFailedError, TimeoutError

Result = TypeVar("Result")


class RemoteTraceback(Exception):
    """Shows, as an exception's cause, where it was raised in a rank."""


def spawn(
    fn: Callable[..., Result],
    n: int,
    args: Sequence[Any] = (),
    *,
    gpus: Literal["all"] | Sequence[int] | None = None,
    timeout: float | None = None,
) -> list[Result]:
    """Call ``fn(comm, *args)`` on ``n`` fresh interpreters, and return the results by rank.

    ``fn`` may be a closure or come from a notebook; no ``__main__`` guard is needed. What the
    ranks print goes to ``sys.stdout`` and ``sys.stderr``. If a rank raises, the job ends and the
    exception is raised here with the rank's traceback as its cause. A rank that dies gives
    RankFailedError, and a job that runs longer than ``timeout`` seconds gives TimeoutError.
    With ``gpus``, which is "all" or a list of device numbers, ranks get those GPUs in turn, each
    as its device 0.
    """
    size = _checked_size(fn, n, args)
    deadline = deadline_after(timeout)
    devices = [] if gpus is None else choose_gpus(_checked_gpus(gpus), timeout)
    with ExitStack() as files:
        call, report, *results = (
            files.enter_context(tempfile.TemporaryFile()) for _ in range(size + 2)
        )
        dump((fn, tuple(args)), call, "the function or its arguments")
        call.flush()
        command = helper_command(
            "ucomm.bootstrap.launcher.job",
            *map(str, (os.getpid(), report.fileno(), size)),
            ",".join(devices),
            *rank_command(call.fileno(), [file.fileno() for file in results]),
        )
        status, in_time = _run(command, [call, report, *results], deadline)
        report.seek(0)
        reported = report.read()
        no_report = f"its launcher {describe_status(status)}"
        exits, message = marshal.loads(reported) if reported else ([], no_report)
        if failure := _first_failure(exits, results):
            raise failure
        if status != 0 and not in_time:
            late = sorted(set(range(size)) - {rank for rank, _, _ in exits})
            raise TimeoutError(f"ucomm.spawn: {name_ranks(late)} did not finish in {timeout} s")
        if status != 0:
            raise Error(f"ucomm.spawn: {message}")
        return [_load_result(rank, file) for rank, file in enumerate(results)]


def _checked_size(fn: object, n: int, args: object) -> int:
    if not callable(fn):
        raise TypeError(f"ucomm.spawn needs a function to call, not {type(fn).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, not {type(args).__name__}")
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be an integer number of ranks, not {n!r}")
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    return operator.index(n)


def _checked_gpus(gpus: object) -> list[int] | None:
    """Check ``gpus``, and return the device numbers; None for all."""
    expected = f'gpus must be "all" or a list of device numbers such as [0, 2], not {gpus!r}'
    if isinstance(gpus, str):
        if gpus != "all":
            raise ValueError(expected)
        return None
    if not isinstance(gpus, list | tuple | range) or any(
        isinstance(item, bool) or not hasattr(item, "__index__") for item in gpus
    ):
        raise TypeError(expected)
    if not gpus or min(gpus) < 0:
        raise ValueError(expected)
    return [operator.index(item) for item in gpus]


def _run(command: list[str], files: list[IO[bytes]], deadline: float | None) -> tuple[int, bool]:
    """Run the launcher; return its status, and whether it ended before the deadline."""
    with (
        selectors.PollSelector() as pipes,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[file.fileno() for file in files],
            start_new_session=True,  # Ctrl-C is ours to pass on, once
        ) as launcher,
    ):
        try:
            decoder = codecs.getincrementaldecoder(locale.getpreferredencoding(False))
            for name in ("stdout", "stderr"):
                pipe = getattr(launcher, name)
                pipes.register(pipe, selectors.EVENT_READ, (name, decoder("replace")))
            try:
                in_time = _copy_output(pipes, deadline)
            except KeyboardInterrupt:
                launcher.send_signal(signal.SIGINT)
                _copy_output(pipes, None)
                raise
            if not in_time:
                launcher.terminate()
                _copy_output(pipes, None)
        except BaseException:
            launcher.kill()  # the supervisor then kills the ranks, and is last to close the pipes
            for key in list(pipes.get_map().values()):
                while os.read(key.fd, 1 << 16):
                    pass
            launcher.wait()
            raise
    return launcher.returncode, in_time


def _copy_output(pipes: selectors.BaseSelector, deadline: float | None) -> bool:
    """Copy to sys.stdout and sys.stderr until the pipes close; False if the deadline came first."""
    while pipes.get_map():
        seconds = None if deadline is None else min(deadline - time.monotonic(), 3600)
        if seconds is not None and seconds <= 0:
            return False
        for key, _ in pipes.select(seconds):
            name, decoder = key.data
            data = os.read(key.fd, 1 << 16)
            if not data:
                pipes.unregister(key.fileobj)
            text = decoder.decode(data, final=not data)
            if text and (stream := getattr(sys, name)) is not None:
                encoding = getattr(stream, "encoding", None) or "utf-8"
                stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
                stream.flush()
    return True


def _first_failure(exits: list[Exit], results: Sequence[IO[bytes]]) -> BaseException | None:
    """Return the exception of the rank that failed first, not counting those it caused.

    This leaves each file positioned at its result.
    """
    ended = {rank: (status, moment) for rank, status, moment in exits}
    first_failed_exit = min((moment for _, status, moment in exits if status != 0), default=0.0)
    failures: list[tuple[bool, float, int, Failure | int]] = []
    for rank, file in enumerate(results):
        file.seek(0)
        try:
            record = pickle.load(file)
        except (EOFError, pickle.UnpicklingError):
            record = False
        if isinstance(record, Failure):
            # A rank that the launcher had to end counts only if it had raised before that.
            if rank in ended or record.time < first_failed_exit:
                failures.append((record.is_secondary, record.time, rank, record))
        elif rank in ended and (record is False or ended[rank][0] != 0):
            status, moment = ended[rank]
            failures.append((False, moment, rank, status))
    if not failures:
        return None
    *_, rank, cause = min(failures)
    if isinstance(cause, Failure):
        return _exception_of(rank, cause)
    early = " before the function returned" if cause == 0 else ""
    return RankFailedError(f"ucomm.spawn: rank {rank} {describe_status(cause)}{early}", [rank])


def _exception_of(rank: int, failure: Failure) -> BaseException:
    """Rebuild a rank's exception, with its traceback as the cause."""
    error: BaseException = Error(
        f"ucomm.spawn: rank {rank} raised an exception that cannot be pickled: {failure.summary}"
    )
    if failure.pickled is not None:
        with suppress(Exception):
            error = pickle.loads(failure.pickled)
    if isinstance(error, SystemExit | KeyboardInterrupt):  # these would end the caller
        error = RankFailedError(f"ucomm.spawn: rank {rank} ended with {error!r}", [rank])
    error.__cause__ = RemoteTraceback(f"on rank {rank}:\n{failure.traceback.rstrip()}")
    return error


def _load_result(rank: int, file: IO[bytes]) -> Any:
    try:
        return pickle.load(file)
    except Exception as error:
        raise TypeError(f"ucomm.spawn cannot unpickle rank {rank}'s result: {error}") from error
