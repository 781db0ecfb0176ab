"""Runs one test as a job, and makes one outcome of its ranks' outcomes."""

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
from ucomm.integrations import pytest_rank
from ucomm.integrations.pytest_rank import Phase

_EARLY = " before the function returned"  # in the words of spawn


class _Record:
    """What a rank has left in its folder."""

    def __init__(self, folder: Path) -> None:
        self.phases = [Phase(*fields) for fields in _records(folder / pytest_rank.PHASES)]
        self.warnings = _records(folder / pytest_rank.WARNINGS)
        self.output = _read(folder / pytest_rank.OUTPUT)
        self.pytest_output = _read(folder / pytest_rank.PYTEST_OUTPUT)
        self.stack = _without_pytest(_read(folder / pytest_rank.STACKS))
        self.finished = any(phase.when == "teardown" for phase in self.phases)


def run_test(item: pytest.Item, size: int, seconds: float | None) -> None:
    """Return if the test passes; else fail, skip or xfail as pytest's own tests do."""
    invocation = item.config.invocation_params
    test = invocation.dir, list(map(str, invocation.args)), item.path, pytest_rank.names_of(item)
    ending = None
    with tempfile.TemporaryDirectory(prefix="ucomm-test-", ignore_cleanup_errors=True) as name:
        folders = [Path(name, str(rank)) for rank in range(size)]
        for folder in folders:
            folder.mkdir()
        try:
            spawn(pytest_rank.main, size, (Path(name), *test), timeout=seconds)
        except Error as error:
            ending = error
        finally:  # also when another plugin's time limit ends the test
            records = [_Record(folder) for folder in folders]
            _show_output(item, records)
    _pass_on_warnings(item, records)
    _conclude(records, ending, seconds)


def _pass_on_warnings(item: pytest.Item, records: list[_Record]) -> None:
    """They have been through the user's filters already."""
    for text, kind, *place in dict.fromkeys(each for record in records for each in record.warnings):
        warning = warnings.WarningMessage(text, getattr(builtins, kind), *place)
        details = {"when": "runtest", "nodeid": item.nodeid, "location": None}
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": warning, **details}
        )


def _show_output(item: pytest.Item, records: list[_Record]) -> None:
    for rank, record in enumerate(records):
        log = "".join(phase.log for phase in record.phases)
        if item.config.getoption("capture", None) == "no":
            print(*(f"[{rank}] {line}\n" for line in record.output.splitlines()), sep="", end="")
        elif record.output:
            item.add_report_section("call", f"stdout and stderr of rank {rank} in", record.output)
        if log:
            item.add_report_section("call", f"log of rank {rank} in", log)


def _conclude(records: list[_Record], ending: Error | None, seconds: float | None) -> None:
    phases = [(rank, phase) for rank, record in enumerate(records) for phase in record.phases]
    failures = [(rank, phase) for rank, phase in phases if phase.outcome == "failed"]
    failures += _unfinished(records, ending, seconds)
    expected = [phase for _, phase in phases if phase.outcome == "xfailed"]
    skips = {rank: phase for rank, phase in phases if phase.outcome == "skipped"}
    if expected and all(phase.is_echo for _, phase in failures):
        pytest.xfail(expected[0].summary)
    if failures:
        pytest.fail(_report(failures, skips), pytrace=False)
    ran = any(phase[:2] == ("call", "passed") for _, phase in phases)
    if skips and not ran:
        raise pytest.skip.Exception(skips[min(skips)].summary, _use_item_location=True)


def _unfinished(
    records: list[_Record], ending: Error | None, seconds: float | None
) -> list[tuple[int, Phase]]:
    """The failures that ranks could not report themselves."""
    cause = str(ending).removeprefix("ucomm.spawn: ")
    culprits = ending.ranks if isinstance(ending, RankFailedError) else ()
    failures = []
    for rank, record in enumerate(records):
        details, echo = record.stack, False
        if rank in culprits:
            summary = cause.removeprefix(f"rank {rank} ").removesuffix(_EARLY)
        elif record.finished:
            continue
        elif isinstance(ending, TimeoutError):
            summary = f"timed out after {seconds:g} s"
            echo = any(phase.outcome == "failed" for other in records for phase in other.phases)
        elif ending is not None:
            summary, echo = ("did not finish", True) if culprits else (cause, False)
        else:
            summary, details = "did not run the test", record.pytest_output
        failures.append((rank, Phase("call", "failed", summary, details, echo)))
    if ending is not None and not failures:
        failures.append((0, Phase("exit", "failed", cause, records[0].stack)))
    return failures


def _report(failures: list[tuple[int, Phase]], skips: dict[int, Phase]) -> str:
    """Causes come before their echoes, and ranks that say the same say it together."""

    def order(failure: tuple[int, Phase]) -> tuple[bool, bool, int]:
        rank, phase = failure
        return phase.is_echo, phase.summary.startswith("ucomm."), rank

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
    """A stack lists the newest frame first. Those from pytest's on say nothing about the test."""
    lines = stack.splitlines()
    ends = [index for index, line in enumerate(lines) if "/_pytest/" in line]
    return "\n".join(lines[: ends[0]] if ends else lines)


def _records(path: Path) -> list[tuple[Any, ...]]:
    """A killed rank may leave half a line."""
    return [tuple(json.loads(line)) for line in _read(path).split("\n")[:-1]]


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
