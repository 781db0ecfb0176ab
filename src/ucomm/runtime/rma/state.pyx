"""A window's state, which both APIs share, and the collective that frees it."""

cimport cython
from cpython.pylifecycle cimport Py_IsInitialized

from ucomm.collectives.base.queue cimport revoke_for_failed_rank
from ucomm.collectives.base.signature cimport WINDOW_FREE
from ucomm.collectives.tasks.composite cimport start
from ucomm.collectives.tasks.request cimport Collective, init_barrier
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport as_buffer, cuda_backend
from ucomm.core.rma.window cimport Attachment, WinMemory
from ucomm.core.sys.system cimport full_fence
from ucomm.core.transport.engine cimport DONE, PENDING, lock, unlock_after_change
from ucomm.core.worker.request cimport Request
from ucomm.runtime.p2p.payloads cimport start_receiving, start_sending

from contextlib import suppress

from ucomm.core.arrays.subclasses import plain_view
from ucomm.errors import Error

cdef str FREED = "freed"  # a key on the window's own communicator


@cython.final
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
        return start(barrier)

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
