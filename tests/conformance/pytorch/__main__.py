"""Runs the distributed tests in PyTorch's wheel, unedited, on ucomm and on Gloo.

It fails if a case passes on Gloo but not on ucomm, unless differences.toml says why.
"""

import argparse
import json
import sys
import textwrap
import time
import tomllib
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from conformance.pytorch.suite import Suite

DIFFERENCES = tomllib.loads(Path(__file__).with_name("differences.toml").read_text())
BACKENDS = "ucomm", "gloo"


def span(text):
    start, stop = text.split(":")
    return slice(int(start or 0), int(stop) if stop else None)


def parse():
    parser = argparse.ArgumentParser("scripts/torch-conformance", description=__doc__)
    add = parser.add_argument
    add("-n", dest="ranks", type=int, default=2, help="ranks (default: %(default)s)")
    add("-k", dest="cases", action="append", help="only cases whose name contains this")
    add("-j", dest="jobs", type=int, default=4, help="cases at a time (default: %(default)s)")
    add("--part", type=span, default=":", help="only these places in the list, such as 0:100")
    add("--limit", type=float, default=120, help="seconds for a case (default: %(default)s)")
    add("--report", type=Path, help="write every case's result to this file, as JSON")
    options = parser.parse_args()
    if options.ranks < 2 or options.jobs < 1:
        parser.error("-n needs at least 2, and -j at least 1")
    return options


def run_all(suite, names, options):
    """Yield each case's name, backend and result as it ends."""
    waiting = [(name, backend) for name in reversed(names) for backend in BACKENDS]
    running = {}
    try:
        while waiting or running:
            while waiting and len(running) < options.jobs:
                case = waiting.pop()
                running[case] = suite.start(*case), time.monotonic() + options.limit
            ended = wait([job.reader for job, _ in running.values()], 1)
            for case, (job, deadline) in list(running.items()):
                if job.reader in ended or time.monotonic() > deadline:
                    yield *case, running.pop(case)[0].finish()
    finally:
        for job, _ in running.values():
            job.finish()


def compare(name, ours, theirs):
    """Print what is remarkable about a case, and return whether it is a fault of ucomm's."""
    if ours.outcome != theirs.outcome or ours.outcome == "failed":
        print(f"{name}: {ours.outcome} on ucomm, {theirs.outcome} on Gloo", flush=True)
    if theirs.outcome != "passed" or ours.outcome == "passed":
        return False
    print(textwrap.indent(DIFFERENCES.get(name, ours.detail.rstrip()), "    "), flush=True)
    return name not in DIFFERENCES


def main():
    options = parse()
    suite = Suite(options.ranks)
    names = [name for name in suite.names if any(text in name for text in options.cases or [""])]
    names = names[options.part]
    if not names:
        sys.exit("scripts/torch-conformance: no case is chosen")
    halves, results, faults = {name: {} for name in names}, {}, 0
    with suppress(KeyboardInterrupt):  # the counts so far are still worth having
        for name, backend, result in run_all(suite, names, options):
            halves[name][backend] = result
            if len(halves[name]) == len(BACKENDS):
                results[name] = halves[name]
                faults += compare(name, *(results[name][each] for each in BACKENDS))
    if options.report:
        options.report.write_text(json.dumps(results, indent=1))
    version = sys.modules["torch"].__version__
    print(f"\nPyTorch {version} on {options.ranks} ranks, {len(results)} of {len(names)} cases")
    counts = [Counter(each[backend].outcome for each in results.values()) for backend in BACKENDS]
    print(f"{'':8}{'ucomm':>7}{'Gloo':>7}")
    for outcome in "passed", "failed", "skipped":
        print(f"{outcome:8}{counts[0][outcome]:7}{counts[1][outcome]:7}")
    print(f"{faults} pass on Gloo only, for no known reason")
    return 1 if faults or len(results) < len(names) else 0


if __name__ == "__main__":
    sys.exit(main())
