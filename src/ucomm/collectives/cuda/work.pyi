from typing import final

@final
class TeamGpu: ...

@final
class Work: ...
