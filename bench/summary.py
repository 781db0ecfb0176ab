"""The sweep's measures against their targets, its losing cases, and the machine's limits."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import geometric_mean, median

from bench import sweep
from bench.cases import KIB, MIB, Case, size_label
from bench.contenders import BARE, FRONT, OUR_NAMES, PERFTEST
from bench.peers import OURS
from bench.results import Measurement
from bench.tables import (
    ABSENT,
    DISTANCES,
    Match,
    by_case,
    match,
    matches,
    number,
    sides,
    table,
    verdict,
)

COPY_TARGET = 1.25  # a 64 MiB allreduce on 2 ranks, over one copy of it
_BALANCED = {case for ranks in sweep.RANKS for case in sweep.balanced(ranks)}
_REDUCTIONS = ("reduce", "scan")


def is_balanced(case: Case) -> bool:
    """Whether a case counts in the geometric means."""
    return replace(case, transport="shm") in _BALANCED


def _is_allreduce(case: Case) -> bool:
    return case == Case("allreduce", case.nbytes, case.ranks, fresh=case.fresh)


def _is_float16_sum(case: Case) -> bool:
    return case.dtype == "float16" and any(word in case.operation for word in _REDUCTIONS)


def _ratio(found: Match) -> float:
    return found.ratio


def _mean(found: Sequence[Match]) -> str:
    return f"{geometric_mean(map(_ratio, found)):.2f}" if found else ABSENT


def _measure(title: str, found: Sequence[Match], target: float, worst: bool = False) -> list[str]:
    if not found:
        return []
    lowest = min(found, key=_ratio)
    ratio = lowest.ratio if worst else geometric_mean(map(_ratio, found))
    which = f"{lowest.ratio:.2f}: `{lowest.case.name}`, {lowest.case.ranks} ranks"
    which += ", mixed distances" if lowest.distance == "mixed" else ""
    return [title, f"{ratio:.2f}", f"{target:g}", verdict(ratio >= target), str(len(found)), which]


def _seconds(measurements: Sequence[Measurement], case: Case, name: str) -> float | None:
    """The median at whatever distance."""
    own = (each for each in measurements if (each.case, each.contender) == (case, name))
    samples = [sample for each in own if each.right for sample in each.samples]
    return median(samples) if samples else None


def _over_a_copy(measurements: Sequence[Measurement]) -> list[str]:
    total, copy = (
        _seconds(measurements, Case(name, 64 * MIB, 2), OURS) for name in ("allreduce", "copy")
    )
    if not (total and copy):
        return []
    judged = f"at most {COPY_TARGET}", verdict(total / copy <= COPY_TARGET)
    times = f"{number(1e3 * total)} ms over {number(1e3 * copy)} ms"
    return [
        "64 MiB allreduce on 2 ranks, over one copy",
        f"{total / copy:.2f}",
        *judged,
        "1",
        times,
    ]


def _measures(own: list[Match], front: list[Match], last_row: list[str]) -> str:
    shm, tcp = ([each for each in own if each.case.transport == name] for name in ("shm", "tcp"))
    allreduces = [each for each in shm if _is_allreduce(each.case)]
    small = [each for each in allreduces if each.case.nbytes <= 4 * KIB]
    large = [each for each in allreduces if each.case.nbytes in sweep.LARGE_ALLREDUCES]
    gradients = [each for each in shm if each.case.operation == "gradients"]
    balanced = [each for each in shm if is_balanced(each.case)]
    front = [each for each in front if each.case.transport == "shm" and is_balanced(each.case)]
    rows = [
        _measure("Geometric mean, shared memory, ucomm's API", balanced, 2.2),
        _measure("The same for the mpi4py program", front, 2.2),
        _measure("Worst case, shared memory", shm, 0.95, worst=True),
        _measure("allreduce up to 4 KiB, geometric mean", small, 5),
        _measure("allreduce from 4 MiB, geometric mean", large, 1.7),
        _measure("Geometric mean, TCP", tcp, 1.4),
        _measure("Worst case, TCP", tcp, 0.85, worst=True),
        _measure("200 gradient arrays, geometric mean", gradients, 2),
        last_row,
    ]
    header = ["Measure", "Ratio", "Target", "", "Cases", "The worst of them"]
    return table("The best peer's time over ours", header, [row for row in rows if row])


def _breakdown(found: dict[str, list[Match]]) -> str:
    kinds: dict[str, Callable[[Case], bool]] = {
        "All": lambda case: True,
        **{f"{n} ranks": lambda case, n=n: case.ranks == n for n in sweep.RANKS},
        "Up to 4 KiB": lambda case: case.nbytes < sweep.SMALLEST_FRESH,
        "Larger, inputs unchanged": lambda c: c.nbytes >= sweep.SMALLEST_FRESH and not c.fresh,
        "Larger, inputs rewritten": lambda case: case.fresh,
        "float16 reductions": _is_float16_sum,
        "All but those": lambda case: not _is_float16_sum(case),
    }
    columns = {
        f"{name}, {transport}": [
            each
            for each in found[name]
            if each.case.transport == transport and is_balanced(each.case)
        ]
        for transport in ("shm", "tcp")
        for name in OUR_NAMES
    }
    body = [
        [
            kind,
            *(_mean([each for each in column if fits(each.case)]) for column in columns.values()),
        ]
        for kind, fits in kinds.items()
    ]
    return table("Geometric means by kind of case", ["Cases", *columns], body)


def _losses(name: str, found: list[Match]) -> str:
    lost = sorted((each for each in found if each.ratio < 1), key=_ratio)
    body = [
        [
            f"`{each.case.name}`",
            str(each.case.ranks),
            each.case.transport,
            f"{each.ratio:.2f}",
            number(1e6 * each.seconds),
            number(1e6 * each.rival_seconds),
            each.rival,
            each.distance,
        ]
        for each in lost
    ]
    header = ["Case", "Ranks", "Over", "Ratio", name, "Best peer", "Which", "Distance"]
    return table(f"{name} loses {len(lost)} of {len(found)} cases; microseconds", header, body)


def _limits(measurements: Sequence[Measurement]) -> str:
    body = []
    for case, group in by_case(measurements).items():
        ours = sides(group, OURS)[0]
        if not (is_balanced(case) and case.operation == "oneway" and ours):
            continue
        bare, peer = match(ours, sides(group, PERFTEST)[0]), match(*sides(group, OURS))
        copies = [_seconds(measurements, Case(name, case.nbytes, 2), OURS) for name in sweep.COPIES]
        times = [*copies, *((bare.rival_seconds, bare.seconds) if bare else (None, None))]
        cells = [number(1e6 * each) if each else ABSENT for each in times]
        cells += [bare.distance if bare else ABSENT, f"{peer.ratio:.2f}" if peer else ABSENT]
        body.append([size_label(case.nbytes) + ", fresh" * case.fresh, case.transport, *cells])
    header = [
        "Size",
        "Over",
        "One copy",
        "Two at once",
        PERFTEST,
        OURS,
        "Distance",
        "Ratio to peers",
    ]
    return table("Microseconds one way, beside the limits", header, body)


def _beside_bare_c(measurements: Sequence[Measurement]) -> str:
    body = []
    for case, group in by_case(measurements).items():
        bare, peers = sides(group, BARE)
        ours = sides(group, OURS)[0]
        beside, reached = match(ours, bare), match(ours, peers)
        if beside and reached:
            times = [number(1e6 * each) for each in (beside.rival_seconds, beside.seconds)]
            ratios = [f"{each:.2f}" for each in (reached.ratio / beside.ratio, reached.ratio)]
            route = beside.rival.removeprefix(BARE).strip(" ()")
            body.append([f"`{case.name}`", case.transport, route, *times, beside.distance, *ratios])
    header = ["Case", "Over", "Best route", "Bare C", OURS, "Distance", "C's ratio", "Ours"]
    return table("Microseconds in bare C, and the ratios to the best peer", header, body)


def tables(measurements: Sequence[Measurement]) -> str:
    """All of them; nothing unless the measurements are from the sweep."""
    swept = {
        replace(case, transport=transport)
        for transport in ("shm", "tcp")
        for ranks in sweep.RANKS
        for case in sweep.sweep_cases(ranks, transport)
    }
    measurements = [each for each in measurements if each.case in swept]
    found = {name: matches(measurements, name) for name in (OURS, FRONT)}
    if not any(
        is_balanced(each.case) and each.case.nbytes for name in found for each in found[name]
    ):
        return ""
    counts = Counter(each.distance for each in found[OURS])
    distances = ", ".join(f"{count} `{where}`" for where, count in counts.most_common())
    return "".join(
        [
            _measures(found[OURS], found[FRONT], _over_a_copy(measurements)),
            *(_losses(name, found[name]) for name in OUR_NAMES),
            f"\n{DISTANCES} Of ucomm's cases: {distances}.\n",
            _breakdown(found),
            _limits(measurements),
            _beside_bare_c(measurements),
        ]
    )
