"""Communication patterns that reduce slices within a subgroup.

A *value* is the slices that hold a member's partial result. Most patterns take one, and return
where their result lies.
"""

from collections.abc import Callable, Sequence

from ucomm.collectives.algorithms.builder import BufferRole, ScheduleBuilder, extent, with_slices
from ucomm.collectives.algorithms.move_patterns import all_pairs, fan_in, only
from ucomm.collectives.algorithms.schedule import SliceRange
from ucomm.collectives.algorithms.subgroups import Subgroup, tree_node


def receive_and_reduce(
    builder: ScheduleBuilder, subgroup: Subgroup, member: int, value: SliceRange
) -> SliceRange:
    """Receive a member's value, wait, and reduce it with ours, the lower member's first."""
    theirs = builder.buffer_for(BufferRole.RECEIVED, extent(value))
    builder.receive(subgroup.rank(member), theirs)
    builder.wait()
    return (
        builder.reduce_partial(theirs, value)
        if member < subgroup.me
        else builder.reduce_partial(value, theirs)
    )


def tree_reduce(builder: ScheduleBuilder, subgroup: Subgroup, value: SliceRange) -> SliceRange:
    """Reduce values on their way up the tree. The root gets the total."""
    node = tree_node(subgroup, subgroup.me)
    for child, _ in reversed(node.children):
        value = receive_and_reduce(builder, subgroup, child, value)
    if node.parent is not None:
        builder.send(subgroup.rank(node.parent), value)
        builder.wait()
    return value


class Pof2Group:
    """The largest power of two of a subgroup's members, for algorithms that need such a size.

    Each surplus member is paired with the one before it, which takes its input first and sends it
    the result afterwards. So a member of this group stands for one or two consecutive ones.
    """

    def __init__(self, subgroup: Subgroup) -> None:
        self._whole = subgroup
        self.size = 1 << subgroup.size.bit_length() - 1
        self._surplus = subgroup.size - self.size
        paired = subgroup.me < 2 * self._surplus
        self.partner = subgroup.me ^ 1 if paired else None
        """The other member of this member's pair."""
        me = subgroup.me // 2 if paired else subgroup.me - self._surplus
        inside = self.first(me) == subgroup.me
        self.subgroup = Subgroup(self.size, me, 0, self._rank_of) if inside else None
        """The members that take part; None on a surplus member."""

    def first(self, member: int) -> int:
        """Translate a member number of this group into one of the whole subgroup."""
        return member + min(member, self._surplus)

    def _rank_of(self, member: int) -> int:
        return self._whole.rank(self.first(member))

    def enter(self, builder: ScheduleBuilder, value: SliceRange) -> SliceRange:
        """Reduce each surplus member's value into its partner's, and return this member's."""
        if self.partner is None:
            return value
        if self.subgroup is not None:
            return receive_and_reduce(builder, self._whole, self.partner, value)
        builder.send(self._whole.rank(self.partner), value)
        builder.wait()
        return value

    def leave(self, builder: ScheduleBuilder, slices: range) -> None:
        """Send slices of the result to the surplus members."""
        if self.partner is not None:
            transfer = builder.receive if self.subgroup is None else builder.send
            transfer(self._whole.rank(self.partner), builder.buffer_for(BufferRole.RESULT, slices))
            builder.wait()


def doubling_allreduce(builder: ScheduleBuilder, subgroup: Subgroup, value: SliceRange) -> None:
    """Allreduce by recursive doubling. Every member gets the final result."""
    pof2 = Pof2Group(subgroup)
    value = pof2.enter(builder, value)
    if pof2.subgroup is not None:
        for distance in pof2.subgroup.distances():
            partner = pof2.subgroup.me ^ distance
            builder.send(pof2.subgroup.rank(partner), value)
            value = receive_and_reduce(builder, pof2.subgroup, partner, value)
        builder.complete(value)
    pof2.leave(builder, extent(value))


def aligned_range(member: int, length: int) -> range:
    """Return the range of this length that holds ``member`` and starts at a multiple of it."""
    start = member - member % length
    return range(start, start + length)


def halving_reduce_scatter(
    builder: ScheduleBuilder,
    subgroup: Subgroup,
    value: SliceRange,
    slices_of: Callable[[range], range],
) -> SliceRange:
    """Reduce-scatter by recursive halving. The subgroup's size must be a power of two.

    ``slices_of`` gives the slices that a range of members is to end up with.
    """
    for distance in reversed(subgroup.distances()):
        partner = subgroup.me ^ distance
        builder.send(
            subgroup.rank(partner), with_slices(value, slices_of(aligned_range(partner, distance)))
        )
        value = receive_and_reduce(
            builder,
            subgroup,
            partner,
            with_slices(value, slices_of(aligned_range(subgroup.me, distance))),
        )
    return value


def ring_reduce_scatter(
    builder: ScheduleBuilder,
    subgroup: Subgroup,
    value: SliceRange,
    ranges_of: Callable[[int], Sequence[range]],
    into: BufferRole = BufferRole.RESULT,
) -> list[SliceRange]:
    """Reduce-scatter around a ring, and return this member's results.

    ``ranges_of`` gives the ranges of slices that a member is to end up with.
    """
    previous = (subgroup.me - 1) % subgroup.size
    ahead, behind = subgroup.rank(subgroup.me + 1), subgroup.rank(previous)
    partials = [with_slices(value, indices) for indices in ranges_of(previous)]
    for step in range(2, subgroup.size + 1):
        for partial in partials:
            builder.send(ahead, partial)
        owner = (subgroup.me - step) % subgroup.size
        pairs = [
            (builder.buffer_for(BufferRole.RECEIVED, indices), with_slices(value, indices))
            for indices in ranges_of(owner)
        ]
        for theirs, _ in pairs:
            builder.receive(behind, theirs)
        builder.wait()
        role = into if owner == subgroup.me else BufferRole.RECEIVED
        order = 1 if previous < subgroup.me else -1
        partials = [builder.reduce_partial(*pair[::order], into=role) for pair in pairs]
    return partials


def operand_buffers(builder: ScheduleBuilder, own: SliceRange) -> tuple[SliceRange, ...]:
    """Return a buffer for each rank's operand: ``own`` for this rank, and temporaries like it."""
    return tuple(
        own if rank == builder.rank else builder.schedule.temporary(own.start, own.stop)
        for rank in range(builder.size)
    )


def ordered_reduce(builder: ScheduleBuilder, data: SliceRange) -> None:
    """Bring every input to the root, which computes the final result in one step."""
    builder.schedule.inputs_held = builder.size
    if builder.rank == builder.root:
        operands = operand_buffers(builder, data)
        fan_in(builder, builder.everyone, lambda ranks: operands[ranks.start])
        builder.complete(builder.reduce_partial(*operands))
    else:
        fan_in(builder, builder.everyone, lambda _: data)


def ordered_reduce_scatter(builder: ScheduleBuilder, data: SliceRange) -> None:
    """Bring slice s of every input to rank s, which computes its final result in one step."""
    operands = operand_buffers(builder, with_slices(data, only(builder.rank)))
    all_pairs(
        builder, builder.everyone, lambda rank: with_slices(data, only(rank)), operands.__getitem__
    )
    builder.complete(builder.reduce_partial(*operands))
