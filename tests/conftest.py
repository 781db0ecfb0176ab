import re

import pytest
from support.jobs import Job

pytest_plugins = ["support.overlap", "support.processes", "support.pytorch", "support.short_jobs"]

# Each idle rank keeps what its largest test has left in the heap.
MOST_IDLE_RANKS = 40


@pytest.fixture(scope="session")
def running_jobs():
    """By their places, the one that was used longest ago first."""
    jobs = {}
    yield jobs
    for running in jobs.values():
        running.close()


@pytest.fixture(scope="module")
def job(running_jobs):
    """``job(size, transport, hosts)`` gives a running Job, which tests share until one fails."""

    def get(size, transport="shm", hosts=None):
        key = size, transport, hosts and tuple(hosts)
        found = running_jobs.pop(key, None)
        running_jobs[key] = found if found and found.alive else Job(size, transport, hosts)
        return running_jobs[key]

    yield get
    while sum(running.size for running in running_jobs.values()) > MOST_IDLE_RANKS:
        running_jobs.pop(next(iter(running_jobs))).close()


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
