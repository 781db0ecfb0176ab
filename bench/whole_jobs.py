"""Cases that are timed from outside: an empty job, and the examples."""

import os
import re

from bench import peers
from bench.cases import Case
from bench.contenders import Contender
from bench.jobs import run_whole
from bench.results import Measurement

STARTS_PER_ROUND = 3
_COUNTERS = re.compile(r"^allreduce\.\w+: \d+ calls\n", re.MULTILINE)  # only ucomm has them

Printed = dict[Case, str]  # by the first contender to run an example; the others must match it


def measure(contender: Contender, case: Case, printed: Printed) -> Measurement:
    """Time a whole job."""
    if case.method == "startup":
        command = contender.command(case.ranks, "bench.empty", contender.library, str(case.ranks))
        samples = [run_whole(command, contender.environment)[0] for _ in range(STARTS_PER_ROUND)]
        return Measurement(case, "time", samples, right=True)
    folder = "examples" if contender.library == "ucomm" else "bench.examples"
    command = contender.command(case.ranks, f"{folder}.{case.operation}")
    environment = dict(contender.environment)
    if case.operation == "train":
        environment["PYTHONPATH"] = os.pathsep.join(peers.import_path(peers.DIGITS))
    seconds, text = run_whole(command, environment)
    text = _COUNTERS.sub("", text)
    right = bool(text) and text == printed.setdefault(case, text)
    return Measurement(case, "time", [seconds], right)


def uses_ucc(contender: Contender) -> bool:
    """Whether UCC's own trace shows an allreduce. Open MPI falls back without a word."""
    command = contender.command(2, "bench.examples.fft")
    _, text = run_whole(command, contender.environment | {"UCC_COLL_TRACE": "info"})
    return bool(re.search(r"UCC_COLL.*Allreduce", text))
