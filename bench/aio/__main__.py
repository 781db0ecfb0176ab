"""Times ucomm.aio beside UCXX and asyncio's streams, or Dask over it beside Dask's TCP."""

import argparse
import fnmatch
import itertools
import json
import os
import select
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from bench import peers

HERE = Path(__file__).parent
JOB_SECONDS = 120
LOOPS = "asyncio", "uvloop"
TARGETS = {"8B": 3, "4MiB": 2}

# UCXX listens on every interface, so every job gets a network that has only loopback.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]

# UCXX's endpoints report failures, which by default keeps them off shared memory.
UCX_TUNINGS = {
    "": {},
    "+shm": {"UCX_MM_ERROR_HANDLING": "y"},
    "+shm+cma": {"UCX_MM_ERROR_HANDLING": "y", "UCX_CMA_MEMORY_INVALIDATE": "y"},
}


class Contender(NamedTuple):
    library: str
    loop: str
    environment: dict[str, str]

    @property
    def python(self) -> str:
        return (
            str(peers.prefix(peers.UCXX) / "bin/python")
            if self.library == "ucxx"
            else sys.executable
        )


def contenders() -> dict[str, Contender]:
    found = {}
    for loop in LOOPS:
        found[f"ucomm/{loop}"] = Contender("ucomm.aio", loop, {})
        found[f"ucomm-tcp/{loop}"] = Contender("ucomm.aio", loop, {"UCX_TLS": "tcp"})
        found[f"streams/{loop}"] = Contender("streams", loop, {})
        for mode in "thread", "thread-polling", "polling", "blocking":
            for tuning, settings in UCX_TUNINGS.items():
                environment = settings | {"UCXPY_PROGRESS_MODE": mode}
                found[f"ucxx-{mode}{tuning}/{loop}"] = Contender("ucxx", loop, environment)
    return found


def ping_pong(contender: Contender) -> dict[str, list[float]]:
    """Each side has a core to itself, unless it has a progress thread."""
    cores = list(map(str, sorted(os.sched_getaffinity(0))))
    has_thread = contender.environment.get("UCXPY_PROGRESS_MODE", "").startswith("thread")
    ours, theirs = [",".join(cores)] * 2 if has_thread else (cores[0], cores[-1])
    command = [contender.python, "-P", str(HERE / "peer.py"), contender.library, contender.loop]
    environment = os.environ | contender.environment | {"UCX_LOG_LEVEL": "error"}
    with subprocess.Popen([*command, theirs], env=environment, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            if not select.select([server.stdout], [], [], JOB_SECONDS)[0]:
                sys.exit(f"the server of {contender.library} has not started")
            return run([*command, ours, server.stdout.readline().decode()], environment)
        finally:
            server.kill()


def run(command: list[str], environment: dict[str, str] | None = None) -> dict[str, list[float]]:
    output = subprocess.check_output(command, env=environment, timeout=JOB_SECONDS)
    samples: dict[str, list[float]] = json.loads(output.splitlines()[-1])
    return samples


def report(samples: dict[str, dict[str, list[float]]], unit: str, scale: float) -> None:
    medians = {
        name: {case: statistics.median(values) * scale for case, values in cases.items()}
        for name, cases in samples.items()
    }
    cases = list(next(iter(medians.values())))
    print(f"| {unit} | {' | '.join(cases)} |\n|---|{'--:|' * len(cases)}")
    for name, row in medians.items():
        print(f"| {name} | {' | '.join(f'{row[case]:.4g}' for case in cases)} |")
    print()
    for loop, is_tuned in itertools.product(LOOPS, (False, True)):
        rivals = [
            name for name in fnmatch.filter(medians, f"ucxx*/{loop}") if ("+" in name) == is_tuned
        ]
        for case, target in TARGETS.items() if rivals and f"ucomm/{loop}" in medians else ():
            best = min(rivals, key=lambda name: medians[name][case])
            ratio = medians[best][case] / medians[f"ucomm/{loop}"][case]
            print(f"{case}: {ratio:.2f} times as fast as {best}; the target is {target}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/aio/run", description=__doc__)
    parser.add_argument("--dask", action="store_true", help="time Dask instead")
    parser.add_argument("--contenders", nargs="+", default=["*"], help="names or patterns")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--list", action="store_true", help="name the contenders")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    table = contenders()
    names = [
        name
        for name in (["ucomm", "tcp"] if options.dask else table)
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.contenders)
    ]
    if not names or options.rounds < 1:
        parser.error("nothing is left to time; see --list")
    if options.list:
        print(*names, sep="\n")
        return
    if not options.isolated:
        if any(name.startswith("ucxx") for name in names):
            peers.install(peers.UCXX)
        command = [*ISOLATED, sys.executable, "-P", "-m", "bench.aio", *sys.argv[1:], "--isolated"]
        os.execvp(command[0], command)
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in names}
    for round_ in range(options.rounds):
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            dask = [sys.executable, "-P", str(HERE / "cluster.py"), name]
            for case, values in (run(dask) if options.dask else ping_pong(table[name])).items():
                samples[name][case] += values
    report(samples, *("ms", 1e3) if options.dask else ("One way, µs", 1e6))


main()
