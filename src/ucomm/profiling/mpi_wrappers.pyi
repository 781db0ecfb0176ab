from ucomm.MPI._datatype.buffer import IN_PLACE as IN_PLACE
from ucomm.profiling.wrappers import ProfiledCall

COMM_CALLS: dict[str, str]
REQUEST_CALLS: dict[str, str]
WINDOW_CALLS: dict[str, str]
FILE_CALLS: dict[str, str]

def install() -> None: ...

class ProfiledMpiCall(ProfiledCall): ...
