from collections.abc import Generator
from typing import Any, final

from ucomm.collectives.collective import Exchange
from ucomm.MPI.requests import Starter
from ucomm.MPI.spans import Span
from ucomm.MPI.state import CommState

@final
class Plan(Starter): ...

@final
class Blocks(Exchange): ...

def require_neighbors(state: CommState, call: str) -> int: ...
def folding(planned: Plan, operand: Span | None, packed: Any) -> Generator[Any, Any]: ...
