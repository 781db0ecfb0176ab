from typing import final

from ucomm.collectives.algorithms.schedule import Schedule

@final
class CompiledSchedule:
    def __init__(self, schedule: Schedule, segment_bytes: int) -> None: ...
    @property
    def peers(self) -> set[int]: ...
