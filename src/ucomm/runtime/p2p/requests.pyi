from typing import Any, Never, final

from typing_extensions import disjoint_base

from ucomm.core.worker.request import Request
from ucomm.core.worker.stream_request import Orderable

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
class PointToPoint(Orderable): ...

@disjoint_base
class Send(PointToPoint): ...

@disjoint_base
class Posting(PointToPoint): ...

@final
class Receive(Posting): ...

@final
class SnapshotSend(Send): ...

@final
class Probe(Request): ...

@final
class Swap(Orderable): ...

def key_tag(key: bytes) -> int: ...
