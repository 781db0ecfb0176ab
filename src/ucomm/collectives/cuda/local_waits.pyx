"""Steps of a program that wait for something on this rank, and keep no thread meanwhile."""

cimport cython

from ucomm.collectives.base.queue cimport Task
from ucomm.collectives.base.signature cimport SETUP
from ucomm.collectives.tasks.request cimport Collective, bind
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.cuda.completion cimport FlagPoll, GpuCompletion
from ucomm.core.transport.engine cimport DONE, complete, lock, unlock_after_change

import threading


@cython.final
cdef class LocalWait(Collective):
    """A step of a collective that waits for something on this rank, without blocking a thread.

    It never enters the communicator's queue, so the other ranks need not have the same step.
    """

    cdef Task state
    cdef FlagPoll poll
    cdef GpuCompletion completion  # to wait for, or None
    cdef object function  # to call on another thread, or None
    cdef object failure  # what that raised

    cdef int plan(self) except -1:
        if self.function is not None:
            try:
                threading.Thread(target=self.work, name="ucomm-cuda-set-up", daemon=True).start()
            except RuntimeError:  # Python is shutting down
                self.work()
        return 0

    cdef void submit(self, Task* before) noexcept:
        if self.completion is not None:
            self.completion.poll(&self.poll, self.operation)

    def work(self):
        """Thread body: call the function, and end the wait."""
        try:
            self.function()
        except Exception as error:
            self.failure = error
        end_local_wait(self)

    cdef object settle(self):
        if self.failure is not None:
            raise self.failure


cdef int end_local_wait(Collective wait_step) except -1:
    lock(wait_step.worker.engine)
    complete(wait_step.worker.engine, wait_step.operation, DONE)
    unlock_after_change(wait_step.worker.engine)
    return 0


cdef Collective new_local_wait(Team team):
    """Return a step that lasts until ``end_local_wait``."""
    cdef LocalWait wait_step = LocalWait.__new__(LocalWait)
    bind(wait_step, &wait_step.state, team, SETUP, -1)
    wait_step.state.signature.sequence = -1  # 0 would mean a step that failed before it was queued
    return wait_step


cdef Collective until_finished(Team team, GpuCompletion completion):
    """Return a step that lasts until the GPU has finished this work."""
    cdef LocalWait wait_step = new_local_wait(team)
    wait_step.completion = completion
    return wait_step


cdef Collective in_background(Team team, function):
    """Return a step that calls a blocking function on a thread of its own."""
    cdef LocalWait wait_step = new_local_wait(team)
    wait_step.function = function
    return wait_step
