from typing_extensions import disjoint_base

from ucomm.collectives.tasks.request import Collective
from ucomm.collectives.tasks.team import Team

@disjoint_base
class Composite(Collective): ...

def finalize_collectives(team: Team, failing: bool) -> bool: ...
