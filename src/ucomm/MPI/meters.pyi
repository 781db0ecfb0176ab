from ucomm.comm.meters import Meter

COMM_CALLS: dict[str, str]
REQUEST_CALLS: dict[str, str]
WINDOW_CALLS: dict[str, str]

def install() -> None: ...

class HandleMeter(Meter): ...
