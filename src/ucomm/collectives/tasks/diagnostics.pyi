from typing import Any

from ucomm.collectives.tasks.team import Team
from ucomm.core.worker.worker import Worker

def idle_rounds(team: Team) -> int: ...
def queues_of(worker: Worker) -> dict[str, dict[str, Any]]: ...
