"""Communication patterns that move slices or blocks within a subgroup: trees, rings and pairs.

The algorithms are composed of these.
"""

from collections.abc import Callable

from ucomm.collectives.algorithms.builder import Payload, ScheduleBuilder, with_slices
from ucomm.collectives.algorithms.schedule import SliceRange
from ucomm.collectives.algorithms.subgroups import Subgroup, tree_node

PayloadsOf = Callable[[range], Payload]
"""Gives the payload that belongs to a range of members."""

PEERS_PER_ROUND = 8
"""Enough transfers at once to hide their latency, but too few to flood a peer."""


def shares_of(subgroup: Subgroup, whole: SliceRange) -> Callable[[range], SliceRange]:
    """Return a function from members to their even share of ``whole``."""

    def first(member: int) -> int:
        return whole.start + member * (whole.stop - whole.start) // subgroup.size

    return lambda members: with_slices(whole, range(first(members.start), first(members.stop)))


def only(member: int) -> range:
    """Return the range that holds just this number."""
    return range(member, member + 1)


def tree_scatter(builder: ScheduleBuilder, subgroup: Subgroup, payload_of: PayloadsOf) -> None:
    """Scatter down the tree, so that each member gets its subtree's payload: log n rounds."""
    node = tree_node(subgroup, subgroup.me)
    if node.parent is not None:
        builder.receive(subgroup.rank(node.parent), payload_of(node.subtree))
        builder.wait()
    for child, subtree in node.children:
        builder.send(subgroup.rank(child), payload_of(subtree))
        builder.wait()


def tree_gather(builder: ScheduleBuilder, subgroup: Subgroup, payload_of: PayloadsOf) -> None:
    """Gather up the tree, so that the root gets every payload: log n rounds."""
    node = tree_node(subgroup, subgroup.me)
    for child, subtree in reversed(node.children):
        builder.receive(subgroup.rank(child), payload_of(subtree))
        builder.wait()
    if node.parent is not None:
        builder.send(subgroup.rank(node.parent), payload_of(node.subtree))
        builder.wait()


def broadcast(builder: ScheduleBuilder, subgroup: Subgroup, payload: Payload) -> None:
    """Send the root's payload down the tree to all members: log n rounds."""
    tree_scatter(builder, subgroup, lambda _: payload)


def fan_out(builder: ScheduleBuilder, subgroup: Subgroup, payload_of: PayloadsOf) -> None:
    """Send each member its payload straight from the root: one round."""
    if subgroup.me == subgroup.root:
        for member in subgroup.others():
            builder.send(subgroup.rank(member), payload_of(only(member)))
    else:
        builder.receive(subgroup.rank(subgroup.root), payload_of(only(subgroup.me)))
    builder.wait()


def fan_in(builder: ScheduleBuilder, subgroup: Subgroup, payload_of: PayloadsOf) -> None:
    """Send each member's payload straight to the root: one round."""
    if subgroup.me == subgroup.root:
        for member in subgroup.others():
            builder.receive(subgroup.rank(member), payload_of(only(member)))
    else:
        builder.send(subgroup.rank(subgroup.root), payload_of(only(subgroup.me)))
    builder.wait()


def all_pairs(
    builder: ScheduleBuilder,
    subgroup: Subgroup,
    outgoing: Callable[[int], Payload | None],
    incoming: Callable[[int], Payload | None],
    peers_per_round: int = PEERS_PER_ROUND,
) -> None:
    """Exchange with every other member. Each function gives the payload for a member, or None.

    Each member starts with its own neighbours, so that not all send to the same one at once.
    """
    for distance in range(1, subgroup.size):
        ahead, behind = (
            (subgroup.me + distance) % subgroup.size,
            (subgroup.me - distance) % subgroup.size,
        )
        if (payload := outgoing(ahead)) is not None:
            builder.send(subgroup.rank(ahead), payload)
        if (payload := incoming(behind)) is not None:
            builder.receive(subgroup.rank(behind), payload)
        if distance % peers_per_round == 0:
            builder.wait()
    builder.wait()


def redistribute(
    builder: ScheduleBuilder,
    subgroup: Subgroup,
    data: SliceRange,
    held_by: Callable[[int], range],
    wanted_by: Callable[[int], range],
) -> None:
    """Send slices from the members that hold them to those that want them: at most one round."""

    def common(sender: int, receiver: int) -> SliceRange | None:
        held, wanted = held_by(sender), wanted_by(receiver)
        slices = range(max(held.start, wanted.start), min(held.stop, wanted.stop))
        return with_slices(data, slices) if slices else None

    all_pairs(
        builder,
        subgroup,
        lambda member: common(subgroup.me, member),
        lambda member: common(member, subgroup.me),
        peers_per_round=subgroup.size,
    )


def ring_allgather(
    builder: ScheduleBuilder, subgroup: Subgroup, payload_of: PayloadsOf, *, scattered: bool = False
) -> None:
    """Pass every member's payload around the ring: n - 1 rounds.

    If the payloads were ``scattered`` down the tree, no member gets its subtree's a second time.
    """
    successor = (subgroup.me + 1) % subgroup.size
    held_here = tree_node(subgroup, subgroup.me).subtree if scattered else ()
    held_there = tree_node(subgroup, successor).subtree if scattered else ()
    ahead, behind = subgroup.rank(successor), subgroup.rank(subgroup.me - 1)
    for step in range(subgroup.size - 1):
        leaving, arriving = (
            (subgroup.me - step) % subgroup.size,
            (subgroup.me - step - 1) % subgroup.size,
        )
        if leaving not in held_there:
            builder.send(ahead, payload_of(only(leaving)))
        if arriving not in held_here:
            builder.receive(behind, payload_of(only(arriving)))
        builder.wait()


def bruck_allgather(builder: ScheduleBuilder, subgroup: Subgroup, payload_of: PayloadsOf) -> None:
    """Allgather in log n rounds, each of which doubles the range of payloads that a member has.

    Ranges wrap around at the end of the subgroup.
    """
    for distance in subgroup.distances():
        count = min(distance, subgroup.size - distance)
        ahead = subgroup.me + distance
        builder.send(
            subgroup.rank(subgroup.me - distance),
            payload_of(range(subgroup.me, subgroup.me + count)),
        )
        builder.receive(subgroup.rank(ahead), payload_of(range(ahead, ahead + count)))
        builder.wait()


def scatter_then_allgather(builder: ScheduleBuilder, subgroup: Subgroup, whole: SliceRange) -> None:
    """Broadcast ``whole`` by a scatter and a ring allgather, which loads all links evenly."""
    tree_scatter(builder, subgroup, shares_of(subgroup, whole))
    ring_allgather(builder, subgroup, shares_of(subgroup, whole), scattered=True)
