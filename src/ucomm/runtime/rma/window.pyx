"""A window's state and its accesses, which both APIs share, and the collective that frees it."""

cimport cython
from cpython.pylifecycle cimport Py_IsInitialized
from libc.stdint cimport int64_t

from ucomm.collectives.base.free_list cimport FreeList, new_free_list
from ucomm.collectives.base.queue cimport revoke_for_failed_rank
from ucomm.collectives.base.signature cimport WINDOW_FREE
from ucomm.collectives.tasks.composite cimport start as start_collective
from ucomm.collectives.tasks.request cimport Collective, init_barrier
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport as_buffer, cuda_backend, require_intact
from ucomm.core.rma.protocol cimport submit
from ucomm.core.rma.state cimport ACCESS, KEEP, RmaArgs, RmaState
from ucomm.core.rma.window cimport Attachment, WinMemory
from ucomm.core.sys.system cimport full_fence
from ucomm.core.transport.engine cimport (
    CANCELLED, DISAGREED, DOES_NOT_FIT, DONE, PENDING, Engine, lock, unlock_after_change)
from ucomm.core.worker.request cimport NOGIL_BYTES, Request, failure
from ucomm.core.worker.worker cimport require_endpoint
from ucomm.runtime.p2p.payloads cimport start_receiving, start_sending

from contextlib import suppress

from ucomm import errors
from ucomm.core.arrays.subclasses import plain_view
from ucomm.errors import Error

cdef str FREED = "freed"  # a key on the window's own communicator


@cython.final
@cython.internal
cdef class FreeRequest(Request):
    """Closes a window's memory once no rank can be in an access.

    The barrier shows that. If it fails, each rank that is still there says so by a message.
    It may have succeeded on some of those, which learn of that from a second one.
    """

    cdef WinMemory memory
    cdef Team team
    cdef list awaited  # the ranks yet to be heard; None until the barrier has failed

    cdef int resume(self, Request step) except -1:
        cdef int rank
        if self.awaited is None and step.operation.outcome != DONE:
            self.awaited = announce_freeing(self.team)
        while self.awaited and not self.team.queue.engine.leaving:
            rank = self.awaited.pop()
            with suppress(Error):  # it has gone meanwhile
                if start_receiving(self.team, rank, FREED, None, None, "free").hold_for(self):
                    return 0
        if self.awaited is not None and self.team.queue.engine.leaving:
            return 0  # which ends the receives unanswered
        return self.memory.close()


@cython.final
@cython.internal
cdef class FreeConfirmation(Request):
    """The step after the second barrier, which no rank enters whose first has failed."""

    cdef Team team
    cdef Request first

    cdef int resume(self, Request second) except -1:
        if self.first.operation.outcome == DONE and second.operation.outcome != DONE:
            announce_freeing(self.team)
        return 0


cdef list announce_freeing(Team team):
    """Tell the other ranks that are still there, and return them."""
    cdef int rank
    cdef list ranks = [
        rank for rank in range(team.queue.size)
        if rank != team.queue.rank and team.queue.peers[rank].departure == PENDING]
    for rank in ranks:
        try:
            start_sending(team, None, rank, FREED, "free").hold()
        except Error:
            pass  # it has gone meanwhile
    return ranks


@cython.final
cdef class WindowState:
    """One rank's state of a window.

    Dropping it frees the window, once every other rank has dropped or freed its own.
    """

    def __del__(self):
        if Py_IsInitialized():  # at exit, this module's globals may be gone
            self.free_in_background()

    def free_in_background(self):
        """Start freeing the window, without waiting."""
        if self.memory is not None and not self.memory.rma.engine.leaving:
            try:
                self.start_freeing().release_to_caller()
            except Error:
                pass  # the job is broken, and the next call says so

    cdef Request start_barrier(self, int kind):
        cdef Collective barrier = init_barrier(self.team, kind)
        full_fence()
        return start_collective(barrier)

    cdef Request start_freeing(self):
        cdef FreeRequest closing
        cdef FreeConfirmation confirming
        cdef Request second
        if self.freeing is None:
            closing = FreeRequest.__new__(FreeRequest)
            closing.memory, closing.team = self.memory, self.team
            # A rank that gives up for a failure must not seem at odds with those in a fence.
            lock(self.team.queue.engine)
            revoke_for_failed_rank(&self.team.queue)
            unlock_after_change(self.team.queue.engine)
            self.freeing = self.start_barrier(WINDOW_FREE)
            if not self.freeing.hold_for(closing):
                closing.resume(self.freeing)
            confirming = FreeConfirmation.__new__(FreeConfirmation)
            confirming.team, confirming.first = self.team, self.freeing
            second = self.start_barrier(WINDOW_FREE)
            if not second.hold_for(confirming):
                confirming.resume(second)
        return self.freeing

    cdef int await_device(self) except -1:
        """Let the work that the program has queued on its exposed device arrays finish."""
        cdef Attachment attachment
        for attachment in list(self.memory.attachments.values()):
            if attachment.buffer.device_buffer is not None:
                cuda_backend().wait_for(as_buffer(plain_view(attachment.buffer.source)))
        return 0


# Accesses
#
# An API checks its arguments, describes the access in an ``RmaArgs`` on its stack, and calls
# ``complete_at_once``. Only if that cannot finish the access, or if the program wants a request,
# does it allocate one and ``start`` it.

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
