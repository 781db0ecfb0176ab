"""Carries out an access to a window, for both APIs.

An API checks its arguments, describes the access in an ``RmaArgs`` on its stack, and calls
``complete_at_once``. Only if that cannot finish the access, or if the program wants a request,
does it allocate one and ``start`` it.
"""

from libc.stdint cimport int64_t

from ucomm.collectives.base.free_list cimport FreeList, new_free_list
from ucomm.core.buffers.buffer cimport require_intact
from ucomm.core.rma.origin cimport submit
from ucomm.core.rma.state cimport ACCESS, KEEP, RmaArgs, RmaState
from ucomm.core.transport.engine cimport (
    CANCELLED, DISAGREED, DOES_NOT_FIT, DONE, PENDING, Engine, lock, unlock_after_change)
from ucomm.core.worker.request cimport NOGIL_BYTES, Request, failure
from ucomm.core.worker.worker cimport require_endpoint
from ucomm.runtime.rma.state cimport WindowState

from ucomm import errors


cdef void release_nothing(request) noexcept:
    pass


cdef FreeList new_request_pool(type kind):
    """Return a free list for a final subclass of ``RmaRequest``."""
    return new_free_list(kind, release_nothing)


cdef object access_error(str call, int64_t outcome, int rank):
    if outcome == DOES_NOT_FIT:
        return ValueError(f"{call}: that is not within one array that rank {rank} has attached")
    if outcome == DISAGREED:
        return TypeError(f"{call}: the array that rank {rank} has attached has another dtype")
    if outcome == CANCELLED:
        return errors.ClosedError(f"{call}: the window has been freed")
    return failure(call, outcome, rank)


cdef class RmaRequest(Request):
    """An access to one rank of a window, or an operation on its lock."""

    cdef int open(self, WindowState state, str call, int rank, int kind) except -1:
        self.worker = state.memory.worker
        self.operation = &self.access.operation
        self.state = state
        self.call = call
        self.access.args.rank = rank
        self.access.kind = kind
        return 0

    cdef int send(self) except -1:
        cdef RmaState* rma = self.state.rma
        cdef Engine* engine = rma.engine
        cdef int rank = self.access.args.rank
        require_endpoint(self.worker, rma.targets[rank].peer)
        if self.releases_gil:
            with nogil:
                lock(engine)
                submit(rma, rank, &self.access)
                unlock_after_change(engine)
        else:
            lock(engine)
            submit(rma, rank, &self.access)
            unlock_after_change(engine)
        return 0

    cdef int start(self, WindowState state, str call, const RmaArgs* args) except -1:
        """Take over an access after ``complete_at_once``, and send it unless that has ended it."""
        cdef RmaArgs* own = &self.access.args
        self.open(state, call, args.rank, ACCESS)
        own[0] = args[0]
        if args.op != KEEP and args.source.data == <char*>args.operands:
            own.source.data = <char*>own.operands
        if args.fetches and args.result.data == <char*>args.old:
            own.result.data = <char*>own.old
        self.access.confirms = args.fetches or state.dynamic  # only its target knows the bounds
        self.releases_gil = args.nbytes > NOGIL_BYTES
        self.access.operation.outcome = args.outcome
        return self.send() if args.outcome == PENDING else 0

    cdef object finalize(self):
        try:
            if self.operation.outcome != DONE:
                raise access_error(self.call, self.operation.outcome, self.access.args.rank)
            require_intact(&self.access.args.result)
        finally:
            self.access.args.result.mem_info = NULL
            self.source = self.output = self.layout = self.state = None

    cdef str describe(self):
        return f"{self.call} on the window of rank {self.access.args.rank}"
