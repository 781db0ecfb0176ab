from collections.abc import Generator
from typing import Any

from ucomm.collectives.collective import Collective
from ucomm.collectives.cuda.work import Work

def run_call(work: Work, request: Collective) -> Generator[Collective, Any, Any]: ...
