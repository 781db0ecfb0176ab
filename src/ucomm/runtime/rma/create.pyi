from collections.abc import Callable, Generator
from typing import Any

from ucomm.collectives.tasks.team import Team
from ucomm.runtime.rma.info import Spec

def create(
    team: Team, flavor: str, spec: Spec, own: Any, owner: Any, wrap: Callable[[Any], Any]
) -> Generator[Any, Any, Any]: ...
def share_memory(team: Team, specs: list[Spec], state: Any) -> Generator[Any, Any, Any]: ...
