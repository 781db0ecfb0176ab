"""Turns measurements into Markdown tables."""

from collections.abc import Sequence

from bench.cases import DICT_TARGETS, FRONT_SECONDS, LIMITS, SCALING, Case
from bench.contenders import FRONT, OUR_NAMES
from bench.peers import OURS
from bench.results import Measurement
from bench.tables import (
    ABSENT,
    Rows,
    Summary,
    best,
    best_peer,
    by_case,
    by_distance,
    cell,
    match,
    matches,
    names_in,
    number,
    of,
    sides,
    summarize,
    table,
    verdict,
)

SMALL_BYTES = 64  # up to here, a call's time is its overhead


def _ratio(peer: Summary | None, ours: Summary | None) -> float | None:
    return peer.median / ours.median if ours and peer and ours.right and peer.right else None


def _ratios(rows: Rows, where: str) -> str:
    body = []
    for (case, _), row in rows.items():
        ours, front, peer = of(OURS, row), of(FRONT, row), best_peer(row)
        ratio, front_ratio = _ratio(peer, ours), _ratio(peer, front)
        target = case.target if case.transport == "shm" else None
        body.append(
            [
                case.name,
                str(case.ranks),
                cell(ours),
                (ours and ours.first.algorithm) or ABSENT,
                cell(peer),
                peer.first.label if peer else ABSENT,
                f"{ratio:.2f}" if ratio else ABSENT,
                f"{target:g}" if target else ABSENT,
                verdict(ratio >= target) if ratio and target else ABSENT,
                cell(front),
                f"{front_ratio:.2f}" if front_ratio else ABSENT,
            ]
        )
    header = ["Case", "Ranks", "ucomm", "Algorithm", "Best peer", "Which", "Ratio", "Target", ""]
    header += [FRONT, "Ratio"]
    return table(f"Microseconds, and the best peer's time over ours: {where}", header, body)


def _peers(rows: Rows, where: str) -> str:
    names = [name for name in names_in(rows) if name not in OUR_NAMES]
    body = [
        [case.name, str(case.ranks), *(cell(of(name, row)) for name in names)]
        for (case, _), row in rows.items()
    ]
    title = f"Microseconds for each peer: {where}"
    return table(title, ["Case", "Ranks", *names], body) if len(names) > 1 else ""


def _limits(rows: Rows) -> str:
    names, body = names_in(rows), []
    for (case, figure), row in rows.items():
        (limit, unit), ours = LIMITS[figure], of("ucomm", row)
        figures = [cell(of(name, row), scale=1) for name in names]
        judged = verdict(ours.median < limit) if ours and ours.right else ABSENT
        body.append([case.name, f"{figure} ({unit})", *figures, str(limit), judged])
    return table("Waiting and memory, per rank", ["Case", "Figure", *names, "Limit", ""], body)


def _front(measurements: Sequence[Measurement]) -> str:
    body = []
    for case, group in by_case(measurements).items():
        if (case.ranks, case.transport, case.method) != (2, "shm", "time") or case.count:
            continue
        front, own = sides(group, FRONT)[0], sides(group, OURS)[0]
        # The first variant is the same call as ucomm's own.
        found = match([each for each in front if each.variant == front[0].variant], own)
        if found and case.nbytes <= SMALL_BYTES:
            extra = found.seconds - found.rival_seconds
            times = [number(1e6 * found.rival_seconds), number(1e6 * found.seconds)]
            judged = verdict(extra <= FRONT_SECONDS) if found.distance != "mixed" else ABSENT
            body.append([case.name, *times, f"{1e6 * extra:+.3f}", found.distance, judged])
    title = f"Microseconds that the mpi4py API adds to a call; limit {1e6 * FRONT_SECONDS:g}"
    return table(title, ["Case", OURS, FRONT, "Extra", "Distance", ""], body)


