"""MPI's dynamic process management: intercommunicators, spawning, ports and published names.

This parses MPI's arguments and gives errors their classes. ``runtime/dpm`` does the work, and is
imported on first use, as few programs need it.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

from ucomm._util import env_vars
from ucomm._util.timeouts import deadline_after
from ucomm.bootstrap.launcher.cpu_binding import usable_cpus
from ucomm.errors import Error
from ucomm.MPI._base import constants, errors
from ucomm.MPI._base.comm_state import CommState, refuse_rank
from ucomm.MPI._base.constants import ERR_NAME, ERR_PORT, ERR_SERVICE, ERR_SPAWN, SUCCESS
from ucomm.MPI._base.errors import as_int, failure, text_of
from ucomm.MPI._base.info import INFO_NULL, Info, hints_of
from ucomm.runtime.init import world_team

if TYPE_CHECKING:
    from ucomm.bootstrap.launcher.job_spec import JobSpec
    from ucomm.bootstrap.wireup.ports import JsonSocket

Path: TypeAlias = "str | bytes | os.PathLike[str] | os.PathLike[bytes]"


def leader_argument(call: str, state: CommState, name: str, value: object) -> int:
    """Return the argument that names a root or a leader, which must be one of the ranks."""
    rank = as_int(value)
    if not 0 <= rank < state.size:
        refuse_rank(state, rank, call, name)
    return rank


def create_intercomm(state: CommState, leader: int, exchange: Callable[[Any], Any]) -> CommState:
    """Return an intercommunicator to the group whose leader ``exchange`` talks to."""
    from ucomm.runtime.dpm.intercomm import connect_groups

    leader = leader_argument("Create_intercomm", state, "local_leader", leader)
    return CommState(*connect_groups(state.team, leader, exchange))


def join(state: CommState, fd: int) -> CommState:
    """Return an intercommunicator to the process at the other end of a socket."""
    from ucomm.runtime.dpm import connect

    with _failing_as(constants.ERR_OTHER, f"Join through descriptor {fd}"):
        return CommState(*connect.join(state.team, as_int(fd)))


def meet_at_port(call: str, state: CommState, port_name: str, info: Info, root: int) -> CommState:
    """Carry out Accept or Connect: return an intercommunicator to the group at the other end."""
    from ucomm.bootstrap.store.address import keep_alive
    from ucomm.bootstrap.wireup.ports import connect_to_port
    from ucomm.runtime.dpm import connect

    team, root = state.team, leader_argument(call, state, "root", root)
    open_socket = connect.accept if call == "Accept" else connect_to_port

    def open_connection(_: ExitStack) -> "JsonSocket":
        seconds = hints_of(info, call).get("timeout")
        try:
            deadline = deadline_after(None if seconds is None else float(seconds))
        except ValueError:
            text = f"{call}: the timeout {seconds!r} is not a number of seconds"
            raise failure(constants.ERR_INFO_VALUE, text) from None
        connection = open_socket(text_of(f"{call}: port_name", port_name), deadline)
        keep_alive(connection.socket, team.job.timeouts.failure)
        return connection

    with _failing_as(ERR_PORT, call):
        return CommState(*connect.connect_through(team, root, open_connection))


def spawn(
    call: str, state: CommState, root: int, errcodes: list[list[int]], arguments: tuple[Any, ...]
) -> CommState:
    """Start a job as the root's ``arguments`` say, and return an intercommunicator to it."""
    from ucomm.runtime.dpm import connect
    from ucomm.runtime.dpm.intercomm import run_on_leader
    from ucomm.runtime.dpm.spawn import start_children

    team, root = state.team, leader_argument(call, state, "root", root)
    specs: list[JobSpec] = []

    def make_spec() -> list[int]:
        specs.append(_job_spec(call, *arguments))
        return [program.size for program in specs[0].programs]

    with _failing_as(ERR_SPAWN, call):
        sizes = run_on_leader(team, root, make_spec)
        errcodes[:] = [[ERR_SPAWN] * size for size in sizes]
        merged = connect.connect_through(
            team, root, lambda stack: start_children(team.job, specs[0], stack)
        )
    errcodes[:] = [[SUCCESS] * size for size in sizes]
    return CommState(*merged)


def _job_spec(call: str, commands: Any, args: Any, maxprocs: Any, infos: Any) -> "JobSpec":
    """Parse the arguments of ``Spawn_multiple`` into the launcher's description of a job."""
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
        size = 1 if size is None else as_int(size)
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
    """Refuse a "host" hint that names any host but this one."""
    if text:
        from ucomm.bootstrap.launcher import hostfile

        names = [host.name for host in hostfile.parse_hosts(text)]
        if others := set(names) - hostfile.local_names(names):
            remedy = "processes start on the root's host, so choose a root there"
            raise failure(ERR_SPAWN, f"{call}: info names the host {min(others)!r}, but {remedy}")


@contextmanager
def _failing_as(code: int, call: str) -> Iterator[None]:
    """Give ucomm's and the system's errors an MPI error class."""
    try:
        yield
    except errors.Exception:
        raise
    except (Error, OSError) as error:
        raise failure(code, f"{call}: {error}") from error


def connect_to_parent() -> CommState | None:
    """Return an intercommunicator to the group that spawned this job, whose Spawn waits for it."""
    if env_vars.PARENT not in os.environ:
        return None
    from ucomm.runtime.dpm.spawn import connect_to_parents

    with _failing_as(ERR_SPAWN, "Init: cannot meet the processes that spawned this one"):
        merged = connect_to_parents(world_team())
    return None if merged is None else CommState(*merged)


def job_attributes() -> dict[int, int]:
    """Return the predefined attributes APPNUM and UNIVERSE_SIZE."""
    job = world_team().job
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
        return connect.open_port(world_team().job)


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
        if not nameserv.publish(world_team().job, service, port):
            raise failure(ERR_SERVICE, f"Publish_name: this job has published {service!r} already")


def Unpublish_name(service_name: str, port_name: str, info: Info = INFO_NULL) -> None:
    """Remove a published name."""
    from ucomm.runtime.dpm import nameserv

    service, port = _texts("Unpublish_name", service_name, port_name)
    with _failing_as(ERR_SERVICE, "Unpublish_name"):
        if not nameserv.unpublish(world_team().job, service, port):
            raise failure(ERR_SERVICE, f"Unpublish_name: {service!r} is no name of that port")


def Lookup_name(service_name: str, info: Info = INFO_NULL) -> str:
    """Return the port that is published under a name."""
    from ucomm.runtime.dpm import nameserv

    service = text_of("Lookup_name: service_name", service_name)
    with _failing_as(ERR_NAME, "Lookup_name"):
        port = nameserv.look_up(world_team().job, service)
    if port is None:
        raise failure(ERR_NAME, f"Lookup_name: nobody has published {service!r}")
    return port


def _texts(call: str, service: object, port: object) -> tuple[str, str]:
    return text_of(f"{call}: service_name", service), text_of(f"{call}: port_name", port)
