from typing import final

from ucomm.collectives.tasks.request import Collective

@final
class Pause(Collective):
    def work(self) -> None: ...
