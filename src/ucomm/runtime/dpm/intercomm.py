"""Makes one team of two groups, whose leaders can talk. The groups may be of different jobs.

In each round the leaders collect a message from their members, swap them, and hand them out.
One round is enough within a job. Strangers need three: to learn of each other, to learn where each
has put the other in its table, and to know that all are ready to be talked to.
"""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from ucomm._util import env_vars
from ucomm._util.host_id import host_identity, share_ipc_across_net_namespaces
from ucomm._util.timeouts import deadline_after
from ucomm._util.version import VERSION
from ucomm.bootstrap.store.address import LOOPBACK, is_loopback, keep_alive
from ucomm.bootstrap.wireup.ports import Port, connect_to_port
from ucomm.collectives.tasks.team import Team
from ucomm.errors import ConfigError, Error, MismatchError, TransportError
from ucomm.runtime import team_calls
from ucomm.runtime.remote_procs import Identity

Swap = Callable[[Any], Any]  # sends something like JSON to the other leader, and returns its own


class Union(NamedTuple):
    """A team of two groups, in the same order on both sides, and each group's ranks in it."""

    team: Team
    local: tuple[int, ...]
    remote: tuple[int, ...]


class _Card(NamedTuple):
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


def lead(team: Team, leader: int, act: Callable[[], Any]) -> Any:
    """Have the leader act, and give every rank its result, or its exception."""
    outcome: tuple[Any, Exception | None] = None, None
    if team.rank == leader:
        try:
            outcome = act(), None
        except Exception as error:
            outcome = None, error
    told = team_calls.bcast(team, outcome, leader)
    result, problem = outcome if team.rank == leader else told  # a copy has no traceback
    try:
        if problem is not None:
            raise problem
    finally:
        del problem, outcome, told  # a cycle through the traceback would keep the team alive
    return result


def meet(team: Team, leader: int, swap: Swap) -> Union:
    """Every rank of both teams calls this. Only the leaders' ``swap`` is used."""
    job = team.job

    def tell_all(message: object) -> tuple[list[Any], list[Any]]:
        """Both groups' messages by rank. An error in place of one is raised on all ranks."""
        try:
            ours = team_calls.gather(team, message, leader)
        except Error as error:
            ours = [error]
        return tuple(lead(team, leader, lambda: _swap_all(swap, ours)))

    job.contexts.randomize()
    card = _Card(
        job.identity[0],
        job.identity[1],
        job.size,
        host_identity(),
        sorted(os.sched_getaffinity(0)),
        job.ip,
        job.contexts.new(),
        team.forced,
    )
    ours, theirs = ([_Card(*each) for each in cards] for cards in tell_all(tuple(card)))
    if {each.identity for each in ours} & {each.identity for each in theirs}:
        raise MismatchError("the two groups have a process in common, but must be disjoint")
    is_first = ours[0].identity < theirs[0].identity
    everyone = ours + theirs if is_first else theirs + ours
    if len({each.job for each in everyone}) > 1:
        _require_routes(ours, theirs)
        if share_ipc_across_net_namespaces(each.host for each in everyone):
            team.worker.stop_mending()
        _introduce(team, everyone, theirs, is_first, tell_all)
    start = 0 if is_first else len(theirs)
    local = range(start, start + len(ours))
    hosts: dict[str, int] = {}
    union = Team(
        job,
        team.worker,
        everyone[0].context,
        [job.guests.slot_of(each.identity) for each in everyone],
        local[team.rank],
        [hosts.setdefault(each.host, len(hosts)) for each in everyone],
        everyone[0].forced,
    )
    return Union(
        union, tuple(local), tuple(rank for rank in range(union.size) if rank not in local)
    )


def _swap_all(swap: Swap, ours: list[Any]) -> tuple[list[Any], list[Any]]:
    problem = next((each for each in ours if isinstance(each, Exception)), None)
    version, theirs = swap([VERSION, ours if problem is None else str(problem)])
    if problem is not None:
        raise problem
    if version != VERSION:
        raise ConfigError(f"the other group has ucomm {version}, but this one has {VERSION}")
    if isinstance(theirs, str):
        raise TransportError(f"the other group has given up: {theirs}")
    return ours, theirs


def _require_routes(ours: list[_Card], theirs: list[_Card]) -> None:
    def places(cards: list[_Card]) -> set[tuple[str, str, bool]]:
        return {(each.job, each.host, bool(each.ip)) for each in cards}

    for job, host, networked in places(ours):
        for other_job, other_host, other_networked in places(theirs):
            if job != other_job and host != other_host and not (networked and other_networked):
                raise ConfigError(
                    "the groups are on different hosts, but a job that runs on one host uses no "
                    f"network; start it with {env_vars.REACHABLE_AT} set to that host's address"
                )


def _introduce(
    team: Team,
    everyone: list[_Card],
    theirs: list[_Card],
    admits: bool,
    tell_all: Callable[[object], tuple[list[Any], list[Any]]],
) -> None:
    """Each two strangers get a line, which tells either of the other's end. One group admits."""
    job, guests = team.job, team.job.guests
    strangers = {rank: card for rank, card in enumerate(theirs) if card.job != job.identity[0]}
    lines: dict[Identity, socket.socket] = {}
    message: object
    with ExitStack() as stack:
        try:
            slots = guests.make_room({each.job: each.job_size for each in everyone}, len(everyone))
            message = own = {"address": team.worker.address.hex(), "slots": slots}
            if not admits:
                own["wanted"] = [
                    r for r, c in strangers.items() if c.identity not in guests.watched
                ]
            elif strangers:
                is_near = all(card.host == host_identity() for card in strangers.values())
                door = stack.enter_context(closing(Port(LOOPBACK if is_near else job.ip)))
                own["door"] = door.name
        except (Error, OSError) as error:
            message = error
        ours, replies = tell_all(message)
        for rank, card in strangers.items():
            our_slot = replies[rank]["slots"][job.identity[0]] + job.identity[1]
            address = bytes.fromhex(replies[rank]["address"])
            guests.introduce(card.identity, address, our_slot)
        deadline = deadline_after(job.patience.failure)
        message = None
        try:
            if admits:
                calls = [None for reply in replies if team.rank in reply["wanted"]]
                channels = (door.accept(deadline) for _ in calls)
            else:
                channels = (
                    connect_to_port(replies[r]["door"], deadline) for r in ours[team.rank]["wanted"]
                )
            for channel in channels:
                stack.enter_context(channel)
                lines[tuple(channel.exchange(job.identity, deadline))] = channel.socket
                if not is_loopback(channel.socket.getpeername()[0]):
                    keep_alive(channel.socket, job.patience.failure)
        except (Error, OSError) as error:
            message = TransportError(f"a process of the other group cannot be reached: {error}")
        guests.watch(lines)
    neighbors = [card for card in everyone if card.host == host_identity()]
    if len(neighbors) > len({cpu for card in neighbors for cpu in card.cpus}):
        team.worker.note_crowding()
    tell_all(message)
