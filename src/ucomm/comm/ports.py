"""The ways in which two jobs find each other: by a port, by a socket, and by spawning."""

import os
import signal
import socket
import stat
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from ucomm.bootstrap import names, offspring, variables
from ucomm.bootstrap.address import LOOPBACK
from ucomm.bootstrap.blame import describe_status
from ucomm.bootstrap.doors import Channel, Door, knock
from ucomm.bootstrap.plan import Plan
from ucomm.collectives.team import Team
from ucomm.comm.job import Job
from ucomm.comm.meeting import Union, lead, meet
from ucomm.core import shutdown
from ucomm.core.errors import ConfigError, RankFailedError

_open_ports: dict[str, Door] = {}
_families: dict[str, str] = {}  # by spawned job: the job that its line began with


def open_port(job: Job) -> str:
    """Return the port's name, which is all that it takes to connect."""
    door = Door(job.ip or LOOPBACK)
    _open_ports[door.name] = door
    return door.name


def close_port(name: str) -> None:
    """Turn away all who wait at the port."""
    _door_of(name).close()
    _open_ports.pop(name, None)


def admit(name: str, deadline: float | None) -> Channel:
    """Wait for the next caller at a port."""
    return _door_of(name).admit(deadline)


def _door_of(name: str) -> Door:
    if name not in _open_ports:
        raise ConfigError("this process has no open port of that name")
    return _open_ports[name]


def meet_through(team: Team, root: int, reach: Callable[[ExitStack], Channel]) -> Union:
    """Meet the group at the other end of the channel that the root's ``reach`` returns."""
    with ExitStack() as stack:
        channels: list[Channel] = []

        def open_channel() -> None:
            channels.append(stack.enter_context(reach(stack)))

        lead(team, root, open_channel)
        return meet(team, root, lambda message: channels[0].exchange(message))


def join(team: Team, descriptor: int) -> Union:
    """Meet the process at the other end of a socket, which is left open and as it was."""
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        raise OSError("that is not a socket")
    blocking = os.get_blocking(descriptor)
    try:
        return meet_through(team, 0, lambda _: Channel(socket.socket(fileno=os.dup(descriptor))))
    finally:
        os.set_blocking(descriptor, blocking)  # which socket.setdefaulttimeout would change


def start_children(job: Job, plan: Plan, stack: ExitStack) -> Channel:
    """Run a job, and wait until it has called `meet_parents`. An error in ``stack`` ends it."""
    for program in plan.programs:
        path = program.variables.get("PATH")
        program.command[0] = offspring.find_program(program.command[0], program.directory, path)
    door = stack.enter_context(closing(Door(LOOPBACK)))
    plan.variables |= {variables.PARENT: f"{_family(job)} {door.name}", "PYTHONUNBUFFERED": "1"}
    if job.ip:
        plan.variables[variables.REACHABLE_AT] = job.ip
    launcher = offspring.start(plan)
    is_reaped = False

    def require_running() -> None:
        nonlocal is_reaped
        try:
            ended, status = os.waitpid(launcher, os.WNOHANG)
        except ChildProcessError:  # the program ignores SIGCHLD, or has reaped it
            ended, status = launcher, 0
        if ended:
            is_reaped = True
            how = describe_status(os.waitstatus_to_exitcode(status))
            raise RankFailedError(f"the new job {how} before all its processes had initialized MPI")

    def settle(kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and not is_reaped:
            os.kill(launcher, signal.SIGTERM)
        if not is_reaped:
            shutdown.await_at_exit(launcher, kind is None and not plan.keep_going)

    stack.push(settle)
    if not plan.keep_going:
        _end_job_with_failing_threads(job)
    return door.admit(None, require_running)


def meet_parents(world: Team) -> Union | None:
    """Meet the group that spawned this job, if one did."""
    family, _, name = os.environ.pop(variables.PARENT, "").partition(" ")
    if not name or world.job.store is None:  # a rank's own child has its variables, but no job
        return None
    _families[world.job.identity[0]] = family
    return meet_through(world, 0, lambda _: knock(name, None))


def _end_job_with_failing_threads(job: Job) -> None:
    """Or a pool's manager thread would die of a worker's death, and leave its futures pending."""
    previous = threading.excepthook

    def hook(details: Any) -> None:
        previous(details)
        if isinstance(details.exc_value, RankFailedError):
            job.abort(1, f"ends, because thread {details.thread.name!r} did not handle a failure")

    if previous.__module__ != __name__:
        threading.excepthook = hook


def _family(job: Job) -> str:
    return _families.get(job.identity[0], job.identity[0])


def publish(job: Job, service: str, port: str) -> bool:
    """False if the job has published this name already. Its store tells its other hosts."""
    if names.look_up(service, _family(job), anywhere=False) is not None:
        return False
    if _stored(job, service, None, port) not in (port, None):
        return False
    names.publish(service, port, _family(job))
    return True


def look_up(job: Job, service: str) -> str | None:
    """The port that was published under this name."""
    return _stored(job, service) or names.look_up(service, _family(job), anywhere=True)


def unpublish(job: Job, service: str, port: str) -> bool:
    """Whether this port was published under this name."""
    is_stored = _stored(job, service) == port
    if is_stored and job.store is not None:
        job.store.delete(_key(job, service))
    return names.withdraw(service, port) or is_stored


def _stored(job: Job, service: str, expected: bytes | None = b"", port: str = "") -> str | None:
    """What the job's store holds, after replacing ``expected``."""
    held = job.store and job.store.compare_and_set(_key(job, service), expected, port.encode())
    return held.decode() if held else None


def _key(job: Job, service: str) -> str:
    return f"ucomm/names/{job.identity[0]}/{service}"
