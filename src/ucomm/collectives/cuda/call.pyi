from typing import final

from ucomm.collectives.collective import Collective
from ucomm.collectives.program import Program
from ucomm.core.scope import Scope

@final
class GpuCall(Program): ...

def on_gpus(request: Collective, scope: Scope | None) -> Collective: ...
