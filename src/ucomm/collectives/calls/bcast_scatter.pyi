from collections.abc import Generator
from typing import Any, final

from ucomm.collectives.calls.results import Single
from ucomm.collectives.tasks.request import Collective, Exchange

@final
class Opening(Exchange): ...

def broadcast_by_size(request: Single) -> Generator[Collective, Any, Any]: ...
