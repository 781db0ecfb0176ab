from collections.abc import Iterable
from typing import final

@final
class Neighbors:
    def __init__(
        self,
        destinations: Iterable[int | None],
        sources: Iterable[int | None],
        max_degree: int,
        matching_order: Iterable[int] | None = None,
    ) -> None: ...
    @property
    def destinations(self) -> tuple[int | None, ...]: ...
    @property
    def sources(self) -> tuple[int | None, ...]: ...
