from collections.abc import Generator
from typing import Any

from ucomm.collectives.cuda.attempt import GpuAttempt
from ucomm.collectives.tasks.request import Collective

def run_rounds(attempt: GpuAttempt) -> Generator[Collective, Any, bool]: ...
