"""MPI's dynamic processes: spawning, ports and published names.

The modules of ``ucomm.comm`` that do the work are imported on first use, as few programs need them.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

from ucomm._util import env_vars
from ucomm._util.timeouts import deadline_after
from ucomm.bootstrap.launcher.cpu_binding import usable_cpus
from ucomm.comm.create_group import job_of, team_behind
from ucomm.errors import ClosedError, Error, RankFailedError
from ucomm.MPI._base import constants, errors
from ucomm.MPI._base.comm_state import collective
from ucomm.MPI._base.constants import ERR_NAME, ERR_PORT, ERR_SERVICE, ERR_SPAWN, SUCCESS
from ucomm.MPI._base.errhandlers import reported
from ucomm.MPI._base.errors import failure, text_of, whole_number
from ucomm.MPI._base.info import INFO_NULL, Info, hints_of
from ucomm.MPI._comm.base import CommBasis
from ucomm.MPI._comm.intercomm import intercomm_of, led_by
from ucomm.runtime.init import world

if TYPE_CHECKING:
    from ucomm.bootstrap.launcher.job_spec import JobSpec
    from ucomm.bootstrap.wireup.ports import JsonSocket
    from ucomm.MPI._comm.intracomm import Intercomm

Path: TypeAlias = "str | bytes | os.PathLike[str] | os.PathLike[bytes]"

_parent: "Intercomm | None" = None


class Connected(CommBasis):
    """The calls of every communicator that concern other jobs."""

    __slots__ = ()

    @classmethod
    def Get_parent(cls) -> "Intercomm":
        """Return the intercommunicator to the group that spawned this job, or a null one."""
        global _parent
        if _parent is None or not (_parent and _parent._state.usable):
            _parent = intercomm_of(None, None)
        return _parent

    @reported
    def Disconnect(self) -> None:
        """Wait until all ranks have called this or are gone, and free the communicator."""
        self._usable("Disconnect")
        state = self._freeable("Disconnect")
        with suppress(RankFailedError, ClosedError):
            state.native.barrier()
        self.Free()  # type: ignore[attr-defined]

    @classmethod
    def Join(cls, fd: int) -> "Intercomm":
        """Return an intercommunicator to the process at the other end of a connected socket."""
        from ucomm.MPI._comm.world import COMM_SELF
        from ucomm.runtime.dpm import connect

        with _failing_as(constants.ERR_OTHER, f"Join through descriptor {fd}"):
            return intercomm_of(connect.join(COMM_SELF._state.team, whole_number(fd)), None)


class Spawning(CommBasis):
    """The calls by which an intracommunicator meets another job."""

    __slots__ = ()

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
            return _spawn(self, "Spawn", root, codes, ([command], [args], [maxprocs], [info]))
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
        codes = [] if errcodes is None else errcodes
        return _spawn(self, "Spawn_multiple", root, codes, (command, args, maxprocs, info))

    @collective
    @reported
    def Accept(self, port_name: str, info: Info = INFO_NULL, root: int = 0) -> "Intercomm":
        """Wait for a group to ``Connect`` to a port that the root has opened.

        The key "timeout" of ``info`` limits the wait, in seconds.
        """
        from ucomm.runtime.dpm import connect

        return _meet_at_port(self, "Accept", connect.admit, port_name, info, root)

    @collective
    @reported
    def Connect(self, port_name: str, info: Info = INFO_NULL, root: int = 0) -> "Intercomm":
        """Wait until the group behind a port calls ``Accept``. ``info`` is as for that."""
        from ucomm.bootstrap.wireup.ports import connect_to_port

        return _meet_at_port(self, "Connect", connect_to_port, port_name, info, root)


def _meet_at_port(
    comm: CommBasis,
    call: str,
    reach: Callable[[str, float | None], "JsonSocket"],
    port_name: str,
    info: Info,
    root: int,
) -> "Intercomm":
    from ucomm.bootstrap.store.address import keep_alive
    from ucomm.runtime.dpm import connect

    root = whole_number(root)
    team = led_by(comm, call, "root", root).team

    def open_channel(_: ExitStack) -> "JsonSocket":
        seconds = hints_of(info, call).get("timeout")
        try:
            deadline = deadline_after(None if seconds is None else float(seconds))
        except ValueError:
            text = f"{call}: the timeout {seconds!r} is not a number of seconds"
            raise failure(constants.ERR_INFO_VALUE, text) from None
        channel = reach(text_of(f"{call}: port_name", port_name), deadline)
        keep_alive(channel.socket, team.job.patience.failure)
        return channel

    with _failing_as(ERR_PORT, call):
        return intercomm_of(connect.meet_through(team, root, open_channel), comm)


def _spawn(
    comm: CommBasis, call: str, root: int, errcodes: list[list[int]], arguments: tuple[Any, ...]
) -> "Intercomm":
    from ucomm.runtime.dpm import connect, spawn
    from ucomm.runtime.dpm.intercomm import lead

    root = whole_number(root)
    team = led_by(comm, call, "root", root).team
    plans: list[JobSpec] = []

    def make_plan() -> list[int]:
        plans.append(_spec(call, *arguments))
        return [program.size for program in plans[0].programs]

    with _failing_as(ERR_SPAWN, call):
        sizes = lead(team, root, make_plan)
        errcodes[:] = [[ERR_SPAWN] * size for size in sizes]
        union = connect.meet_through(
            team, root, lambda stack: spawn.start_children(team.job, plans[0], stack)
        )
    errcodes[:] = [[SUCCESS] * size for size in sizes]
    return intercomm_of(union, comm)


def _spec(call: str, commands: Any, args: Any, maxprocs: Any, infos: Any) -> "JobSpec":
    from ucomm.bootstrap.launcher.job_spec import MAX_RANKS, AppContext, JobSpec

    if isinstance(commands, str | bytes | os.PathLike):
        raise ValueError(f"{call}: command must be a sequence of programs, not {commands!r}")
    commands = list(commands)

    def each(name: str, values: Any, is_single: bool) -> list[Any]:
        values = [values] * len(commands) if is_single or values is None else list(values)
        if len(values) != len(commands):
            raise ValueError(f"{call}: {name} has {len(values)} items for {len(commands)} commands")
        return list(values)

    spec = JobSpec([])
    for command, arguments, size, info in zip(
        commands,
        each("args", args, isinstance(args, str | bytes)),
        each("maxprocs", maxprocs, isinstance(maxprocs, Real)),
        each("info", infos, isinstance(infos, Info)),
        strict=True,
    ):
        hints = hints_of(info, call)
        arguments = [arguments] if isinstance(arguments, str | bytes) else arguments
        words = [os.fsdecode(word) for word in (command, *(() if arguments is None else arguments))]
        settings = dict(line.partition("=")[::2] for line in hints.get("env", "").splitlines())
        settings.pop("", None)
        if any("\0" in text for text in (*words, *hints.values())):
            raise ValueError(f"{call}: the command or its info holds a null character")
        if "path" in hints:
            settings.setdefault("PATH", os.pathsep.join([hints["path"], *os.get_exec_path()]))
        size = 1 if size is None else whole_number(size)
        if size < 1 or spec.size + size > MAX_RANKS:
            text = f"{call}: maxprocs is {size}, but a job has from 1 to {MAX_RANKS} processes"
            raise failure(constants.ERR_ARG, text)
        _require_this_host(call, hints.get("host", ""))
        spec.programs.append(AppContext(words, size, settings, hints.get("wdir")))
        spec.keep_going |= hints.get("ucomm_keep_going", "").lower() in ("true", "1", "yes")
    if not commands:
        raise failure(constants.ERR_ARG, f"{call}: there is no command")
    return spec


def _require_this_host(call: str, text: str) -> None:
    if text:
        from ucomm.bootstrap.launcher import hostfile

        names = [host.name for host in hostfile.parse_hosts(text)]
        if others := set(names) - hostfile.local_names(names):
            remedy = "processes start on the root's host, so choose a root there"
            raise failure(ERR_SPAWN, f"{call}: info names the host {min(others)!r}, but {remedy}")


@contextmanager
def _failing_as(code: int, call: str) -> Iterator[None]:
    try:
        yield
    except errors.Exception:
        raise
    except (Error, OSError) as error:
        raise failure(code, f"{call}: {error}") from error


def meet_parents() -> None:
    """As MPI is initialized. The parents' Spawn waits for this."""
    global _parent
    if env_vars.PARENT in os.environ:
        from ucomm.runtime.dpm import spawn

        with _failing_as(ERR_SPAWN, "Init: cannot meet the processes that spawned this one"):
            if union := spawn.meet_parents(team_behind(world())):
                _parent = intercomm_of(union, None)
                _parent.Set_name("MPI_COMM_PARENT")


