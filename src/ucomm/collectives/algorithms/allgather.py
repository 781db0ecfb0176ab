"""Allgather algorithms. Block 0 is sent, and block ``1 + r`` is received from rank r."""

from collections.abc import Callable, Iterable

from ucomm.collectives.algorithms import move_patterns
from ucomm.collectives.algorithms.builder import Blocks, ScheduleBuilder


def bruck(builder: ScheduleBuilder) -> None:
    """Send all blocks gathered so far 1, 2, 4, ... ranks back.

    Cost: log n rounds; traffic n - 1 blocks.
    """
    blocks_from = _number_blocks(builder)
    move_patterns.bruck_allgather(
        builder, builder.everyone, lambda indices: blocks_from(builder.everyone.ranks(indices))
    )


def ring(builder: ScheduleBuilder) -> None:
    """Pass each block from neighbour to neighbour.

    Cost: n - 1 rounds; traffic n - 1 blocks.
    """
    move_patterns.ring_allgather(builder, builder.everyone, _number_blocks(builder))


def direct(builder: ScheduleBuilder) -> None:
    """Send the block to every other rank at once.

    Cost: 1 round; traffic n - 1 blocks.
    """
    blocks_from = _number_blocks(builder)
    move_patterns.all_pairs(
        builder,
        builder.everyone,
        lambda _: (0,),
        lambda r: blocks_from([r]),
        peers_per_round=builder.size,
    )


def two_level(builder: ScheduleBuilder) -> None:
    """Gather up a tree in each host, run Bruck among leaders, send what is missing down the tree.

    Cost: 2 log L + log H rounds; traffic (H - 1) L + n log L - (L - 1) blocks.
    """
    blocks_from = _number_blocks(builder)
    _, local, leaders = hierarchy = builder.hierarchy()

    def missing_from(subtree: range) -> Blocks:
        held = set(local.ranks(subtree))
        return blocks_from(rank for rank in range(builder.size) if rank not in held)

    move_patterns.tree_gather(builder, local, lambda subtree: blocks_from(local.ranks(subtree)))
    if leaders is not None:
        move_patterns.bruck_allgather(
            builder, leaders, lambda indices: blocks_from(hierarchy.ranks_led_by(indices))
        )
    move_patterns.tree_scatter(builder, local, missing_from)


def _number_blocks(builder: ScheduleBuilder) -> Callable[[Iterable[int]], Blocks]:
    """Return a function from ranks to the numbers that their blocks have here."""
    builder.schedule.blocks = 1 + builder.size
    return lambda ranks: tuple([0 if rank == builder.rank else 1 + rank for rank in ranks])
