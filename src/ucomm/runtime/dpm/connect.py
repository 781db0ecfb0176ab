"""Connects two jobs through a port or a socket, as in MPI_Comm_connect and MPI_Comm_join."""

import os
import socket
import stat
from collections.abc import Callable
from contextlib import ExitStack

from ucomm.bootstrap.store.address import LOOPBACK
from ucomm.bootstrap.wireup.ports import JsonSocket, Port
from ucomm.collectives.tasks.team import Team
from ucomm.errors import ConfigError
from ucomm.runtime.dpm.intercomm import MergedGroups, connect_groups, run_on_leader
from ucomm.runtime.job import Job

_open_ports: dict[str, Port] = {}


def open_port(job: Job) -> str:
    """Open a port, and return its name, which is all that it takes to connect."""
    port = Port(job.ip or LOOPBACK)
    _open_ports[port.name] = port
    return port.name


def close_port(name: str) -> None:
    """Close a port. Jobs that are waiting to be accepted get an error."""
    _port_named(name).close()
    _open_ports.pop(name, None)


def accept(name: str, deadline: float | None) -> JsonSocket:
    """Wait for the next connection to a port that this process has opened."""
    return _port_named(name).accept(deadline)


def _port_named(name: str) -> Port:
    if name not in _open_ports:
        raise ConfigError("this process has no open port of that name")
    return _open_ports[name]


def connect_through(
    team: Team, root: int, open_socket: Callable[[ExitStack], JsonSocket]
) -> MergedGroups:
    """Connect to the group at the other end of the socket that ``open_socket`` gives the root."""
    with ExitStack() as stack:
        connections: list[JsonSocket] = []

        def open_connection() -> None:
            connections.append(stack.enter_context(open_socket(stack)))

        run_on_leader(team, root, open_connection)
        return connect_groups(team, root, lambda message: connections[0].exchange(message))


def join(team: Team, descriptor: int) -> MergedGroups:
    """Connect to the process at the other end of a socket, which is left open and as it was."""
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        raise OSError("that is not a socket")
    blocking = os.get_blocking(descriptor)
    try:
        return connect_through(
            team, 0, lambda _: JsonSocket(socket.socket(fileno=os.dup(descriptor)))
        )
    finally:
        os.set_blocking(descriptor, blocking)  # which socket.setdefaulttimeout would change
