from collections.abc import Generator
from typing import Any, final

from ucomm.collectives.collective import Collective, Exchange
from ucomm.comm.results import Single

@final
class Opening(Exchange): ...

def broadcast_by_size(request: Single) -> Generator[Collective, Any, Any]: ...
