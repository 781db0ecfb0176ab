"""A file's shared pointer and the lock of atomic mode. Both lie in a window on rank 0.

So they work on a file system without locks, and leave no file of their own behind.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ucomm.collectives.tasks.team cimport Team
from ucomm.core.datatype.reduction cimport INT64, SUM
from ucomm.core.datatype.view cimport describe_bytes
from ucomm.core.rma.state cimport EXCLUSIVE, REPLACE, SHARED, RmaArgs
from ucomm.core.worker.request cimport NEVER
from ucomm.runtime.rma.create cimport allocate_window
from ucomm.runtime.rma.sync cimport acquire, release
from ucomm.runtime.rma.window cimport RmaRequest, complete_at_once, init_args

import threading

from ucomm.runtime.team_calls import run


@cython.final
cdef class SharedPointer:
    """A number that starts at 0, and a lock. All ranks of the team make it together."""

    def __cinit__(self, Team team not None):
        self.window = run(allocate_window(
            team, (int(team.queue.rank == 0),), "int64", False, None, lambda state: state))
        self.turn = threading.Lock()

    @property
    def team(self):
        """A team of the same ranks, which nothing else uses until `free`."""
        return self.window.team

    def free(self):
        """Let the window go, once all ranks have."""
        self.window.free_in_background()

    cpdef int64_t add(self, str call, int64_t amount) except? -1:
        """Move the pointer, and return where it was."""
        return self.update(call, SUM, amount)

    def swap(self, str call, int64_t value):
        """Set the pointer, and return where it was."""
        return self.update(call, REPLACE, value)

    cdef int64_t update(self, str call, int op, int64_t operand) except? -1:
        cdef RmaArgs args
        cdef RmaRequest request
        cdef const void* old = args.old
        init_args(&args, 0, op, True, True)
        args.dtype, args.fingerprint, args.start, args.low = INT64, 0, 0, 0
        args.high = args.nbytes = args.itemsize = sizeof(operand)
        memcpy(args.operands, &operand, sizeof(operand))
        describe_bytes(&args.source, <char*>args.operands, sizeof(operand))
        describe_bytes(&args.result, <char*>args.old, sizeof(operand))
        if not complete_at_once(self.window, &args, NEVER):
            request = RmaRequest.__new__(RmaRequest)
            request.start(self.window, call, &args)
            request.run(NEVER)
            old = request.access.args.old
        memcpy(&operand, old, sizeof(operand))
        return operand

    cdef int lock(self, bint exclusive) except -1:
        self.turn.acquire()
        try:
            acquire(self.window, 0, EXCLUSIVE if exclusive else SHARED, NEVER)
        except BaseException:
            self.turn.release()
            raise
        return 0

    cdef int unlock(self) except -1:
        try:
            return release(self.window, 0, NEVER)
        finally:
            self.turn.release()
