"""Makes one team of two groups whose leaders can talk. The groups may be of different jobs.

In each round the leaders gather a message from their members, exchange the lists, and broadcast
them. One round is enough within a job. Different jobs need three: to learn each other's processes,
to learn the addresses and peer indices, and to know that all are ready for messages.
"""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from ucomm._util import env_vars
from ucomm._util.host_id import host_identity, memory_domain
from ucomm._util.timeouts import deadline_after
from ucomm._util.version import VERSION
from ucomm.bootstrap.store.address import LOOPBACK, is_loopback, keep_alive
from ucomm.bootstrap.wireup.ports import Port, connect_to_port
from ucomm.collectives.tasks.team import Team
from ucomm.errors import ConfigError, Error, MismatchError, TransportError
from ucomm.runtime import team_calls
from ucomm.runtime.remote_procs import Identity

LeaderExchange = Callable[[Any], Any]
"""Sends the other leader a value that JSON can hold, and returns the one that it sends."""


class MergedGroups(NamedTuple):
    """A team of two groups, in the same order on both sides, and each group's ranks in it."""

    team: Team
    local: tuple[int, ...]
    remote: tuple[int, ...]


class _ProcInfo(NamedTuple):
    """What a process tells the members of both groups about itself."""

    job: str
    rank: int
    job_size: int
    host: str
    cpus: list[int]
    ip: str  # empty if it cannot be reached from other hosts
    context: int
    forced: dict[str, str]

    @property
    def identity(self) -> Identity:
        return self.job, self.rank


def run_on_leader(team: Team, leader: int, act: Callable[[], Any]) -> Any:
    """Have the leader act, and give every rank its result, or its exception."""
    outcome: tuple[Any, Exception | None] = None, None
    if team.rank == leader:
        try:
            outcome = act(), None
        except Exception as error:
            outcome = None, error
    received = team_calls.bcast(team, outcome, leader)
    result, problem = outcome if team.rank == leader else received  # a copy has no traceback
    try:
        if problem is not None:
            raise problem
    finally:
        del problem, outcome, received  # a cycle through the traceback would keep the team alive
    return result


def connect_groups(team: Team, leader: int, exchange: LeaderExchange) -> MergedGroups:
    """Return the team of both groups. All their ranks call this; only leaders use ``exchange``."""
    job = team.job

    def exchange_all(message: object) -> tuple[list[Any], list[Any]]:
        """One round: both groups' messages by rank. An error in place of one raises everywhere."""
        try:
            ours = team_calls.gather(team, message, leader)
        except Error as error:
            ours = [error]
        return tuple(run_on_leader(team, leader, lambda: _exchange_lists(exchange, ours)))

    job.contexts.randomize()
    proc = _ProcInfo(
        job.identity[0],
        job.identity[1],
        job.size,
        host_identity(),
        sorted(os.sched_getaffinity(0)),
        job.ip,
        job.contexts.new(),
        team.forced,
    )
    ours, theirs = ([_ProcInfo(*each) for each in procs] for procs in exchange_all(tuple(proc)))
    if {each.identity for each in ours} & {each.identity for each in theirs}:
        raise MismatchError("the two groups have a process in common, but must be disjoint")
    is_first = ours[0].identity < theirs[0].identity
    everyone = ours + theirs if is_first else theirs + ours
    if len({each.job for each in everyone}) > 1:
        _require_routes(ours, theirs)
        _connect_foreign(team, everyone, theirs, is_first, exchange_all)
    start = 0 if is_first else len(theirs)
    local = range(start, start + len(ours))
    hosts: dict[str, int] = {}
    merged = Team(
        job,
        team.worker,
        everyone[0].context,
        [job.remote_procs.index_of(each.identity) for each in everyone],
        local[team.rank],
        [hosts.setdefault(each.host, len(hosts)) for each in everyone],
        everyone[0].forced,
    )
    return MergedGroups(
        merged, tuple(local), tuple(rank for rank in range(merged.size) if rank not in local)
    )


