"""MPI.Group: a handle on the runtime's Group, with MPI's constants and error classes."""

import copy
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self, cast

from ucomm.MPI._base import constants
from ucomm.MPI._base.comm_state import CommState
from ucomm.MPI._base.constants import ERR_ARG, ERR_RANK, PROC_NULL, UNDEFINED
from ucomm.MPI._base.errors import as_int, failure
from ucomm.MPI._base.handles import Handle
from ucomm.MPI._base.world import WORLD, require_usable
from ucomm.runtime.group import Group as NativeGroup
from ucomm.runtime.group import distinct_ranks
from ucomm.runtime.team_calls import group_of

_COMPARISONS = {
    "identical": constants.IDENT,
    "similar": constants.SIMILAR,
    "unequal": constants.UNEQUAL,
}


class Group(Handle):
    """An ordered set of processes. Its state is a ``ucomm.Group``."""

    __slots__ = ()

    @classmethod
    def _over(cls, members: NativeGroup) -> Self:
        """A handle with a state of its own, or else on GROUP_EMPTY."""
        return cls._of(copy.copy(members) if members else GROUP_EMPTY._state)

    def Get_size(self) -> int:
        """Return the number of members."""
        return len(self._live("Get_size"))

    def Get_rank(self) -> int:
        """Return the caller's rank, or UNDEFINED if it is no member."""
        rank: int | None = self._live("Get_rank").rank
        return UNDEFINED if rank is None else rank

    size = property(Get_size)
    rank = property(Get_rank)

    def Translate_ranks(
        self, ranks: Sequence[int] | None = None, group: "Group | None" = None
    ) -> list[int]:
        """Return the ranks in ``group`` of these members; UNDEFINED for those it lacks.

        By default that is all members, and the group of COMM_WORLD.
        """
        call = "Translate_ranks"
        members: NativeGroup = self._live(call)
        if group is None:
            group = group_of_ranks(require_usable(WORLD, call), None)
        wanted = list(range(members.size) if ranks is None else map(operator.index, ranks))
        real = _checked(call, members, {rank for rank in wanted if rank != PROC_NULL})
        found = dict(zip(real, members.translate(real, Group._state_of(group, call)), strict=True))
        translated = (found.get(rank, PROC_NULL) for rank in wanted)
        return [UNDEFINED if rank is None else rank for rank in translated]

    def Compare(self, group: "Group") -> int:
        """Return IDENT, SIMILAR if only the order differs, or UNEQUAL."""
        return _COMPARISONS[self._live("Compare").compare(Group._state_of(group, "Compare"))]

    def Dup(self) -> Self:
        """Return a group of the same members."""
        return self._over(self._live("Dup"))

    @classmethod
    def Union(cls, group1: "Group", group2: "Group") -> Self:
        """Return the members of ``group1``, followed by those that only ``group2`` has."""
        return cls._over(NativeGroup.union(*_both("Union", group1, group2)))

    @classmethod
    def Intersection(cls, group1: "Group", group2: "Group") -> Self:
        """Return the members of ``group1`` that are in ``group2``."""
        return cls._over(NativeGroup.intersection(*_both("Intersection", group1, group2)))

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: "Group", group2: "Group") -> Self:
        """Return the members of ``group1`` that are not in ``group2``."""
        return cls._over(NativeGroup.difference(*_both("Difference", group1, group2)))

    def Incl(self, ranks: Iterable[int]) -> Self:
        """Return the members with these ranks, in the order given."""
        members = self._live("Incl")
        return self._over(members.include(_checked("Incl", members, ranks)))

    def Excl(self, ranks: Iterable[int]) -> Self:
        """Return the members without these ranks."""
        members = self._live("Excl")
        return self._over(members.exclude(_checked("Excl", members, ranks)))

    def Range_incl(self, ranks: Sequence[tuple[int, int, int]]) -> Self:
        """Return the members in these ranges, each ``(first, last, stride)``."""
        return self.Incl(_expand("Range_incl", ranks))

    def Range_excl(self, ranks: Sequence[tuple[int, int, int]]) -> Self:
        """Return the members outside these ranges, each ``(first, last, stride)``."""
        return self.Excl(_expand("Range_excl", ranks))

    @classmethod
    def Create_from_session_pset(cls, session: Any, pset_name: str) -> Self:
        """Return the group of one of a session's process sets."""
        if not (isinstance(session, Handle) and hasattr(session, "Get_nth_pset")):
            name = type(session).__name__
            raise TypeError(f"Create_from_session_pset: expected MPI.Session, not {name}")
        return cls._of(cast(Any, session).Create_group(pset_name)._state)

    def Free(self) -> None:
        """Make this handle null."""
        self._live("Free")
        self._clear()


def group_of_ranks(state: CommState, ranks: Sequence[int] | None) -> Group:
    """Return the group of these ranks of a communicator's team; with None, of all."""
    members = group_of(state.team)
    return Group._over(members if ranks is None else members.include(ranks))


def _both(call: str, first: Group, second: Group) -> tuple[NativeGroup, NativeGroup]:
    return Group._state_of(first, call), Group._state_of(second, call)


def _checked(call: str, members: NativeGroup, ranks: Iterable[int]) -> list[int]:
    """List distinct ranks of a group, or raise ERR_RANK."""
    try:
        return distinct_ranks(call, map(operator.index, ranks), members.size)
    except ValueError as error:
        raise failure(ERR_RANK, str(error)) from None


def _expand(call: str, ranges: Sequence[tuple[int, int, int]]) -> Iterable[int]:
    """Yield the ranks of ``(first, last, stride)`` ranges."""
    for steps in ranges:
        first, last, stride = map(as_int, steps)
        if stride == 0 or (last - first) * stride < 0:
            raise failure(ERR_ARG, f"{call}: steps of {stride} do not lead from {first} to {last}")
        yield from range(first, last + (1 if stride > 0 else -1), stride)


GROUP_NULL = Group._constant("GROUP_NULL", None)
GROUP_EMPTY = Group._constant("GROUP_EMPTY", NativeGroup((), None))
