"""Draws the sweep: a dot for each case, at the best peer's time over ours."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.cases import KIB, MIB, size_label
from bench.contenders import FRONT
from bench.peers import OURS
from bench.results import Measurement
from bench.summary import is_balanced
from bench.sweep import LARGEST_PART, SIZES
from bench.tables import Match, matches

# Each contender's label, its colour, and a factor that sets its dots beside the other's.
SERIES = {
    OURS: ("ucomm's API", "#1f6fb4", 0.85),
    FRONT: ("mpi4py program on ucomm", "#e07b00", 1.18),
}
TRANSPORTS = {"shm": "Shared memory", "tcp": "TCP on loopback"}
SIZE_TICKS = (8, 256, 8 * KIB, 256 * KIB, 8 * MIB)
RATIO_TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)


def _series(axes: Axes, name: str, found: Sequence[Match]) -> None:
    label, colour, shift = SERIES[name]
    columns: dict[int, list[float]] = {}
    for each in found:
        size = SIZES[-1] if each.case.nbytes == LARGEST_PART else each.case.nbytes
        columns.setdefault(size, []).append(each.ratio)
    sizes = sorted(columns)
    dots = [(shift * size, ratio) for size in sizes for ratio in columns[size]]
    axes.plot(*zip(*dots, strict=True), ".", color=colour, alpha=0.35, markeredgewidth=0)
    label += f": {geometric_mean(each.ratio for each in found):.2f}"
    axes.plot(sizes, [geometric_mean(columns[size]) for size in sizes], color=colour, label=label)


def draw(measurements: Sequence[Measurement], file: Path) -> None:
    """Save a panel for each transport, with a line through each size's geometric mean."""
    balanced = [each for each in measurements if is_balanced(each.case) and each.case.nbytes]
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(TRANSPORTS), sharey=True)
    for axes, (transport, title) in zip(panels, TRANSPORTS.items(), strict=True):
        axes.set(title=title, xscale="log", yscale="log", xlabel="Bytes for each peer")
        axes.set_xticks(SIZE_TICKS, map(size_label, SIZE_TICKS))
        axes.set_yticks(RATIO_TICKS, (f"{ratio:g}" for ratio in RATIO_TICKS))
        axes.minorticks_off()
        axes.axhline(1, color="black", linewidth=0.8)
        axes.grid(axis="y", color="#e4e4e4")
        for name in SERIES:
            if found := matches((e for e in balanced if e.case.transport == transport), name):
                _series(axes, name, found)
                axes.legend(title="Geometric mean", frameon=False, loc="upper left")
    panels[0].set_ylabel("Best MPI's time over ours")
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": OURS, "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
