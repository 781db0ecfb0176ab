"""Runs one job of one contender under a time limit."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from bench.cases import GIB, Case
from bench.contenders import Contender
from bench.peers import ROOT
from bench.results import Measurement

BASE_SECONDS = 30
SECONDS_PER_CASE = 3
SECONDS_PER_GIB = 120
GRACE_SECONDS = 5
STARTS_PER_ROUND = 3


def _stop(process: subprocess.Popen[str]) -> None:
    """Let the launcher end its ranks, then kill what is left of its process group."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _launch(contender: Contender, command: list[str], limit: float) -> str | None:
    """Run a command to its end, and say what went wrong, if anything."""
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | contender.environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            return f"still running after {limit:.0f} s"
        finally:
            if process.returncode is None:
                _stop(process)
    return f"exit status {process.returncode}\n{output[-4000:]}" if process.returncode else None


def _time_startup(contender: Contender, case: Case) -> tuple[list[Measurement], str | None]:
    command = contender.command(case.ranks, "bench.empty", contender.library, str(case.ranks))
    samples = []
    for _ in range(STARTS_PER_ROUND):
        start = time.perf_counter()
        if failure := _launch(contender, command, BASE_SECONDS):
            return [], failure
        samples.append(time.perf_counter() - start)
    return [Measurement(case, "time", samples, right=True)], None


def run_job(
    contender: Contender, cases: Sequence[Case], each_algorithm: bool
) -> tuple[list[Measurement], str | None]:
    """Measure cases of one rank count. Returns what was measured, and the failure if any."""
    if cases[0].method == "startup":
        return _time_startup(contender, cases[0])
    plan = {
        "library": contender.library,
        "cases": [asdict(case) for case in cases],
        "broken": contender.broken,
        "each_algorithm": each_algorithm,
    }
    with tempfile.TemporaryDirectory(prefix="ucomm-bench-") as folder:
        Path(folder, "plan.json").write_text(json.dumps(plan))
        results = Path(folder, "results.jsonl")
        results.touch()
        command = contender.command(cases[0].ranks, "bench.rank", folder)
        allowance = sum(SECONDS_PER_CASE + SECONDS_PER_GIB * case.nbytes / GIB for case in cases)
        failure = _launch(contender, command, BASE_SECONDS + allowance)
        return [Measurement.from_json(line) for line in results.read_text().splitlines()], failure
