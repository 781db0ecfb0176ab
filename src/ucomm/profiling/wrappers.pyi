from collections.abc import Callable
from typing import Any, final

from typing_extensions import disjoint_base

from ucomm.core.worker.worker import Worker

@final
class CallStats: ...

@final
class ArrivalLog: ...

@final
class CallRecord: ...

@final
class Recorder:
    def __init__(self, size: int, events_left: int) -> None: ...
    @property
    def is_behind(self) -> bool: ...
    def take(self, active_calls: list[CallRecord]) -> dict[str, Any]: ...

recorders: dict[Worker, Recorder]
active_calls: dict[int, CallRecord]
nvtx_ranges: list[Callable[..., None]]

def replace(cls: type, name: str, value: object) -> None: ...

@disjoint_base
class Parameter:
    def __init__(self, function: Callable[..., Any], names: str) -> None: ...

@disjoint_base
class ProfiledCall:
    def __init__(self, function: Callable[..., Any], name: str, kind: str) -> None: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

@final
class AwaitedRequest: ...
