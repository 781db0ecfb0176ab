"""Buffers for ``Bsend``. It makes copies in memory of its own, so these are only kept."""

from typing import Any

from ucomm.MPI._base.buffer_constants import BUFFER_AUTOMATIC
from ucomm.MPI._base.constants import ERR_BUFFER
from ucomm.MPI._base.errors import failure
from ucomm.MPI._comm.base import CommBasis
from ucomm.MPI._datatype.buffer import buffer
from ucomm.MPI._p2p.requests import Request
from ucomm.MPI._p2p.transfers import promise

_of_process: dict[str, Any] = {}


class Buffering(CommBasis):
    __slots__ = ()

    def Attach_buffer(self, buf: Any) -> None:
        """Keep a buffer for this communicator's ``Bsend``."""
        _attach(vars(self._usable("Attach_buffer")), buf)

    def Detach_buffer(self) -> Any:
        """Return the buffer that was attached."""
        return _detach(vars(self._usable("Detach_buffer")))

    def Flush_buffer(self) -> None:
        """Return at once, since no message ever lies in the attached buffer."""
        self._usable("Flush_buffer")

    def Iflush_buffer(self) -> Request:
        """Return a Request that has finished."""
        finished = promise(self._usable("Iflush_buffer"))
        finished.fulfil()
        return Request._over(finished)


def Attach_buffer(buf: Any) -> None:
    """Keep a buffer for ``Bsend``, which also works without one."""
    _attach(_of_process, buf)


def Detach_buffer() -> Any:
    """Return the buffer that was attached."""
    return _detach(_of_process)


def Flush_buffer() -> None:
    """Return at once, since no message ever lies in the attached buffer."""


def Iflush_buffer() -> Request:
    """Return a Request that has finished."""
    from ucomm.MPI._comm.world import COMM_SELF

    return COMM_SELF.Iflush_buffer()


def _attach(place: dict[str, Any], buf: Any) -> None:
    kept = BUFFER_AUTOMATIC if buf is None or buf is BUFFER_AUTOMATIC else buffer.frombuffer(buf)
    if "attached" in place:
        raise failure(ERR_BUFFER, "Attach_buffer: a buffer is attached already; detach it first")
    place["attached"] = kept


def _detach(place: dict[str, Any]) -> Any:
    kept = place.pop("attached", buffer())
    return kept if kept is BUFFER_AUTOMATIC or kept.obj is None else kept.obj
