"""MPI.Comm: what every communicator can do, beside communicating."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, Self

from ucomm.comm.communicator import Comm as NativeComm
from ucomm.MPI._base import constants, errors
from ucomm.MPI._base.attributes import Attributes, Named, copy_attributes, delete_attributes
from ucomm.MPI._base.comm_state import CommState, collective
from ucomm.MPI._base.constants import ERR_ARG, ERR_COMM, UNDEFINED
from ucomm.MPI._base.errhandlers import Handling, reported
from ucomm.MPI._base.errors import whole_number
from ucomm.MPI._base.info import INFO_NULL, Info, hints_of
from ucomm.MPI._coll.persistent import PersistentCollectives
from ucomm.MPI._coll.pickled import ObjectCollectives
from ucomm.MPI._comm.dpm import Connected
from ucomm.MPI._comm.group import Group
from ucomm.MPI._comm.ulfm import Recovery
from ucomm.MPI._p2p.bsend import Buffering
from ucomm.MPI._p2p.calls import Messaging
from ucomm.MPI._p2p.requests import Request

predefined_attributes: dict[int, Any] = {
    constants.TAG_UB: constants._LARGEST_TAG,
    constants.IO: constants.ANY_SOURCE,
    constants.WTIME_IS_GLOBAL: False,
}
_BY_RESOURCE = (constants.COMM_TYPE_HW_GUIDED, constants.COMM_TYPE_RESOURCE_GUIDED)
_RESOURCE_KEY, _HOST_RESOURCES = "mpi_hw_resource_type", ("mpi_shared_memory", "host", "node")


class Comm(
    Messaging,
    PersistentCollectives,
    ObjectCollectives,
    Recovery,
    Buffering,
    Connected,
    Attributes,
    Named,
    Handling,
):
    """A group of processes that communicate, or two groups that communicate with each other."""

    __slots__ = ()
    _null_name = "MPI_COMM_NULL"

    def __new__(cls, comm: "Comm | None" = None) -> Self:
        self = super().__new__(cls, comm)
        if self and not cls._suits(self._state):
            raise TypeError(f"this communicator is no {cls.__name__}")
        return self

    @classmethod
    def _suits(cls, state: CommState) -> bool:
        return True

    def _predefined_attributes(self) -> dict[int, Any]:
        return predefined_attributes | {constants.LASTUSEDCODE: errors.last_used_code()}

    @staticmethod
    def from_ucomm(comm: NativeComm) -> "Comm":
        """Return the MPI communicator of the same ranks and traffic, with its topology."""
        from ucomm.MPI._comm.topocomm import from_native

        if not isinstance(comm, NativeComm):
            raise TypeError(f"from_ucomm: expected a ucomm.Comm, not {type(comm).__name__}")
        return from_native(comm)

    def to_ucomm(self) -> NativeComm:
        """Return the ucomm.Comm of the same ranks and traffic, with its topology."""
        state = self._usable("to_ucomm")
        if state.remote_ranks is not None:
            raise errors.failure(ERR_COMM, "to_ucomm: Merge an intercommunicator first")
        return state.native._like(state.team)

    # Queries

    def Get_size(self) -> int:
        """Return the number of ranks in the local group."""
        return self._usable("Get_size").size

    def Get_rank(self) -> int:
        """Return this process's rank in the local group."""
        return self._usable("Get_rank").rank

    def Get_group(self) -> Group:
        """Return the local group."""
        return self._group_of(self._usable("Get_group").local_ranks)

    def Is_inter(self) -> bool:
        """Say whether this joins two groups."""
        return self._usable("Is_inter").remote_ranks is not None

    def Is_intra(self) -> bool:
        """Say whether this has a single group."""
        return self._usable("Is_intra").remote_ranks is None

    def Get_topology(self) -> int:
        """Return CART, GRAPH, DIST_GRAPH, or UNDEFINED if there is none."""
        topology = self._usable("Get_topology").topology
        return UNDEFINED if topology is None else int(topology.kind)

    def Get_info(self) -> Info:
        """Return the hints that were set. None of them changes anything."""
        return Info.Create(self._usable("Get_info").hints)

    def Set_info(self, info: Info) -> None:
        """Add hints."""
        self._usable("Set_info").hints.update(hints_of(info, "Set_info"))

    size = property(Get_size)
    rank = property(Get_rank)
    group = property(Get_group)
    is_inter = property(Is_inter)
    is_intra = property(Is_intra)
    topology = property(Get_topology)
    info = property(Get_info, Set_info)

    @property
    def is_topo(self) -> bool:
        """Whether there is a topology."""
        return self._usable("is_topo").topology is not None

    def Compare(self, comm: "Comm") -> int:
        """Return IDENT for the same communicator; else CONGRUENT, SIMILAR or UNEQUAL by groups."""
        Comm._state_of(comm, "Compare")
        ours, theirs = self._usable("Compare"), comm._usable("Compare")
        if ours.team is theirs.team:
            return constants.IDENT
        outcomes = {
            self._group_of(getattr(ours, side)).Compare(comm._group_of(getattr(theirs, side)))
            for side in ("local_ranks", "remote_ranks")
        }
        if constants.UNEQUAL in outcomes or Comm.Is_inter(self) != Comm.Is_inter(comm):
            return constants.UNEQUAL
        return constants.SIMILAR if constants.SIMILAR in outcomes else constants.CONGRUENT

    # New communicators

    def Clone(self) -> Self:
        """The same as ``Dup``."""
        return Comm.Dup(self)

    @collective
    @reported
    def Dup(self, info: Info | None = None) -> Self:
        """Return a communicator of the same ranks and topology, whose traffic is separate."""
        copy, adopt = self._prepare_copy(info)
        adopt(self._state.native.dup())
        return copy

    def Dup_with_info(self, info: Info) -> Self:
        """Like ``Dup``, with other hints."""
        return Comm.Dup(self, info)

    @collective
    @reported
    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        """Start ``Dup``. The communicator can be used once the request has finished."""
        copy, adopt = self._prepare_copy(info)
        return copy, Request._over(self._state.native.idup(), self, adopt)

    def _prepare_copy(self, info: Info | None) -> tuple[Self, Callable[[NativeComm], None]]:
        old, new = self._working("Dup"), CommState()
        new.topology = old.topology
        new.hints = dict(old.hints) if info is None else hints_of(info, "Dup")
        copy = self._child(new, type(self))
        copy_attributes(self, copy)
        return copy, lambda made: new.adopt(made, old.local_ranks, old.remote_ranks)

    def Idup_with_info(self, info: Info) -> tuple[Self, Request]:
        """Like ``Idup``, with other hints."""
        return Comm.Idup(self, info)

    @collective
    @reported
    def Split(self, color: int = 0, key: int = 0) -> Any:
        """Return a communicator of the ranks with this color, by key; COMM_NULL for UNDEFINED."""
        color, key = whole_number(color), whole_number(key)
        if color < 0 and color != UNDEFINED:
            raise errors.failure(ERR_ARG, f"Split: the color is {color}, but cannot be negative")
        return self._split("Split", None if color == UNDEFINED else color, key)

    @collective
    @reported
    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> Any:
        """Return a communicator of the ranks on this host; no finer resource is known."""
        team, key = self._usable("Split_type").team, whole_number(key)
        resource = hints_of(info, "Split_type").get(_RESOURCE_KEY, "").lower()
        if split_type == constants.COMM_TYPE_HW_UNGUIDED:
            by_host = len(set(team.hosts)) > 1
            if by_host and info:
                info.Set(_RESOURCE_KEY, "host")
        elif split_type in _BY_RESOURCE:
            by_host = resource in _HOST_RESOURCES
        elif not (by_host := split_type == constants.COMM_TYPE_SHARED) and split_type != UNDEFINED:
            raise errors.failure(ERR_ARG, f"Split_type: {split_type} is no type of split")
        return self._split("Split_type", team.hosts[team.rank] if by_host else None, key)

    @collective
    @reported
    def Create(self, group: Group) -> Any:
        """Return a communicator of a group, or COMM_NULL outside it. Every rank must call this."""
        state = self._working("Create")
        ranks = self._ranks_of(group, "Create")
        if state.remote_ranks is not None:
            is_member = state.rank in ranks
            return self._split("Create", 0 if is_member else None, group.Get_rank())
        made = state.native.create(state.native.group.include(ranks))
        return self._child(None if made is None else CommState(made))

    def _ranks_of(self, group: Group, call: str) -> list[int]:
        Group._state_of(group, call)
        ranks = group.Translate_ranks(None, Comm.Get_group(self))
        if UNDEFINED in ranks:
            text = f"{call}: rank {ranks.index(UNDEFINED)} of the group is not in the communicator"
            raise errors.failure(constants.ERR_GROUP, text)
        return ranks

    def _split(self, call: str, color: int | None, key: int) -> Any:
        state = self._working(call)
        if state.local_ranks is None or state.remote_ranks is None:
            made = state.native.split(color, key)
            return self._child(None if made is None else CommState(made))
        claims = state.native.allgather((color, key))
        local, remote = (
            sorted((rank for rank in side if claims[rank][0] == color), key=lambda r: claims[r][1])
            for side in (state.local_ranks, state.remote_ranks)
        )
        made = state.native.split(color if remote else None)
        return self._child(None if made is None else CommState(made, *self._among(local, remote)))

    # The end

    @reported
    def Free(self) -> None:
        """Delete the attributes, and make this handle null. Pending requests still complete."""
        self._usable("Free")
        state = self._freeable("Free")
        delete_attributes(self)
        state.usable = False
        self._clear()

    def Abort(self, errorcode: int = 0) -> NoReturn:
        """End every process of the job, with the low 8 bits of the code as the exit status."""
        code = whole_number(errorcode)
        self._usable("Abort").native.abort(code % 256 or int(bool(code)))


