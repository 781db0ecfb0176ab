from typing import final

@final
class FreeList: ...
