"""What a process shares with others: hardware and process sets, and ``Split_type`` by them.

A process *uses* one instance of a kind of hardware, such as a core, if all the CPUs that it may
run on belong to that instance.
"""

import os
from collections.abc import Callable, Iterable, Sequence

from ucomm.bootstrap.launcher.cpu_binding import unit_of
from ucomm.collectives.tasks.team import Team
from ucomm.MPI._base import constants
from ucomm.MPI._base.comm_state import CommState
from ucomm.MPI._base.constants import ERR_ARG, UNDEFINED
from ucomm.MPI._base.errors import failure
from ucomm.MPI._base.info import Info, hints_of
from ucomm.MPI._comm import create
from ucomm.runtime import team_calls
from ucomm.runtime.init import world_team

_HARDWARE_KEY, _PSET_KEY = "mpi_hw_resource_type", "mpi_pset_name"
_SCHEME = "hwloc://"  # whose names the standard's examples use
_KINDS = {  # from the largest, each with the launcher's name for it
    "Machine": "node",
    "Package": "package",
    "NUMANode": "numa",
    "L3Cache": "l3cache",
    "L2Cache": "l2cache",
    "L1Cache": "l1cache",
    "Core": "core",
    "PU": "hwthread",
}
_KIND_NAMED = {name: kind for kind, unit in _KINDS.items() for name in (kind.lower(), unit)}
_KIND_NAMED |= {"mpi_shared_memory": "Machine", "host": "Machine", "socket": "Package"}

PROCESS_SETS: dict[str, Callable[[Team], Sequence[int]]] = {
    "mpi://WORLD": lambda job: range(job.size),
    "mpi://SELF": lambda job: [job.rank],
    "mpix://SHARED": lambda job: [r for r, at in enumerate(job.hosts) if at == job.hosts[job.rank]],
}


def process_set(name: str) -> Sequence[int] | None:
    """Return the job's ranks in a process set; None if there is no such set. Case is ignored."""
    choose = {known.lower(): each for known, each in PROCESS_SETS.items()}.get(name.lower())
    return None if choose is None else choose(world_team())


def _hardware_used(kinds: Iterable[str]) -> dict[str, str | None]:
    """For each kind that Linux lists, the instance that this process uses; None if several."""
    first, *rest = sorted(os.sched_getaffinity(0))
    return {
        kind: instance if all(unit_of(cpu, _KINDS[kind]) == instance for cpu in rest) else None
        for kind in kinds
        if kind in _KINDS and (instance := unit_of(first, _KINDS[kind]))
    }


def hardware_hints() -> dict[str, str]:
    """Return what ``Get_hw_resource_info`` holds."""
    used = _hardware_used(_KINDS)
    return {_SCHEME + kind: "true" if used[kind] else "false" for kind in used}


def _hardware_colors(team: Team, *kinds: str) -> dict[str, str]:
    """This rank's color for each of the kinds of which it uses one instance."""
    used = _hardware_used(kinds)
    return {kind: f"{team.hosts[team.rank]} {used[kind]}" for kind in used if used[kind]}


def _offer(team: Team, split_type: int, hints: dict[str, str]) -> tuple[str, dict[str, str]]:
    """What a rank asks to split by, which must be the same on all, and its colors."""
    if split_type == UNDEFINED:
        return "", {}
    if split_type == constants.COMM_TYPE_SHARED:
        return "Machine", _hardware_colors(team, "Machine")
    if split_type == constants.COMM_TYPE_HW_UNGUIDED:
        return "any hardware", _hardware_colors(team, *_KINDS)
    if split_type == constants.COMM_TYPE_RESOURCE_GUIDED and _PSET_KEY in hints:
        if _HARDWARE_KEY in hints:
            raise failure(ERR_ARG, f"Split_type: info has both {_HARDWARE_KEY} and {_PSET_KEY}")
        name, job = hints[_PSET_KEY].lower(), team.job.identity[0]
        ranks = process_set(name)
        return "process set", {"process set": f"{name} {job} {ranks[0]}"} if ranks else {}
    if split_type in (constants.COMM_TYPE_HW_GUIDED, constants.COMM_TYPE_RESOURCE_GUIDED):
        name = hints.get(_HARDWARE_KEY, "").lower().removeprefix(_SCHEME)
        kind = _KIND_NAMED.get(name, repr(name))
        return kind, _hardware_colors(team, kind)
    raise failure(ERR_ARG, f"Split_type: {split_type} is no type of split")


def _coarsest_that_divides(colors: list[dict[str, str]]) -> str:
    """The kind that leaves out the fewest ranks, and then makes the fewest parts; or ""."""
    columns = {kind: [each.get(kind) for each in colors] for kind in _KINDS}
    return min(
        (kind for kind in _KINDS if len(set(columns[kind])) > 1),
        key=lambda kind: (columns[kind].count(None), len(set(columns[kind]))),
        default="",
    )


def split(state: CommState, split_type: int, key: int, info: Info) -> CommState | None:
    """Carry out ``Split_type``. An unguided split names the kind that it chose, in ``info``."""
    kind, colors = _offer(state.team, split_type, hints_of(info, "Split_type"))
    offers = team_calls.allgather(state.team, (kind, colors))
    asked = {theirs: rank for rank, (theirs, _) in enumerate(offers) if theirs}
    if len(asked) > 1:
        listed = ", ".join(f"rank {rank} by {theirs}" for theirs, rank in asked.items())
        raise failure(constants.ERR_NOT_SAME, f"Split_type: the ranks split differently: {listed}")
    if split_type != constants.COMM_TYPE_HW_UNGUIDED:
        return create.split(state, colors.get(kind), key)
    kind = _coarsest_that_divides([each for theirs, each in offers if theirs])
    made = create.split(state, colors.get(kind), key)
    if made is not None:
        made.hints[_HARDWARE_KEY] = _SCHEME + kind
        if info:
            info.Set(_HARDWARE_KEY, _SCHEME + kind)
    return made
