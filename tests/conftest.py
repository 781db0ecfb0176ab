"""The fixtures that run jobs, and the hooks of the whole suite."""

import gc
import os
import re
import signal

import pytest
from support.jobs import JobPool

pytest_plugins = [
    "support.everyday",
    "support.overlap",
    "support.processes",
    "support.pytorch",
    "support.short_jobs",
]

# Each idle rank keeps what its largest test has left in the heap. Under AddressSanitizer that is
# about 200 MB, and three workers' 40 ranks would exhaust a machine's memory.
MOST_IDLE_RANKS = 12 if "ASAN_OPTIONS" in os.environ else 40


@pytest.fixture(scope="session")
def job_pool():
    pool = JobPool()
    yield pool
    pool.shrink(0)


@pytest.fixture(scope="module")
def job(job_pool):
    """``job(size, transport, hosts)`` gives a running Job, which tests share until one fails."""
    yield job_pool.get
    job_pool.shrink(MOST_IDLE_RANKS)


@pytest.fixture(autouse=True)
def signal_mask():
    """The launcher's ``main`` blocks signals, which the processes of later tests would inherit."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    yield
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all tests and their imports


def pytest_terminal_summary(terminalreporter, config):
    """Say which tests were left out for the parts that they need."""
    from support.networks import NO_NAMESPACES  # it imports a plugin, which pytest must load first

    left_out = re.findall(r"(?:^|and )not (\w+)", config.option.markexpr)
    for marker in config.getini("markers"):
        if marker.partition(":")[0] in left_out:
            terminalreporter.write_line(f"Left out, the tests marked {marker}")
    reasons = [str(report.longrepr[-1]) for report in terminalreporter.stats.get("skipped", [])]
    if lacking := [reason for reason in reasons if NO_NAMESPACES in reason]:
        reason = lacking[0].removeprefix("Skipped: ")
        terminalreporter.write_line(f"Left out, {len(lacking)} of the tests, which {reason}")
