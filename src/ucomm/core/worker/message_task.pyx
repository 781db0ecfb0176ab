"""The arguments of a send or receive, and the pooled task that carries it out.

Every API fills a ``MessageArgs``, makes a task of it with ``new_task``, and posts that. A blocking
call spins on the bare task, since most small messages finish sooner than a Python request can be
made. The GIL guards the pool. Most of the code is inline, in the .pxd file.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport malloc

from ucomm.core.p2p.matching cimport may_send_eagerly
from ucomm.core.p2p.progress cimport drive
from ucomm.core.transport.engine cimport Peer
from ucomm.core.transport.protocol cimport EAGER_LIMIT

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
