"""The benchmark's table and its two targets."""

import statistics
from dataclasses import dataclass, field

MIB = 1 << 20
TARGET_BYTES = 64 * MIB
TIMES_STAGED_MPI = 10
TIMES_COPY = 4


@dataclass
class Result:
    """Of one contender. A size without samples was run on the simulated driver."""

    samples: dict[int, list[float]] = field(default_factory=dict)
    wrong: set[int] = field(default_factory=set)
    version: str = ""
    absence: str = ""
    failure: str = ""


def _size(nbytes: int) -> str:
    for unit, name in (MIB, "MiB"), (1024, "KiB"):
        if nbytes % unit == 0:
            return f"{nbytes // unit} {name}"
    return f"{nbytes} B"


def _cell(result: Result, nbytes: int) -> str:
    if nbytes in result.wrong:
        return "WRONG"
    if nbytes not in result.samples:
        return "-"
    if not result.samples[nbytes]:
        return "right, not timed"
    low, median, high = statistics.quantiles(result.samples[nbytes], n=4)
    return f"{1e6 * median:.1f} ± {1e6 * (high - low) / 2:.1f} µs"


def table(results: dict[str, Result], sizes: list[int]) -> list[str]:
    """Markdown lines, and then a line for each contender that was skipped or failed."""
    rows = [["Contender", *map(_size, sizes)], ["---"] * (len(sizes) + 1)]
    notes = []
    for name, result in results.items():
        if result.samples:
            label = f"{name} ({result.version})" if result.version else name
            rows.append([label, *(_cell(result, nbytes) for nbytes in sizes)])
        if result.absence:
            notes.append(f"Skipped {name}: {result.absence}")
        if result.failure:
            notes.append(f"FAILED {name}: {result.failure}")
    return [*(f"| {' | '.join(row)} |" for row in rows), "", *notes]


def targets(results: dict[str, Result]) -> list[str]:
    """A line for each target. A wrong result counts as no measurement."""
    medians = {
        name: statistics.median(result.samples[TARGET_BYTES])
        for name, result in results.items()
        if result.samples.get(TARGET_BYTES) and not result.wrong
    }
    faster = within = "not measured"
    if medians.keys() >= {"ucomm", "mpi4py-staged"}:
        ratio = medians["mpi4py-staged"] / medians["ucomm"]
        faster = f"{'met' if ratio >= TIMES_STAGED_MPI else 'MISSED'} ({ratio:.2f} times)"
    if medians.keys() >= {"ucomm", "copy"}:
        ratio = medians["ucomm"] / medians["copy"]
        within = f"{'met' if ratio <= TIMES_COPY else 'MISSED'} ({ratio:.2f} times)"
    prefix = f"Target at {_size(TARGET_BYTES)}"
    return [
        f"{prefix}, {TIMES_STAGED_MPI} times as fast as mpi4py staged through the host: {faster}",
        f"{prefix}, within {TIMES_COPY} times a device copy: {within}",
    ]
