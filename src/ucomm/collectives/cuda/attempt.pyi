from collections.abc import Generator
from typing import Any, final

from ucomm.collectives.collective import Collective
from ucomm.collectives.cuda.operands import Operands

@final
class Attempt: ...

def load_kernel(operands: Operands) -> Generator[Collective, Any]: ...
