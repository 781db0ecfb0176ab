from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, final

from ucomm._util.weak_sets import WeakMembers
from ucomm.core.worker.worker import Worker

_T = TypeVar("_T")

live_teams: WeakMembers[Team]

def snapshot(members: Iterable[_T]) -> list[_T]: ...

@final
class Algorithm:
    @property
    def collective(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def calls(self) -> int: ...

@final
class Team:
    def __init__(
        self,
        job: object,
        worker: Worker,
        context: int,
        peer_indexes: Iterable[int],
        rank: int,
        hosts: Iterable[int],
        forced: Mapping[str, str],
        remote_peer_indexes: Iterable[int] | None = None,
    ) -> None: ...
    @property
    def worker(self) -> Worker: ...
    @property
    def job(self) -> Any: ...
    @property
    def peer_indexes(self) -> tuple[int, ...]: ...
    @property
    def hosts(self) -> tuple[int, ...]: ...
    @property
    def forced(self) -> dict[str, str]: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def may_share_memory(self) -> bool: ...
    def force(self, collective: str, algorithm: str | None) -> None: ...
    def calls(self) -> dict[str, int]: ...
