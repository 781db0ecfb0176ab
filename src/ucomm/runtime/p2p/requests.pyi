from typing import Any, Never, final

from typing_extensions import disjoint_base

from ucomm.core.worker.message_task import StreamRequest

# The fields are None until a receive fills them. `| Any` spares callers a check for that.
@final
class Status:
    def __init__(self, *args: Never, **kwargs: Never) -> None: ...
    @property
    def source(self) -> int | Any: ...
    @property
    def tag(self) -> int | str | Any: ...
    @property
    def nbytes(self) -> int | Any: ...

@disjoint_base
class MessageRequest(StreamRequest): ...

@disjoint_base
class SendRequest(MessageRequest): ...

@disjoint_base
class RecvRequest(MessageRequest): ...

@final
class SendRecvRequest(StreamRequest): ...
