"""Runs pytest on one rank, with the user's options, for a single test.

The rank writes its results to its folder as it goes, so that they survive a crash.
"""

import faulthandler
import json
import os
import signal
import sys
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ucomm.errors import is_secondary
from ucomm.integrations.pytest.protocol import (
    OUTPUT,
    PHASES,
    PYTEST_OUTPUT,
    RANK_PLUGIN,
    STACKS,
    WARNINGS,
    Phase,
    names_of,
)

if TYPE_CHECKING:
    from ucomm.comm.communicator import Comm

# Sharing out tests, talking to the user and writing reports are left to the first pytest.
_OPTIONS: dict[str, object] = {
    "capture": "no",
    "cov_fail_under": 0,
    "cov_report": {},
    "dist": "no",
    "distload": False,
    "htmlpath": None,
    "json_report": False,
    "lf": False,
    "log_file": os.devnull,
    "looponfail": False,
    "numprocesses": None,
    "pastebin": None,
    "pyargs": False,
    "report_log": None,
    "reruns": 0,
    "trace": False,
    "tx": [],
    "usepdb": False,
    "xmlpath": None,
}


def run_on_rank(
    comm: "Comm", folder: Path, directory: Path, arguments: list[str], path: Path, names: list[str]
) -> None:
    """Run the test. A failure is recorded, not raised, which would end the other ranks too soon."""
    folder /= str(comm.rank)
    os.chdir(directory)
    _redirect_output(folder / PYTEST_OUTPUT)
    stacks = os.open(folder / STACKS, os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGTERM, stacks, all_threads=False, chain=True)
    # pytest-cov combines the files whose names start like its own.
    coverage = os.path.abspath(os.environ.get("COVERAGE_FILE", ".coverage"))
    os.environ["COVERAGE_FILE"] = f"{coverage}.{folder.parent.name}.{comm.rank}"
    ours = ["--capture=no", f"--basetemp={folder}/tmp", "-o", f"cache_dir={folder}/cache"]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    pytest.main([*arguments[:end], *ours], plugins=[_OneTest(folder, path, names, stacks)])


def _redirect_output(path: Path) -> None:
    for stream in sys.stdout, sys.stderr:
        stream.flush()
    with path.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


class _OneTest:
    """The plugin in a rank's pytest, which selects the test and records its outcome."""

    __name__ = RANK_PLUGIN

    def __init__(self, folder: Path, path: Path, names: list[str], stacks: int) -> None:
        self._folder = folder
        self._path = path
        self._names = names
        self._stacks = stacks

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        given = vars(config.option)
        given.update({name: value for name, value in _OPTIONS.items() if name in given})
        config.args = [os.path.relpath(self._path)]
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        """Keep only our test. Other plugins may mark it, but not deselect it."""
        collected = list(items)
        result = yield
        items[:] = [item for item in [*items, *collected] if names_of(item) == self._names][:1]
        return result

    @contextmanager
    def _capturing_test_output(self) -> Iterator[None]:
        _redirect_output(self._folder / OUTPUT)
        try:
            yield
        finally:
            _redirect_output(self._folder / PYTEST_OUTPUT)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, Any]:
        faulthandler.enable(self._stacks, all_threads=False)
        with self._capturing_test_output():
            return (yield)

    pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        phase = _describe(call, report)
        if report.when == "teardown":
            phase = phase._replace(log=report.caplog)
        self._record(PHASES, phase)
        return report

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # the first pytest has seen the others itself
            kinds = warning_message.category.__mro__
            builtin = next(kind for kind in kinds if kind.__module__ == "builtins")
            text = str(warning_message.message)
            if builtin is not kinds[0]:
                text = f"{kinds[0].__name__}: {text}"
            place = warning_message.filename, warning_message.lineno
            self._record(WARNINGS, (text, builtin.__name__, *place))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self) -> tuple[str, str, str]:
        """Print no status letter, which for a subtest would end up in the test's own output."""
        return "", "", ""

    def _record(self, name: str, fields: tuple[object, ...]) -> None:
        with (self._folder / name).open("a") as file:
            file.write(json.dumps(fields) + "\n")


def _describe(call: pytest.CallInfo[None], report: pytest.TestReport) -> Phase:
    if call.excinfo is None:
        # Whether an xfail mark holds is a matter of all the ranks.
        if report.failed and not report.longreprtext.startswith("[XPASS(strict)]"):
            return Phase(call.when, "failed", report.longreprtext, report.longreprtext)
        return Phase(call.when, "passed", "")
    error = call.excinfo.value
    if hasattr(report, "wasxfail"):
        return Phase(call.when, "xfailed", report.wasxfail.removeprefix("reason: "))
    if report.skipped:
        return Phase(call.when, "skipped", str(error))
    summary = call.excinfo.exconly(tryshort=True).strip().partition("\n")[0]
    return Phase(call.when, "failed", summary, report.longreprtext, is_secondary(error))
