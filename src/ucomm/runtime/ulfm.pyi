from typing import Any, final

from ucomm.core.worker.request import Request

@final
class RollCall(Request):
    def conclude(self, answers: dict[int, Any] | Exception) -> None: ...
