from typing import final

from ucomm.core.worker.request import Request

@final
class SpinlockWait(Request): ...
