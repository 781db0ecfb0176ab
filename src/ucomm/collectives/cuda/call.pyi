from typing import final

from ucomm.collectives.collective import Collective
from ucomm.collectives.program import Program
from ucomm.core.scope import Scope

@final
class GpuCall(Program):
    def await_enqueueing(self, deadline: float) -> None: ...

def on_gpus(request: Collective, scope: Scope | None) -> Collective: ...
