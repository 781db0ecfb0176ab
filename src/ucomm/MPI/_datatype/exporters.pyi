import ctypes
from typing import Any, final

@final
class Export: ...

class DeviceBytes:
    def __init__(self, address: int, nbytes: int, stream: int | None, owner: Any) -> None: ...

def cuda_driver() -> ctypes.CDLL | None: ...
