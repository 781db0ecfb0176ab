import re

import pytest
from support.jobs import Job

pytest_plugins = ["support.overlap", "support.processes", "support.pytorch", "support.short_jobs"]


@pytest.fixture(scope="session")
def job():
    """``job(size, transport, hosts)`` gives a running Job, which tests share until one fails."""
    jobs = {}

    def get(size, transport="shm", hosts=None):
        key = size, transport, hosts and tuple(hosts)
        if key not in jobs or not jobs[key].alive:
            jobs[key] = Job(size, transport, hosts)
        return jobs[key]

    yield get
    for running in jobs.values():
        running.close()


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
