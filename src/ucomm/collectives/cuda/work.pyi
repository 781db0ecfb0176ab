from typing import final

from ucomm.collectives.tasks.request import Collective

@final
class TeamGpu:
    def await_enqueueing(self, deadline: float) -> None: ...
    def leave(self) -> None: ...

@final
class CollWork: ...

@final
class LocalWait(Collective):
    def work(self) -> None: ...
