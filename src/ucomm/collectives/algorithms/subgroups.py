"""Who works with whom: lists of ranks, the tree over one, and the grouping by host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Team:
    """The ranks that run one stage of an algorithm. Members are numbered from 0."""

    size: int
    me: int
    head: int
    """The member at the root of the team's tree."""
    rank_of: Callable[[int], int]

    @classmethod
    def of(cls, ranks: Sequence[int], me: int, head: int) -> "Team":
        """Make a team of ``ranks``, which include the ranks ``me`` and ``head``."""
        return cls(len(ranks), ranks.index(me), ranks.index(head), ranks.__getitem__)

    def rank(self, member: int) -> int:
        """Return a member's rank, counting round the team as a ring."""
        return self.rank_of(member % self.size)

    def ranks(self, members: range) -> list[int]:
        """Return the ranks of several members."""
        return [self.rank_of(member % self.size) for member in members]

    def others(self) -> list[int]:
        """Return every member but this one."""
        return [*range(self.me), *range(self.me + 1, self.size)]

    def distances(self) -> list[int]:
        """Return the powers of two below the team's size."""
        return [1 << bit for bit in range((self.size - 1).bit_length())]


class Node(NamedTuple):
    """A member's place in a tree."""

    parent: int | None
    subtree: range
    children: list[tuple[int, range]]
    """Each child with its subtree, the one split off first leading."""


def tree_node(team: Team, member: int) -> Node:
    """Place a member in the team's binomial tree.

    The team is halved again and again, and the half without the head gets its first member as a
    new head. Subtrees are thus runs of members, whatever the root.
    """
    head, members = team.head, range(team.size)
    parent, subtree = None, members
    children = []
    while len(members) > 1:
        middle = (len(members) + 1) // 2
        kept, given = members[:middle], members[middle:]
        if head in given:
            kept, given = given, kept
        if member == head:
            children.append((given[0], given))
        if member in kept:
            members = kept
        else:
            parent, head, subtree, members = head, given[0], given, given
    return Node(parent, subtree, children)


class Levels(NamedTuple):
    """The two levels that a rank works on."""

    groups: list[list[int]]
    """The ranks that each leader stands for."""
    local: Team
    """This rank's group, headed by its leader."""
    leaders: Team | None
    """One rank of each group; None if this rank is not among them."""

    def ranks_led_by(self, leaders: range) -> list[int]:
        """Return the ranks in the groups of these members of ``leaders``."""
        return [rank for leader in leaders for rank in self.groups[leader % len(self.groups)]]


def by_host(rank: int, hosts: Sequence[int], root: int) -> Levels:
    """Group ranks by host. The root leads its host, and the lowest rank each of the others."""
    groups: dict[int, list[int]] = {}
    for other, host in enumerate(hosts):
        groups.setdefault(host, []).append(other)
    return _levels(list(groups.values()), rank, root, default_leader=0)


def by_run(rank: int, hosts: Sequence[int]) -> Levels:
    """Group consecutive ranks that share a host. The last rank of each run leads it."""
    runs = [list(run) for _, run in groupby(range(len(hosts)), hosts.__getitem__)]
    return _levels(runs, rank, len(hosts) - 1, default_leader=-1)


def _levels(groups: list[list[int]], rank: int, root: int, default_leader: int) -> Levels:
    if len(groups) == 1:
        groups = [[other] for other in groups[0]]
    leaders = [root if root in group else group[default_leader] for group in groups]
    mine = next(index for index, group in enumerate(groups) if rank in group)
    local = Team.of(groups[mine], rank, leaders[mine])
    return Levels(groups, local, Team.of(leaders, rank, root) if rank == leaders[mine] else None)
