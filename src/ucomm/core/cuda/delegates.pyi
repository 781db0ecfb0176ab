from typing import final

from typing_extensions import disjoint_base

from ucomm.core.cuda.completion import Outstanding
from ucomm.core.worker.request import Request

@disjoint_base
class DeviceTransfer(Request):
    def order_before(self, stream: int, outstanding: Outstanding) -> None: ...

@final
class UploadTransfer(DeviceTransfer): ...

@final
class FollowerTransfer(DeviceTransfer): ...

@final
class LeaderTransfer(DeviceTransfer): ...

def check_for_faults() -> bool: ...
def start_delegate(address: int) -> None: ...
