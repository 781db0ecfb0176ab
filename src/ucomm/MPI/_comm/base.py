"""What the parts of a communicator's class have in common."""

from collections.abc import Sequence
from typing import Any

from ucomm.MPI._base import errors
from ucomm.MPI._base.comm_state import CommState
from ucomm.MPI._base.constants import ERR_COMM, ERR_REVOKED
from ucomm.MPI._base.handles import Handle
from ucomm.MPI._comm.group import Group


class CommBasis(Handle):
    """A handle on a CommState."""

    __slots__ = ()

    def _usable(self, call: str) -> CommState:
        """The state; an error if it is null, freed, or not made yet."""
        state: CommState | None = self._state
        if state is not None and state.usable:
            return state
        self._live(call)
        raise errors.failure(
            ERR_COMM,
            f"{call}: the communicator has been freed, or still waits for MPI.Init or its request",
        )

    def _working(self, call: str) -> CommState:
        """The same for a call that communicates."""
        state = self._usable(call)
        if state.is_revoked():
            raise errors.failure(ERR_REVOKED, f"{call}: the communicator has been revoked")
        return state

    def _child(self, state: CommState | None, kind: Any = None) -> Any:
        """A handle on a new communicator, which inherits the error handler."""
        from ucomm.MPI._comm.intracomm import Intercomm, Intracomm

        if kind is None:
            is_inter = (state if state and state.usable else self._state).remote_ranks is not None
            kind = Intercomm if is_inter else Intracomm
        if state is not None:
            state.errhandler = self._state.errhandler
        return kind._of(state)

    def _group_of(self, ranks: Sequence[int] | None) -> Group:
        """The group of these ranks of the team; with None, of all."""
        members = self._state.native.group
        return Group._over(members if ranks is None else members.include(ranks))

    @staticmethod
    def _among(*sides: Sequence[int]) -> list[list[int]]:
        """The ranks that these have in a team of them alone, which keeps their order."""
        places = {rank: place for place, rank in enumerate(sorted(set().union(*sides)))}
        return [[places[rank] for rank in side] for side in sides]
