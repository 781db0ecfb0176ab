from collections.abc import Callable, Generator
from typing import Any

from ucomm.collectives.tasks.team import Team
from ucomm.runtime.rma.info import WinInfo

def create(
    team: Team, flavor: str, info: WinInfo, own: Any, owner: Any, wrap: Callable[[Any], Any]
) -> Generator[Any, Any, Any]: ...
def share_memory(team: Team, infos: list[WinInfo], state: Any) -> Generator[Any, Any, Any]: ...
