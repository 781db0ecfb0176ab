from typing import Any, final

from ucomm.core.worker.request import Request
from ucomm.MPI._base.comm_state import CommState
from ucomm.runtime.p2p.requests import Posting, Send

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
