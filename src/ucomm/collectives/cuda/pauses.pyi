from typing import final

from ucomm.collectives.collective import Collective

@final
class Pause(Collective):
    def work(self) -> None: ...
