from typing import Any, final

from numpy.typing import NDArray

@final
class Buffer:
    @property
    def array(self) -> NDArray[Any] | None: ...
    @property
    def source(self) -> object: ...

@final
class Scope: ...
