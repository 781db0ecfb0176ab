from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

def open_with_key(open_worker: Callable[[], _T], key: bytes) -> _T: ...
def without_key(address: bytes) -> bytes: ...
