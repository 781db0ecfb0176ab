"""Runs a program of the suite as a job, and goes on behind a case that hangs or crashes."""

import glob
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from support import mpich

SEVERITY = ["passed", "skipped", "failed"]
RANK = Path(__file__).with_name("rank.py")
OUTPUT_LINES = 40
MOST_RESTARTS = 3


class Result(NamedTuple):
    outcome: str
    detail: str


def on_ucomm(ranks):
    return [sys.executable, "-m", "ucomm.run", "--mpi4py", "-n", str(ranks)]


def on_mpich(ranks):
    settings = [f"{name}={value}" for name, value in mpich.SETTINGS.items()]
    return ["env", *settings, *mpich.MPIEXEC, "-n", str(ranks), sys.executable]


def run(launcher, program, only, without, limit):
    """The results by case. The program itself has one only if it went wrong outside any case."""
    results = {}
    for _ in range(1 + MOST_RESTARTS):
        selection = {
            "program": program.name,
            "only": only,
            "without": [*without, *map(glob.escape, results)],
        }
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "selection.json").write_text(json.dumps(selection))
            command = [*program.surroundings, *launcher, str(RANK), name]
            accident = _run_job([*command, *program.arguments], folder, limit)
            unfinished = _read_results(folder, results)
        if not accident and not unfinished:
            return results
        culprit = unfinished or program.name
        before = results[culprit].detail if culprit in results else ""
        results[culprit] = Result("failed", before + (accident or "a rank exited in this case"))
        if not unfinished:
            return results
    return results | {program.name: Result("failed", "too many cases hung or crashed to go on")}


def _run_job(command, folder, limit):
    """Say what went wrong, if the job crashed or no case began or ended in ``limit`` seconds."""
    with open(folder / "output", "wb") as output:
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        environment |= {"UCOMM_NAMES_DIR": str(folder), "OMP_NUM_THREADS": "1"}
        job = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )
    try:
        while time.time() - max(file.stat().st_mtime for file in folder.glob("*.json*")) < limit:
            with suppress(subprocess.TimeoutExpired):
                if job.wait(1) == 0:
                    return ""
                accident = f"the job ended with status {job.returncode}"
                break
        else:
            accident = f"the job hung for {limit:g} s"
            if "ucomm.run" in command:
                job.send_signal(signal.SIGUSR1)  # for the ranks' stacks
                time.sleep(2)
    finally:
        job.terminate()
        job.wait()
    lines = (folder / "output").read_text(errors="replace").splitlines()
    return "\n".join([f"{accident}. Its last output:", *lines[-OUTPUT_LINES:]])


def _read_results(folder, results):
    """Add each case's worst outcome on any rank. Return the first that some rank never ended.

    A rank may run ahead, so nothing counts beyond that one.
    """
    found, unfinished = {}, set()
    for path in sorted(folder.glob("*.jsonl")):
        running = set()
        for line in path.read_text().splitlines(keepends=True):
            if not line.endswith("\n"):
                break  # the rank was ended while it wrote
            case, outcome, detail = json.loads(line)
            worst = found.setdefault(case, Result("passed", ""))
            if outcome == "started":
                running.add(case)
            elif outcome == "passed":
                running.discard(case)
            elif SEVERITY.index(outcome) > SEVERITY.index(worst.outcome):
                found[case] = Result(outcome, f"on rank {path.stem}: {detail}")
        unfinished |= running
    for case, result in found.items():
        results[case] = result
        if case in unfinished:
            return case
    return None