def _dicts(measurements: Sequence[Measurement]) -> str:
    body = []
    for case, group in by_case(measurements).items():
        for name in OUR_NAMES if case.operation == "send_dict" else ():
            ours, peers = sides(group, name)
            ours = [each for each in ours if each.variant != "pkl5"]
            for way, target in DICT_TARGETS.items():
                if found := match(ours, [each for each in peers if each.variant == way]):
                    times = [number(1e6 * found.seconds), number(1e6 * found.rival_seconds)]
                    judged = [f"{found.ratio:.2f}", str(target), verdict(found.ratio >= target)]
                    body.append(
                        [name, case.transport, *times, found.rival, found.distance, *judged]
                    )
    header = ["`send` on", "Over", "Time", "Best peer", "Which", "Distance", "Ratio", "Target", ""]
    return table("Microseconds to send a dict that holds a 16 MiB array", header, body)


def _scaling(measurements: Sequence[Measurement]) -> str:
    body = []
    scaled = [each for each in measurements if each.case.count]
    for operation, count in SCALING.items():
        for name in dict.fromkeys(each.contender for each in scaled):
            own = [e for e in scaled if (e.case.operation, e.contender) == (operation, name)]
            few, many = ([e for e in own if e.case.count == n] for n in (count, 10 * count))
            if found := match(few, many):
                times = [number(1e3 * found.seconds), number(1e3 * found.rival_seconds)]
                body.append(
                    [operation, name, str(count), *times, f"{found.ratio:.1f}", found.distance]
                )
    header = ["What", "Contender", "Count", "Time", "Ten times as many", "Factor", "Distance"]
    return table("Milliseconds as the count grows", header, body)


def _examples(measurements: Sequence[Measurement]) -> str:
    whole = [each for each in measurements if each.case.method == "example"]
    rows, body = summarize(whole), []
    ratios = {(name, m.case): f"{m.ratio:.2f}" for name in OUR_NAMES for m in matches(whole, name)}
    for (case, _), row in rows.items():
        peer = best_peer(row)
        cells = [case.name, str(case.ranks), cell(peer, 1), peer.first.label if peer else ABSENT]
        for name in OUR_NAMES:
            cells += [cell(of(name, row), 1), ratios.get((name, case), ABSENT)]
        body.append(cells)
    header = ["Example", "Ranks", "Best peer", "Which", OURS, "Ratio", FRONT, "Ratio"]
    return table("Seconds for the examples, whole", header, body)


def particulars(measurements: Sequence[Measurement]) -> str:
    """The tables of the cases that are judged by more than a ratio."""
    others = summarize(each for each in measurements if each.figure != "time")
    tables = [make(measurements) for make in (_front, _dicts, _scaling, _examples)]
    return "".join([*tables, _limits(others)])


def comparison(measurements: Sequence[Measurement]) -> str:
    """Every case: ucomm against the best peer, and every peer."""
    timed = [each for each in measurements if each.figure == "time"]
    times = [
        (f"{transport}, {where}", rows)
        for transport in ("shm", "tcp")
        for where, rows in by_distance([e for e in timed if e.case.transport == transport])
    ]
    return "".join(make(rows, where) for make in (_ratios, _peers) for where, rows in times)


def algorithms(measurements: Sequence[Measurement]) -> str:
    """A table for each collective and rank count: sizes down, forced algorithms across."""
    return "".join(_algorithms(rows, where) for where, rows in by_distance(measurements))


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
            fastest = best(each for name, each in by_name.items() if name)
            body.append(
                [
                    case.name,
                    *(cell(by_name.get(name)) for name in (*names, "")),
                    by_name[""].first.algorithm if "" in by_name else ABSENT,
                    fastest.first.variant if fastest else ABSENT,
                ]
            )
        header = ["Case", *names, "Unforced", "Chosen", "Fastest"]
        tables.append(table(f"{operation} on {ranks} ranks, microseconds: {where}", header, body))
    return "".join(tables)
