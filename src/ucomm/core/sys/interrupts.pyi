from collections.abc import Iterator
from typing import Generic, TypeVar, final

_T = TypeVar("_T")

@final
class WeakMembers(Generic[_T]):
    def add(self, member: _T) -> None: ...
    def __iter__(self) -> Iterator[_T]: ...
