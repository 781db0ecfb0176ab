"""What a rank started by `ucomm.spawn` runs.

It reads the pickled call from one inherited file and writes to another, its own, first a pickled
`Failure` or None, and after None the pickled result.
"""

import mmap
import os
import pickle
import signal
import sys
import time
import traceback
from contextlib import suppress
from typing import IO, Any, NamedTuple

import cloudpickle

from ucomm._util import env_vars
from ucomm.errors import is_secondary

_LINGER_SECONDS = 1


class Failure(NamedTuple):
    """An exception that ended a rank."""

    is_secondary: bool  # caused by another rank's failure
    time: float
    summary: str
    traceback: str
    pickled: bytes | None


def rank_command(call_file: int, result_files: list[int]) -> list[str]:
    """The command that runs `main` with this process's module path."""
    program = (
        "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
        f"from {__name__} import main; main({call_file}, {result_files})"
    )
    return [sys.executable, "-u", "-c", program, *(p for p in sys.path if isinstance(p, str))]


def main(call_file: int, result_files: list[int]) -> None:
    """Join the job, make the call and record its outcome."""
    own_file = result_files[int(os.environ[env_vars.RANK])]
    for descriptor in set(result_files) - {own_file}:
        os.close(descriptor)
    os.set_inheritable(own_file, False)
    pid = os.getpid()
    try:
        result = _call(call_file)
        if os.getpid() == pid:  # the function may have forked
            _write_result(own_file, result)
    except BaseException as error:
        if os.getpid() != pid:
            raise
        with _open_emptied(own_file) as file:
            pickle.dump(_describe(error), file)
        if finalize := sys.modules.get("ucomm.runtime.finalize"):  # else UCX could not be loaded
            finalize.mark_failing()
        # A thread that never ends would keep this process, and so the whole job, alive.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_LINGER_SECONDS)
        sys.exit(1)


def _call(call_file: int) -> Any:
    """Join the job, load the function and its arguments, and call it."""
    from ucomm.comm.join import world

    comm = world()  # first, so that no rank waits to join for one that is slow to import
    with mmap.mmap(call_file, 0, access=mmap.ACCESS_READ) as pickled:
        os.close(call_file)
        try:
            fn, args = pickle.loads(pickled)
        except Exception as error:
            error.add_note("ucomm.spawn could not unpickle the function or its arguments")
            raise
    return fn(comm, *args)


def _open_emptied(descriptor: int) -> IO[bytes]:
    os.ftruncate(descriptor, 0)
    os.lseek(descriptor, 0, os.SEEK_SET)
    return open(descriptor, "wb", closefd=False)


def _write_result(descriptor: int, result: object) -> None:
    with _open_emptied(descriptor) as file:
        pickle.dump(None, file)
        dump(result, file, "the function's result")


def dump(value: object, file: IO[bytes], what: str) -> None:
    """Pickle ``value`` into ``file``, or raise a TypeError that says ``what`` it was."""
    try:
        cloudpickle.dump(value, file, protocol=5)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise TypeError(f"ucomm.spawn cannot pickle {what}: {error}") from error


def _describe(error: BaseException) -> Failure:
    now = time.monotonic()
    report = traceback.TracebackException.from_exception(error)
    summary = "".join(report.format_exception_only()).strip()
    return Failure(is_secondary(error), now, summary, "".join(report.format()), _pickled(error))


def _pickled(error: BaseException) -> bytes | None:
    """Pickle an exception in a form that is known to load again; None if there is none."""
    for form in (error, _WithoutInit(error)):
        with suppress(Exception):
            pickled: bytes = cloudpickle.dumps(form)
            if str(pickle.loads(pickled)) == str(error) or form is not error:
                return pickled
    return None


class _WithoutInit:
    """Pickles an exception whose ``__init__`` takes something other than its ``args``."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args), vars(self._error)


def _rebuild(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error
