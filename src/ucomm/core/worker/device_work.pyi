from typing import final

from ucomm.core.worker.request import Request

@final
class Delegating(Request):
    def await_delegates(self) -> None: ...

@final
class NoDelegates(Request): ...

def new_starter(engine: int) -> int: ...
