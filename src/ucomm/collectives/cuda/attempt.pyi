from collections.abc import Generator
from typing import Any, final

from ucomm.collectives.cuda.operands import Operands
from ucomm.collectives.tasks.request import Collective, Exchange

@final
class GpuAttempt: ...

def load_kernel(operands: Operands) -> Generator[Collective, Any]: ...

@final
class DescriptorExchange(Exchange): ...
