from typing import final

@final
class TeamGpu:
    def leave(self) -> None: ...

@final
class Work: ...
