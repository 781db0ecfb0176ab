"""Allreduce algorithms: reductions whose result every rank gets."""

from ucomm.collectives.algorithms import move_patterns, reduce_patterns
from ucomm.collectives.algorithms.builder import ScheduleBuilder, extent, with_slices
from ucomm.collectives.algorithms.move_patterns import only
from ucomm.collectives.algorithms.schedule import OUTPUT, SliceRange
from ucomm.collectives.algorithms.subgroups import Subgroup, by_rail


def recursive_doubling(builder: ScheduleBuilder) -> None:
    """Exchange and reduce whole partial results with partners 1, 2, 4, ... ranks away.

    Ranks beyond a power of two hand their input to a neighbour, and get the result from it.
    Cost: log n rounds, one more unless n is a power of two; traffic log n.
    """
    reduce_patterns.doubling_allreduce(builder, builder.everyone, builder.divide(1))


def halving_doubling(builder: ScheduleBuilder) -> None:
    """Reduce-scatter by halving the data and the distance, then allgather by doubling both.

    Ranks beyond a power of two hand their input to a neighbour, and get the result from it.
    Cost: 2 log n rounds; traffic 2 (n - 1) / n, plus 1 unless n is a power of two.
    """
    pof2 = reduce_patterns.Pof2Group(builder.everyone)
    value = pof2.enter(builder, builder.divide(pof2.size))
    if (subgroup := pof2.subgroup) is not None:
        builder.complete(
            reduce_patterns.halving_reduce_scatter(
                builder, subgroup, value, lambda members: members
            )
        )
        for distance in subgroup.distances():
            partner = subgroup.me ^ distance
            ours, theirs = (
                reduce_patterns.aligned_range(member, distance) for member in (subgroup.me, partner)
            )
            builder.send(subgroup.rank(partner), with_slices(_result(builder), ours))
            builder.receive(subgroup.rank(partner), with_slices(_result(builder), theirs))
            builder.wait()
    pof2.leave(builder, range(pof2.size))


def ring(builder: ScheduleBuilder) -> None:
    """Send each slice around the ring twice: once to be reduced, and once to be distributed.

    Cost: 2 (n - 1) rounds; traffic 2 (n - 1) / n.
    """
    _ring_allreduce(builder, builder.everyone, builder.divide(builder.size))


def gather_fold(builder: ScheduleBuilder) -> None:
    """Ordered. Rank 0 receives and reduces all inputs, then broadcasts down a tree.

    Cost: 1 + log n rounds; traffic n - 1, with as much temporary memory.
    """
    reduce_patterns.ordered_reduce(builder, builder.divide(1))
    move_patterns.broadcast(builder, builder.everyone, _result(builder))


def pairwise(builder: ScheduleBuilder) -> None:
    """Ordered. Rank s receives and reduces slice s of all inputs, then sends it to everyone.

    Cost: 2 ceil((n - 1) / 8) rounds; traffic 2 (n - 1) / n.
    """
    reduce_patterns.ordered_reduce_scatter(builder, builder.divide(builder.size))
    result = _result(builder)
    ours = with_slices(result, only(builder.rank))
    move_patterns.all_pairs(
        builder, builder.everyone, lambda _: ours, lambda rank: with_slices(result, only(rank))
    )


def two_level(builder: ScheduleBuilder) -> None:
    """Reduce up a tree in each host, double recursively among leaders, broadcast down the tree.

    Cost: 2 log L + log H rounds, one more unless H is a power of two; traffic log L + log H.
    """
    _, local, leaders = builder.hierarchy()
    value = reduce_patterns.tree_reduce(builder, local, builder.divide(1))
    if leaders is not None:
        reduce_patterns.doubling_allreduce(builder, leaders, value)
    move_patterns.broadcast(builder, local, _result(builder))


def two_level_ring(builder: ScheduleBuilder) -> None:
    """Reduce-scatter in each host, allreduce each share around its rail, allgather in each host.

    Where a host has more ranks than there are rails, they pass their shares to those on the rails.
    Cost: 2 (L - 1) + 2 (H - 1) rounds, and traffic 2 (n - 1) / n; where hosts differ in size, two
    more rounds, and traffic less than 5.
    """
    rails = by_rail(builder.rank, builder.hosts)
    # Links between hosts are the slow ones, so it is the rails' ranks who must get equal shares.
    value = builder.divide(builder.size + -builder.size % (rails.number * len(rails.groups)))
    result = _result(builder)
    share_of = move_patterns.shares_of(rails.local, result)
    width = result.stop // rails.number

    def of_member(member: int) -> range:
        return extent(share_of(only(member)))

    def of_rail(rail: int) -> range:
        return range(rail * width, (rail + 1) * width) if rail < rails.number else range(0)

    if rails.local.size > 1:
        _reduce_shares(builder, rails.local, value)
        move_patterns.redistribute(builder, rails.local, result, of_member, of_rail)
        value = result
    if rails.own is not None:
        _ring_allreduce(builder, rails.own, with_slices(value, of_rail(rails.local.me)))
    move_patterns.redistribute(builder, rails.local, result, of_rail, of_member)
    move_patterns.ring_allgather(builder, rails.local, share_of)


def _result(builder: ScheduleBuilder) -> SliceRange:
    """Return all of ``OUTPUT``."""
    return SliceRange(OUTPUT, 0, builder.schedule.slices)


def _reduce_shares(
    builder: ScheduleBuilder, subgroup: Subgroup, value: SliceRange
) -> list[SliceRange]:
    """Reduce-scatter around a ring, so that each member ends with an even share."""
    share_of = move_patterns.shares_of(subgroup, value)
    return reduce_patterns.ring_reduce_scatter(
        builder, subgroup, value, lambda member: [extent(share_of(only(member)))]
    )


def _ring_allreduce(builder: ScheduleBuilder, subgroup: Subgroup, value: SliceRange) -> None:
    builder.complete(*_reduce_shares(builder, subgroup, value))
    result = with_slices(_result(builder), extent(value))
    move_patterns.ring_allgather(builder, subgroup, move_patterns.shares_of(subgroup, result))
