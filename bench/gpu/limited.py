"""Runs a command under a time limit."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 5


class Outcome(NamedTuple):
    """What a command printed, and why it failed, if it did."""

    output: str
    failure: str


def run(command: Sequence[object], seconds: float, environment: Mapping[str, str]) -> Outcome:
    """Run in the checkout. Returns within ``seconds`` and the grace period."""
    if seconds <= 0:
        return Outcome("", "no time was left")
    # A pipe would keep us for as long as any descendant holds it.
    with tempfile.TemporaryFile("a+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=ROOT,
                env={**environment, "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome("", str(error))
        try:
            status = process.wait(seconds)
            failure = f"exit status {status}" if status else ""
        except subprocess.TimeoutExpired:
            failure = f"still running after {seconds:.0f} s"
        finally:
            if process.returncode is None:
                _stop(process)
        output.seek(0)
        return Outcome(output.read(), failure)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt comes first, on which pytest still reports and a launcher ends its ranks."""
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS - 1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
        process.wait(1)
