"""Joining two groups in an intercommunicator, and merging them."""

from typing import TYPE_CHECKING, Any, Self

from ucomm.MPI._base import constants
from ucomm.MPI._base.comm_state import CommState, collective
from ucomm.MPI._base.errhandlers import Errhandler, reported
from ucomm.MPI._base.errors import failure, whole_number
from ucomm.MPI._base.info import INFO_NULL, Info
from ucomm.MPI._comm.base import CommBasis
from ucomm.MPI._comm.group import Group

if TYPE_CHECKING:
    from ucomm.MPI._comm.intracomm import Intercomm, Intracomm
    from ucomm.runtime.dpm.intercomm import Union


class Bridging(CommBasis):
    """An intracommunicator's way to another group."""

    __slots__ = ()

    @collective
    @reported
    def Create_intercomm(
        self, local_leader: int, peer_comm: "Intracomm", remote_leader: int, tag: int = 0
    ) -> "Intercomm":
        """Return an intercommunicator to another group, which makes the same call.

        The two leaders talk through ``peer_comm``, where the other is ``remote_leader``.
        """
        from ucomm.runtime.dpm.intercomm import meet

        call = "Create_intercomm"
        local_leader, tag = whole_number(local_leader), whole_number(tag)
        team = led_by(self, call, "local_leader", local_leader).team

        def swap(message: Any) -> Any:
            Bridging._state_of(peer_comm, call)
            other = whole_number(remote_leader)
            peers = led_by(peer_comm, call, "remote_leader", other).hidden
            return peers.sendrecv(message, dest=other, source=other, tag=f"intercomm {tag}")

        return intercomm_of(meet(team, local_leader, swap), self)


class TwoGroups(CommBasis):
    """What makes an intercommunicator of groups, and one group of it."""

    __slots__ = ()

    @classmethod
    def Create_from_groups(
        cls,
        local_group: Group,
        local_leader: int,
        remote_group: Group,
        remote_leader: int,
        stringtag: str = "org.mpi4py",
        info: Info = INFO_NULL,
        errhandler: Errhandler | None = None,
    ) -> Self:
        """Return an intercommunicator of two groups within COMM_WORLD. Their members call this."""
        from ucomm.MPI._comm.intracomm import Intracomm

        call = "Create_from_groups"
        both = Group.Union(local_group, remote_group)
        if local_group.rank == constants.UNDEFINED or not remote_group.size:
            raise failure(constants.ERR_GROUP, f"{call}: the caller's group comes first")
        if both.size != local_group.size + remote_group.size:
            raise failure(constants.ERR_GROUP, f"{call}: the groups must be disjoint")
        in_world = both.Translate_ranks()
        both = both.Incl(sorted(range(both.size), key=in_world.__getitem__))
        union = Intracomm.Create_from_group(both, f"of two {stringtag}", info, errhandler)._state
        sides = (group.Translate_ranks(None, both) for group in (local_group, remote_group))
        state = CommState(union.team, *sides)
        state.hints, state.errhandler = union.hints, union.errhandler
        return cls._of(state)

    @collective
    @reported
    def Merge(self, high: bool = False) -> "Intracomm":
        """Return one communicator of both groups. A group that passes ``high`` comes second."""
        state = self._working("Merge")
        assert state.local_ranks is not None and state.remote_ranks is not None
        highs, contexts = zip(
            *state.native.allgather((bool(high), state.team.job.new_context())), strict=True
        )
        sides = [state.local_ranks, state.remote_ranks]
        if any(len({highs[rank] for rank in side}) > 1 for side in sides):
            raise failure(constants.ERR_NOT_SAME, "Merge: the ranks of a group disagree on high")
        first, second = sorted(sides, key=lambda side: (highs[side[0]], side[0]))
        merged: Intracomm = self._child(CommState(state.derive([*first, *second], contexts[0])))
        return merged


def led_by(comm: CommBasis, call: str, name: str, rank: int) -> CommState:
    """The state of a communicator that must have this rank."""
    state = comm._working(call)
    if not 0 <= rank < state.size:
        raise failure(
            constants.ERR_ROOT if name == "root" else constants.ERR_RANK,
            f"{call}: {name} is {rank}, but the communicator has the ranks 0 to {state.size - 1}",
        )
    return state


def intercomm_of(union: "Union | None", origin: CommBasis | None) -> "Intercomm":
    """It inherits the error handler of ``origin``."""
    from ucomm.MPI._comm.intracomm import Intercomm

    state = None if union is None else CommState(*union)
    made: Intercomm = Intercomm._of(state) if origin is None else origin._child(state, Intercomm)
    return made
