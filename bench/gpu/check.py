"""Checks ucomm on a GPU: installs it, questions the driver, trains, times, tests, and sums up.

Every stage runs even if an earlier one fails. The exit status is 0 if all of them pass; a missed
speed target is reported, but is no failure, nor is a driver that differs from the simulated one.
"""

import argparse
import json
import math
import os
import re
import sys
import time
from pathlib import Path

from bench.gpu import driver_answers, limited, running_tests
from bench.gpu.limited import GRACE_SECONDS, ROOT

SECONDS = 475
ENVIRONMENT = ROOT / ".envs/gpu-check"
LOSS_TOLERANCE = 2e-6  # the example prints six decimals
SHOWN_LINES = 60

# In this order, each with the most seconds it may take. The tests get all that is left.
STAGES = {
    "install": 240,
    "machine": 60,
    "driver": 45,
    "train": 60,
    "benchmark": 130,
    "tests": math.inf,
}

_ON_TWO_RANKS = ["-m", "ucomm.run", "-n", 2, "--gpus", 0]  # which share the first GPU

_PRINT_SIMULATOR_VARIABLES = """
import json, support.device_process, support.nccl
print(json.dumps(support.device_process.device_environment() | support.nccl.environment()))
"""


class Failure(Exception):
    """Why a stage has failed."""


class Check:
    """Each stage is a method that returns a summary, or raises Failure."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._python: object = sys.executable
        self._variables = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        self._variables.pop("UCOMM_TEST_HARDWARE", None)
        self._given_variables = dict(self._variables)
        self._left_out = ["two_gpus", "jax", "numba"]  # markers, until the machine is known
        self._deadline = 0.0
        self._output = ""
        self.verdicts: list[str] = []

    def perform(self, stage: str, seconds: float) -> tuple[bool, str]:
        """Run a stage and show its output; return whether it passed, and its line."""
        print(f"\n== {stage} ==", flush=True)
        started, self._output = time.monotonic(), ""
        self._deadline = started + seconds - GRACE_SECONDS
        try:
            passed, summary = True, getattr(self, stage)()
        except Failure as failure:
            passed, summary = False, str(failure)
        except Exception as error:  # such as unexpected output; time on a GPU is too dear to stop
            passed, summary = False, repr(error)
        if self._options.logs:
            (self._options.logs / f"{stage}.log").write_text(self._output)
        print(*self._output.splitlines()[-SHOWN_LINES:], sep="\n", flush=True)
        taken = time.monotonic() - started
        return passed, f"{stage:10}{'passed' if passed else 'FAILED'} {taken:4.0f} s  {summary}"

    def _run(self, *arguments: object, **variables: str) -> str:
        return self._run_at_once([list(arguments)], **variables)[0]

    def _run_at_once(self, commands: list[list[object]], **variables: str) -> list[str]:
        """The interpreter's output for each list of arguments. All run to their end."""
        seconds = self._deadline - time.monotonic()
        commands = [[self._python, *arguments] for arguments in commands]
        outcomes = limited.run_at_once(commands, seconds, self._variables | variables)
        failed = [outcome for outcome in outcomes if outcome.failure]
        # The end of the output is what gets shown.
        self._output += "".join(output for output, _ in sorted(outcomes, key=failed.__contains__))
        if failed:
            raise Failure("; ".join(f"{why}: {_cause(text)}".rstrip(": ") for text, why in failed))
        return [outcome.output for outcome in outcomes]

    def install(self) -> str:
        wheels = ["--wheels", self._options.wheels] if self._options.wheels else []
        rehearse = ["--rehearse"] if self._options.rehearse else []
        self._run("-m", "bench.gpu.install", ENVIRONMENT, *wheels, *rehearse)
        self._python = ENVIRONMENT / "bin/python"
        return f"in {ENVIRONMENT.relative_to(ROOT)}"

    def machine(self) -> str:
        if self._options.rehearse:
            added = self._run("-c", _PRINT_SIMULATOR_VARIABLES, PYTHONPATH=str(ROOT / "tests"))
            self._variables |= json.loads(_last_line(added))
            self._output = ""
        lines = self._run("-m", "bench.gpu.machine").splitlines()
        facts = json.loads(next(line for line in lines if line.startswith('{"python"')))
        unusable = facts["unusable"]
        self._left_out = ["two_gpus"] * (len(facts["gpus"]) < 2)
        self._left_out += [library for library in ("jax", "numba") if library in unusable]
        if facts["simulated"] and not self._options.rehearse:
            raise Failure("the CUDA driver is the simulated one; that needs --rehearse")
        for library in "cupy", "torch":
            if library in unusable:
                raise Failure(f"{library} cannot use the GPU: {unusable[library]}")
        if not facts["nccl"]:
            raise Failure("there is no NCCL")
        return f"Python {facts['python']}; NCCL {facts['nccl']}; {', '.join(facts['gpus'])}"

    def driver(self) -> str:
        try:
            self._run(*_ON_TWO_RANKS, "-m", "bench.gpu.driver_questions")
        finally:
            answers = dict(re.findall(r"^\? (.*?): (.*)", self._output, re.MULTILINE))
            differences = driver_answers.differences(answers) if answers else []
            self.verdicts += differences
        if not answers.keys() >= driver_answers.ASSUMED.keys():
            raise Failure("some questions have no answer")
        if differences and self._options.rehearse:
            raise Failure("bench/gpu/driver_answers.py does not say what the simulator does")
        return f"{len(differences)} of {len(driver_answers.ASSUMED)} answers differ"

    def train(self) -> str:
        example = ["examples/train.py", *["--epochs", "1"] * self._options.rehearse]
        starts = {"cuda_ipc": _ON_TWO_RANKS, "nccl": [*_ON_TWO_RANKS, "-m", "bench.gpu.apart"]}
        commands = [[*start, *example, "--device", "cuda"] for start in starts.values()]
        *outputs, reference = self._run_at_once([*commands, example])
        on_host = _losses(reference)
        for route, output in zip(starts, outputs, strict=True):
            taken = re.findall(r"^allreduce\.(\w+): \d+ calls", output, re.MULTILINE)
            if taken != [route]:
                raise Failure(f"the gradients went by {taken}, not by {route} alone")
            on_gpu = _losses(output)
            if not on_gpu or len(on_gpu) != len(on_host):
                raise Failure("the example did not print its losses")
            if not all(abs(a - b) <= LOSS_TOLERANCE for a, b in zip(on_gpu, on_host, strict=True)):
                raise Failure(f"by {route} the losses are {on_gpu}, but {on_host} on the host")
        return "by cuda_ipc and by nccl, 2 ranks with CuPy reach the losses of 1 with NumPy"

    def benchmark(self) -> str:
        sizes = ["--bytes", 1 << 20] if self._options.rehearse else []
        try:
            seconds = self._deadline - time.monotonic() - 2  # it then still prints its table
            self._run("-m", "bench.gpu", "--seconds", f"{seconds:.0f}", *sizes)
        except Failure as failure:
            if "Target" not in self._output:
                raise
            problems = re.findall(r"^FAILED (.*)", self._output, re.MULTILINE)
            raise Failure("; ".join(problems) or "a result is wrong") from failure
        finally:
            self.verdicts += re.findall(r"^(?:\||Skipped|Target).*", self._output, re.MULTILINE)
        return "every result is right"

    def tests(self) -> str:
        markers = " and not ".join(["gpu", "simulator", *self._left_out])
        hardware = {} if self._options.rehearse else {"UCOMM_TEST_HARDWARE": "1"}
        self._variables = self._given_variables  # each test chooses its own simulated parts
        pytest = ["-m", "pytest", "-q", "--tb=short", "-m", markers, *self._options.pytest]
        rounds: list[list[list[Path]]] = [[[]]]
        if not self._options.pytest:
            rounds = running_tests.rounds(ROOT / "tests/gpu", self._options.at_once)
        problems = []
        for processes in rounds:
            try:
                self._run_at_once([[*pytest, *files] for files in processes], **hardware)
            except Failure as failure:
                problems.append(str(failure))
        self.verdicts += re.findall(r"^(?:FAILED|ERROR) tests/.*", self._output, re.MULTILINE)
        if problems:
            raise Failure("; ".join(problems))
        counts = re.findall(r"^(\d+) passed", self._output, re.MULTILINE)
        return f"{sum(map(int, counts))} passed ({markers})"


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def _cause(output: str) -> str:
    """The last line, unless that is only the end of a long exception."""
    line = _last_line(output)
    exceptions = re.findall(r"^[\w.]+Error: .*", output, re.MULTILINE)
    return exceptions[-1] if exceptions and not re.search(r"\w", line) else line


