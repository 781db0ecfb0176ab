from typing import Any, final

from ucomm.collectives.tasks.team import Team
from ucomm.core.buffers.stream_scope import Scope
from ucomm.core.worker.request import Request
from ucomm.runtime.p2p.requests import RecvRequest, SendRequest

@final
class SnapshotSend(SendRequest): ...

def check_stream(scope: Scope, team: Team, call: str) -> None: ...
def start_on_stream(
    scope: Scope, send: SendRequest | None, receive: RecvRequest | None, is_copy: bool
) -> Request[Any]: ...
