from typing import final

from ucomm.collectives.tasks.composite import Composite
from ucomm.collectives.tasks.request import Collective
from ucomm.core.buffers.stream_scope import Scope

@final
class GpuCall(Composite):
    def await_enqueueing(self, deadline: float) -> None: ...

def on_gpus(request: Collective, scope: Scope | None) -> Collective: ...
