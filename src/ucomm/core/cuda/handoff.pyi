from typing import final

@final
class Handoff: ...
