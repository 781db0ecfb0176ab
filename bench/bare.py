"""The time of a message in bare C, by each route that a library could take: the machine's limit."""

import functools
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from bench import distance, peers
from bench.cases import Case
from bench.jobs import BASE_SECONDS, JobFailed
from bench.results import Measurement

OPERATIONS = ("oneway", "sendrecv")
SAMPLES, SAMPLE_SECONDS = 3, 0.003
_ROUTES = {"shm": ("ring", "cma", "cma-both"), "tcp": ("socket",)}
_FORBIDDEN = 2


def measure(case: Case) -> list[Measurement]:
    """Samples of each route for a blocking message between two cores; none for other cases."""
    cores = os.environ["BENCH_CORES"].split()
    if case.operation not in OPERATIONS or case.nonblocking or (case.ranks, len(cores)) != (2, 2):
        return []
    routes = _ROUTES[case.transport] * SAMPLES
    return [each for route in routes for each in _sample(case, route, cores)]


@functools.cache
def _program() -> Path:
    program = peers.prefix("bare")
    subprocess.run(["cc", "-O2", Path(__file__).with_suffix(".c"), "-o", program], check=True)
    return program


def _sample(case: Case, route: str, cores: list[str]) -> Iterator[Measurement]:
    """Nothing if the system forbids the route, or if the cores have moved meanwhile."""
    arguments = [route, case.operation, case.nbytes, int(case.fresh), SAMPLE_SECONDS, *cores]
    before = distance.nanoseconds()
    ended = subprocess.run(
        [_program(), *map(str, arguments)], capture_output=True, text=True, timeout=BASE_SECONDS
    )
    after = distance.nanoseconds()
    if ended.returncode not in (0, _FORBIDDEN):
        raise JobFailed(f"{route}: {ended.stderr}")
    if ended.returncode == 0 and distance.is_far(before) == distance.is_far(after):
        yield Measurement(case, "time", [float(ended.stdout)], True, route, distances=[after])
