from collections.abc import Callable, Iterable
from typing import Any

from typing_extensions import disjoint_base

from ucomm.MPI._datatype.buffer import buffer

@disjoint_base
class Pickle:
    PROTOCOL: int | None
    THRESHOLD: int
    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[..., Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None: ...
    def dumps(self, obj: Any) -> bytes: ...
    def loads(self, data: Any) -> Any: ...
    def dumps_oob(self, obj: Any) -> tuple[bytes, list[buffer]]: ...
    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any: ...

pickle: Pickle