COMM_NULL = Comm._constant("COMM_NULL", None)


# What mpi4py's own pure-Python modules use


def _comm_lock_table(comm: Comm) -> dict[Hashable, threading.Lock]:
    table: dict[Hashable, threading.Lock] = vars(comm._usable("lock")).setdefault("locks", {})
    return table


def _comm_lock(comm: Comm, key: Hashable | None = None) -> threading.Lock:
    return _comm_lock_table(comm).setdefault(key, threading.Lock())


def _commctx_intra(comm: Comm) -> tuple[Any, int]:
    """A duplicate that is made once, and a tag that differs from call to call."""
    with _comm_lock(comm, "@commctx"):
        state = comm._working("commctx")
        twin, tag = vars(state).get("commctx") or (None, -1)
        twin = twin or CommState(state.native.dup(), state.local_ranks, state.remote_ranks)
        tag = (tag + 1) % constants._LARGEST_TAG
        vars(state)["commctx"] = twin, tag
    return comm._child(twin), tag


def _commctx_inter(comm: Comm) -> tuple[Any, int, Any, bool]:
    """The same, with a communicator of the local group, and whether that group comes first."""
    twin, tag = _commctx_intra(comm)
    state = twin._state
    is_low = 0 in state.local_ranks
    with _comm_lock(comm, "@commctx"):
        if "local" not in vars(state):
            state.local = CommState(state.native.split(is_low, state.rank))
    return twin, tag, comm._child(state.local), is_low