def job_attributes() -> dict[int, int]:
    """APPNUM and UNIVERSE_SIZE."""
    job = job_of(world())
    chosen = os.environ.get(env_vars.UNIVERSE_SIZE, "")
    appnum = os.environ.get(env_vars.APPNUM, "") if job.store else ""
    universe = int(chosen) if chosen.isdecimal() else len(usable_cpus())
    return {
        constants.APPNUM: int(appnum) if appnum.isdecimal() else 0,
        constants.UNIVERSE_SIZE: max(universe, job.size),
    }


def Open_port(info: Info = INFO_NULL) -> str:
    """Return the name of a new port. It is a secret: whoever has it may connect."""
    from ucomm.runtime.dpm import connect

    with _failing_as(ERR_PORT, "Open_port"):
        return connect.open_port(job_of(world()))


def Close_port(port_name: str) -> None:
    """Close a port that this process has opened."""
    from ucomm.runtime.dpm import connect

    with _failing_as(ERR_PORT, "Close_port"):
        connect.close_port(text_of("Close_port: port_name", port_name))


def Publish_name(service_name: str, port_name: str, info: Info = INFO_NULL) -> None:
    """Let this job, and this user's other jobs on the host, look a port up by a name."""
    from ucomm.runtime.dpm import nameserv

    service, port = _texts("Publish_name", service_name, port_name)
    with _failing_as(ERR_SERVICE, "Publish_name"):
        if not nameserv.publish(job_of(world()), service, port):
            raise failure(ERR_SERVICE, f"Publish_name: this job has published {service!r} already")


def Unpublish_name(service_name: str, port_name: str, info: Info = INFO_NULL) -> None:
    """Withdraw a published name."""
    from ucomm.runtime.dpm import nameserv

    service, port = _texts("Unpublish_name", service_name, port_name)
    with _failing_as(ERR_SERVICE, "Unpublish_name"):
        if not nameserv.unpublish(job_of(world()), service, port):
            raise failure(ERR_SERVICE, f"Unpublish_name: {service!r} is no name of that port")


def Lookup_name(service_name: str, info: Info = INFO_NULL) -> str:
    """Return the port that is published under a name."""
    from ucomm.runtime.dpm import nameserv

    service = text_of("Lookup_name: service_name", service_name)
    with _failing_as(ERR_NAME, "Lookup_name"):
        port = nameserv.look_up(job_of(world()), service)
    if port is None:
        raise failure(ERR_NAME, f"Lookup_name: nobody has published {service!r}")
    return port


def _texts(call: str, service: object, port: object) -> tuple[str, str]:
    return text_of(f"{call}: service_name", service), text_of(f"{call}: port_name", port)
