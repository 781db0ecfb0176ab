from typing import Any, final

from ucomm.collectives.tasks.request import Exchange
from ucomm.collectives.tasks.team import Team
from ucomm.runtime.cart import Grid

@final
class FacePair: ...

@final
class HaloPlan: ...

@final
class Halo(Exchange): ...

def init_halo_exchange(
    team: Team, grid: Grid, plans: dict[Any, HaloPlan], array: object, width: object, corners: bool
) -> Halo: ...
