"""Formats the table that ``--stats`` prints."""

from collections import Counter
from collections.abc import Mapping

from ucomm._util.format import aligned
from ucomm.profiling.report.records import Batch

_LISTED_RANKS = 16


def summarize(
    latest: Mapping[int, Batch], charged: Mapping[int, Counter[str]], in_messages: Counter[int]
) -> list[str]:
    """Return the table's lines.

    ``latest`` has each rank's last batch. ``charged`` and ``in_messages`` have the time that others
    waited for each rank, in collectives and in point-to-point calls.
    """
    in_calls = {rank: sum(row[4] for row in batch["rows"]) for rank, batch in latest.items()}
    lifetimes = [batch["moment"] - batch["joined"] for batch in latest.values()]
    share = sum(in_calls.values()) / max(sum(lifetimes), 1)
    ranks = f"{len(latest)} rank{'s' * (len(latest) > 1)}"
    lines = [f"ucomm: {ranks} for {duration(max(lifetimes))}, {share:.0%} of it in these calls:"]
    lines += _calls(latest)
    if len(latest.keys() | charged.keys() | in_messages.keys()) > 1:
        lines += ["", *_ranks(in_calls, charged, in_messages)]
    return lines


def _calls(latest: Mapping[int, Batch]) -> list[str]:
    """The part of the table with a row for each call and algorithm, summed over the ranks."""
    totals: dict[tuple[str, str], list[int]] = {}
    for batch in latest.values():
        for name, algorithm, calls, nbytes, time, longest in batch["rows"]:
            old = totals.get((name, algorithm), [0, 0, 0, 0])
            new = [old[0] + calls, old[1] + nbytes, old[2] + time, max(old[3], longest)]
            totals[name, algorithm] = new
    table = [["call", "algorithm", "calls", "bytes", "time", "mean", "longest"]]
    for (name, algorithm), total in sorted(totals.items(), key=lambda item: -item[1][2]):
        calls, nbytes, time, longest = total
        if calls or nbytes:
            times = map(duration, (time, time // max(calls, 1), longest))
            table.append([name, algorithm or "-", f"{calls:,}", _volume(nbytes), *times])
    return aligned(table, left=2)


def _ranks(
    in_calls: dict[int, int], charged: Mapping[int, Counter[str]], in_messages: Counter[int]
) -> list[str]:
    """The part of the table with a row for each of the ranks that were waited for most."""
    everyone = sorted(in_calls.keys() | charged.keys() | in_messages.keys())
    in_collectives = {rank: sum(charged.get(rank, {}).values()) for rank in everyone}
    everyone.sort(key=lambda rank: -in_collectives[rank] - in_messages[rank])
    table = [["rank", "in calls", "waited for in collectives", "in messages"]]
    for rank in sorted(everyone[:_LISTED_RANKS]):
        times = in_calls.get(rank, 0), in_collectives[rank], in_messages[rank]
        table.append([str(rank), *map(duration, times)])
    lines = aligned(table, left=1)
    if len(everyone) > _LISTED_RANKS:
        lines.append(f"The other {len(everyone) - _LISTED_RANKS} ranks were waited for less.")
    worst = everyone[0]
    if time := in_collectives[worst] + in_messages[worst]:
        places = charged.get(worst, Counter()) + Counter(messages=in_messages[worst])
        lines.append(
            f"The others waited longest for rank {worst}: {duration(time)} in all, "
            f"most of it in {places.most_common(1)[0][0]}."
        )
    return lines


def duration(nanoseconds: int) -> str:
    """Format a time for the table, as in "1.25 ms"."""
    return _scaled(nanoseconds, 1000, ("ns", "us", "ms", "s")) if nanoseconds else "0"


def _volume(nbytes: int) -> str:
    return _scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB")) if nbytes else "0"


def _scaled(amount: float, step: int, units: tuple[str, ...]) -> str:
    power = 0
    while amount >= step and power < len(units) - 1:
        amount, power = amount / step, power + 1
    decimals = 0 if amount >= 100 or not power else 1 if amount >= 10 else 2
    return f"{amount:,.{decimals}f} {units[power]}"
