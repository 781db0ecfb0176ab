from collections.abc import Iterable
from typing import TypeVar, final

from ucomm.core.worker.request import Request
from ucomm.core.worker.worker import Worker

_T = TypeVar("_T")

@final
class AnyOf(Request): ...

@final
class NoStreams(Request): ...

def wait_all(requests: Iterable[Request[_T]], timeout: float | None = None) -> list[_T]: ...
def wait_any(requests: Iterable[Request[_T]], timeout: float | None = None) -> tuple[int, _T]: ...
def finish_streams(worker: Worker) -> None: ...
