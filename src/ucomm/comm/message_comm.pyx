"""The point-to-point methods of ``Comm``."""

from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.stream_scope cimport Scope, new_scope
from ucomm.core.worker.request cimport deadline_of
from ucomm.runtime.p2p.brief cimport open_swap_briefly, receive_briefly, send_briefly
from ucomm.runtime.p2p.requests cimport (
    finish_swapping, probe_for, start_receiving, start_sending, start_swapping)

from ucomm.errors import ClosedError
from ucomm.runtime.p2p.wildcard import ANY


cdef class MessageComm:
    """The base class of ``Comm``: its team, and the calls that send and receive messages."""

    def __init__(self):
        raise TypeError("communicators come from ucomm.world(), ucomm.init() and comm.split()")

    cdef int refuse_use(self) except -1:
        raise ClosedError("this communicator has been freed")

    def send(self, x, dest, tag=0, *, stream=None, timeout=None):
        """Send ``x``, with an integer tag or a string key. Returns when ``x`` may be reused."""
        cdef double deadline = deadline_of(timeout)
        if stream is not None or not send_briefly(team_of(self), x, dest, tag):
            _scope = message_scope(stream, True)
            start_sending(team_of(self), x, dest, tag, "send").run(deadline)

    def isend(self, x, dest, tag=0, *, stream=None):
        """Start ``send``, and return its Request."""
        _scope = message_scope(stream, False)
        return start_sending(team_of(self), x, dest, tag, "isend").release_to_caller()

    def recv(self, source=ANY, tag=ANY, *, out=None, status=None, stream=None, timeout=None):
        """Return the oldest matching message, whatever its type and size.

        With ``out``, fill and return that, or its filled prefix if it has more rows than arrive.
        """
        cdef double deadline = deadline_of(timeout)
        if status is None and stream is None and receive_briefly(team_of(self), source, tag, out):
            return out
        _scope = message_scope(stream, True)
        return start_receiving(team_of(self), source, tag, out, status, "recv").run(deadline)

    def irecv(self, source=ANY, tag=ANY, *, out=None, status=None, stream=None):
        """Start ``recv``, and return its Request."""
        _scope = message_scope(stream, False)
        return start_receiving(team_of(self), source, tag, out, status, "irecv").release_to_caller()

    def sendrecv(self, x, *, dest, source, tag=0, out=None, status=None, stream=None,
                 timeout=None):
        """Send and receive at once. A peer may be None, meaning nobody; ``out`` may be ``x``."""
        cdef double deadline = deadline_of(timeout)
        cdef Team team = team_of(self)
        if status is not None or stream is not None or not open_swap_briefly(
                team, x, dest, source, tag, out):
            _scope = message_scope(stream, True)
            return start_swapping(team, x, dest, source, tag, out, status).run(deadline)
        if receive_briefly(team, source, tag, out):
            return out
        return finish_swapping(team, dest, source, tag, out).run(deadline)

    def isendrecv(self, x, *, dest, source, tag=0, out=None, status=None, stream=None):
        """Start ``sendrecv``, and return its Request."""
        _scope = message_scope(stream, False)
        return start_swapping(team_of(self), x, dest, source, tag, out, status).release_to_caller()

    def probe(self, source=ANY, tag=ANY, *, bint block=True, timeout=None):
        """Return the Status of the message that ``recv`` would get; unless blocking, maybe None."""
        return probe_for(team_of(self), source, tag, block, timeout)


cdef inline Scope message_scope(stream, bint blocking):
    return None if stream is None else new_scope(stream, blocking)
