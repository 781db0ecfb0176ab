"""Patterns that move data within a team, be it spans or parts."""

from collections.abc import Callable

from ucomm.collectives.algorithms.builder import Load, Plan, narrow
from ucomm.collectives.algorithms.schedule import Span
from ucomm.collectives.algorithms.subgroups import Team, tree_node

Cargo = Callable[[range], Load]
"""Gives the load that belongs to a run of members."""

PEERS_PER_ROUND = 8
"""Enough transfers at once to hide their latency, too few to flood a peer."""


def share(team: Team, slices: int, members: range) -> range:
    """Return the slices that fall to a run of members when a team shares them out evenly."""
    return range(members.start * slices // team.size, members.stop * slices // team.size)


def shares_of(team: Team, whole: Span) -> Callable[[range], Span]:
    """Return the cargo that gives each member its even share of ``whole``."""
    return lambda members: narrow(whole, share(team, whole.stop, members))


def only(member: int) -> range:
    """Return the run of one member."""
    return range(member, member + 1)


def down_tree(plan: Plan, team: Team, cargo: Cargo) -> None:
    """Hand each member its subtree's cargo, starting from the head: log n rounds."""
    node = tree_node(team, team.me)
    if node.parent is not None:
        plan.receive(team.rank(node.parent), cargo(node.subtree))
        plan.wait()
    for child, subtree in node.children:
        plan.send(team.rank(child), cargo(subtree))
        plan.wait()


def up_tree(plan: Plan, team: Team, cargo: Cargo) -> None:
    """Bring every subtree's cargo to the head: log n rounds."""
    node = tree_node(team, team.me)
    for child, subtree in reversed(node.children):
        plan.receive(team.rank(child), cargo(subtree))
        plan.wait()
    if node.parent is not None:
        plan.send(team.rank(node.parent), cargo(node.subtree))
        plan.wait()


def broadcast(plan: Plan, team: Team, load: Load) -> None:
    """Pass the head's load down the tree."""
    down_tree(plan, team, lambda _: load)


def fan_out(plan: Plan, team: Team, cargo: Cargo) -> None:
    """Send each member its cargo straight from the head: one round."""
    if team.me == team.head:
        for member in team.others():
            plan.send(team.rank(member), cargo(only(member)))
    else:
        plan.receive(team.rank(team.head), cargo(only(team.me)))
    plan.wait()


def fan_in(plan: Plan, team: Team, cargo: Cargo) -> None:
    """Send each member's cargo straight to the head: one round."""
    if team.me == team.head:
        for member in team.others():
            plan.receive(team.rank(member), cargo(only(member)))
    else:
        plan.send(team.rank(team.head), cargo(only(team.me)))
    plan.wait()


def all_pairs(
    plan: Plan,
    team: Team,
    outgoing: Callable[[int], Load | None],
    incoming: Callable[[int], Load | None],
    peers_per_round: int = PEERS_PER_ROUND,
) -> None:
    """Exchange a load, or None, with every other member.

    Each member starts with its own neighbours, so that not all turn to the same one at once.
    """
    for distance in range(1, team.size):
        ahead, behind = (team.me + distance) % team.size, (team.me - distance) % team.size
        if (load := outgoing(ahead)) is not None:
            plan.send(team.rank(ahead), load)
        if (load := incoming(behind)) is not None:
            plan.receive(team.rank(behind), load)
        if distance % peers_per_round == 0:
            plan.wait()
    plan.wait()


def ring_allgather(plan: Plan, team: Team, cargo: Cargo, *, scattered: bool = False) -> None:
    """Pass every member's cargo round the ring: n - 1 rounds.

    If the cargo was ``scattered`` down the tree, no member gets its subtree's a second time.
    """
    successor = (team.me + 1) % team.size
    held_here = tree_node(team, team.me).subtree if scattered else ()
    held_there = tree_node(team, successor).subtree if scattered else ()
    ahead, behind = team.rank(successor), team.rank(team.me - 1)
    for step in range(team.size - 1):
        leaving, arriving = (team.me - step) % team.size, (team.me - step - 1) % team.size
        if leaving not in held_there:
            plan.send(ahead, cargo(only(leaving)))
        if arriving not in held_here:
            plan.receive(behind, cargo(only(arriving)))
        plan.wait()


def bruck_allgather(plan: Plan, team: Team, cargo: Cargo) -> None:
    """Double the run of cargo held in each of log n rounds. Runs wrap past the team's end."""
    for distance in team.distances():
        count = min(distance, team.size - distance)
        ahead = team.me + distance
        plan.send(team.rank(team.me - distance), cargo(range(team.me, team.me + count)))
        plan.receive(team.rank(ahead), cargo(range(ahead, ahead + count)))
        plan.wait()


def scatter_then_allgather(plan: Plan, team: Team, whole: Span) -> None:
    """Broadcast the head's ``whole`` in shares, so that every link carries its part of the load."""
    down_tree(plan, team, shares_of(team, whole))
    ring_allgather(plan, team, shares_of(team, whole), scattered=True)
