"""MPI's environment: ``Init`` and ``Finalize``, versions, thread levels and timers."""

import atexit
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from ucomm._util.env_registry import is_profiling_requested
from ucomm.errors import ClosedError, RankFailedError
from ucomm.MPI._base import errhandlers
from ucomm.MPI._base.attributes import delete_attributes
from ucomm.MPI._base.constants import ERR_OTHER, SUBVERSION, THREAD_MULTIPLE, VERSION
from ucomm.MPI._base.errors import failure
from ucomm.MPI._base.info import INFO_ENV, INFO_NULL, Info
from ucomm.MPI._base.world import SELF, WORLD
from ucomm.MPI._comm import dpm
from ucomm.MPI._comm.classes import COMM_SELF, COMM_WORLD, adopt_parent, predefined_attributes
from ucomm.runtime import finalize, team_calls
from ucomm.runtime.init import world_team
from ucomm.runtime.team_calls import subteam

_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on", "y"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "no", "off", "n"), False)

_main_thread: int | None = None  # the one that initialized
_pid = 0  # which a forked child does not finalize for
_finalized = False
_finalize_at_exit = False
_abort_status = 0
_joining = threading.Lock()


def _rc_option(name: str, default: Any) -> Any:
    """A setting from ``MPI4PY_RC_<NAME>``, or else from ``mpi4py.rc`` if that is loaded."""
    settings = getattr(sys.modules.get("mpi4py"), "rc", None)
    value = os.environ.get(f"MPI4PY_RC_{name.upper()}") or getattr(settings, name, default)
    return _BOOLEANS.get(value.lower(), value.lower()) if isinstance(value, str) else value


def start_at_import() -> None:
    """Initialize, unless the settings leave that to the program."""
    global _finalize_at_exit
    handlers = {"abort": errhandlers.ERRORS_ABORT, "fatal": errhandlers.ERRORS_ARE_FATAL}
    errhandlers.set_default(handlers.get(_rc_option("errors", None), errhandlers.ERRORS_RETURN))
    automatic, finalizes = bool(_rc_option("initialize", True)), _rc_option("finalize", None)
    _finalize_at_exit = automatic if finalizes is None else bool(finalizes)
    if is_profiling_requested():
        from ucomm.profiling import mpi_wrappers

        mpi_wrappers.install()
    if automatic:
        Init()


def Init() -> None:
    """Join the job. Importing this module does so, unless ``mpi4py.rc.initialize`` is false."""
    global _main_thread, _pid
    if _main_thread is not None:
        raise failure(ERR_OTHER, "Init: MPI has been initialized; ask Is_initialized() first")
    join_job()
    INFO_ENV["maxprocs"] = str(COMM_WORLD.Get_size())
    _main_thread, _pid = threading.get_ident(), os.getpid()


def join_job() -> None:
    """Give COMM_WORLD and COMM_SELF their teams, and connect to the job that spawned this one.

    The first ``Init`` or session does so, on whichever thread.
    """
    with _joining:
        if WORLD.usable:
            return
        team = world_team()
        WORLD.adopt(team)
        SELF.adopt(subteam(team, [team.rank], team.job.contexts.new()))
        predefined_attributes.update(dpm.job_attributes())
        if parent := dpm.connect_to_parent():
            adopt_parent(parent)


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    """Like ``Init``, and return the thread level, which is always THREAD_MULTIPLE."""
    Init()
    return THREAD_MULTIPLE


def Finalize() -> None:
    """Delete the attributes of COMM_SELF and COMM_WORLD, and wait for the other ranks."""
    if _finalized or _main_thread is None:
        state = "has been finalized" if _finalized else "has not been initialized"
        raise failure(ERR_OTHER, f"Finalize: MPI {state}")
    _finalize_locally()
    with suppress(RankFailedError, ClosedError):  # a rank may end without this call
        team_calls.barrier(WORLD.team)


def _finalize_locally() -> None:
    """The part of ``Finalize`` that waits for no other rank, and so can run at exit."""
    global _finalized
    delete_attributes(COMM_SELF)
    delete_attributes(COMM_WORLD)
    _finalized = True


def _is_running() -> bool:
    return _pid == os.getpid() and not _finalized


@finalize.at_finalize
def _finish_at_exit() -> None:
    if _finalize_at_exit and _is_running():
        _finalize_locally()


@atexit.register
def _abort_at_exit() -> None:
    if _abort_status and _is_running():
        team_calls.abort(WORLD.team, _abort_status % 256 or 1)


def _set_abort_status(status: int) -> None:
    """Unless ``status`` is 0, have the job aborted with it when this process ends."""
    global _abort_status
    _abort_status = int(status)


def Is_initialized() -> bool:
    """Say whether MPI has been initialized, even if it has been finalized since."""
    return _main_thread is not None


def Is_finalized() -> bool:
    """Say whether MPI has been finalized."""
    return _finalized


def Query_thread() -> int:
    """Return THREAD_MULTIPLE: any threads may call at once, whichever level was asked for."""
    return THREAD_MULTIPLE


def Is_thread_main() -> bool:
    """Say whether this is the thread that initialized MPI."""
    return threading.get_ident() == _main_thread


def Get_version() -> tuple[int, int]:
    """Return the version of the MPI standard that this module follows."""
    return VERSION, SUBVERSION


def get_vendor() -> tuple[str, tuple[int, int, int]]:
    """Return ``"ucomm"`` and its version."""
    major, minor, micro = (int(part) for part in sys.modules["ucomm"].__version__.split(".")[:3])
    return "ucomm", (major, minor, micro)


def Get_library_version() -> str:
    """Return the name and version of this library.

    It also names MPICH, since tools choose the options for ``mpiexec`` by this text.
    """
    return f"ucomm {sys.modules['ucomm'].__version__}, whose mpiexec takes MPICH's options"


def Get_abi_version() -> tuple[int, int]:
    """Return ``(-1, -1)``, since there is no C interface."""
    return -1, -1


def Get_abi_info() -> Info:
    """Return a null Info, since there is no C interface."""
    return INFO_NULL.copy()


def Get_abi_fortran_info() -> Info:
    """Return a null Info, since there is no Fortran interface."""
    return INFO_NULL.copy()


def Get_processor_name() -> str:
    """Return the name of this host."""
    return os.uname().nodename


def Get_hw_resource_info() -> Info:
    """Say for each kind of hardware whether this process is bound within one instance of it."""
    from ucomm.MPI._comm.resources import hardware_hints

    return Info.Create(hardware_hints())


Wtime = time.perf_counter


def Wtick() -> float:
    """Return the resolution of ``Wtime``, in seconds."""
    return time.get_clock_info("perf_counter").resolution


def Pcontrol(level: int) -> None:
    """Do nothing: there is no profiler to tell."""
