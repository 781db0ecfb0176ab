"""The point-to-point methods of ``Comm``."""

from ucomm.core.worker.request cimport Request, deadline_of
from ucomm.runtime.p2p.payloads cimport (
    NO_WAIT, probe_payload, receive_payload, send_payload, sendrecv_payload, start_receiving,
    start_sending)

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
        send_payload(team_of(self), x, dest, tag, stream, deadline_of(timeout), "send")

    def isend(self, x, dest, tag=0, *, stream=None):
        """Start ``send``, and return its Request."""
        return start_sending(team_of(self), x, dest, tag, "isend", stream).release_to_caller()

    def recv(self, source=ANY, tag=ANY, *, out=None, status=None, stream=None, timeout=None):
        """Return the oldest matching message, whatever its type and size.

        With ``out``, fill and return that, or its filled prefix if it has more rows than arrive.
        """
        return receive_payload(
            team_of(self), source, tag, out, status, stream, deadline_of(timeout), "recv")

    def irecv(self, source=ANY, tag=ANY, *, out=None, status=None, stream=None):
        """Start ``recv``, and return its Request."""
        return start_receiving(
            team_of(self), source, tag, out, status, "irecv", stream).release_to_caller()

    def sendrecv(self, x, *, dest, source, tag=0, out=None, status=None, stream=None,
                 timeout=None):
        """Send and receive at once. A peer may be None, meaning nobody; ``out`` may be ``x``."""
        return sendrecv_payload(
            team_of(self), x, dest, source, tag, out, status, stream, deadline_of(timeout))

    def isendrecv(self, x, *, dest, source, tag=0, out=None, status=None, stream=None):
        """Start ``sendrecv``, and return its Request."""
        return (<Request>sendrecv_payload(
            team_of(self), x, dest, source, tag, out, status, stream, NO_WAIT)).release_to_caller()

    def probe(self, source=ANY, tag=ANY, *, bint block=True, timeout=None):
        """Return the Status of the message that ``recv`` would get; unless blocking, maybe None."""
        return probe_payload(team_of(self), source, tag, block, deadline_of(timeout))
