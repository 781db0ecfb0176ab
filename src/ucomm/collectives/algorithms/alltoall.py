"""All-to-all algorithms. Block r is sent to rank r, and block ``n + r`` is received from it."""

from collections.abc import Callable, Iterable
from itertools import product

from ucomm.collectives.algorithms import move_patterns
from ucomm.collectives.algorithms.builder import Blocks, ScheduleBuilder

Edge = tuple[int, int]
"""The source and destination ranks of a block."""


def pairwise(builder: ScheduleBuilder) -> None:
    """Send every block straight to its rank, to 8 ranks at a time, the nearest first.

    Cost: ceil((n - 1) / 8) rounds; traffic n - 1 blocks.
    """
    builder.schedule.blocks = 2 * builder.size
    move_patterns.all_pairs(
        builder, builder.everyone, lambda rank: (rank,), lambda rank: (builder.size + rank,)
    )


def bruck(builder: ScheduleBuilder) -> None:
    """In round k, every block whose distance to travel has bit k set moves 2^k ranks ahead.

    Cost: log n rounds; traffic (n / 2) log n blocks.
    """
    blocks_on = _number_blocks(builder)
    size = builder.size

    def moving_from(rank: int, hop: int) -> Blocks:
        paths = [(rank - length % hop, length) for length in range(hop, size) if length & hop]
        return blocks_on((start % size, (start + length) % size) for start, length in paths)

    for hop in builder.everyone.distances():
        builder.send((builder.rank + hop) % size, moving_from(builder.rank, hop))
        builder.receive((builder.rank - hop) % size, moving_from(builder.rank - hop, hop))
        builder.wait()


def two_level(builder: ScheduleBuilder) -> None:
    """Exchange pairwise in each host; leaders carry all other blocks, in one bundle per host.

    Cost: ceil((L - 1) / 8) + ceil((H - 1) / 8) + 1 rounds; traffic (2 L - 1) (n - L) + L - 1
    blocks, and less than 2 L n where hosts differ in size. Most pass through the leader's memory.
    """
    blocks_on = _number_blocks(builder)
    groups, local, leaders = builder.hierarchy()
    here = local.ranks(range(local.size))
    elsewhere = [rank for group in groups if group != here for rank in group]

    def within_host(sender: int, receiver: int) -> Blocks:
        forwarded = elsewhere if receiver == local.root else []
        return blocks_on(product([here[sender]], [here[receiver], *forwarded]))

    move_patterns.all_pairs(
        builder,
        local,
        lambda member: within_host(local.me, member),
        lambda member: within_host(member, local.me),
    )
    if leaders is not None:
        move_patterns.all_pairs(
            builder,
            leaders,
            lambda host: blocks_on(product(here, groups[host])),
            lambda host: blocks_on(product(groups[host], here)),
        )
    move_patterns.fan_out(
        builder, local, lambda members: blocks_on(product(elsewhere, local.ranks(members)))
    )


def _number_blocks(builder: ScheduleBuilder) -> Callable[[Iterable[Edge]], Blocks]:
    """Return a function from (source, destination) pairs to this rank's block numbers."""
    builder.schedule.blocks = 2 * builder.size

    def block_on(edge: Edge) -> int:
        source, dest = edge
        if source == builder.rank:
            return dest
        return builder.size + source if dest == builder.rank else builder.forwarded_block(edge)

    return lambda edges: tuple(map(block_on, edges))
