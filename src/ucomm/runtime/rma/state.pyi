from typing import final

from ucomm.core.worker.request import Request

@final
class WindowState:
    def let_go(self) -> None: ...
    def __del__(self) -> None: ...

@final
class Closing(Request): ...
