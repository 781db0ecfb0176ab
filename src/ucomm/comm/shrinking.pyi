from typing import Any, final

from ucomm.core.request import Request

@final
class Shrinking(Request):
    def conclude(self, answers: dict[int, Any] | Exception) -> None: ...
