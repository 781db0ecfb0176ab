"""The ways in which two jobs find each other: by a port, or by a socket."""

import os
import socket
import stat
from collections.abc import Callable
from contextlib import ExitStack

from ucomm.bootstrap.store.address import LOOPBACK
from ucomm.bootstrap.wireup.ports import JsonSocket, Port
from ucomm.collectives.tasks.team import Team
from ucomm.errors import ConfigError
from ucomm.runtime.dpm.intercomm import Union, lead, meet
from ucomm.runtime.init import Job

_open_ports: dict[str, Port] = {}


def open_port(job: Job) -> str:
    """Return the port's name, which is all that it takes to connect."""
    door = Port(job.ip or LOOPBACK)
    _open_ports[door.name] = door
    return door.name


def close_port(name: str) -> None:
    """Turn away all who wait at the port."""
    _door_of(name).close()
    _open_ports.pop(name, None)


def admit(name: str, deadline: float | None) -> JsonSocket:
    """Wait for the next caller at a port."""
    return _door_of(name).accept(deadline)


def _door_of(name: str) -> Port:
    if name not in _open_ports:
        raise ConfigError("this process has no open port of that name")
    return _open_ports[name]


def meet_through(team: Team, root: int, reach: Callable[[ExitStack], JsonSocket]) -> Union:
    """Meet the group at the other end of the channel that the root's ``reach`` returns."""
    with ExitStack() as stack:
        channels: list[JsonSocket] = []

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
        return meet_through(team, 0, lambda _: JsonSocket(socket.socket(fileno=os.dup(descriptor))))
    finally:
        os.set_blocking(descriptor, blocking)  # which socket.setdefaulttimeout would change
