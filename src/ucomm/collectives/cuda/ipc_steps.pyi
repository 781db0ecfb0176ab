from collections.abc import Generator
from typing import Any

from ucomm.collectives.cuda.attempt import Attempt
from ucomm.collectives.tasks.request import Collective

def run_rounds(attempt: Attempt) -> Generator[Collective, Any, bool]: ...
