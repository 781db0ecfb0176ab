from typing import Any, final

from ucomm.comm.transfers import Posting, Send
from ucomm.core.request import Request
from ucomm.MPI.state import CommState

@final
class Promise(Request[Any]):
    @property
    def hooks(self) -> Any: ...
    @property
    def is_fulfilled(self) -> bool: ...
    def fulfil(self, value: object = None) -> None: ...

@final
class Sending(Send): ...

@final
class Reception(Posting): ...

def promise(state: CommState, hooks: object = None) -> Promise: ...
