"""The benchmark's tables and targets."""

import statistics
from dataclasses import dataclass, field

MIB = 1 << 20
SIZES = [4096, MIB, 64 * MIB]

BACK_TO_BACK = "ucomm, back to back"
AFTER_KERNEL = "ucomm, a kernel before each call"
OVER_NCCL = "Host time of ucomm over NCCL"
BARE_NCCL = "Host time of bare NCCL"

# Microseconds at each size, for two ranks on one H100
TARGETS = {BACK_TO_BACK: [50, 50, 180], AFTER_KERNEL: [380, 380, 500]}
ADDED_TO_NCCL = 5


@dataclass
class Result:
    """Of one row. A size without samples was run on the simulated driver."""

    samples: dict[int, list[float]] = field(default_factory=dict)
    wrong: set[int] = field(default_factory=set)
    version: str = ""
    has_own_size: bool = False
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


def _markdown(rows: list[list[str]]) -> list[str]:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return [*(f"| {' | '.join(row)} |" for row in rows), ""] if rows[2:] else []


def tables(results: dict[str, Result], sizes: list[int]) -> list[str]:
    """Markdown lines, and then a line for each row that was skipped and each job that failed."""
    by_size, alone, notes = [["Contender", *map(_size, sizes)]], [["Case", "Size", "Time"]], []
    for name, result in results.items():
        label = f"{name} ({result.version})" if result.version else name
        if result.has_own_size:
            alone += [[label, _size(nbytes), _cell(result, nbytes)] for nbytes in result.samples]
        elif result.samples:
            by_size.append([label, *(_cell(result, nbytes) for nbytes in sizes)])
        if result.absence:
            notes.append(f"Skipped {name}: {result.absence}")
        if result.failure:
            notes.append(f"FAILED {name}: {result.failure}")
    return [*_markdown(by_size), *_markdown(alone), *notes]


def _microseconds(results: dict[str, Result], row: str, nbytes: int) -> float | None:
    """A row with a wrong result counts as not measured."""
    result = results.get(row, Result())
    samples = result.samples.get(nbytes)
    return 1e6 * statistics.median(samples) if samples and not result.wrong else None


def _verdict(measured: float | None, target: float) -> str:
    if measured is None:
        return "not measured"
    return f"{'met' if measured <= target else 'MISSED'} ({measured:.1f} µs)"


def targets(results: dict[str, Result]) -> list[str]:
    """A line for each target."""
    lines = []
    for row, limits in TARGETS.items():
        for nbytes, limit in zip(SIZES, limits, strict=True):
            verdict = _verdict(_microseconds(results, row, nbytes), limit)
            lines.append(f"Target of {limit} us for {row}, at {_size(nbytes)}: {verdict}")
    ours, bare = (_microseconds(results, row, SIZES[0]) for row in (OVER_NCCL, BARE_NCCL))
    verdict = _verdict(None if ours is None or bare is None else ours - bare, ADDED_TO_NCCL)
    return [*lines, f"Target of {ADDED_TO_NCCL} us of host time added to NCCL's: {verdict}"]
