"""Subgroups of ranks, the binomial tree over a subgroup, and the grouping of ranks by host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Subgroup:
    """The ranks that run one stage of an algorithm. They are its *members*, numbered from 0."""

    size: int
    me: int
    """This rank's member number."""
    root: int
    """The member at the root of the subgroup's tree."""
    rank_of: Callable[[int], int]
    """Gives the rank in the communicator for a member number."""

    @classmethod
    def of(cls, ranks: Sequence[int], me: int, root: int) -> "Subgroup":
        """Make a subgroup of ``ranks``. Here ``me`` and ``root`` are ranks, not member numbers."""
        return cls(len(ranks), ranks.index(me), ranks.index(root), ranks.__getitem__)

    def rank(self, member: int) -> int:
        """Return a member's rank in the communicator. Member numbers wrap around."""
        return self.rank_of(member % self.size)

    def ranks(self, members: range) -> list[int]:
        """Return the ranks of several members."""
        return [self.rank_of(member % self.size) for member in members]

    def others(self) -> list[int]:
        """Return every member but this one."""
        return [*range(self.me), *range(self.me + 1, self.size)]

    def distances(self) -> list[int]:
        """Return the powers of two below the subgroup's size."""
        return [1 << bit for bit in range((self.size - 1).bit_length())]


class TreeNode(NamedTuple):
    """A member's place in a tree."""

    parent: int | None
    subtree: range
    """The member itself and all below it."""
    children: list[tuple[int, range]]
    """Each child with its subtree, from the first half that was split off to the last."""


def tree_node(subgroup: Subgroup, member: int) -> TreeNode:
    """Return a member's place in the subgroup's binomial tree.

    The subgroup is halved again and again, and the half without the root gets its first member as a
    root of its own. So each subtree is a range of consecutive members, whatever the root.
    """
    root, members = subgroup.root, range(subgroup.size)
    parent, subtree = None, members
    children = []
    while len(members) > 1:
        middle = (len(members) + 1) // 2
        kept, given = members[:middle], members[middle:]
        if root in given:
            kept, given = given, kept
        if member == root:
            children.append((given[0], given))
        if member in kept:
            members = kept
        else:
            parent, root, subtree, members = root, given[0], given, given
    return TreeNode(parent, subtree, children)


class Hierarchy(NamedTuple):
    """The two levels of a hierarchical algorithm, as one rank sees them."""

    groups: list[list[int]]
    """The ranks of each host."""
    local: Subgroup
    """The ranks of this host, with its leader as the root."""
    leaders: Subgroup | None
    """The leader of each host; None if this rank is not one."""

    def ranks_led_by(self, leaders: range) -> list[int]:
        """Return all ranks on the hosts of these members of ``leaders``."""
        return [rank for leader in leaders for rank in self.groups[leader % len(self.groups)]]


class Rails(NamedTuple):
    """The two levels of an algorithm in which several ranks of each host talk to other hosts.

    Rail k consists of the k-th rank of every host, so the smallest host sets their number.
    """

    groups: list[list[int]]
    """The ranks of each host."""
    local: Subgroup
    """The ranks of this host. Member k is on rail k."""
    number: int
    """How many rails there are."""
    own: Subgroup | None
    """This rank's rail; None if it is on none."""

    def ranks_served_by(self, rail: int, host: int) -> list[int]:
        """Return the ranks of a host whose data a rail carries. They take the rails in turn."""
        return self.groups[host % len(self.groups)][rail :: self.number]


def by_rail(rank: int, hosts: Sequence[int]) -> Rails:
    """Group the ranks by host, and by their place within it."""
    groups, local, _ = by_host(rank, hosts, 0)
    number = min(map(len, groups))
    if local.me >= number:
        return Rails(groups, local, number, None)
    ranks = [group[local.me] for group in groups]
    return Rails(groups, local, number, Subgroup.of(ranks, rank, ranks[0]))


def by_host(rank: int, hosts: Sequence[int], root: int) -> Hierarchy:
    """Group the ranks by host. The root leads its own host, and the lowest rank each other one."""
    groups: dict[int, list[int]] = {}
    for other, host in enumerate(hosts):
        groups.setdefault(host, []).append(other)
    return _hierarchy(list(groups.values()), rank, root, default_leader=0)


def by_consecutive(rank: int, hosts: Sequence[int]) -> Hierarchy:
    """Group consecutive ranks that share a host. The last rank of each group leads it."""
    groups = [list(ranks) for _, ranks in groupby(range(len(hosts)), hosts.__getitem__)]
    return _hierarchy(groups, rank, len(hosts) - 1, default_leader=-1)


def _hierarchy(groups: list[list[int]], rank: int, root: int, default_leader: int) -> Hierarchy:
    if len(groups) == 1:
        groups = [[other] for other in groups[0]]
    leaders = [root if root in group else group[default_leader] for group in groups]
    mine = next(index for index, group in enumerate(groups) if rank in group)
    local = Subgroup.of(groups[mine], rank, leaders[mine])
    return Hierarchy(
        groups, local, Subgroup.of(leaders, rank, root) if rank == leaders[mine] else None
    )
