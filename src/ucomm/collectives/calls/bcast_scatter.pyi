from collections.abc import Generator
from typing import Any, final

from ucomm.collectives.tasks.request import Collective, Exchange

@final
class BcastHeader(Exchange): ...

def bcast_in_two_steps(request: Exchange) -> Generator[Collective, Any, Any]: ...
