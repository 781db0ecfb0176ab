"""Times MPI.File beside MPICH's ROMIO, Open MPI's OMPIO and pwrite, and prints Markdown tables.

.venv/bin/python -m bench.files [--ranks N] [--rounds N] [--places ...] [--cases ...]
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict

from bench import peers
from bench.contenders import FRONT, Contender, contenders
from bench.jobs import run_whole

COLUMNS = {FRONT: "ucomm", "mpich": "ROMIO", "openmpi": "OMPIO", "pwrite": "`pwrite`"}
PLACES = {
    "tmpfs": "On tmpfs",
    "cached": "On disk, through the page cache",
    "cold": "On disk: writes end with `Sync`, and reads start uncached",
    "calls": "Small calls on tmpfs",
}
Samples = dict[str, dict[str, list[float]]]  # by case and contender


def measure(entrants: list[Contender], place: str, options: argparse.Namespace) -> Samples:
    """Run a job of each contender in each round, with a different one first."""
    samples: Samples = defaultdict(lambda: defaultdict(list))
    parent = "/dev/shm" if place in ("tmpfs", "calls") else options.disk
    for turn in range(options.rounds):
        first = turn % len(entrants)
        for each in entrants[first:] + entrants[:first]:
            with tempfile.TemporaryDirectory(prefix="bench-files-", dir=parent) as folder:
                arguments = "bench.files.rank", folder, place, *options.cases
                _, printed = run_whole(
                    each.command(options.ranks, *arguments),
                    each.environment | {"OMPI_MCA_io": "ompio"},
                )
            lines = [line for line in printed.splitlines() if line.startswith('["')]
            for case, way, seconds in map(json.loads, lines):
                samples[case][each.name if way == "MPI" else way] += seconds
    return samples


def print_table(place: str, samples: Samples) -> None:
    """Print the medians, and the better peer's over ucomm's."""
    unit, scale = ("µs", 1e6) if place == "calls" else ("ms", 1e3)
    names = [name for name in COLUMNS if any(name in timed for timed in samples.values())]
    print(f"| {PLACES[place]}, {unit} |", *(f"{COLUMNS[name]} |" for name in names), "Ratio |")
    print("|---|" + "--:|" * (len(names) + 1))
    for case, timed in samples.items():
        medians = {name: scale * statistics.median(seconds) for name, seconds in timed.items()}
        cells = (f"{medians[name]:.3g} |" if name in medians else "|" for name in names)
        ratio = min(medians["mpich"], medians["openmpi"]) / medians[FRONT]
        print(f"| {case} |", *cells, f"{ratio:.2f} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.files", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="jobs of each contender")
    parser.add_argument("--places", nargs="+", choices=PLACES, default=list(PLACES))
    parser.add_argument("--cases", nargs="+", default=["*"], help="patterns of their names")
    parser.add_argument("--disk", default=str(peers.ROOT / "build"), help="a folder on the disk")
    options = parser.parse_args()
    entrants = [each for each in contenders("shm", options.ranks) if each.name in COLUMNS]
    for each in entrants:
        peers.install(each.package or peers.OURS)
    for place in options.places:
        print_table(place, measure(entrants, place, options))


if __name__ == "__main__":
    main()
