"""The calls that attach a buffer for ``Bsend``, which needs none and only keeps it."""

from typing import Any

from ucomm.MPI._base.comm_state import CommState
from ucomm.MPI._base.constants import ERR_BUFFER
from ucomm.MPI._base.errors import failure
from ucomm.MPI._base.world import self_state
from ucomm.MPI._datatype.buffer import BUFFER_AUTOMATIC, buffer
from ucomm.MPI._p2p.requests import Request, new_user_request

_of_process: dict[str, Any] = {}


def Attach_buffer(buf: Any) -> None:
    """Keep a buffer for ``Bsend``, which also works without one."""
    attach(_of_process, buf)


def Detach_buffer() -> Any:
    """Return the buffer that was attached."""
    return detach(_of_process)


def Flush_buffer() -> None:
    """Return at once, since no message ever lies in the attached buffer."""


def Iflush_buffer() -> Request:
    """Return a Request that has finished."""
    return finished_request(self_state("Iflush_buffer"))


def finished_request(state: CommState) -> Request:
    """Return the Request of an ``Iflush_buffer``."""
    finished = new_user_request(state)
    finished.fulfil()
    return Request._over(finished)


def attach(place: dict[str, Any], buf: Any) -> None:
    kept = BUFFER_AUTOMATIC if buf is None or buf is BUFFER_AUTOMATIC else buffer.frombuffer(buf)
    if "attached" in place:
        raise failure(ERR_BUFFER, "Attach_buffer: a buffer is attached already; detach it first")
    place["attached"] = kept


def detach(place: dict[str, Any]) -> Any:
    kept = place.pop("attached", buffer())
    return kept if kept is BUFFER_AUTOMATIC or kept.obj is None else kept.obj
