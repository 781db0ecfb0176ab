"""Scan algorithms: prefix reductions. Each serves both ``scan`` and ``exscan``."""

from ucomm.collectives.algorithms import move_patterns, reduce_patterns
from ucomm.collectives.algorithms.builder import BufferRole, ScheduleBuilder, extent, with_slices
from ucomm.collectives.algorithms.move_patterns import only
from ucomm.collectives.algorithms.schedule import OUTPUT, SliceRange
from ucomm.collectives.algorithms.subgroups import Subgroup, by_consecutive


def chain(builder: ScheduleBuilder) -> None:
    """Each rank adds its input to the total from the rank before, and sends that to the next.

    Cost: n - 1 rounds; traffic 1. It has the fewest messages, and successive calls overlap.
    """
    total = data = _divide(builder, 1)
    is_last, prefix = builder.rank == builder.size - 1, None
    if not _is_exclusive(builder):
        if builder.rank > 0:
            total = reduce_patterns.receive_and_reduce(
                builder, builder.everyone, builder.rank - 1, data
            )
        prefix = total
    elif builder.rank > 0:
        prefix = builder.buffer_for(
            BufferRole.RESULT if is_last else BufferRole.PREFIX, extent(data)
        )
        builder.receive(builder.rank - 1, prefix)
        builder.wait()
        if not is_last:
            total = builder.reduce_partial(prefix, data, into=BufferRole.FORWARD)
    if not is_last:
        builder.send(builder.rank + 1, total)
        builder.wait()
    _complete(builder, prefix)


def recursive_doubling(builder: ScheduleBuilder) -> None:
    """Pass running totals 1, 2, 4, ... ranks ahead; each round doubles the ranks they cover.

    Cost: log n rounds; traffic log n.
    """
    data = _divide(builder, 1)
    if _is_exclusive(builder):
        # OUTPUT may be INPUT, which only the last rank can do without.
        role = BufferRole.RESULT if builder.rank == builder.size - 1 else BufferRole.PREFIX
        _complete(builder, _total_before(builder, builder.everyone, data, role))
    else:
        builder.complete(_total_through(builder, builder.everyone, data))


def pairwise(builder: ScheduleBuilder) -> None:
    """Ordered. Rank s receives slice s of all inputs, reduces each prefix, and sends them back.

    Each prefix is reduced afresh, so a rank reads n / 2 times the data.
    Cost: 2 ceil((n - 1) / 8) rounds; traffic 2 (n - 1) / n.
    """
    lag = int(_is_exclusive(builder))
    senders, receivers = range(builder.size - lag), range(lag, builder.size)
    data, result = _divide(builder, builder.size), SliceRange(OUTPUT, 0, builder.size)
    operands = reduce_patterns.operand_buffers(builder, with_slices(data, only(builder.rank)))
    move_patterns.all_pairs(
        builder,
        builder.everyone,
        lambda rank: with_slices(data, only(rank)) if builder.rank in senders else None,
        lambda rank: operands[rank] if rank in senders else None,
    )
    # Going down, each prefix can overwrite an operand that no later one needs.
    for rank in reversed(receivers):
        target = with_slices(result, only(rank)) if rank == builder.rank else operands[rank]
        builder.reduce(target, operands[: rank + 1 - lag], final=True)
    move_patterns.all_pairs(
        builder,
        builder.everyone,
        lambda rank: operands[rank] if rank in receivers else None,
        lambda rank: with_slices(result, only(rank)) if builder.rank in receivers else None,
    )


def two_level(builder: ScheduleBuilder) -> None:
    """Scan within each host, scan the hosts' totals, and add each host's offset to its prefixes.

    Only consecutive ranks can be reduced early, so here every run of them counts as a host.
    Cost: 2 log L + log H rounds; traffic log L + max(log L, log H).
    """
    _, local, leaders = by_consecutive(builder.rank, builder.hosts)
    total = data = _divide(builder, 1)
    prefix: SliceRange | None
    if _is_exclusive(builder):
        prefix = _total_before(builder, local, data, BufferRole.PREFIX)
        if prefix is not None and leaders is not None and builder.rank < builder.size - 1:
            total = builder.reduce_partial(prefix, data, into=BufferRole.FORWARD)
    else:
        total = prefix = _total_through(builder, local, data)
    if leaders is not None:
        _total_before(builder, leaders, total, BufferRole.OFFSET)
    if local.rank(0) > 0:
        offset = builder.buffer_for(BufferRole.OFFSET, extent(data))
        move_patterns.broadcast(builder, local, offset)
        prefix = offset if prefix is None else builder.reduce_partial(offset, prefix)
    _complete(builder, prefix)


def _is_exclusive(builder: ScheduleBuilder) -> bool:
    return builder.collective == "exscan"


def _divide(builder: ScheduleBuilder, slices: int) -> SliceRange:
    """Divide the data, and return all of the input. Rank 0 of an exscan has no output."""
    return builder.divide(
        slices, output=range(0 if _is_exclusive(builder) and builder.rank == 0 else slices)
    )


def _complete(builder: ScheduleBuilder, prefix: SliceRange | None) -> None:
    if prefix is not None:
        builder.complete(prefix)


def _total_through(builder: ScheduleBuilder, subgroup: Subgroup, value: SliceRange) -> SliceRange:
    """Return the reduction of the values of the members up to and including this one."""
    for distance in subgroup.distances():
        if subgroup.me + distance < subgroup.size:
            builder.send(subgroup.rank(subgroup.me + distance), value)
        if subgroup.me >= distance:
            value = reduce_patterns.receive_and_reduce(
                builder, subgroup, subgroup.me - distance, value
            )
        builder.wait()
    return value


def _total_before(
    builder: ScheduleBuilder, subgroup: Subgroup, value: SliceRange, role: BufferRole
) -> SliceRange | None:
    """Reduce the values of the earlier members into the buffer ``role``; None on the first."""
    before = None
    for distance in subgroup.distances():
        if subgroup.me + distance < subgroup.size:
            builder.send(subgroup.rank(subgroup.me + distance), value)
        if subgroup.me >= distance:
            theirs = builder.buffer_for(
                role if before is None else BufferRole.RECEIVED, extent(value)
            )
            builder.receive(subgroup.rank(subgroup.me - distance), theirs)
            builder.wait()
            if subgroup.me + 2 * distance < subgroup.size:
                value = builder.reduce_partial(theirs, value, into=BufferRole.FORWARD)
            before = theirs if before is None else builder.reduce_partial(theirs, before, into=role)
        builder.wait()
    return before
