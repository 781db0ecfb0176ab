"""MPI.Comm and its subclasses, with COMM_NULL, COMM_WORLD and COMM_SELF.

They are in one module because each has methods that return the others. The methods are thin: they
call a function on the ``CommState``, in a module beside this one, and wrap the result in a handle.
Messages and collectives come from the compiled base classes in ``_p2p`` and ``_coll``.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from ucomm.collectives.tasks.team import Team
from ucomm.core.worker.request import Request as NativeRequest
from ucomm.errors import ClosedError, Error, RankFailedError
from ucomm.MPI._base import constants, errors
from ucomm.MPI._base.attributes import Attributes, Named, copy_attributes, delete_attributes
from ucomm.MPI._base.comm_state import CommState, collective
from ucomm.MPI._base.constants import ERR_ARG, ERR_COMM, ERR_TOPOLOGY, UNDEFINED
from ucomm.MPI._base.errhandlers import Errhandler, ErrorHandling, handler_from, report, reported
from ucomm.MPI._base.errors import as_int, failure
from ucomm.MPI._base.info import INFO_NULL, Info, hints_of, with_memory_kinds
from ucomm.MPI._base.world import SELF, WORLD, require_usable
from ucomm.MPI._coll.persistent import (
    PersistentCollectives,
    PersistentNeighborCollectives,
    PersistentScans,
)
from ucomm.MPI._comm import create, dpm, topo, ulfm
from ucomm.MPI._comm.dpm import Path
from ucomm.MPI._comm.group import Group, group_of_ranks
from ucomm.MPI._comm.topo import GraphTopo, integers, one_each, require_ranks, with_proc_null
from ucomm.MPI._p2p import bsend
from ucomm.MPI._p2p.calls import Messaging
from ucomm.MPI._p2p.requests import Request
from ucomm.runtime import team_calls
from ucomm.runtime.cart import Grid
from ucomm.runtime.team_calls import init_dup
from ucomm.runtime.topology import CartTopo, DistGraphTopo, Topo
from ucomm.runtime.ulfm import ishrink

_Kind = TypeVar("_Kind", bound="Comm")
_Ints = Sequence[int]
_Edges = tuple[list[int], list[int]]  # a value for each source, and one for each destination

predefined_attributes: dict[int, Any] = {
    constants.TAG_UB: constants._LARGEST_TAG,
    constants.IO: constants.ANY_SOURCE,
    constants.WTIME_IS_GLOBAL: False,
}


class Comm(Messaging, PersistentCollectives, Attributes, Named, ErrorHandling):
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
        """Whether a handle of this class may refer to the state."""
        return True

    def _predefined_attributes(self) -> dict[int, Any]:
        return predefined_attributes | {constants.LASTUSEDCODE: errors.last_used_code()}

    def _usable(self, call: str) -> CommState:
        """The state; an error if it is null, freed, or not made yet."""
        state: CommState | None = self._state
        if state is not None and state.usable:
            return state
        return require_usable(self._live(call), call)

    def _unrevoked(self, call: str) -> CommState:
        """Like `_usable`, for a call that communicates."""
        state = self._usable(call)
        if state.is_revoked():
            raise errors.revoked_error(call)
        return state

    def _child_as(self, kind: "type[_Kind]", state: CommState | None) -> _Kind:
        """A handle on a new communicator, which inherits the error handler."""
        if state is not None:
            state.errhandler = self._state.errhandler
        return kind._of(state)

    def _child(self, state: CommState | None) -> Any:
        """The same as an Intracomm or an Intercomm; without a team yet, of this one's kind."""
        is_inter = (state if state and state.usable else self._state).remote_ranks is not None
        return self._child_as(Intercomm if is_inter else Intracomm, state)

    @classmethod
    def _from_groups(
        cls,
        call: str,
        info: Info,
        errhandler: Errhandler | None,
        make: Callable[[CommState], CommState | None],
    ) -> Self:
        """A communicator that has no parent, so that ``errhandler`` also gets this call's errors.

        ``make`` gets the job's ranks. It is of no concern if COMM_WORLD has been revoked.
        """
        hints, unmade = hints_of(info, call), CommState()
        unmade.errhandler = handler_from(errhandler, call)
        try:
            state = make(require_usable(WORLD, call))
        except Error as error:
            raise report(cls._of(unmade), error) from None
        if state is not None:
            state.hints, state.errhandler = hints, unmade.errhandler
        return cls._of(state)

    @staticmethod
    def from_ucomm(comm: Any) -> "Comm":
        """Return the MPI communicator of the same ranks and traffic, with its topology."""
        state = _interop().from_native(comm)
        return _TOPOLOGY_CLASSES.get(type(state.topology), Intracomm)._of(state)

    def to_ucomm(self) -> Any:
        """Return the ucomm.Comm of the same ranks and traffic, with its topology."""
        state = self._usable("to_ucomm")
        if state.remote_ranks is not None:
            raise failure(ERR_COMM, "to_ucomm: Merge an intercommunicator first")
        return _interop().to_native(state)

    # Queries

    def Get_size(self) -> int:
        """Return the number of ranks in the local group."""
        return self._usable("Get_size").size

    def Get_rank(self) -> int:
        """Return this process's rank in the local group."""
        return self._usable("Get_rank").rank

    def Get_group(self) -> Group:
        """Return the local group."""
        state = self._usable("Get_group")
        return group_of_ranks(state, state.local_ranks)

    def Is_inter(self) -> bool:
        """Say whether this joins two groups."""
        return self._usable("Is_inter").remote_ranks is not None

    def Is_intra(self) -> bool:
        """Say whether this has a single group."""
        return self._usable("Is_intra").remote_ranks is None

    def Get_topology(self) -> int:
        """Return CART, GRAPH, DIST_GRAPH, or UNDEFINED if there is none."""
        topology = self._usable("Get_topology").topology
        return UNDEFINED if topology is None else _TOPOLOGY_CLASSES[type(topology)]._kind

    def Get_info(self) -> Info:
        """Return the hints that were set, which change nothing, and the kinds of memory taken."""
        return Info.Create(with_memory_kinds(self._usable("Get_info").hints))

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
            group_of_ranks(ours, our_ranks).Compare(group_of_ranks(theirs, their_ranks))
            for our_ranks, their_ranks in [
                (ours.local_ranks, theirs.local_ranks),
                (ours.remote_ranks, theirs.remote_ranks),
            ]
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
        copy, request = self._init_dup(info)
        create.adopt_subset(copy._state, self._state, team_calls.run(request))
        return copy

    def Dup_with_info(self, info: Info) -> Self:
        """Like ``Dup``, with hints."""
        return Comm.Dup(self, info)

    @collective
    @reported
    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        """Start ``Dup``. The communicator can be used once the request has finished."""
        copy, request = self._init_dup(info)
        adopt = functools.partial(create.adopt_subset, copy._state, self._state)
        return copy, Request._over(team_calls.post(request), self, adopt)

    def Idup_with_info(self, info: Info) -> tuple[Self, Request]:
        """Like ``Idup``, with hints."""
        return Comm.Idup(self, info)

    def _init_dup(self, info: Info | None) -> "tuple[Self, NativeRequest[Team]]":
        """A copy that has no team yet, and the collective that makes its team."""
        old = self._unrevoked("Dup")
        new = CommState(topology=old.topology)
        new.hints = hints_of(info, "Dup")
        copy = self._child_as(type(self), new)
        copy_attributes(self, copy)
        return copy, init_dup(old.team, lambda team: team)

    @collective
    @reported
    def Split(self, color: int = 0, key: int = 0) -> Any:
        """Return a communicator of the ranks with this color, by key; COMM_NULL for UNDEFINED."""
        color, key = as_int(color), as_int(key)
        if color < 0 and color != UNDEFINED:
            raise failure(ERR_ARG, f"Split: the color is {color}, but cannot be negative")
        state = self._unrevoked("Split")
        return self._child(create.split(state, None if color == UNDEFINED else color, key))

    @collective
    @reported
    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> Any:
        """Return a communicator of the ranks that share a host, other hardware or a process set.

        ``info`` names the resource of a guided split. Ranks that have none get COMM_NULL.
        """
        from ucomm.MPI._comm import resources  # which few programs need

        state = self._unrevoked("Split_type")
        return self._child(resources.split(state, as_int(split_type), as_int(key), info))

    @collective
    @reported
    def Create(self, group: Group) -> Any:
        """Return a communicator of a group, or COMM_NULL outside it. Every rank must call this."""
        return self._child(create.create(self._unrevoked("Create"), group))

    # Buffered sends

    def Attach_buffer(self, buf: Any) -> None:
        """Keep a buffer for this communicator's ``Bsend``."""
        bsend.attach(vars(self._usable("Attach_buffer")), buf)

    def Detach_buffer(self) -> Any:
        """Return the buffer that was attached."""
        return bsend.detach(vars(self._usable("Detach_buffer")))

    def Flush_buffer(self) -> None:
        """Return at once, since no message ever lies in the attached buffer."""
        self._usable("Flush_buffer")

    def Iflush_buffer(self) -> Request:
        """Return a Request that has finished."""
        return bsend.finished_request(self._usable("Iflush_buffer"))

    # Failures

    @reported
    def Revoke(self) -> None:
        """Make every rank's pending and later calls raise ERR_REVOKED, except those of recovery."""
        self._usable("Revoke").revoke()

    def Is_revoked(self) -> bool:
        """Say whether this rank has heard of a revocation."""
        return self._usable("Is_revoked").is_revoked()

    def Get_failed(self) -> Group:
        """Return the ranks that are known to have died, the acknowledged ones first."""
        state = self._usable("Get_failed")
        return group_of_ranks(state, ulfm.failed_ranks(state))

    def Ack_failed(self, num_to_ack: int | None = None) -> int:
        """Acknowledge the first ranks of ``Get_failed``, or all, and return how many now are.

        Neither ``Agree`` nor a receive from ANY_SOURCE raises because of those.
        """
        return ulfm.acknowledge(self._usable("Ack_failed"), num_to_ack)

    def Agree(self, flag: int) -> int:
        """Return the bitwise and of the surviving ranks' flags; all get the same."""
        value = np.array([as_int(flag)], np.intc)
        Comm.Iagree(self, value).Wait()
        return int(value[0])

    @reported
    def Iagree(self, flag: Any) -> Request:
        """Start ``Agree`` on a buffer of one C int, and return its Request."""
        return Request._over(ulfm.start_agree(self._usable("Agree"), flag), self)

    def Shrink(self) -> Any:
        """Return a communicator of the ranks that are still there."""
        shrunk, request = Comm.Ishrink(self)
        request.Wait()
        return shrunk

    @reported
    def Ishrink(self) -> tuple[Any, Request]:
        """Start ``Shrink``. The communicator can be used once the request has finished."""
        old, new = self._usable("Shrink"), CommState()
        adopt = functools.partial(create.adopt_subset, new, old)
        return self._child(new), Request._over(ishrink(old.team, lambda team: team), self, adopt)

    # Other jobs

    @classmethod
    def Get_parent(cls) -> "Intercomm":
        """Return the intercommunicator to the group that spawned this job, or a null one."""
        global _parent
        if not (_parent and _parent._state.usable):
            _parent = Intercomm._of(None)
        return _parent

    @classmethod
    def Join(cls, fd: int) -> "Intercomm":
        """Return an intercommunicator to the process at the other end of a connected socket."""
        return Intercomm._of(dpm.join(COMM_SELF._usable("Join"), fd))

    # Ending

    @reported
    def Disconnect(self) -> None:
        """Wait until all ranks have called this, left or failed, and free the communicator."""
        self._usable("Disconnect")
        state = self._freeable("Disconnect")
        with suppress(RankFailedError, ClosedError):
            team_calls.barrier(state.team)
        self.Free()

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
        code = as_int(errorcode)
        team_calls.abort(self._usable("Abort").team, code % 256 or int(bool(code)))


