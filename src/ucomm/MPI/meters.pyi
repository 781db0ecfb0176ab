from ucomm.comm.meters import Meter
from ucomm.MPI.markers import IN_PLACE as IN_PLACE

COMM_CALLS: dict[str, str]
REQUEST_CALLS: dict[str, str]
WINDOW_CALLS: dict[str, str]

def install() -> None: ...

class HandleMeter(Meter): ...
