from collections.abc import Sequence
from typing import final

from ucomm.core.worker.worker import Worker

@final
class Attachment: ...

@final
class WinMemory:
    def __init__(
        self, worker: Worker, context: int, peer_indexes: Sequence[int], rank: int
    ) -> None: ...
