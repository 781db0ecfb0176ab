"""Medians of the samples, ratios at like distances, and Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean

import numpy as np

from bench import distance
from bench.cases import Case
from bench.contenders import BARE, OUR_NAMES, PERFTEST
from bench.results import Measurement

ABSENT = "-"
NO_PEERS = (*OUR_NAMES, PERFTEST, BARE)


@dataclass
class Summary:
    """One contender and variant in one case, over all rounds."""

    first: Measurement
    samples: list[float] = field(default_factory=list)
    right: bool = True

    @property
    def median(self) -> float:
        return float(np.median(self.samples))

    def text(self, scale: float = 1e6) -> str:
        """The median, with half the range between the quartiles as its spread."""
        if not self.right:
            return "WRONG"
        if len(self.samples) == 1 or self.median == 0:
            return number(scale * self.median)
        low, high = np.percentile(self.samples, [25, 75])
        return f"{number(scale * self.median)} ±{(high - low) / 2 / self.median:.0%}"


Rows = dict[tuple[Case, str], list[Summary]]


def number(value: float) -> str:
    """Three significant digits, or all that stand before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def summarize(measurements: Iterable[Measurement]) -> Rows:
    """Pool the rounds."""
    rows: dict[tuple[Case, str], dict[str, Summary]] = {}
    for each in measurements:
        row = rows.setdefault((each.case, each.figure), {})
        summary = row.setdefault(each.label, Summary(each))
        summary.samples += each.samples
        summary.right &= each.right
    return {key: list(row.values()) for key, row in rows.items()}


def by_distance(measurements: Sequence[Measurement]) -> Iterator[tuple[str, Rows]]:
    """The samples taken with the cores near, those with them far apart, and those of whole jobs."""
    for far in (False, True):
        if chosen := _at(measurements, far):
            distances = [nanoseconds for each in chosen for nanoseconds in each.distances]
            yield f"cores {np.median(distances):.0f} ns apart", summarize(chosen)
    yield "whole jobs", summarize(each for each in measurements if not each.distances)


def best(summaries: Iterable[Summary]) -> Summary | None:
    """The lowest median. A wrong result is chosen only when there is nothing else."""
    return min(summaries, key=lambda each: (not each.right, each.median), default=None)


def of(contender: str, row: list[Summary]) -> Summary | None:
    """A contender's fastest variant."""
    return best(each for each in row if each.first.contender == contender)


def cell(summary: Summary | None, scale: float = 1e6) -> str:
    return summary.text(scale) if summary else ABSENT


def names_in(rows: Rows) -> list[str]:
    return list(dict.fromkeys(each.first.contender for row in rows.values() for each in row))


def table(title: str, header: list[str], body: list[list[str]]) -> str:
    """A heading and a table; nothing without rows."""
    if not body:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [
        " | ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])])
        for cells in (header, rule, *body)
    ]
    return f"\n### {title}\n\n" + "".join(f"| {line} |\n" for line in lines)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def best_peer(row: Iterable[Summary]) -> Summary | None:
    """The fastest MPI library."""
    return best(each for each in row if each.first.contender not in NO_PEERS)


@dataclass(frozen=True)
class Match:
    """One contender against the best of some rivals, in one case."""

    case: Case
    seconds: float
    rival_seconds: float
    rival: str
    distance: str

    @property
    def ratio(self) -> float:
        return self.rival_seconds / self.seconds


DISTANCES = (
    "Distance is that of the cores for both times; with `both`, they are geometric means of near"
    " and far. `*`: a rival ran only at the other distance, and was slower there. `mixed`: no"
    " distance had both sides' best, so the times are from different ones."
)


def _at(measurements: Iterable[Measurement], far: bool) -> list[Measurement]:
    chosen = []
    for each in measurements:
        pairs = zip(each.samples, each.distances, strict=False)
        if kept := [pair for pair in pairs if distance.is_far(pair[1]) == far]:
            samples, distances = map(list, zip(*kept, strict=True))
            chosen.append(replace(each, samples=samples, distances=distances))
    return chosen


def _row(measurements: Iterable[Measurement]) -> list[Summary]:
    return [each for row in summarize(measurements).values() for each in row if each.right]


def match(ours: Sequence[Measurement], rivals: Sequence[Measurement]) -> Match | None:
    """Compare one case's times, at the distances at which both sides' best have samples."""
    everyone = _row(rivals)
    ours_overall, rival_overall = best(_row(ours)), best(everyone)
    if not (ours_overall and rival_overall):
        return None
    complete, partial = {}, {}
    for where, far in ("near", False), ("far", True):
        present = _row(_at(rivals, far))
        mine, theirs = best(_row(_at(ours, far))), best(present)
        labels = {each.first.label for each in present}
        absent = best(each for each in everyone if each.first.label not in labels)
        if mine and theirs and not absent:
            complete[where] = mine, theirs
        elif mine and theirs and absent and theirs.median <= absent.median:
            partial[f"{where}*"] = mine, theirs
    otherwise = "mixed" if ours[0].distances else ABSENT
    pairs = complete or partial or {otherwise: (ours_overall, rival_overall)}
    times = [
        geometric_mean([each.median for each in side]) for side in zip(*pairs.values(), strict=True)
    ]
    where = next(iter(pairs)) if len(pairs) == 1 else "both" if complete else "both*"
    return Match(ours[0].case, *times, next(iter(pairs.values()))[1].first.label, where)


def by_case(measurements: Iterable[Measurement]) -> dict[Case, list[Measurement]]:
    """The measurements of times, case by case."""
    groups: dict[Case, list[Measurement]] = {}
    for each in measurements:
        if each.figure == "time":
            groups.setdefault(each.case, []).append(each)
    return groups


def sides(group: Sequence[Measurement], name: str) -> tuple[list[Measurement], list[Measurement]]:
    """A contender's measurements, and the peers'."""
    peers = [each for each in group if each.contender not in NO_PEERS]
    return [each for each in group if each.contender == name], peers


def matches(measurements: Iterable[Measurement], name: str) -> list[Match]:
    """A contender against the best peer, in every case that has both."""
    found = (match(*sides(group, name)) for group in by_case(measurements).values())
    return [each for each in found if each]
