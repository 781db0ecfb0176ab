"""Gather algorithms: the root gets a block, which is one whole payload, from every rank.

A rank's own block has number 0. The root receives rank r's as number ``1 + r``. This package's
``__init__.py`` defines the terms of the costs.
"""

from collections.abc import Callable, Iterable

from ucomm.collectives.algorithms import move_patterns
from ucomm.collectives.algorithms.builder import Blocks, ScheduleBuilder


def direct(builder: ScheduleBuilder) -> None:
    """Every rank sends its block straight to the root.

    Cost: 1 round; traffic n - 1 blocks.
    """
    move_patterns.fan_in(builder, builder.everyone, _number_blocks(builder))


def binomial(builder: ScheduleBuilder) -> None:
    """Every rank sends the blocks of its whole subtree to its parent in a binomial tree.

    Cost: log n rounds; traffic n - 1 blocks.
    """
    move_patterns.tree_gather(builder, builder.everyone, _number_blocks(builder))


def two_level(builder: ScheduleBuilder) -> None:
    """Gather up a tree in each host, then up a tree of leaders.

    Cost: log L + log H rounds; traffic n - 1 blocks.
    """
    blocks_from = _number_blocks(builder)
    _, local, leaders = hierarchy = builder.hierarchy()
    move_patterns.tree_gather(builder, local, lambda subtree: blocks_from(local.ranks(subtree)))
    if leaders is not None:
        move_patterns.tree_gather(
            builder, leaders, lambda subtree: blocks_from(hierarchy.ranks_led_by(subtree))
        )


def _number_blocks(builder: ScheduleBuilder) -> Callable[[Iterable[int]], Blocks]:
    """Return a function from ranks to the numbers that their blocks have here."""
    if builder.rank == builder.root:
        builder.schedule.blocks = 1 + builder.size
        return lambda ranks: tuple(1 + rank for rank in ranks)
    builder.schedule.blocks = 1
    return builder.own_or_forwarded
