"""Runs commands under a time limit."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 5


class Outcome(NamedTuple):
    """What a command printed, and why it failed, if it did."""

    output: str
    failure: str


def run(command: Sequence[object], seconds: float, environment: Mapping[str, str]) -> Outcome:
    """Run in the checkout. Returns within ``seconds`` and the grace period."""
    return run_at_once([command], seconds, environment)[0]


def run_at_once(
    commands: Sequence[Sequence[object]], seconds: float, environment: Mapping[str, str]
) -> list[Outcome]:
    """The same for several commands, which run side by side."""
    if seconds <= 0:
        return [Outcome("", "no time was left")] * len(commands)
    deadline = time.monotonic() + seconds
    processes: list[subprocess.Popen[bytes]] = []
    with contextlib.ExitStack() as stack:
        # A pipe would keep us for as long as any descendant holds it.
        files = [
            stack.enter_context(tempfile.TemporaryFile("a+", errors="replace")) for _ in commands
        ]
        try:
            for command, file in zip(commands, files, strict=True):
                processes.append(_start(command, environment, file))
            _wait(processes, deadline)
            statuses = [process.poll() for process in processes]
        except OSError as error:
            return [Outcome("", str(error))] * len(commands)
        finally:
            _stop([process for process in processes if process.returncode is None])
        outcomes = []
        for file, status in zip(files, statuses, strict=True):
            file.seek(0)
            reasons = {None: f"still running after {seconds:.0f} s", 0: ""}
            outcomes.append(Outcome(file.read(), reasons.get(status, f"exit status {status}")))
        return outcomes


def _start(
    command: Sequence[object], environment: Mapping[str, str], output: IO[str]
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env={**environment, "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )


def _wait(processes: Sequence[subprocess.Popen[bytes]], deadline: float) -> None:
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """An interrupt comes first, on which pytest still reports and a launcher ends its ranks."""
    for process in processes:
        process.send_signal(signal.SIGINT)
    _wait(processes, time.monotonic() + GRACE_SECONDS - 1)
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    _wait(processes, time.monotonic() + 1)  # they may be stuck in the driver
