from collections.abc import Callable, Sequence
from typing import TypeVar

from ucomm.collectives.tasks.team import Team
from ucomm.core.worker.request import Request
from ucomm.runtime.group import Group
from ucomm.runtime.topology import Topo

_T = TypeVar("_T")

def init_dup(team: Team, wrap: Callable[[Team], _T]) -> Request[_T]: ...
def init_split(
    team: Team, color: object, key: int, wrap: Callable[[Team], _T]
) -> Request[_T | None]: ...
def init_create(team: Team, group: Group, wrap: Callable[[Team], _T]) -> Request[_T | None]: ...
def init_topology(
    team: Team, call: str, topo: Topo, wrap: Callable[[Team, Topo], _T]
) -> Request[_T | None]: ...
def create_group(
    team: Team,
    ranks: Sequence[int],
    key: str,
    timeout: float | None = None,
    via: Team | None = None,
) -> Team: ...
def subteam(team: Team, ranks: Sequence[int], context: int) -> Team: ...
def internal_team(team: Team) -> Team: ...
def group_of(team: Team) -> Group: ...
