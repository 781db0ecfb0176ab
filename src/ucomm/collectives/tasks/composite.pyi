from collections.abc import Generator
from typing import Any, final

from typing_extensions import disjoint_base

from ucomm.collectives.tasks.request import Collective, Exchange
from ucomm.collectives.tasks.team import Team

@disjoint_base
class Composite(Collective): ...

@final
class OobAllgather(Exchange): ...

def single_step(request: Collective) -> Generator[Collective, Any, Any]: ...
def share_segments(team: Team) -> Generator[Collective, Any]: ...
def finalize_collectives(team: Team, failing: bool) -> bool: ...
