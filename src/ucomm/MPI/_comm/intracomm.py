"""MPI.Intracomm and MPI.Intercomm."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from ucomm.MPI._base.comm_state import CommState, collective
from ucomm.MPI._base.constants import UNDEFINED
from ucomm.MPI._base.errhandlers import Errhandler, reported
from ucomm.MPI._base.errors import whole_number
from ucomm.MPI._base.info import INFO_NULL, Info, hints_of
from ucomm.MPI._coll.persistent import PersistentScans
from ucomm.MPI._coll.pickled import ObjectScans
from ucomm.MPI._comm.comm import Comm
from ucomm.MPI._comm.dpm import Spawning
from ucomm.MPI._comm.group import Group
from ucomm.MPI._comm.intercomm import Bridging, TwoGroups
from ucomm.MPI._comm.topo import AdjacentEdges, Cartesian, WholeGraph, dealt_edges

if TYPE_CHECKING:
    from ucomm.MPI._comm.topocomm import Cartcomm, Distgraphcomm, Graphcomm

_Ints = Sequence[int]


class Intracomm(Comm, PersistentScans, ObjectScans, Bridging, Spawning):
    """A communicator of one group. Ranks keep their numbers in topologies, whatever ``reorder``."""

    __slots__ = ()

    @classmethod
    def _suits(cls, state: CommState) -> bool:
        return state.remote_ranks is None

    @reported
    def Create_group(self, group: Group, tag: int = 0) -> "Intracomm":
        """Like ``Create``, but only the group's members call it."""
        key = f"group {whole_number(tag)}"
        made: Intracomm = self._child(self._meet(group, "Create_group", key))
        return made

    @classmethod
    def Create_from_group(
        cls,
        group: Group,
        stringtag: str = "org.mpi4py",
        info: Info = INFO_NULL,
        errhandler: Errhandler | None = None,
    ) -> Self:
        """Return a communicator of a group within COMM_WORLD. Only its members call this."""
        from ucomm.MPI._comm.world import COMM_WORLD

        made = cls._of(COMM_WORLD._meet(group, "Create_from_group", f"named group {stringtag}"))
        if made:
            made.Set_info(info)
            if errhandler:
                made.Set_errhandler(errhandler)
        return made

    def _meet(self, group: Group, call: str, key: str) -> CommState | None:
        state = self._working(call)
        ranks = self._ranks_of(group, call)
        if state.rank not in ranks:
            return None
        if state.rank == ranks[0]:
            context = state.team.job.new_context()
            for rank in ranks[1:]:
                state.hidden.send(context, rank, key)
        else:
            context = state.hidden.recv(ranks[0], key)
        return CommState(state.derive(ranks, context))

    @collective
    @reported
    def Create_cart(self, dims: _Ints, periods: Any = None, reorder: bool = False) -> "Cartcomm":
        """Return the first ranks as a grid in C order; those left over get COMM_NULL."""
        return self._arrange("Create_cart", Cartesian(dims, periods))  # type: ignore[no-any-return]

    @collective
    @reported
    def Create_graph(self, index: _Ints, edges: _Ints, reorder: bool = False) -> "Graphcomm":
        """Return the first ranks as a graph. ``index`` has where each one's ``edges`` end."""
        return self._arrange("Create_graph", WholeGraph(index, edges))  # type: ignore[no-any-return]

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
        size = self._usable(call).size
        shape = AdjacentEdges(size, sources, destinations, sourceweights, destweights)
        made: Distgraphcomm = self._arrange(call, shape)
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
        native = self._working("Create_dist_graph").native
        edges = dealt_edges(native, sources, degrees, destinations, weights)
        return Intracomm.Create_dist_graph_adjacent(self, *edges, info)

    def Cart_map(self, dims: _Ints, periods: Any = None) -> int:
        """Return the rank that this one would have in the grid, or UNDEFINED."""
        return self._place("Cart_map", Cartesian(dims, periods))

    def Graph_map(self, index: _Ints, edges: _Ints) -> int:
        """Return the rank that this one would have in the graph, or UNDEFINED."""
        return self._place("Graph_map", WholeGraph(index, edges))

    def _place(self, call: str, shape: Cartesian | WholeGraph | AdjacentEdges) -> int:
        state = self._usable(call)
        shape.require_room(call, state.size)
        return state.rank if state.rank < shape.size else UNDEFINED

    def _arrange(self, call: str, shape: Cartesian | WholeGraph | AdjacentEdges) -> Any:
        from ucomm.MPI._comm.topocomm import CLASSES

        state = self._working(call)
        is_member = self._place(call, shape) != UNDEFINED
        contexts, claims = zip(
            *state.native.allgather((state.team.job.new_context(), shape.claim)), strict=True
        )
        shape.compare(call, claims)
        if not is_member:
            return self._child(None, CLASSES[shape.kind])
        made = CommState(shape.over(state.derive(range(shape.size), contexts[0])))
        made.topology = shape
        return self._child(made, CLASSES[shape.kind])


class Intercomm(Comm, TwoGroups):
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
        return self._group_of(self._usable("Get_remote_group").remote_ranks)

    remote_size = property(Get_remote_size)
    remote_group = property(Get_remote_group)
