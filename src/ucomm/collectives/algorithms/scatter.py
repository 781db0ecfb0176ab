"""Scatter algorithms.

The root sends block r to rank r, and receives its own as block n. Other ranks receive block 0.
"""

from collections.abc import Callable, Iterable

from ucomm.collectives.algorithms import move_patterns
from ucomm.collectives.algorithms.builder import Blocks, ScheduleBuilder


def direct(builder: ScheduleBuilder) -> None:
    """The root sends every block straight to its rank.

    Cost: 1 round; traffic n - 1 blocks.
    """
    move_patterns.fan_out(builder, builder.everyone, _number_blocks(builder))


def binomial(builder: ScheduleBuilder) -> None:
    """Every rank gets the blocks of its whole subtree from its parent in a binomial tree.

    Cost: log n rounds; traffic n - 1 blocks.
    """
    move_patterns.tree_scatter(builder, builder.everyone, _number_blocks(builder))


def two_level(builder: ScheduleBuilder) -> None:
    """Scatter down a tree of leaders, then down a tree in each host.

    Cost: log H + log L rounds; traffic n - 1 blocks.
    """
    blocks_for = _number_blocks(builder)
    _, local, leaders = hierarchy = builder.hierarchy()
    if leaders is not None:
        move_patterns.tree_scatter(
            builder, leaders, lambda subtree: blocks_for(hierarchy.ranks_led_by(subtree))
        )
    move_patterns.tree_scatter(builder, local, lambda subtree: blocks_for(local.ranks(subtree)))


def _number_blocks(builder: ScheduleBuilder) -> Callable[[Iterable[int]], Blocks]:
    """Return a function from ranks to the blocks that are bound for them."""
    if builder.rank == builder.root:
        builder.schedule.blocks = builder.size + 1
        return tuple
    builder.schedule.blocks = 1
    return builder.own_or_forwarded
