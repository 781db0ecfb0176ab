from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar, final

from ucomm.collectives.tasks.team import Team

_Method = TypeVar("_Method", bound=Callable[..., Any])

@final
class CollectiveMethod:
    @property
    def __code__(self) -> CodeType: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Callable[..., Any]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def counting_refusals(team_of: Callable[[Any], Team | None]) -> Callable[[_Method], _Method]: ...
