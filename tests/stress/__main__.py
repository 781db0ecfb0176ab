"""Runs seeded random programs on real ranks, and checks them against a NumPy model."""

import argparse
import importlib
import itertools
import os
import random
import shlex
import signal
import sys
import time

from stress import leftovers, plans, steps
from stress.supervisor import Failure, Supervisor, Tally


def parse_options():
    parser = argparse.ArgumentParser("scripts/stress", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, help="of the first job; the others count on (default: random)")
    add("--jobs", type=int, help="how many to run (default: 3, or as --seconds allows)")
    add("--seconds", type=float, help="start no job after this time")
    add("--kills", type=int, default=0, help="ranks killed in each job")
    add("--pauses", type=int, default=0, help="stops and sleeps in each job, of 2 ms to 4.5 s")
    add(
        "--interrupts", type=float, default=0, help="the share of calls with a Ctrl-C at a bytecode"
    )
    add("--deadlocks", type=float, default=0.3, help="the share of jobs that end in a real one")
    add("--transport", choices=plans.TRANSPORTS, help="(default: each in turn)")
    add("--ranks", type=int, help="(default: random)")
    add("--threads", type=int, help="of each rank (default: 1 to 3)")
    add("--rounds", type=int, help="of each job; memory is measured, or ranks shrink, after each")
    add("--steps", type=int, help="of each thread in each round")
    add("--fork", action="store_true", help="fork the ranks, which is cheaper than launching them")
    add("--patience", type=float, default=60, help="the seconds of silence that mean a hang")
    add("--plant", choices=plans.FAULTS, help="a fault that must make the run fail")
    options = parser.parse_args()
    if options.ranks is not None and not options.kills < options.ranks <= 16:
        parser.error("--ranks must be above --kills, and 16 at most")
    if not 0 <= options.kills <= 13:
        parser.error("--kills must be from 0 to 13")
    return options


def summary(tally):
    lines = [", ".join(f"{count:,} {name}" for name, count in tally.counts.items())]
    for kind, delays in sorted(tally.delays.items()):
        delays.sort()
        median, high = (delays[int(share * len(delays))] for share in (0.5, 0.99))
        lines.append(
            f"From a kill to an error, {kind}: median {median:.3f} s, 99% {high:.3f} s, "
            f"most {delays[-1]:.3f} s, of {len(delays):,}"
        )
    if tally.growth:
        figures = ", ".join(f"{name} {growth:+,}" for name, growth in tally.growth.items())
        lines.append(f"Most growth of a rank: {figures}")
    return "\n".join(lines)


def main():
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the job is ended too
    for name in [name for name in os.environ if name.startswith(("UCOMM_", "UCX_TLS"))]:
        if name != "UCOMM_UCX_DIR":
            del os.environ[name]
    leftovers.adopt_orphans()
    if options.fork:
        for module in "comm.join", "runtime.wait_report", "collectives.algorithms":
            importlib.import_module(f"ucomm.{module}")
        for dtype in steps.DTYPES:
            steps.pool(dtype)
    first = random.randrange(10**9) if options.seed is None else options.seed
    jobs = options.jobs or (None if options.seconds else 3)
    deadline = time.monotonic() + (options.seconds or float("inf"))
    total = Tally()
    for seed in itertools.islice(itertools.count(first), jobs):
        plan = plans.make_plan(seed, options)
        print(plan, flush=True)
        try:
            total.add(Supervisor(plan, options.fork, options.patience).run())
        except Failure as failure:
            again = shlex.join([*sys.argv[1:], "--seed", str(seed), "--jobs", "1"])
            print(f"{summary(total)}\nFAILED: {failure}\nTo repeat: scripts/stress {again}")
            return 1
        if time.monotonic() > deadline:
            break
    print(summary(total))
    return 0


sys.exit(main())
