from typing import final
from weakref import ref

from typing_extensions import disjoint_base

from ucomm.core.buffers.buffer import Buffer
from ucomm.core.cuda.completion import CompletionQueue
from ucomm.core.worker.message_task import StreamRequest
from ucomm.core.worker.request import Request
from ucomm.core.worker.worker import Worker

@disjoint_base
class DeviceTransfer(Request):
    def order_before(self, stream: int, outstanding: CompletionQueue) -> None: ...

@final
class UploadTransfer(DeviceTransfer): ...

@final
class FollowerTransfer(DeviceTransfer): ...

@final
class LeaderTransfer(DeviceTransfer): ...

def check_for_faults() -> bool: ...
def start_delegates(worker: Worker) -> None: ...
def await_transfers(worker_reference: ref[Worker]) -> None: ...
def check_stream(
    stream: int, outstanding: CompletionQueue | None, call: str, rank: int
) -> None: ...

@final
class SendSnapshot:
    def __init__(
        self, request: StreamRequest, copy: Buffer, outstanding: CompletionQueue, blocking: bool
    ) -> None: ...
    def finish_with(self, request: StreamRequest) -> None: ...
    def order_before(self, stream: int, _outstanding: CompletionQueue) -> None: ...
