from typing import final

from ucomm.runtime.rma.ops import RmaRequest

@final
class WindowAccess(RmaRequest): ...
