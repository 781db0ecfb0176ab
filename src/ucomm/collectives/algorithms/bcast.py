"""Broadcast algorithms. The trees move block 0; those for large arrays work on slices."""

from ucomm.collectives.algorithms import move_patterns
from ucomm.collectives.algorithms.builder import ScheduleBuilder
from ucomm.collectives.algorithms.schedule import OUTPUT, SliceRange


def binomial(builder: ScheduleBuilder) -> None:
    """Send down a binomial tree, so that the ranks with the data double in each round.

    Cost: log n rounds; traffic log n.
    """
    builder.schedule.blocks = 1
    move_patterns.broadcast(builder, builder.everyone, (0,))


def scatter_allgather(builder: ScheduleBuilder) -> None:
    """Scatter slices down a binomial tree, then pass them around a ring.

    Cost: log n + n - 1 rounds; traffic 2 (n - 1) / n.
    """
    move_patterns.scatter_then_allgather(builder, builder.everyone, _divide(builder, builder.size))


def two_level(builder: ScheduleBuilder) -> None:
    """Broadcast down a tree of leaders, then down a tree in each host.

    Cost: log H + log L rounds; traffic log H + log L.
    """
    builder.schedule.blocks = 1
    _, local, leaders = builder.hierarchy()
    if leaders is not None:
        move_patterns.broadcast(builder, leaders, (0,))
    move_patterns.broadcast(builder, local, (0,))


def two_level_ring(builder: ScheduleBuilder) -> None:
    """Scatter slices and pass them around a ring: among leaders, then in each host.

    Cost: log H + H - 1 + log L + L - 1 rounds; traffic 2 (H - 1) / H + 2 (L - 1) / L, and less
    than 4 where hosts differ in size.
    """
    groups, local, leaders = builder.hierarchy()
    whole = _divide(builder, builder.size + -builder.size % len(groups))
    if leaders is not None:
        move_patterns.scatter_then_allgather(builder, leaders, whole)
    move_patterns.scatter_then_allgather(builder, local, whole)


def _divide(builder: ScheduleBuilder, slices: int) -> SliceRange:
    """Divide the data, and return all of it: ``INPUT`` on the root, and elsewhere ``OUTPUT``."""
    data = builder.divide(slices)
    return data if builder.rank == builder.root else SliceRange(OUTPUT, 0, slices)
