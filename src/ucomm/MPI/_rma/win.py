"""MPI.Win: all but its accesses and the calls on single targets, which its base class has."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any, Literal, Self

from ucomm.collectives.tasks.team import Team, counting_refusals
from ucomm.errors import Error, TimeoutError
from ucomm.MPI._base import constants
from ucomm.MPI._base.attributes import Attributes, Named, delete_attributes
from ucomm.MPI._base.comm_state import collective
from ucomm.MPI._base.constants import ERR_RMA_ATTACH, ERR_RMA_FLAVOR, ERR_RMA_SYNC, PROC_NULL
from ucomm.MPI._base.errhandlers import ErrorHandling, report, reported
from ucomm.MPI._base.errors import as_int, failure
from ucomm.MPI._base.info import INFO_NULL, Info, hints_of, with_memory_kinds
from ucomm.MPI._base.world import require_usable
from ucomm.MPI._comm.classes import COMM_SELF, Intracomm
from ucomm.MPI._comm.group import Group
from ucomm.MPI._datatype.buffer import BOTTOM, ExportingHandle, buffer
from ucomm.MPI._rma.calls import WinOps
from ucomm.MPI._rma.state import WinState, live_state, new_state
from ucomm.runtime.rma import sync

_FLAVORS = {
    "create": constants.WIN_FLAVOR_CREATE,
    "allocate": constants.WIN_FLAVOR_ALLOCATE,
    "dynamic": constants.WIN_FLAVOR_DYNAMIC,
    "shared": constants.WIN_FLAVOR_SHARED,
}


@contextmanager
def _refusing_as(code: int) -> Iterator[None]:
    """Give an error class to the ValueErrors of the code that both APIs share."""
    try:
        yield
    except Error:
        raise
    except ValueError as error:
        raise failure(code, str(error)) from None
    except MemoryError as error:
        raise failure(constants.ERR_NO_MEM, str(error)) from None


def _team_of(win: object) -> Team | None:
    state = win._state if isinstance(win, Win) else None
    return None if state is None else state.inner.team


class Win(WinOps, ExportingHandle, Attributes, Named, ErrorHandling):
    """Memory that the other ranks read and write without its rank's help.

    Assertions and hints are accepted, and none is needed.
    """

    __slots__ = ()
    _null_name = "MPI_WIN_NULL"

    @classmethod
    @collective
    def Create(
        cls, memory: Any, disp_unit: int = 1, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF
    ) -> Self:
        """Return a window over a contiguous buffer of each rank, which may be None or BOTTOM."""
        own = buffer() if memory is None or memory is BOTTOM else buffer.frombuffer(memory)
        return cls._make("Win.Create", "create", own, disp_unit, info, comm)

    @classmethod
    @collective
    def Allocate(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF
    ) -> Self:
        """Return a window over ``size`` new bytes of each rank. On one host it is the fastest."""
        return cls._make("Win.Allocate", "allocate", as_int(size), disp_unit, info, comm)

    @classmethod
    @collective
    def Allocate_shared(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF
    ) -> Self:
        """Like ``Allocate``, for ranks of one host, in adjoining memory. See ``Shared_query``."""
        win = cls._make("Win.Allocate_shared", "shared", as_int(size), disp_unit, info, comm)
        if any(win._state.view_of(rank) is None for rank in range(win.group_size)):
            win.Free()
            text = "the ranks are on several hosts; use comm.Split_type(MPI.COMM_TYPE_SHARED)"
            raise report(comm, failure(constants.ERR_RMA_SHARED, f"Win.Allocate_shared: {text}"))
        return win

    @classmethod
    @collective
    def Create_dynamic(cls, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF) -> Self:
        """Return a window without memory. Its displacements are addresses; see ``Attach``."""
        return cls._make("Win.Create_dynamic", "dynamic", None, 1, info, comm)

    @classmethod
    def _make(
        cls,
        call: str,
        flavor: str,
        memory: buffer | int | None,
        disp_unit: int,
        info: Info,
        comm: Intracomm,
    ) -> Self:
        hints = hints_of(info, call)
        try:
            if isinstance(memory, int) and memory < 0:
                raise failure(constants.ERR_SIZE, f"{call}: the size {memory} is negative")
            state = require_usable(Intracomm._state_of(comm, call), call)
            with _refusing_as(constants.ERR_SIZE):
                return cls._of(new_state(state, call, flavor, memory, as_int(disp_unit), hints))
        except Error as error:
            raise report(comm, error) from None

    @reported
    def Free(self) -> None:
        """Complete this rank's accesses, and end the window once every rank has called this."""
        state: WinState = self._live("Free")
        delete_attributes(self)
        with _refusing_as(ERR_RMA_SYNC):
            state.free()
        self._clear()
        state.raise_failures()

    # Its memory

    def tomemory(self) -> buffer:
        """Return this rank's memory. It outlives the window."""
        state: WinState = self._live("tomemory")
        return state.memory[:]

    @reported
    def Shared_query(self, rank: int) -> tuple[buffer, int]:
        """Return a rank's memory, empty if it cannot be mapped, and its displacement unit.

        PROC_NULL stands for the lowest rank that has any memory.
        """
        state: WinState = self._live("Shared_query")
        if state.inner.flavor == "dynamic":
            raise failure(ERR_RMA_FLAVOR, "Shared_query: a dynamic window has no memory of its own")
        if (rank := as_int(rank)) == PROC_NULL:
            rank = next((each for each, nbytes in enumerate(state.sizes) if nbytes), 0)
        if not 0 <= rank < len(state.units):
            state.refuse_rank(rank, "Shared_query")
        view = state.view_of(rank)
        return buffer() if view is None else view, state.units[rank]

    @reported
    def Attach(self, memory: Any) -> None:
        """Expose a buffer in a dynamic window."""
        self._change_attachment("Attach", memory)

    @reported
    def Detach(self, memory: Any) -> None:
        """Stop exposing a buffer. Later accesses to it raise at their origin."""
        self._change_attachment("Detach", memory)

    def _change_attachment(self, call: str, memory: Any) -> None:
        state = live_state(self, call)
        if state.inner.flavor != "dynamic":
            raise failure(ERR_RMA_FLAVOR, f"{call} needs a window from Win.Create_dynamic")
        memory = buffer.frombuffer(memory)
        with _refusing_as(ERR_RMA_ATTACH):
            (state.attach if call == "Attach" else state.detach)(memory)

    # What it is

    def _predefined_attributes(self) -> dict[int, Any]:
        state: WinState = self._state
        return {
            constants.WIN_BASE: state.memory.address,
            constants.WIN_SIZE: state.memory.nbytes,
            constants.WIN_DISP_UNIT: state.units[state.rank],
            constants.WIN_CREATE_FLAVOR: _FLAVORS[state.inner.flavor],
            constants.WIN_MODEL: constants.WIN_UNIFIED,
        }

    @property
    def attrs(self) -> tuple[int, int, int]:
        """The address, the size and the displacement unit of this rank's memory."""
        keys = constants.WIN_BASE, constants.WIN_SIZE, constants.WIN_DISP_UNIT
        base, size, unit = map(self.Get_attr, keys)
        return base, size, unit

    @property
    def flavor(self) -> int:
        """The WIN_FLAVOR constant of the call that made it."""
        return int(self.Get_attr(constants.WIN_CREATE_FLAVOR))

    @property
    def model(self) -> int:
        """WIN_UNIFIED: there is one copy of the memory."""
        return int(self.Get_attr(constants.WIN_MODEL))

    @reported
    def Get_group(self) -> Group:
        """Return the group of its ranks."""
        return Group._over(self._live("Get_group").group)

    group = property(Get_group)

    @property
    def group_size(self) -> int:
        """The number of its ranks."""
        return len(self._live("group_size").units)

    @property
    def group_rank(self) -> int:
        """The caller's rank in it."""
        return int(self._live("group_rank").rank)

    def Get_info(self) -> Info:
        """Return the hints that it was given, and the kinds of memory that calls take."""
        return Info.Create(with_memory_kinds(self._live("Get_info").hints))

    def Set_info(self, info: Info) -> None:
        """Add hints."""
        self._live("Set_info").hints.update(hints_of(info, "Set_info"))

    info = property(Get_info, Set_info)

    # Epochs

    def _synchronize(self, call: str, function: Callable[..., int], *arguments: object) -> WinState:
        state = live_state(self, call)
        with _refusing_as(ERR_RMA_SYNC):
            function(state.inner, *arguments)
        return state

    @reported
    def Lock_all(self, assertion: int = 0) -> None:
        """Wait for a shared lock on every rank's window."""
        self._synchronize("Lock_all", sync.lock_all, inf)

    @reported
    def Unlock_all(self) -> None:
        """Complete all accesses, and give up the locks."""
        self._synchronize("Unlock_all", sync.unlock_all, inf).raise_failures()

    @reported
    def Flush_all(self) -> None:
        """Wait until all of this rank's accesses are complete at their targets."""
        state = live_state(self, "Flush_all")
        sync.flush(state.inner, "Flush_all", -1, inf)
        state.raise_failures()

    def Flush_local_all(self) -> None:
        """Wait until the buffers of all of this rank's accesses may be used."""
        self.Flush_all()

    @counting_refusals(_team_of)
    @reported
    def Fence(self, assertion: int = 0) -> None:
        """Complete all ranks' accesses, and open an epoch unless MODE_NOSUCCEED says none comes."""
        last = bool(as_int(assertion) & constants.MODE_NOSUCCEED)
        self._synchronize("Fence", sync.fence, last, inf).raise_failures()

    @reported
    def Post(self, group: Group, assertion: int = 0) -> None:
        """Let a group ``Start`` an epoch on this rank, until ``Wait``."""
        self._synchronize("Post", sync.post, Group._state_of(group, "Post"))

    @reported
    def Start(self, group: Group, assertion: int = 0) -> None:
        """Open an epoch on a group, once each member has called ``Post``."""
        self._synchronize("Start", sync.start, Group._state_of(group, "Start"), inf)

    @reported
    def Complete(self) -> None:
        """Complete the accesses since ``Start``, and end that epoch."""
        self._synchronize("Complete", sync.complete, inf).raise_failures()

    @reported
    def Wait(self) -> Literal[True]:
        """Wait until the group that ``Post`` named has called ``Complete``."""
        self._synchronize("Wait", sync.wait, None)
        return True

    @reported
    def Test(self) -> bool:
        """Like ``Wait``, but return False rather than wait."""
        try:
            self._synchronize("Test", sync.wait, 0)
        except TimeoutError:
            return False
        return True


WIN_NULL = Win._constant("WIN_NULL", None)
