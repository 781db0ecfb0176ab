"""Prefix reductions. Each algorithm serves both ``scan`` and ``exscan``."""

from ucomm.collectives.algorithms import move_patterns, reduce_patterns
from ucomm.collectives.algorithms.builder import Plan, Store, extent, narrow
from ucomm.collectives.algorithms.move_patterns import only
from ucomm.collectives.algorithms.schedule import OUTPUT, Span
from ucomm.collectives.algorithms.subgroups import Team, by_run


def chain(plan: Plan) -> None:
    """Each rank adds its input to the total that it is handed, and hands that on.

    Cost: n - 1 rounds; traffic 1. It has the fewest messages, and successive calls overlap.
    """
    total = data = _cut(plan, 1)
    is_last, prefix = plan.rank == plan.size - 1, None
    if not _is_exclusive(plan):
        if plan.rank > 0:
            total = reduce_patterns.absorb(plan, plan.everyone, plan.rank - 1, data)
        prefix = total
    elif plan.rank > 0:
        prefix = plan.place(Store.RESULT if is_last else Store.PREFIX, extent(data))
        plan.receive(plan.rank - 1, prefix)
        plan.wait()
        if not is_last:
            total = plan.fold(prefix, data, into=Store.FORWARD)
    if not is_last:
        plan.send(plan.rank + 1, total)
        plan.wait()
    _complete(plan, prefix)


def recursive_doubling(plan: Plan) -> None:
    """Pass running totals 1, 2, 4, ... ranks ahead; each round doubles the ranks they cover.

    Cost: log n rounds; traffic log n.
    """
    data = _cut(plan, 1)
    if _is_exclusive(plan):
        # OUTPUT may be INPUT, which only the last rank can do without.
        store = Store.RESULT if plan.rank == plan.size - 1 else Store.PREFIX
        _complete(plan, _total_before(plan, plan.everyone, data, store))
    else:
        plan.complete(_total_through(plan, plan.everyone, data))


def pairwise(plan: Plan) -> None:
    """Ordered. Rank s receives slice s of all inputs, folds each prefix, and sends them back.

    Each prefix is folded afresh, so a rank reads n / 2 times the data.
    Cost: 2 ceil((n - 1) / 8) rounds; traffic 2 (n - 1) / n.
    """
    lag = int(_is_exclusive(plan))
    givers, takers = range(plan.size - lag), range(lag, plan.size)
    data, result = _cut(plan, plan.size), Span(OUTPUT, 0, plan.size)
    slots = reduce_patterns.operand_slots(plan, narrow(data, only(plan.rank)))
    move_patterns.all_pairs(
        plan,
        plan.everyone,
        lambda rank: narrow(data, only(rank)) if plan.rank in givers else None,
        lambda rank: slots[rank] if rank in givers else None,
    )
    # Going down, each prefix can overwrite an operand that no later one needs.
    for rank in reversed(takers):
        target = narrow(result, only(rank)) if rank == plan.rank else slots[rank]
        plan.reduce(target, slots[: rank + 1 - lag], final=True)
    move_patterns.all_pairs(
        plan,
        plan.everyone,
        lambda rank: slots[rank] if rank in takers else None,
        lambda rank: narrow(result, only(rank)) if plan.rank in takers else None,
    )


def two_level(plan: Plan) -> None:
    """Scan within each host, scan the hosts' totals, and add each host's offset to its prefixes.

    Only consecutive ranks can be folded early, so here every run of them counts as a host.
    Cost: 2 log L + log H rounds; traffic log L + max(log L, log H).
    """
    _, local, leaders = by_run(plan.rank, plan.hosts)
    total = data = _cut(plan, 1)
    prefix: Span | None
    if _is_exclusive(plan):
        prefix = _total_before(plan, local, data, Store.PREFIX)
        if prefix is not None and leaders is not None and plan.rank < plan.size - 1:
            total = plan.fold(prefix, data, into=Store.FORWARD)
    else:
        total = prefix = _total_through(plan, local, data)
    if leaders is not None:
        _total_before(plan, leaders, total, Store.OFFSET)
    if local.rank(0) > 0:
        offset = plan.place(Store.OFFSET, extent(data))
        move_patterns.broadcast(plan, local, offset)
        prefix = offset if prefix is None else plan.fold(offset, prefix)
    _complete(plan, prefix)


def _is_exclusive(plan: Plan) -> bool:
    return plan.collective == "exscan"


def _cut(plan: Plan, slices: int) -> Span:
    return plan.cut(slices, output=range(0 if _is_exclusive(plan) and plan.rank == 0 else slices))


def _complete(plan: Plan, prefix: Span | None) -> None:
    if prefix is not None:
        plan.complete(prefix)


def _total_through(plan: Plan, team: Team, value: Span) -> Span:
    """Fold the values of the members up to and including this one."""
    for distance in team.distances():
        if team.me + distance < team.size:
            plan.send(team.rank(team.me + distance), value)
        if team.me >= distance:
            value = reduce_patterns.absorb(plan, team, team.me - distance, value)
        plan.wait()
    return value


def _total_before(plan: Plan, team: Team, value: Span, store: Store) -> Span | None:
    """Fold the values of the members before this one, into ``store``."""
    before = None
    for distance in team.distances():
        if team.me + distance < team.size:
            plan.send(team.rank(team.me + distance), value)
        if team.me >= distance:
            theirs = plan.place(store if before is None else Store.INBOX, extent(value))
            plan.receive(team.rank(team.me - distance), theirs)
            plan.wait()
            if team.me + 2 * distance < team.size:
                value = plan.fold(theirs, value, into=Store.FORWARD)
            before = theirs if before is None else plan.fold(theirs, before, into=store)
        plan.wait()
    return before
