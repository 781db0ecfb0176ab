from typing import Any, final

NUMBER_CODES: str

@final
class MessageOwner: ...

class DeviceBytes:
    def __init__(self, address: int, nbytes: int, stream: int | None, owner: Any) -> None: ...

def export_memory(obj: object, writable: bool) -> tuple[MessageOwner, int, int, bool]: ...
