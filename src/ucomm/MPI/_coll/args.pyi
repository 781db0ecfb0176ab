from collections.abc import Generator
from typing import Any, final

from ucomm.collectives.tasks.request import Exchange
from ucomm.MPI._base.comm_state import CommState
from ucomm.MPI._datatype.msgbuffer import Span
from ucomm.MPI._p2p.requests import Starter

@final
class Plan(Starter): ...

@final
class Blocks(Exchange): ...

def require_neighbors(state: CommState, call: str) -> int: ...
def folding(planned: Plan, operand: Span | None, packed: Any) -> Generator[Any, Any]: ...
