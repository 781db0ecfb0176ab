from collections.abc import Generator
from typing import Any

from ucomm.collectives.collective import Collective
from ucomm.collectives.cuda.attempt import Attempt

def run_rounds(attempt: Attempt) -> Generator[Collective, Any, bool]: ...
