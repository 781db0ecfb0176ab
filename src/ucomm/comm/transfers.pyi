from typing import Any, final

from typing_extensions import disjoint_base

from ucomm.core.request import Request

# The fields are None until a receive fills them. `| Any` spares callers a check for that.
@final
class Status:
    @property
    def source(self) -> int | Any: ...
    @property
    def tag(self) -> int | str | Any: ...
    @property
    def nbytes(self) -> int | Any: ...

@disjoint_base
class PointToPoint(Request): ...

@final
class Send(PointToPoint): ...

@final
class Receive(PointToPoint): ...

@final
class Probe(Request): ...

@final
class Swap(Request): ...

def key_tag(key: bytes) -> int: ...