def _exchange_lists(exchange: LeaderExchange, ours: list[Any]) -> tuple[list[Any], list[Any]]:
    """On a leader: send its group's messages, or their error, and return both groups' lists."""
    problem = next((each for each in ours if isinstance(each, Exception)), None)
    version, theirs = exchange([VERSION, ours if problem is None else str(problem)])
    if problem is not None:
        raise problem
    if version != VERSION:
        raise ConfigError(f"the other group has ucomm {version}, but this one has {VERSION}")
    if isinstance(theirs, str):
        raise TransportError(f"the other group has given up: {theirs}")
    return ours, theirs


def _require_routes(ours: list[_ProcInfo], theirs: list[_ProcInfo]) -> None:
    """Raise if two processes are on different hosts, and either's job uses no network."""

    def places(procs: list[_ProcInfo]) -> set[tuple[str, str, bool]]:
        return {(each.job, each.host, bool(each.ip)) for each in procs}

    for job, host, networked in places(ours):
        for other_job, other_host, other_networked in places(theirs):
            if job != other_job and host != other_host and not (networked and other_networked):
                raise ConfigError(
                    "the groups are on different hosts, but a job that runs on one host uses no "
                    f"network; start it with {env_vars.REACHABLE_AT} set to that host's address"
                )


def _connect_foreign(
    team: Team,
    everyone: list[_ProcInfo],
    theirs: list[_ProcInfo],
    accepts: bool,
    exchange_all: Callable[[object], tuple[list[Any], list[Any]]],
) -> None:
    """Add the other group's processes of other jobs as peers: the second and third rounds.

    Each such pair also gets a liveness socket, which tells either of the other's end. The ranks of
    one group accept those, and the others connect.
    """
    job, remote_procs = team.job, team.job.remote_procs
    foreign = {rank: proc for rank, proc in enumerate(theirs) if proc.job != job.identity[0]}
    sockets: dict[Identity, socket.socket] = {}
    message: object
    with ExitStack() as stack:
        try:
            indices = remote_procs.reserve_indices(
                {each.job: each.job_size for each in everyone}, len(everyone)
            )
            domain = memory_domain(host_identity()) if job.has_rings else None
            local = {r: p.identity for r, p in foreign.items() if memory_domain(p.host) == domain}
            inboxes: dict[str, list[int]] = {}  # the ranks that each segment serves
            for rank, inbox in zip(local, remote_procs.open_inboxes(local.values()), strict=True):
                inboxes.setdefault(inbox.hex(), []).append(rank)
            own: dict[str, object] = {
                "address": team.worker.address.hex(),
                "indices": indices,
                "inboxes": inboxes,
            }
            message = own
            if not accepts:
                own["wanted"] = [
                    r for r, c in foreign.items() if c.identity not in remote_procs.watched
                ]
            elif foreign:
                is_local = all(proc.host == host_identity() for proc in foreign.values())
                port = stack.enter_context(closing(Port(LOOPBACK if is_local else job.ip)))
                own["port"] = port.name
        except (Error, OSError) as error:
            message = error
        ours, replies = exchange_all(message)
        for rank, proc in foreign.items():
            our_index = replies[rank]["indices"][job.identity[0]] + job.identity[1]
            offered = replies[rank]["inboxes"].items()
            prefix = next((inbox for inbox, ranks in offered if team.rank in ranks), "")
            address = bytes.fromhex(prefix + replies[rank]["address"])
            remote_procs.introduce(proc.identity, address, our_index)
        deadline = deadline_after(job.timeouts.failure)
        message = None
        try:
            if accepts:
                callers = [None for reply in replies if team.rank in reply["wanted"]]
                connections = (port.accept(deadline) for _ in callers)
            else:
                connections = (
                    connect_to_port(replies[r]["port"], deadline) for r in ours[team.rank]["wanted"]
                )
            for connection in connections:
                stack.enter_context(connection)
                sockets[tuple(connection.exchange(job.identity, deadline))] = connection.socket
                if not is_loopback(connection.socket.getpeername()[0]):
                    keep_alive(connection.socket, job.timeouts.failure)
        except (Error, OSError) as error:
            message = TransportError(f"a process of the other group cannot be reached: {error}")
        remote_procs.watch(sockets)
    on_host = [proc for proc in everyone if proc.host == host_identity()]
    if len(on_host) > len({cpu for proc in on_host for cpu in proc.cpus}):
        team.worker.record_oversubscription()
    exchange_all(message)
