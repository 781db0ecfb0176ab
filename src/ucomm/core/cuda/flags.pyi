from typing import final

@final
class OwnedSlot: ...
