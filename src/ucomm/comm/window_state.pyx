"""What a rank holds of a window, and the collectives on it."""

cimport cython

from ucomm.collectives.collective cimport Collective, new_reduction
from ucomm.collectives.program cimport start
from ucomm.collectives.queue cimport revoke_for_failed_rank
from ucomm.collectives.signature cimport BARRIER, WINDOW_FREE
from ucomm.core.buffer cimport as_buffer, device_buffers
from ucomm.core.engine cimport DONE, lock, unlock_after_change
from ucomm.core.exposure cimport Attachment, Exposure
from ucomm.core.request cimport Request
from ucomm.core.system cimport full_fence

from sys import is_finalizing

from ucomm.core.errors import Error


@cython.final
cdef class Closing(Request):
    """If the ranks fail to meet, some may still be in an access, so the memory stays exposed."""

    cdef Exposure exposure

    cdef int resume(self, Request barrier) except -1:
        return self.exposure.close() if barrier.operation.outcome == DONE else 0


@cython.final
cdef class WindowState:
    """Dropping it frees the window, once every other rank has dropped or freed its own."""

    def __del__(self):
        if not is_finalizing():
            self.let_go()

    def let_go(self):
        """Start freeing it, and do not wait."""
        if self.exposure is not None and not self.exposure.site.engine.leaving:
            try:
                self.start_freeing().release_to_caller()
            except Error:
                pass  # the job is broken, and the next call says so

    cdef Request start_barrier(self, int kind):
        cdef Collective barrier = new_reduction(self.team, kind, -1, None, None)
        barrier.family = BARRIER
        full_fence()
        return start(barrier)

    cdef Request start_freeing(self):
        cdef Closing closing
        if self.freeing is None:
            closing = Closing.__new__(Closing)
            closing.exposure = self.exposure
            # A rank that gives up for a failure must not seem at odds with those in a fence.
            lock(self.team.queue.engine)
            revoke_for_failed_rank(&self.team.queue)
            unlock_after_change(self.team.queue.engine)
            self.freeing = self.start_barrier(WINDOW_FREE)
            if not self.freeing.hold_for(closing):
                closing.resume(self.freeing)
        return self.freeing

    cdef int await_device(self) except -1:
        """Let the work that the program has queued on its exposed device arrays finish."""
        cdef Attachment attachment
        for attachment in list(self.exposure.attachments.values()):
            if attachment.buffer.resident is not None:
                device_buffers().wait_for(as_buffer(attachment.buffer.source))
        return 0
