"""Runs the contenders' jobs, each under a time limit."""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import IO

from bench.cases import GIB, Case
from bench.contenders import Contender
from bench.measure import Settings
from bench.peers import ROOT
from bench.results import Measurement

BASE_SECONDS = 60
SECONDS_PER_GIB = 120
GRACE_SECONDS = 5
POLL_SECONDS = 0.5


class JobFailed(Exception):
    """A job crashed or passed its time limit. The first line says which; its output follows."""


@contextlib.contextmanager
def started(
    command: list[str], environment: Mapping[str, str], output: int | IO[bytes]
) -> Iterator[subprocess.Popen[bytes]]:
    """A process that ends with the block. A launcher gets time to end its ranks."""
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def run_whole(command: list[str], environment: Mapping[str, str]) -> tuple[float, str]:
    """Run a command to its end. Returns the seconds that it took, and what it printed."""
    start = time.perf_counter()
    with started(command, environment, subprocess.PIPE) as process:
        try:
            # Popen's own limit would poll for the end, and so round the time up.
            assert process.stdout
            printed = b"".join(_chunks(process.stdout.fileno(), process, BASE_SECONDS))
            seconds = time.perf_counter() - start
            process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            raise JobFailed("still running after it closed its output") from None
    text = printed.decode(errors="replace")
    if process.returncode:
        raise JobFailed(f"exit status {process.returncode}\n{text[-4000:]}")
    return seconds, text


def _chunks(pipe: int, process: subprocess.Popen[bytes], limit: float) -> Iterator[bytes]:
    """What arrives on a pipe, until that is closed or the process has ended."""
    deadline = time.monotonic() + limit
    while time.monotonic() < deadline:
        if select.select([pipe], [], [], POLL_SECONDS)[0]:
            if not (chunk := os.read(pipe, 1 << 16)):
                return
            yield chunk
        elif process.poll() is not None:
            return
    raise JobFailed(f"still running after {limit:.0f} s")


class Job:
    """A contender's ranks, which measure a case when asked and sleep in between."""

    def __init__(self, contender: Contender, ranks: int, settings: Settings) -> None:
        plan = {"library": contender.library, "ranks": ranks, "broken": contender.broken}
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ucomm-bench-")))
            (folder / "plan.json").write_text(json.dumps(plan | {"settings": asdict(settings)}))
            self._output = stack.enter_context(tempfile.TemporaryFile())
            self._results, *self._orders = (
                stack.enter_context(_pipe(folder / str(name)))
                for name in ("results", *range(ranks))
            )
            command = contender.command(ranks, "bench.rank", str(folder))
            self._process = stack.enter_context(
                started(command, contender.environment, self._output)
            )
            self._answer(BASE_SECONDS)
            self._stack = stack.pop_all()

    def measure(self, case: Case) -> list[Measurement]:
        """Have the ranks measure a case."""
        for pipe in self._orders:
            pipe.write(json.dumps(asdict(case)).encode() + b"\n")
        return self._answer(BASE_SECONDS + SECONDS_PER_GIB * case.nbytes / GIB)

    def finish(self) -> None:
        """Let the ranks end by themselves."""
        for pipe in self._orders:
            pipe.close()
        try:
            if self._process.wait(BASE_SECONDS):
                raise self._failure()
        except subprocess.TimeoutExpired:
            raise JobFailed(f"still running {BASE_SECONDS} s after its last case") from None

    def close(self) -> None:
        """End whatever is left."""
        self._stack.close()

    def _answer(self, limit: float) -> list[Measurement]:
        line = b""
        for chunk in _chunks(self._results.fileno(), self._process, limit):
            line += chunk
            if line.endswith(b"\n"):
                return list(map(Measurement.from_dict, json.loads(line)))
        raise self._failure()

    def _failure(self) -> JobFailed:
        self._output.seek(0)
        printed = self._output.read().decode(errors="replace")
        return JobFailed(f"exit status {self._process.returncode}\n{printed[-4000:]}")


def _pipe(path: Path) -> IO[bytes]:
    os.mkfifo(path)
    return path.open("r+b", buffering=0)  # for both directions, so that opening does not wait