class Intracomm(Comm, PersistentScans):
    """A communicator of one group. Ranks keep their numbers in topologies, whatever ``reorder``."""

    __slots__ = ()

    @classmethod
    def _suits(cls, state: CommState) -> bool:
        return state.remote_ranks is None

    @reported
    def Create_group(self, group: Group, tag: int = 0) -> "Intracomm":
        """Like ``Create``, but only the group's members call it."""
        call, key = "Create_group", f"group {as_int(tag)}"
        return self._child_as(
            Intracomm, create.create_group(call, self._unrevoked(call), group, key)
        )

    @classmethod
    def Create_from_group(
        cls,
        group: Group,
        stringtag: str = "org.mpi4py",
        info: Info = INFO_NULL,
        errhandler: Errhandler | None = None,
    ) -> Self:
        """Return a communicator of a group within this job. Only its members call this."""
        call = "Create_from_group"

        def make(job: CommState) -> CommState | None:
            return create.create_group(call, job, group, create.key_of(call, stringtag))

        return cls._from_groups(call, info, errhandler, make)

    # Topologies

    @collective
    @reported
    def Create_cart(self, dims: _Ints, periods: Any = None, reorder: bool = False) -> "Cartcomm":
        """Return the first ranks as a grid in C order; those left over get COMM_NULL."""
        call = "Create_cart"
        state = self._unrevoked(call)
        grid = topo.cart_topo(call, state, dims, periods)
        return self._child_as(Cartcomm, create.create_topology(call, state, grid))

    @collective
    @reported
    def Create_graph(self, index: _Ints, edges: _Ints, reorder: bool = False) -> "Graphcomm":
        """Return the first ranks as a graph. ``index`` has where each one's ``edges`` end."""
        call = "Create_graph"
        state = self._unrevoked(call)
        graph = topo.graph_topo(call, state, index, edges)
        return self._child_as(Graphcomm, create.create_topology(call, state, graph))

    @collective
    @reported
    def Create_dist_graph_adjacent(
        self,
        sources: _Ints | None,
        destinations: _Ints | None,
        sourceweights: Any = None,
        destweights: Any = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> "Distgraphcomm":
        """Return the ranks as a directed graph. Each names its own edges, in and out."""
        call = "Create_dist_graph_adjacent"
        state = self._unrevoked(call)
        graph = topo.dist_graph_topo(state, sources, destinations, sourceweights, destweights)
        made = self._child_as(Distgraphcomm, create.create_topology(call, state, graph))
        made._state.hints = hints_of(info, call)
        return made

    @collective
    @reported
    def Create_dist_graph(
        self,
        sources: _Ints,
        degrees: _Ints,
        destinations: _Ints,
        weights: Any = None,
        info: Info = INFO_NULL,
        reorder: bool = False,
    ) -> "Distgraphcomm":
        """Return the ranks as a directed graph. Any rank may name any edge."""
        state = self._unrevoked("Create_dist_graph")
        edges = topo.distribute_edges(state, sources, degrees, destinations, weights)
        return Intracomm.Create_dist_graph_adjacent(self, *edges, info)

    def Cart_map(self, dims: _Ints, periods: Any = None) -> int:
        """Return the rank that this one would have in the grid, or UNDEFINED."""
        state = self._usable("Cart_map")
        ranks = topo.cart_topo("Cart_map", state, dims, periods).ranks
        return state.rank if state.rank in ranks else UNDEFINED

    def Graph_map(self, index: _Ints, edges: _Ints) -> int:
        """Return the rank that this one would have in the graph, or UNDEFINED."""
        state = self._usable("Graph_map")
        ranks = topo.graph_topo("Graph_map", state, index, edges).ranks
        return state.rank if state.rank in ranks else UNDEFINED

    # Other groups and other jobs

    @collective
    @reported
    def Create_intercomm(
        self, local_leader: int, peer_comm: "Intracomm", remote_leader: int, tag: int = 0
    ) -> "Intercomm":
        """Return an intercommunicator to another group, which makes the same call.

        The two leaders talk through ``peer_comm``, where the other is ``remote_leader``.
        """
        call, tag = "Create_intercomm", as_int(tag)

        def exchange(message: Any) -> Any:
            Intracomm._state_of(peer_comm, call)
            peers = peer_comm._unrevoked(call)
            peer = dpm.leader_argument(call, peers, "remote_leader", remote_leader)
            return team_calls.sendrecv(peers.internal, message, peer, f"intercomm {tag}")

        state = dpm.create_intercomm(self._unrevoked(call), local_leader, exchange)
        return self._child_as(Intercomm, state)

    @collective
    @reported
    def Spawn(
        self,
        command: Path,
        args: Sequence[str] | None = None,
        maxprocs: int = 1,
        info: Info = INFO_NULL,
        root: int = 0,
        errcodes: list[int] | None = None,
    ) -> "Intercomm":
        """Start ``maxprocs`` processes on the root's host, and return an intercommunicator.

        Only the root's arguments count. ``errcodes`` gets a code for each process.
        """
        codes: list[list[int]] = []
        try:
            state = self._unrevoked("Spawn")
            made = dpm.spawn("Spawn", state, root, codes, ([command], [args], [maxprocs], [info]))
            return self._child_as(Intercomm, made)
        finally:
            if errcodes is not None and codes:
                errcodes[:] = codes[0]

    @collective
    @reported
    def Spawn_multiple(
        self,
        command: Sequence[Path],
        args: Sequence[Sequence[str]] | None = None,
        maxprocs: Sequence[int] | None = None,
        info: Sequence[Info] | Info = INFO_NULL,
        root: int = 0,
        errcodes: list[list[int]] | None = None,
    ) -> "Intercomm":
        """Like ``Spawn``, for several programs that share one COMM_WORLD."""
        call, codes = "Spawn_multiple", [] if errcodes is None else errcodes
        made = dpm.spawn(call, self._unrevoked(call), root, codes, (command, args, maxprocs, info))
        return self._child_as(Intercomm, made)

    @collective
    @reported
    def Accept(self, port_name: str, info: Info = INFO_NULL, root: int = 0) -> "Intercomm":
        """Wait for a group to ``Connect`` to a port that the root has opened.

        The key "timeout" of ``info`` limits the wait, in seconds.
        """
        made = dpm.meet_at_port("Accept", self._unrevoked("Accept"), port_name, info, root)
        return self._child_as(Intercomm, made)

    @collective
    @reported
    def Connect(self, port_name: str, info: Info = INFO_NULL, root: int = 0) -> "Intercomm":
        """Wait until the group behind a port calls ``Accept``. ``info`` is as for that."""
        made = dpm.meet_at_port("Connect", self._unrevoked("Connect"), port_name, info, root)
        return self._child_as(Intercomm, made)


class Intercomm(Comm):
    """A communicator between two groups. Ranks in its calls are those of the remote group."""

    __slots__ = ()

    @classmethod
    def _suits(cls, state: CommState) -> bool:
        return state.remote_ranks is not None

    def Get_remote_size(self) -> int:
        """Return the number of ranks in the remote group."""
        return self._usable("Get_remote_size").remote_size

    def Get_remote_group(self) -> Group:
        """Return the remote group."""
        state = self._usable("Get_remote_group")
        return group_of_ranks(state, state.remote_ranks)

    remote_size = property(Get_remote_size)
    remote_group = property(Get_remote_group)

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
        """Return an intercommunicator of two groups within this job. Their members call this."""
        call = "Create_from_groups"
        groups, leaders = (local_group, remote_group), (local_leader, remote_leader)

        def make(job: CommState) -> CommState | None:
            return create.join_groups(call, job, groups, leaders, create.key_of(call, stringtag))

        return cls._from_groups(call, info, errhandler, make)

    @collective
    @reported
    def Merge(self, high: bool = False) -> Intracomm:
        """Return one communicator of both groups. A group that passes ``high`` comes second."""
        return self._child_as(Intracomm, create.merge(self._unrevoked("Merge"), bool(high)))


class Topocomm(Intracomm, PersistentNeighborCollectives):
    """A communicator with a topology."""

    __slots__ = ()
    _topo_class: type[Topo] = Topo
    _kind: int  # what Get_topology returns

    @classmethod
    def _suits(cls, state: CommState) -> bool:
        return isinstance(state.topology, cls._topo_class)

    def _topo(self, call: str) -> Any:
        """The state's `Topo`; an error unless it is of this class's kind."""
        state = self._usable(call)
        if not self._suits(state):
            raise failure(ERR_TOPOLOGY, f"{call}: the communicator has no such topology")
        return state.topology

    @property
    def inoutedges(self) -> _Edges:
        """The sources and the destinations."""
        topology = self._topo("inoutedges")
        return with_proc_null(topology.sources), with_proc_null(topology.destinations)

    @property
    def inedges(self) -> list[int]:
        """The ranks that blocks come from, in order."""
        return self.inoutedges[0]

    @property
    def outedges(self) -> list[int]:
        """The ranks that blocks go to, in order."""
        return self.inoutedges[1]

    @property
    def degrees(self) -> tuple[int, int]:
        """The numbers of sources and of destinations."""
        return self.indegree, self.outdegree

    @property
    def indegree(self) -> int:
        """The number of sources."""
        return len(self.inedges)

    @property
    def outdegree(self) -> int:
        """The number of destinations."""
        return len(self.outedges)


class Cartcomm(Topocomm):
    """Ranks on a grid. The neighbours are, for each axis, one step down and one step up."""

    __slots__ = ()
    _topo_class, _kind = CartTopo, constants.CART

    def Get_dim(self) -> int:
        """Return the number of axes."""
        return len(self._topo("Get_dim").grid.dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        """Return the dims, the periods, and this rank's coordinates."""
        grid = self._topo("Get_topo").grid
        return list(grid.dims), list(map(int, grid.periods)), list(grid.coords)

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)

    @property
    def dims(self) -> list[int]:
        """The number of ranks along each axis."""
        return self.Get_topo()[0]

    @property
    def periods(self) -> list[int]:
        """Whether each axis wraps around."""
        return self.Get_topo()[1]

    @property
    def coords(self) -> list[int]:
        """This rank's position."""
        return self.Get_topo()[2]

    @reported
    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        """Return the rank at a position, which wraps on periodic axes."""
        grid: Grid = self._topo("Get_cart_rank").grid
        rank = grid.rank_at(integers(one_each(coords, len(grid.dims), "coordinates")))
        if rank is None:
            raise failure(ERR_ARG, f"Get_cart_rank: {coords} is outside the grid of {grid.dims}")
        return rank

    @reported
    def Get_coords(self, rank: int) -> list[int]:
        """Return a rank's position."""
        topology, rank = self._topo("Get_coords"), as_int(rank)
        require_ranks([rank], len(topology.ranks))
        return [int(coord) for coord in np.unravel_index(rank, topology.grid.dims)]

    @reported
    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        """Return the source and the destination for moving data along an axis."""
        grid: Grid = self._topo("Shift").grid
        if not 0 <= direction < len(grid.dims):
            raise failure(ERR_ARG, f"Shift: a grid of {grid.dims} has no axis {direction}")
        source, dest = with_proc_null(grid.shift(int(direction), as_int(disp)))
        return source, dest

    @collective
    @reported
    def Sub(self, remain_dims: Sequence[bool]) -> "Cartcomm":
        """Return the grid through this rank along the axes that remain."""
        whole, state = self._topo("Sub"), self._unrevoked("Sub")
        keep = map(bool, one_each(remain_dims, len(whole.grid.dims), "flags"))
        grid = whole.sub(state.rank, keep)
        return self._child_as(Cartcomm, create.create_topology("Sub", state, grid))


class Graphcomm(Topocomm):
    """Ranks on a graph that each of them knows whole."""

    __slots__ = ()
    _topo_class, _kind = GraphTopo, constants.GRAPH

    def Get_topo(self) -> tuple[list[int], list[int]]:
        """Return the index and the edges."""
        graph = self._topo("Get_topo")
        return list(graph.index), list(graph.edges)

    def Get_dims(self) -> tuple[int, int]:
        """Return the numbers of nodes and of edges."""
        return self.nnodes, self.nedges

    @reported
    def Get_neighbors(self, rank: int) -> list[int]:
        """Return a rank's neighbours."""
        graph, rank = self._topo("Get_neighbors"), as_int(rank)
        require_ranks([rank], len(graph.ranks))
        return list(graph.adjacency[rank])

    def Get_neighbors_count(self, rank: int) -> int:
        """Return how many neighbours a rank has."""
        return len(self.Get_neighbors(rank))

    dims = property(Get_dims)
    topo = property(Get_topo)
    neighbors, nneighbors = Topocomm.outedges, Topocomm.outdegree

    @property
    def index(self) -> list[int]:
        """Where each node's edges end."""
        return self.Get_topo()[0]

    @property
    def edges(self) -> list[int]:
        """All nodes' neighbours, one after another."""
        return self.Get_topo()[1]

    @property
    def nnodes(self) -> int:
        """The number of nodes."""
        return len(self.index)

    @property
    def nedges(self) -> int:
        """The number of edges."""
        return len(self.edges)


class Distgraphcomm(Topocomm):
    """Ranks on a directed graph, of which each knows its own edges."""

    __slots__ = ()
    _topo_class, _kind = DistGraphTopo, constants.DIST_GRAPH

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        """Return the numbers of sources and of destinations, and whether there are weights."""
        return *self.degrees, self._topo("Get_dist_neighbors_count").weights is not None

    def Get_dist_neighbors(self) -> tuple[list[int], list[int], _Edges | None]:
        """Return the sources, the destinations, and the weights of both or None."""
        weights = self._topo("Get_dist_neighbors").weights
        return *self.inoutedges, weights and (list(weights[0]), list(weights[1]))


def _interop() -> Any:
    """The module above both APIs, loaded by name so that this package needs only the runtime."""
    return import_module("ucomm._interop")


def adopt_parent(state: CommState) -> None:
    """Keep the intercommunicator that ``Get_parent`` returns."""
    global _parent
    _parent = Intercomm._of(state)
    _parent.Set_name("MPI_COMM_PARENT")


_TOPOLOGY_CLASSES: dict[type, type[Topocomm]] = {
    kind._topo_class: kind for kind in (Cartcomm, Graphcomm, Distgraphcomm)
}

COMM_NULL = Comm._constant("COMM_NULL", None)
COMM_WORLD = Intracomm._constant("COMM_WORLD", WORLD)
COMM_SELF = Intracomm._constant("COMM_SELF", SELF)

_parent = Intercomm._of(None)
