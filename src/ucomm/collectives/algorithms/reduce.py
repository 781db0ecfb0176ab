"""Reduce algorithms: reductions whose result only the root gets."""

from ucomm.collectives.algorithms import move_patterns, reduce_patterns
from ucomm.collectives.algorithms.builder import BufferRole, ScheduleBuilder
from ucomm.collectives.algorithms.schedule import SliceRange


def binomial(builder: ScheduleBuilder) -> None:
    """Reduce partial results on their way up a binomial tree.

    Cost: log n rounds; traffic log n.
    """
    total = reduce_patterns.tree_reduce(builder, builder.everyone, _divide(builder, 1))
    if builder.rank == builder.root:
        builder.complete(total)


def gather_fold(builder: ScheduleBuilder) -> None:
    """Ordered. The root receives and reduces all inputs.

    Cost: 1 round; traffic n - 1, with as much temporary memory.
    """
    reduce_patterns.ordered_reduce(builder, _divide(builder, 1))


def pairwise(builder: ScheduleBuilder) -> None:
    """Ordered. Rank s receives and reduces slice s of all inputs, then sends it to the root.

    Cost: ceil((n - 1) / 8) + 1 rounds; traffic 2 (n - 1) / n.
    """
    reduce_patterns.ordered_reduce_scatter(builder, _divide(builder, builder.size))
    move_patterns.fan_in(
        builder, builder.everyone, lambda ranks: builder.buffer_for(BufferRole.RESULT, ranks)
    )


def two_level(builder: ScheduleBuilder) -> None:
    """Reduce up a tree in each host, then up a tree of leaders.

    Cost: log L + log H rounds; traffic log L + log H.
    """
    _, local, leaders = builder.hierarchy()
    total = reduce_patterns.tree_reduce(builder, local, _divide(builder, 1))
    if leaders is not None:
        total = reduce_patterns.tree_reduce(builder, leaders, total)
    if builder.rank == builder.root:
        builder.complete(total)


def two_level_ring(builder: ScheduleBuilder) -> None:
    """Reduce up a tree in each host; leaders then reduce-scatter around a ring, and gather.

    Cost: log L + H rounds; traffic log L + 2 (H - 1) / H.
    """
    groups, local, leaders = builder.hierarchy()
    total = reduce_patterns.tree_reduce(builder, local, _divide(builder, len(groups)))
    if leaders is not None:
        shares = reduce_patterns.ring_reduce_scatter(
            builder, leaders, total, lambda one: [move_patterns.only(one)]
        )
        builder.complete(*shares)
        move_patterns.fan_in(
            builder, leaders, lambda members: builder.buffer_for(BufferRole.RESULT, members)
        )


def _divide(builder: ScheduleBuilder, slices: int) -> SliceRange:
    """Divide the data, of which only the root has an output, and return all of the input."""
    return builder.divide(slices, output=range(slices if builder.rank == builder.root else 0))
