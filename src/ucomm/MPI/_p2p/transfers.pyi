from typing import Any, final

from ucomm.core.worker.request import Request
from ucomm.MPI._base.comm_state import CommState
from ucomm.runtime.p2p.requests import RecvRequest, SendRequest

@final
class UserRequest(Request[Any]):
    @property
    def hooks(self) -> Any: ...
    @property
    def is_fulfilled(self) -> bool: ...
    def fulfil(self, value: object = None) -> None: ...

@final
class RevocableSendRequest(SendRequest): ...

@final
class MpiRecvRequest(RecvRequest): ...

def new_user_request(state: CommState, hooks: object = None) -> UserRequest: ...
