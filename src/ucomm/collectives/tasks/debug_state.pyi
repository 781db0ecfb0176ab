from typing import Any

from ucomm.core.worker.worker import Worker

def queues_of(worker: Worker) -> dict[str, dict[str, Any]]: ...
