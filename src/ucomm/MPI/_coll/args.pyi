from collections.abc import Generator
from typing import Any, final

from ucomm.collectives.tasks.request import Exchange
from ucomm.MPI._base.comm_state import CommState

@final
class ParsedCall: ...

@final
class BufferExchange(Exchange): ...

def require_neighbors(state: CommState, call: str) -> int: ...
def reduce_packed(call: ParsedCall, packed: Any) -> Generator[Any, Any]: ...
