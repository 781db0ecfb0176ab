from collections.abc import Callable, Generator
from typing import Any

from ucomm.collectives.tasks.request import Collective

def reduce_payloads(
    call: str, op: str | Callable[[Any, Any], Any], out: object, payloads: list[Any]
) -> Any: ...
def reduce_rows(
    op: Callable[[Any, Any], Any], total: int, rows: slice, out: object, payloads: list[Any]
) -> Any: ...
def run_steps(
    container: Any, order: list[int] | None, steps: list[Collective]
) -> Generator[Collective, Any, Any]: ...
def compare_keys_first(
    container: Any, comparison: Collective
) -> Generator[Collective, Any, Any]: ...
