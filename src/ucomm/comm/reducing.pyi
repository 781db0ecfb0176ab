from collections.abc import Callable, Generator
from typing import Any

from ucomm.collectives.collective import Collective
from ucomm.comm.containers import Snapshot

def fold_payloads(
    call: str, op: str | Callable[[Any, Any], Any], count: int, out: object, payloads: list[Any]
) -> Any: ...
def fold_rows(
    op: Callable[[Any, Any], Any], total: int, rows: slice, out: object, payloads: list[Any]
) -> Any: ...
def reduce_leaves(
    op: str,
    count: int,
    steps: list[Collective],
    results: list[Any],
    other_places: list[tuple[int, str]],
    snapshot: Snapshot,
) -> Generator[Collective, Any, Any]: ...
