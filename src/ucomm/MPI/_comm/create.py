"""The work behind ``Dup``, ``Split``, ``Create``, ``Merge`` and MPI's other new communicators.

A *state* (``CommState``) is what all handles on one communicator share; None stands for COMM_NULL.
An argument ``call`` is the MPI method's name, for errors.

``runtime/team_calls`` makes the teams. This adds MPI's error classes, and intercommunicators: one
team of both groups, with a list of each group's ranks in it.
"""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from ucomm.collectives.tasks.team import Team
from ucomm.errors import Error, MismatchError, RankFailedError
from ucomm.MPI._base import constants
from ucomm.MPI._base.comm_state import CommState
from ucomm.MPI._base.constants import ERR_ARG, ERR_GROUP, UNDEFINED
from ucomm.MPI._base.errors import as_int, failure, text_of
from ucomm.MPI._comm.group import Group, group_of_ranks
from ucomm.runtime import team_calls
from ucomm.runtime.topology import Topo


def adopt_subset(new: CommState, old: CommState, team: Team) -> None:
    """Give ``new`` this team, a subset of ``old``. An intercommunicator's ranks keep their side."""
    if old.local_ranks is None or old.remote_ranks is None:
        return new.adopt(team)
    ranks = {peer: rank for rank, peer in enumerate(team.peer_indexes)}
    peers = old.team.peer_indexes
    local, remote = (
        [ranks[peers[rank]] for rank in group if peers[rank] in ranks]
        for group in (old.local_ranks, old.remote_ranks)
    )
    return new.adopt(team, local, remote)


def dup(state: CommState) -> CommState:
    """Return a state of the same ranks and groups, without the topology."""
    team = team_calls.run(team_calls.init_dup(state.team, lambda team: team))
    return CommState(team, state.local_ranks, state.remote_ranks)


def split_team(team: Team, color: int | str | None, key: int) -> CommState | None:
    """Return an intracommunicator of a team's ranks with this color, in order of ``key``."""
    return team_calls.run(team_calls.init_split(team, color, key, CommState))


def split(state: CommState, color: int | str | None, key: int) -> CommState | None:
    """Like `split_team`. An intercommunicator splits into one for each color in both groups."""
    if state.local_ranks is None or state.remote_ranks is None:
        return split_team(state.team, color, key)
    colors, keys = zip(*team_calls.allgather(state.team, (color, key)), strict=True)
    local, remote = (
        sorted((rank for rank in group if colors[rank] == color), key=keys.__getitem__)
        for group in (state.local_ranks, state.remote_ranks)
    )
    new_ranks = {rank: new for new, rank in enumerate(sorted(local + remote))}

    def wrap(team: Team) -> CommState:
        return CommState(team, [new_ranks[r] for r in local], [new_ranks[r] for r in remote])

    return team_calls.run(team_calls.init_split(state.team, color if remote else None, 0, wrap))


def create(state: CommState, group: Group) -> CommState | None:
    """Return the state for a group. Every rank calls this."""
    ranks = _ranks_of("Create", state, group)
    if state.remote_ranks is not None:
        return split(state, 0 if state.rank in ranks else None, group.Get_rank())
    members = team_calls.group_of(state.team).include(ranks)
    return team_calls.run(team_calls.init_create(state.team, members, CommState))


def create_group(
    call: str, state: CommState, group: Group, key: str, sides: object = None
) -> CommState | None:
    """Return the state for a group. Only its members call this, all with the same ``sides``."""
    ranks = _ranks_of(call, state, group)
    if state.rank not in ranks:
        return None
    _require_same(call, state.internal, ranks, key, sides)
    return CommState(team_calls.create_group(state.team, ranks, key, via=state.internal))


def _require_same(call: str, team: Team, ranks: list[int], key: str, sides: object) -> None:
    """Raise on all these ranks if one has passed other groups than the first, or is gone."""
    summary = blake2b(repr((ranks, sides)).encode(), digest_size=16).digest()
    problem: Error | None = None
    if team.rank != ranks[0]:
        team_calls.send(team, summary, ranks[0], key)
        problem = team_calls.recv(team, ranks[0], key)
    else:
        for rank in ranks[1:]:
            try:
                if team_calls.recv(team, rank, key) != summary:
                    text = f"{call}: ranks {ranks[0]} and {rank} have passed different groups"
                    problem = problem or MismatchError(text)
            except RankFailedError:
                text = f"{call}: rank {rank} has failed or finished, but is in the group"
                problem = problem or RankFailedError(text, [rank])
        for rank in ranks[1:]:
            with suppress(RankFailedError):
                team_calls.send(team, problem, rank, key)
    if problem is not None:
        raise problem


def key_of(call: str, stringtag: str) -> str:
    """Return the key of the messages that make a communicator under a string tag."""
    tag = text_of(f"{call}: stringtag", stringtag)
    if len(tag.encode()) > constants.MAX_STRINGTAG_LEN:
        raise failure(ERR_ARG, f"{call}: stringtag has over {constants.MAX_STRINGTAG_LEN} bytes")
    return f"{call} {tag}"


def create_topology(call: str, state: CommState, topo: Topo) -> CommState | None:
    """Return the state for the ranks of a topology."""

    def wrap(team: Team, topo: Topo) -> CommState:
        return CommState(team, topology=topo)

    return team_calls.run(team_calls.init_topology(state.team, call, topo, wrap))


def join_groups(
    call: str, state: CommState, groups: tuple[Group, Group], leaders: tuple[int, int], key: str
) -> CommState | None:
    """Return an intercommunicator of the local and the remote group. Only members call this."""
    local, remote = sides = [_ranks_of(call, state, group) for group in groups]
    if not (local and remote):
        return None
    for ranks, leader in zip(sides, map(as_int, leaders), strict=True):
        if not 0 <= leader < len(ranks):
            text = f"{call}: a group of {len(ranks)} has no rank {leader} to be its leader"
            raise failure(constants.ERR_RANK, text)
    if state.rank not in local:
        raise failure(ERR_GROUP, f"{call}: the caller's group comes first")
    if not set(local).isdisjoint(remote):
        raise failure(ERR_GROUP, f"{call}: the groups must be disjoint")
    new_ranks = {rank: new for new, rank in enumerate(sorted(local + remote))}
    union = create_group(call, state, group_of_ranks(state, list(new_ranks)), key, sorted(sides))
    local, remote = ([new_ranks[rank] for rank in side] for side in sides)
    return union and CommState(union.team, local, remote)


def merge(state: CommState, high: bool) -> CommState:
    """Return an intracommunicator of both groups. The one that passes ``high`` comes second."""
    team = state.team
    highs, contexts = zip(*team_calls.allgather(team, (high, team.job.contexts.new())), strict=True)
    groups: Sequence[Any] = state.local_ranks, state.remote_ranks
    if any(len({highs[rank] for rank in group}) > 1 for group in groups):
        raise failure(constants.ERR_NOT_SAME, "Merge: the ranks of a group disagree on high")
    first, second = sorted(groups, key=lambda group: (highs[group[0]], group[0]))
    return CommState(team_calls.subteam(team, [*first, *second], contexts[0]))


def _ranks_of(call: str, state: CommState, group: Group) -> list[int]:
    """The ranks that a group's members have in a communicator's local group."""
    Group._state_of(group, call)
    ranks = group.Translate_ranks(None, group_of_ranks(state, state.local_ranks))
    if UNDEFINED in ranks:
        text = f"{call}: rank {ranks.index(UNDEFINED)} of the group is not in the communicator"
        raise failure(ERR_GROUP, text)
    return ranks
