from typing import final

@final
class Flags: ...
