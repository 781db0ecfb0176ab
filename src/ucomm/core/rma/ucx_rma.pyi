from typing import final

from ucomm.core.worker.worker import Worker

@final
class Registration:
    def __init__(self, worker: Worker, address: int, nbytes: int) -> None: ...
    @property
    def packed(self) -> bytes: ...