def _losses(output: str) -> list[float]:
    return [float(text) for text in re.findall(r"loss (\S+),", output)]


def _parse() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("--wheels", type=path, metavar="DIR", help="install what is missing from here, offline")
    add("--skip", action="append", default=[], choices=[s for s in STAGES if s != "machine"])
    add("--logs", type=path, metavar="DIR", help="write each stage's whole output here")
    add("--seconds", type=float, default=SECONDS, help="the time limit (default: %(default)s)")
    at_once = running_tests.default_at_once()
    add("--at-once", type=int, default=at_once, metavar="N", help="processes that run the tests")
    add("--rehearse", action="store_true", help="use the simulated driver, and show no timings")
    add("pytest", nargs="*", help="after --, arguments for pytest in place of tests/gpu")
    options = parser.parse_args()
    if options.wheels and not options.wheels.is_dir():
        parser.error(f"there is no folder {options.wheels}")
    if not 1 <= options.at_once <= running_tests.MOST_AT_ONCE:
        parser.error(f"--at-once must be from 1 to {running_tests.MOST_AT_ONCE}")
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    return options


def main() -> int:
    options = _parse()
    deadline = time.monotonic() + options.seconds
    check, lines, failed = Check(options), [], False
    for stage, seconds in STAGES.items():
        if stage in options.skip:
            lines.append(f"{stage:10}skipped")
            continue
        passed, line = check.perform(stage, min(seconds, deadline - time.monotonic()))
        lines.append(line)
        failed |= not passed
    title = "summary of a rehearsal on the simulated driver" if options.rehearse else "summary"
    print(f"\n== {title} ==", *check.verdicts, "", *lines, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
