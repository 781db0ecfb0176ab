"""Turns measurements into Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bench import distance
from bench.cases import LIMITS, Case
from bench.results import Measurement

ABSENT = "-"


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
            return _number(scale * self.median)
        low, high = np.percentile(self.samples, [25, 75])
        return f"{_number(scale * self.median)} ±{(high - low) / 2 / self.median:.0%}"


Rows = dict[tuple[Case, str], list[Summary]]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _summarize(measurements: Iterable[Measurement]) -> Rows:
    rows: dict[tuple[Case, str], dict[str, Summary]] = {}
    for each in measurements:
        row = rows.setdefault((each.case, each.figure), {})
        summary = row.setdefault(each.label, Summary(each))
        summary.samples += each.samples
        summary.right &= each.right
    return {key: list(row.values()) for key, row in rows.items()}


def _by_distance(measurements: Sequence[Measurement]) -> Iterator[tuple[str, Rows]]:
    """The samples taken with the cores near, those with them far apart, and those of whole jobs."""
    for far in (False, True):
        chosen, distances = [], []
        for each in measurements:
            pairs = zip(each.samples, each.distances, strict=False)
            if kept := [pair for pair in pairs if distance.is_far(pair[1]) == far]:
                chosen.append(replace(each, samples=[seconds for seconds, _ in kept]))
                distances += [nanoseconds for _, nanoseconds in kept]
        if chosen:
            yield f"cores {np.median(distances):.0f} ns apart", _summarize(chosen)
    yield "whole jobs", _summarize(each for each in measurements if not each.distances)


def _best(summaries: Iterable[Summary]) -> Summary | None:
    """The lowest median. A wrong result is chosen only when there is nothing else."""
    return min(summaries, key=lambda each: (not each.right, each.median), default=None)


def _of(contender: str, row: list[Summary]) -> Summary | None:
    return _best(each for each in row if each.first.contender == contender)


def _text(summary: Summary | None, scale: float = 1e6) -> str:
    return summary.text(scale) if summary else ABSENT


def _contenders(rows: Rows) -> list[str]:
    return list(dict.fromkeys(each.first.contender for row in rows.values() for each in row))


def _table(title: str, header: list[str], body: list[list[str]]) -> str:
    if not body:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [
        " | ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])])
        for cells in (header, rule, *body)
    ]
    return f"\n### {title}\n\n" + "".join(f"| {line} |\n" for line in lines)


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def _ratios(rows: Rows, where: str, with_targets: bool) -> str:
    body = []
    for (case, _), row in rows.items():
        ours = _of("ucomm", row)
        peer = _best(each for each in row if each.first.contender != "ucomm")
        ratio = peer.median / ours.median if ours and peer and ours.right and peer.right else None
        target = case.target if with_targets else None
        body.append(
            [
                case.name,
                str(case.ranks),
                _text(ours),
                (ours and ours.first.algorithm) or ABSENT,
                _text(peer),
                peer.first.label if peer else ABSENT,
                f"{ratio:.2f}" if ratio else ABSENT,
                f"{target:g}" if target else ABSENT,
                _verdict(ratio >= target) if ratio and target else ABSENT,
            ]
        )
    header = ["Case", "Ranks", "ucomm", "Algorithm", "Best peer", "Which", "Ratio", "Target", ""]
    return _table(f"Microseconds, and the best peer's time over ours: {where}", header, body)


def _peers(rows: Rows, where: str) -> str:
    names = [name for name in _contenders(rows) if name != "ucomm"]
    body = [
        [case.name, str(case.ranks), *(_text(_of(name, row)) for name in names)]
        for (case, _), row in rows.items()
    ]
    title = f"Microseconds for each peer: {where}"
    return _table(title, ["Case", "Ranks", *names], body) if len(names) > 1 else ""


def _limits(rows: Rows) -> str:
    names, body = _contenders(rows), []
    for (case, figure), row in rows.items():
        (limit, unit), ours = LIMITS[figure], _of("ucomm", row)
        figures = [_text(_of(name, row), scale=1) for name in names]
        verdict = _verdict(ours.median < limit) if ours and ours.right else ABSENT
        body.append([case.name, f"{figure} ({unit})", *figures, str(limit), verdict])
    return _table("Waiting and memory, per rank", ["Case", "Figure", *names, "Limit", ""], body)


def comparison(measurements: Sequence[Measurement], with_targets: bool) -> str:
    """ucomm against the best peer, every peer, and the figures that have limits."""
    times = list(_by_distance([each for each in measurements if each.figure == "time"]))
    others = _summarize(each for each in measurements if each.figure != "time")
    ratios = [_ratios(rows, where, with_targets) for where, rows in times]
    return "".join([*ratios, *(_peers(rows, where) for where, rows in times), _limits(others)])


def algorithms(measurements: Sequence[Measurement]) -> str:
    """A table for each collective and rank count: sizes down, forced algorithms across."""
    return "".join(_algorithms(rows, where) for where, rows in _by_distance(measurements))


def _algorithms(rows: Rows, where: str) -> str:
    groups: dict[tuple[str, int], dict[Case, dict[str, Summary]]] = {}
    for (case, _), row in rows.items():
        group = groups.setdefault((case.operation, case.ranks), {})
        group[case] = {each.first.variant: each for each in row}
    tables = []
    for (operation, ranks), group in groups.items():
        names = list(dict.fromkeys(name for row in group.values() for name in row if name))
        body = []
        for case, by_name in group.items():
            fastest = _best(each for name, each in by_name.items() if name)
            body.append(
                [
                    case.name,
                    *(_text(by_name.get(name)) for name in (*names, "")),
                    by_name[""].first.algorithm if "" in by_name else ABSENT,
                    fastest.first.variant if fastest else ABSENT,
                ]
            )
        header = ["Case", *names, "Unforced", "Chosen", "Fastest"]
        tables.append(_table(f"{operation} on {ranks} ranks, microseconds: {where}", header, body))
    return "".join(tables)
