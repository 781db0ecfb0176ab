"""Reduce-scatter algorithms: rank r gets slice r of the result.

This package's ``__init__.py`` defines *ordered* and the terms of the costs, which assume equal
slices.
"""

from ucomm.collectives.algorithms import move_patterns, reduce_patterns
from ucomm.collectives.algorithms.builder import BufferRole, ScheduleBuilder
from ucomm.collectives.algorithms.move_patterns import only
from ucomm.collectives.algorithms.schedule import SliceRange
from ucomm.collectives.algorithms.subgroups import by_rail


def recursive_halving(builder: ScheduleBuilder) -> None:
    """Give half of the remaining slices to a partner n/2, n/4, ... ranks away, and reduce the rest.

    Ranks beyond a power of two hand their input to a neighbour, and get their slice from it.
    Cost: log n rounds and traffic (n - 1) / n if n is a power of two; otherwise one more round,
    and traffic less than 3.
    """
    pof2 = reduce_patterns.Pof2Group(builder.everyone)

    def slices_of(members: range) -> range:
        return range(pof2.first(members.start), pof2.first(members.stop))

    value = pof2.enter(builder, _divide(builder))
    if pof2.subgroup is not None:
        builder.complete(
            reduce_patterns.halving_reduce_scatter(builder, pof2.subgroup, value, slices_of)
        )
    pof2.leave(builder, only(builder.rank | 1))  # The surplus rank of a pair is the odd one.


def ring(builder: ScheduleBuilder) -> None:
    """Send each slice once around the ring towards its owner, reducing on the way.

    Cost: n - 1 rounds; traffic (n - 1) / n.
    """
    data = _divide(builder)
    builder.complete(
        *reduce_patterns.ring_reduce_scatter(builder, builder.everyone, data, lambda r: [only(r)])
    )


def pairwise(builder: ScheduleBuilder) -> None:
    """Ordered. Rank s receives and reduces slice s of all inputs.

    A rank exchanges with 8 others in a round (``move_patterns.PEERS_PER_ROUND``).
    Cost: ceil((n - 1) / 8) rounds; traffic (n - 1) / n.
    """
    reduce_patterns.ordered_reduce_scatter(builder, _divide(builder))


def two_level(builder: ScheduleBuilder) -> None:
    """Reduce up a tree in each host, run a ring of leaders, and hand each rank its slice.

    Cost: log L + H rounds; traffic log L + (H - 1) / H, and less than log L + 1 where hosts
    differ in size.
    """
    groups, local, leaders = builder.hierarchy()
    value = reduce_patterns.tree_reduce(builder, local, _divide(builder))
    if leaders is not None:
        totals = reduce_patterns.ring_reduce_scatter(
            builder, leaders, value, lambda host: _ranges(groups[host])
        )
        builder.complete(*totals)
    move_patterns.fan_out(
        builder, local, lambda members: _result_of(builder, *local.ranks(members))
    )


def two_level_ring(builder: ScheduleBuilder) -> None:
    """Reduce-scatter around a ring in each host, and then around each rail.

    Where a host has more ranks than there are rails, those on the rails serve the others too.
    Cost: L + H - 2 rounds, and traffic (n - 1) / n; where hosts differ in size, one more round,
    and traffic less than 3.
    """
    rails = by_rail(builder.rank, builder.hosts)
    hosts = range(len(rails.groups))
    local, value = rails.local, _divide(builder)

    def slices_of(rail: int, host: int) -> list[range]:
        return _ranges(rails.ranks_served_by(rail, host)) if rail < rails.number else []

    if local.size > 1:
        reduce_patterns.ring_reduce_scatter(
            builder,
            local,
            value,
            lambda rail: [slices for host in hosts for slices in slices_of(rail, host)],
            into=BufferRole.HOST_TOTAL,
        )
    if rails.own is None:
        builder.receive(local.rank(local.me % rails.number), _result_of(builder, builder.rank))
        return
    if local.size > 1:
        value = builder.buffer_for(BufferRole.HOST_TOTAL, only(builder.rank))
    builder.complete(
        *reduce_patterns.ring_reduce_scatter(
            builder, rails.own, value, lambda host: slices_of(local.me, host)
        )
    )
    for rank in rails.ranks_served_by(local.me, rails.own.me)[1:]:
        builder.send(rank, _result_of(builder, rank))


def _result_of(builder: ScheduleBuilder, rank: int) -> SliceRange:
    return builder.buffer_for(BufferRole.RESULT, only(rank))


def _divide(builder: ScheduleBuilder) -> SliceRange:
    """Cut the input into a slice for each rank, and return it. The output is this rank's slice."""
    return builder.divide(builder.size, output=only(builder.rank))


def _ranges(ranks: list[int]) -> list[range]:
    """Merge consecutive ranks into ranges, so that their slices can travel as one message."""
    ranges: list[range] = []
    for rank in ranks:
        start = ranges.pop().start if ranges and ranges[-1].stop == rank else rank
        ranges.append(range(start, rank + 1))
    return ranges
