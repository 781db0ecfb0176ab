from typing import final

from typing_extensions import disjoint_base

from ucomm.collectives.tasks.team import Team
from ucomm.core.worker.request import Request

@final
class WindowState:
    @property
    def flavor(self) -> str: ...
    @property
    def team(self) -> Team: ...
    def free_in_background(self) -> None: ...
    def __del__(self) -> None: ...

@disjoint_base
class RmaRequest(Request): ...
