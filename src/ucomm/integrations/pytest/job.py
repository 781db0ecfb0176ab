"""Runs one test as a job, and combines its ranks' outcomes into one."""

import builtins
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import pytest

from ucomm._util.format import name_ranks
from ucomm.comm.spawn import spawn
from ucomm.errors import Error, RankFailedError, TimeoutError
from ucomm.integrations.pytest import protocol
from ucomm.integrations.pytest.protocol import Phase
from ucomm.integrations.pytest.rank import run_on_rank

_EARLY = " before the function returned"  # in the words of spawn


class _RankResult:
    """The outcomes, warnings and output that a rank has written to its folder."""

    def __init__(self, folder: Path) -> None:
        self.phases = [Phase(*fields) for fields in _read_json_lines(folder / protocol.PHASES)]
        self.warnings = _read_json_lines(folder / protocol.WARNINGS)
        self.output = _read(folder / protocol.OUTPUT)
        self.pytest_output = _read(folder / protocol.PYTEST_OUTPUT)
        self.stack = _without_pytest(_read(folder / protocol.STACKS))
        self.finished = any(phase.when == "teardown" for phase in self.phases)


def run_test(item: pytest.Item, size: int, seconds: float | None) -> None:
    """Run a test on ``size`` ranks. Return if it passes; else fail, skip or xfail."""
    invocation = item.config.invocation_params
    test = invocation.dir, list(map(str, invocation.args)), item.path, protocol.names_of(item)
    job_error = None
    with tempfile.TemporaryDirectory(prefix="ucomm-test-", ignore_cleanup_errors=True) as name:
        folders = [Path(name, str(rank)) for rank in range(size)]
        for folder in folders:
            folder.mkdir()
        try:
            spawn(run_on_rank, size, (Path(name), *test), timeout=seconds)
        except Error as error:
            job_error = error
        finally:  # also when another plugin's time limit ends the test
            results = [_RankResult(folder) for folder in folders]
            _show_output(item, results)
    _pass_on_warnings(item, results)
    _raise_outcome(results, job_error, seconds)


def _pass_on_warnings(item: pytest.Item, results: list[_RankResult]) -> None:
    """Report the ranks' warnings once each. The user's filters have been applied already."""
    for text, kind, *place in dict.fromkeys(each for result in results for each in result.warnings):
        warning = warnings.WarningMessage(text, getattr(builtins, kind), *place)
        details = {"when": "runtest", "nodeid": item.nodeid, "location": None}
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": warning, **details}
        )


def _show_output(item: pytest.Item, results: list[_RankResult]) -> None:
    for rank, result in enumerate(results):
        log = "".join(phase.log for phase in result.phases)
        if item.config.getoption("capture", None) == "no":
            print(*(f"[{rank}] {line}\n" for line in result.output.splitlines()), sep="", end="")
        elif result.output:
            item.add_report_section("call", f"stdout and stderr of rank {rank} in", result.output)
        if log:
            item.add_report_section("call", f"log of rank {rank} in", log)


def _raise_outcome(
    results: list[_RankResult], job_error: Error | None, seconds: float | None
) -> None:
    phases = [(rank, phase) for rank, result in enumerate(results) for phase in result.phases]
    failures = [(rank, phase) for rank, phase in phases if phase.outcome == "failed"]
    failures += _unfinished(results, job_error, seconds)
    expected = [phase for _, phase in phases if phase.outcome == "xfailed"]
    skips = {rank: phase for rank, phase in phases if phase.outcome == "skipped"}
    if expected and all(phase.is_secondary for _, phase in failures):
        pytest.xfail(expected[0].summary)
    if failures:
        pytest.fail(_report(failures, skips), pytrace=False)
    ran = any(phase[:2] == ("call", "passed") for _, phase in phases)
    if skips and not ran:
        raise pytest.skip.Exception(skips[min(skips)].summary, _use_item_location=True)


def _unfinished(
    results: list[_RankResult], job_error: Error | None, seconds: float | None
) -> list[tuple[int, Phase]]:
    """List the failures that ranks could not report themselves, such as crashes and timeouts."""
    cause = str(job_error).removeprefix("ucomm.spawn: ")
    failed_ranks = job_error.ranks if isinstance(job_error, RankFailedError) else ()
    failures = []
    for rank, result in enumerate(results):
        details, is_secondary = result.stack, False
        if rank in failed_ranks:
            summary = cause.removeprefix(f"rank {rank} ").removesuffix(_EARLY)
        elif result.finished:
            continue
        elif isinstance(job_error, TimeoutError):
            summary = f"timed out after {seconds:g} s"
            is_secondary = any(
                phase.outcome == "failed" for other in results for phase in other.phases
            )
        elif job_error is not None:
            summary, is_secondary = ("did not finish", True) if failed_ranks else (cause, False)
        else:
            summary, details = "did not run the test", result.pytest_output
        failures.append((rank, Phase("call", "failed", summary, details, is_secondary)))
    if job_error is not None and not failures:
        failures.append((0, Phase("exit", "failed", cause, results[0].stack)))
    return failures


def _report(failures: list[tuple[int, Phase]], skips: dict[int, Phase]) -> str:
    """Format the failures: root causes first, and identical ones merged."""

    def order(failure: tuple[int, Phase]) -> tuple[bool, bool, int]:
        rank, phase = failure
        return phase.is_secondary, phase.summary.startswith("ucomm."), rank

    def who(ranks: list[int], phase: Phase) -> str:
        return name_ranks(ranks) + ("" if phase.when == "call" else f" in {phase.when}")

    # A time limit catches each rank at a place of its own, which must not split their headline.
    by_summary: dict[Phase, list[int]] = {}
    by_details: dict[Phase, list[int]] = {}
    for rank, phase in sorted(failures, key=order):
        by_summary.setdefault(phase._replace(log="", details=""), []).append(rank)
        if phase.details:
            by_details.setdefault(phase._replace(log=""), []).append(rank)
    headlines = [f"{who(ranks, phase)}: {phase.summary}" for phase, ranks in by_summary.items()]
    sections = [
        f"{f' {who(ranks, phase)} ':-^70}\n{phase.details.strip(chr(10))}"
        for phase, ranks in by_details.items()
    ]
    headlines += [f"rank {rank}: skipped: {phase.summary}" for rank, phase in skips.items()]
    return "\n\n".join(["\n".join(headlines), *sections])


def _without_pytest(stack: str) -> str:
    """Cut pytest's own frames off a stack, which lists the newest frame first."""
    lines = stack.splitlines()
    ends = [index for index, line in enumerate(lines) if "/_pytest/" in line]
    return "\n".join(lines[: ends[0]] if ends else lines)


def _read_json_lines(path: Path) -> list[tuple[Any, ...]]:
    """Parse the complete lines of a file. A killed rank may have left half of one."""
    return [tuple(json.loads(line)) for line in _read(path).split("\n")[:-1]]


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
