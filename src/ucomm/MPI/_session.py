"""MPI.Session: a way into the job that needs neither ``Init`` nor COMM_WORLD.

All sessions of a process share its one engine, which it keeps until it exits.
"""

from collections.abc import Sequence
from typing import Any, Self

from ucomm.MPI._base.constants import ERR_ARG, ERR_SESSION
from ucomm.MPI._base.errhandlers import Errhandler, ErrorHandling, handler_from, reported
from ucomm.MPI._base.errors import as_int, failure, text_of
from ucomm.MPI._base.info import INFO_NULL, Info, hints_of, with_memory_kinds
from ucomm.MPI._base.world import SELF, WORLD
from ucomm.MPI._comm.group import Group, group_of_ranks
from ucomm.MPI._comm.resources import PROCESS_SETS, process_set
from ucomm.MPI._environment import join_job
from ucomm.MPI._p2p import bsend
from ucomm.MPI._p2p.requests import Request


class SessionState:
    """What the handles on one session share."""

    def __init__(self, hints: dict[str, str], errhandler: Errhandler | None) -> None:
        self.hints = with_memory_kinds(hints) | {"thread_level": "MPI_THREAD_MULTIPLE"}
        self.errhandler = handler_from(errhandler, "Init")
        self.is_finalized = False


class Session(ErrorHandling):
    """One library's own use of MPI. Its process sets give groups, and those communicators."""

    __slots__ = ()

    @classmethod
    def Init(cls, info: Info = INFO_NULL, errhandler: Errhandler | None = None) -> Self:
        """Return a new session. The first call joins the job, unless ``MPI.Init`` has."""
        session = cls._of(SessionState(hints_of(info, "Init"), errhandler))
        session._join()
        return session

    @reported
    def _join(self) -> None:
        join_job()

    def _live(self, call: str) -> Any:
        state = super()._live(call)
        if state.is_finalized:
            raise failure(ERR_SESSION, f"{call}: the session has been finalized")
        return state

    @reported
    def Finalize(self) -> None:
        """End the session without waiting for other ranks. Pending requests still complete."""
        self._live("Finalize").is_finalized = True
        self._clear()

    def free(self) -> None:
        """Finalize the session, unless it is null."""
        if self:
            self.Finalize()

    @reported
    def Get_info(self) -> Info:
        """Return the hints, with the thread level and the kinds of memory that calls take."""
        return Info.Create(self._live("Get_info").hints)

    # Process sets

    @reported
    def Get_num_psets(self, info: Info = INFO_NULL) -> int:
        """Return the number of process sets."""
        return len(self._names("Get_num_psets", info))

    @reported
    def Get_nth_pset(self, n: int, info: Info = INFO_NULL) -> str:
        """Return the name of a process set."""
        names, n = self._names("Get_nth_pset", info), as_int(n)
        if not 0 <= n < len(names):
            raise failure(ERR_ARG, f"Get_nth_pset: there is no set {n} among {len(names)}")
        return names[n]

    @reported
    def Get_pset_info(self, pset_name: str) -> Info:
        """Return an Info with the size of a process set, under "mpi_size"."""
        return Info.Create({"mpi_size": str(len(self._ranks("Get_pset_info", pset_name)))})

    @reported
    def Create_group(self, pset_name: str) -> Group:
        """Return the group of a process set, for ``Intracomm.Create_from_group``."""
        return group_of_ranks(WORLD, self._ranks("Create_group", pset_name))

    def _names(self, call: str, info: Info) -> list[str]:
        self._live(call)
        hints_of(info, call)
        return list(PROCESS_SETS)

    def _ranks(self, call: str, name: str) -> Sequence[int]:
        known = ", ".join(self._names(call, INFO_NULL))
        ranks = process_set(text_of(f"{call}: pset_name", name))
        if ranks is None:
            raise failure(ERR_ARG, f"{call}: there is no process set {name!r}, only {known}")
        return ranks

    # Buffered sends

    @reported
    def Attach_buffer(self, buf: Any) -> None:
        """Keep a buffer for the ``Bsend`` of this session's communicators."""
        bsend.attach(vars(self._live("Attach_buffer")), buf)

    @reported
    def Detach_buffer(self) -> Any:
        """Return the buffer that was attached."""
        return bsend.detach(vars(self._live("Detach_buffer")))

    @reported
    def Flush_buffer(self) -> None:
        """Return at once, since no message ever lies in the attached buffer."""
        self._live("Flush_buffer")

    @reported
    def Iflush_buffer(self) -> Request:
        """Return a Request that has finished."""
        self._live("Iflush_buffer")
        return bsend.finished_request(SELF)


SESSION_NULL = Session._constant("SESSION_NULL", None)
