from typing import final

from ucomm.runtime.p2p.requests import RecvRequest

@final
class PayloadRecvRequest(RecvRequest): ...

def key_tag(key: bytes) -> int: ...
