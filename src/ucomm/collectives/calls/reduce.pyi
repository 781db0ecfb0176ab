from collections.abc import Callable, Generator, Sequence
from typing import Any

from ucomm.collectives.calls.dict_keys import KeyNames
from ucomm.collectives.tasks.request import Collective

def fold_payloads(
    call: str, op: str | Callable[[Any, Any], Any], count: int, out: object, payloads: list[Any]
) -> Any: ...
def fold_rows(
    op: Callable[[Any, Any], Any], total: int, rows: slice, out: object, payloads: list[Any]
) -> Any: ...
def reduce_leaves(
    leaves: Any, order: Sequence[int], steps: list[Collective]
) -> Generator[Collective, Any, Any]: ...
def compare_keys_first(
    leaves: Any, names: KeyNames, comparison: Collective
) -> Generator[Collective, Any, Any]: ...
