from typing import final

from ucomm.core.buffers.buffer import Buffer
from ucomm.core.cuda.completion import Outstanding
from ucomm.core.worker.stream_request import Orderable

def check_stream(stream: int, outstanding: Outstanding | None, call: str, rank: int) -> None: ...

@final
class Snapshot:
    def __init__(
        self, request: Orderable, copy: Buffer, outstanding: Outstanding, blocking: bool
    ) -> None: ...
    def finish_with(self, request: Orderable) -> None: ...
    def order_before(self, stream: int, _outstanding: Outstanding) -> None: ...
