"""What every API's sends and receives are made of: a task, and the base class of its request."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport malloc

from ucomm.core.p2p.matching cimport may_send_eagerly
from ucomm.core.p2p.progress cimport drive
from ucomm.core.transport.engine cimport Peer, is_pending
from ucomm.core.transport.protocol cimport EAGER_LIMIT
from ucomm.core.worker.request cimport Request, before_returning, wait_for
from ucomm.core.worker.worker cimport require_open

# The arguments of a send or receive, and the pooled task that carries it out.
#
# Every API fills a ``MessageArgs``, makes a task of it with ``new_task``, and posts that. A
# blocking call spins on the bare task, since most small messages finish sooner than a Python
# request can be made. The GIL guards the pool. Most of the code is inline, in the .pxd file.

cdef enum:
    CREDIT_ROUNDS = 64  # of progress; enough to read all that a shared-memory queue holds


cdef MessageTask* allocate_task() except NULL:
    cdef MessageTask* task = <MessageTask*>malloc(sizeof(MessageTask))
    if task == NULL:
        raise MemoryError()
    return task


cdef void poll_for_credit(Peer* peer, int64_t nbytes) noexcept nogil:
    """Make progress until a message of this size could go eagerly, or nothing more arrives."""
    cdef int _
    for _ in range(CREDIT_ROUNDS):
        if not drive(peer.engine) or nbytes > EAGER_LIMIT or may_send_eagerly(peer, nbytes):
            break


# Requests that a CUDA stream can wait for in place of the host

cdef class StreamRequest(Request):
    """A request whose work on the GPU a CUDA stream can wait for.

    Its operation stays pending until the GPU has finished, even if the host has stopped waiting.
    """

    cdef tuple ranks(self):
        """Return this rank and its peer, for errors to name."""
        raise NotImplementedError

    cdef bint is_enqueued(self) except -1:
        """Whether ``result_on`` can be called."""
        return False

    cdef object result_on(self, size_t stream):
        """Have the stream wait for the work, and return the result that is then ready for it."""
        raise NotImplementedError

    cdef bint order_on(self, size_t stream, double deadline) except -1:
        await_enqueueing(self, deadline)
        if not is_pending(self.operation):
            return False
        self.result = self.result_on(stream)
        return True

    cdef int await_outcome(self, double deadline) except -1:
        if self.ends_when_enqueued:
            return await_enqueueing(self, deadline)
        return Request.await_outcome(self, deadline)

    cdef object run_fully(self, double deadline):
        self.ends_when_enqueued = self.stream != 0
        try:
            self.finish(deadline)
        finally:
            self.ends_when_enqueued = False
        if self.stream == 0 or not self.hold():
            return Request.run(self, deadline)  # which has only to finalize it
        try:
            return self.result_on(self.stream)
        finally:
            before_returning(self.worker)


@cython.final
@cython.internal
cdef class Enqueued(Request):
    """The condition that a request has finished, or has only a GPU left to wait for."""

    cdef StreamRequest request

    cdef bint is_met(self) except -1:
        if self.worker.engine.departures:
            self.request.on_blocked()  # or short timeouts would hide a failure for ever
        return not is_pending(self.request.operation) or self.request.is_enqueued()

    cdef int on_blocked(self) except -1:
        return self.request.on_blocked()

    cdef bint try_cancel(self) except -1:
        return self.request.try_cancel()

    cdef list wait_for_edges(self):
        return self.request.wait_for_edges() if is_pending(self.request.operation) else None

    cdef str describe(self):
        return self.request.describe()


cdef int await_enqueueing(StreamRequest request, double deadline) except -1:
    cdef Enqueued condition = Enqueued.__new__(Enqueued)
    condition.worker, condition.request = request.worker, request
    condition.blocking = request.blocking
    condition.origin, condition.origin_offset = request.origin, request.origin_offset
    if not condition.is_met():
        require_open(request.worker)
        wait_for(condition, deadline)
    return 0
