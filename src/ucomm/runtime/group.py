"""Groups: ordered sets of ranks, from which communicators are made."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Literal, SupportsIndex

from ucomm._util.arguments import as_integers


class Group:
    """An ordered set of processes, numbered from 0. Get one from ``comm.group``.

    Groups are immutable and hashable, and working with them takes no communication. Two are equal
    if they have the same members in the same order.
    """

    __slots__ = ("_me", "_members", "_ranks")

    def __init__(self, members: Sequence[Hashable], me: Hashable) -> None:
        self._members = tuple(members)
        self._me = me
        self._ranks = {member: rank for rank, member in enumerate(self._members)}
        if len(self._ranks) != len(self._members):
            raise ValueError("a group cannot hold the same member twice")

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self._members)

    @property
    def rank(self) -> int | None:
        """The caller's rank in this group, or None if it is not a member."""
        return self._ranks.get(self._me)

    def union(self, other: "Group") -> "Group":
        """Return this group's members, followed by those that only ``other`` has."""
        _check_group("union", other)
        return self._with(self._members + other.difference(self)._members)

    def intersection(self, other: "Group") -> "Group":
        """Return the members that are also in ``other``, in this group's order."""
        _check_group("intersection", other)
        return self._with([member for member in self._members if member in other._ranks])

    def difference(self, other: "Group") -> "Group":
        """Return the members that are not in ``other``, in this group's order."""
        _check_group("difference", other)
        return self._with([member for member in self._members if member not in other._ranks])

    def include(self, ranks: Iterable[SupportsIndex]) -> "Group":
        """Return the members with these ranks, in the order given."""
        return self._select("include", ranks)

    def exclude(self, ranks: Iterable[SupportsIndex]) -> "Group":
        """Return the members without these ranks, in this group's order."""
        return self.difference(self._select("exclude", ranks))

    def translate(self, ranks: Iterable[SupportsIndex], other: "Group") -> list[int | None]:
        """Return the ranks that these members have in ``other``; None for those it lacks."""
        _check_group("translate", other)
        checked = checked_ranks("translate", ranks, self.size)
        return [other._ranks.get(self._members[rank]) for rank in checked]

    def compare(self, other: "Group") -> Literal["identical", "similar", "unequal"]:
        """Say whether the groups are the same, differ only in order, or differ in members."""
        _check_group("compare", other)
        if self._members == other._members:
            return "identical"
        return "similar" if self._ranks.keys() == other._ranks.keys() else "unequal"

    def __len__(self) -> int:
        return len(self._members)

    def __eq__(self, other: object) -> bool:
        return self._members == other._members if isinstance(other, Group) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._members)

    def __repr__(self) -> str:
        return f"<ucomm.Group size={self.size} rank={self.rank}>"

    def _with(self, members: Sequence[Hashable]) -> "Group":
        return Group(members, self._me)

    def _select(self, call: str, ranks: Iterable[SupportsIndex]) -> "Group":
        return self._with([self._members[rank] for rank in distinct_ranks(call, ranks, self.size)])


def checked_ranks(call: str, ranks: object, size: int) -> Iterator[int]:
    """Yield the ranks of an argument, and raise at the first that a group of ``size`` lacks."""
    for rank in as_integers(ranks, call, "ranks"):
        if rank < 0:
            raise ValueError(f"{call}: rank {rank} is negative; ranks count from 0")
        if rank >= size:
            raise ValueError(f"{call}: rank {rank} is out of range for a group of {size}")
        yield rank


def distinct_ranks(call: str, ranks: object, size: int) -> list[int]:
    """List the `checked_ranks`, none of which may come twice."""
    chosen: dict[int, None] = {}
    for rank in checked_ranks(call, ranks, size):
        if rank in chosen:
            raise ValueError(f"{call}: rank {rank} is listed more than once")
        chosen[rank] = None
    return list(chosen)


def _check_group(call: str, other: object) -> None:
    if not isinstance(other, Group):
        raise TypeError(f"{call}: expected a Group, not {type(other).__name__}")
