"""Makes progress and awaits requests in an event loop, for ``await request`` and ``ucomm.aio``.

After any activity the engine is polled between the loop's iterations. When it has been idle for a
moment, the loop sleeps on the same descriptors that a waiting thread would.
"""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport int64_t, uint64_t
from posix.fcntl cimport fcntl
from posix.unistd cimport close

from ucomm.core.p2p.progress cimport Wait, drive, join_sleepers, leave_sleepers, nap_seconds, wait
from ucomm.core.sys.list cimport is_empty
from ucomm.core.sys.system cimport (
    EFD_CLOEXEC, EFD_NONBLOCK, eventfd, eventfd_read, load_acquire, now)
from ucomm.core.transport.engine cimport Engine, Sleeper, is_pending
from ucomm.core.worker.request cimport (
    BLOCKED_SECONDS, BlockedWait, Request, before_returning, check_long_wait, raise_if_failed)
from ucomm.core.worker.worker cimport Worker, require_open

import asyncio
import weakref
from asyncio.events import _get_running_loop
from contextlib import suppress

from ucomm.core.worker.request import collect

cdef extern from "<fcntl.h>":
    enum:
        F_DUPFD_CLOEXEC

cdef double SLICE_SECONDS = 5e-6  # of polling between two iterations of the loop
cdef double STREAK_SECONDS = 250e-6  # the same, while a long transfer keeps moving
cdef double LINGER_SECONDS = 60e-6  # to keep polling after any activity, since waking up costs more
cdef double BUSY_SECONDS = 1e-3  # to poll before using timers, if no descriptor would wake the loop

# by the ids of loop and worker; their loops own them
cdef object running = weakref.WeakValueDictionary()


@cython.final
@cython.no_gc_clear
cdef class LoopProgress:
    """Makes progress on one engine from one event loop.

    It stops when the engine is destroyed, or when nothing is awaited, unless ``keeps_running``.
    """

    cdef Worker worker
    cdef readonly object loop
    cdef public bint keeps_running  # keep running even while nothing is awaited
    cdef Sleeper sleeper  # its eventfd is written when another thread changes the engine
    cdef int event_fd  # a duplicate of the engine's, which may close its own at any time
    cdef set futures  # that are being awaited
    cdef int long_transfers  # how many of those are long enough to release the GIL
    cdef int64_t events  # the engine's count of events when last seen
    cdef double last_activity  # the time at which anything last happened
    cdef bint is_due  # a step is scheduled for the loop's next iteration
    cdef bint is_napping  # a step is scheduled by a timer
    cdef bint stopped
    cdef object __weakref__

    def __cinit__(self):
        self.event_fd = self.sleeper.fd = -1

    def __dealloc__(self):
        if self.sleeper.link.next != NULL and not self.worker.engine.inherited:
            leave_sleepers(self.worker.engine, &self.sleeper)
        self.close_descriptors()

    cdef void close_descriptors(self) noexcept:
        if self.event_fd >= 0:
            close(self.event_fd)
        if self.sleeper.fd >= 0:
            close(self.sleeper.fd)
        self.event_fd = self.sleeper.fd = -1

    cdef int start(self, Worker worker, loop) except -1:
        self.worker = worker
        self.loop = loop
        self.futures = set()
        self.event_fd = fcntl(worker.engine.event_fd, F_DUPFD_CLOEXEC, 0)
        self.sleeper.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        if self.event_fd < 0 or self.sleeper.fd < 0:
            PyErr_SetFromErrno(OSError)
        loop.add_reader(self.event_fd, self._on_arrival)
        loop.add_reader(self.sleeper.fd, self._on_change)
        self.last_activity = now()
        return self.schedule_step()

    cdef int stop(self) except -1:
        self.stopped = True
        running.pop((id(self.loop), id(self.worker)), None)
        self.loop.remove_reader(self.event_fd)
        self.loop.remove_reader(self.sleeper.fd)
        self.close_descriptors()
        for future in self.futures:
            wake(future)
        return 0

    cdef int schedule_step(self) except -1:
        """Schedule a step for the loop's next iteration."""
        if not self.is_due:
            self.is_due = True
            self.loop.call_soon(self._on_turn)
        return 0

    def _on_arrival(self):
        if not self.is_due:
            self.step()

    def _on_change(self):
        cdef uint64_t count
        eventfd_read(self.sleeper.fd, &count)
        self._on_arrival()

    def _on_turn(self):
        self.is_due = False
        self.step()

    def _after_nap(self):
        self.is_napping = False
        self._on_arrival()

    cdef int step(self) except -1:
        """Poll the engine, finish the requests that are done, and decide when to run again."""
        if self.stopped:
            return 0
        if not self.worker.engine.inherited:
            leave_sleepers(self.worker.engine, &self.sleeper)
        try:
            self.poll()
            collect(self.worker)
        finally:
            self.plan()
        return 0

    cdef void poll(self) noexcept:
        """Make progress for a few microseconds, and record whether anything has happened."""
        cdef Engine* engine = self.worker.engine
        cdef double began = now()
        cdef Wait state = Wait(&engine.events, self.events, began + SLICE_SECONDS, began, False)
        cdef bint moved = False
        engine.waits += 1
        if self.long_transfers:
            with nogil:
                moved = keep_driving(engine, began)
                if not moved and is_empty(&engine.finished):
                    wait(engine, &state)
        elif self.futures:
            wait(engine, &state)
        else:
            moved = drive(engine)
        # The wait loop starts its idle time afresh whenever bytes have moved.
        if moved or state.idle_since != began or load_acquire(&engine.events) != self.events:
            self.events = load_acquire(&engine.events)
            self.last_activity = now()

    cdef int plan(self) except -1:
        """Choose what comes next: another step, sleeping on the descriptors, a timer, or stopping.
        """
        cdef Engine* engine = self.worker.engine
        cdef Wait state = Wait(&engine.events, self.events, 0, 1, False)
        cdef double idle = now() - self.last_activity
        if engine.worker == NULL:
            return self.stop()
        if idle < LINGER_SECONDS and not engine.oversubscribed:
            return self.schedule_step()
        if not (self.keeps_running or self.futures):
            return self.stop()
        if join_sleepers(engine, &state, &self.sleeper):
            return 0
        if state.idle_since == 0:
            self.last_activity = now()
        if idle < BUSY_SECONDS or state.idle_since == 0:
            return self.schedule_step()
        if not self.is_napping:
            self.is_napping = True
            self.loop.call_later(nap_seconds(idle), self._after_nap)
        return 0

    cdef int watch(self, future, bint releases_gil) except -1:
        """Keep running while a future is awaited, and wake it on stopping. ``forget`` must follow.

        ``releases_gil`` says that it is for a transfer long enough to release the GIL.
        """
        self.futures.add(future)
        self.long_transfers += releases_gil
        if self.stopped:
            wake(future)
        elif self.sleeper.link.next == NULL:
            self.schedule_step()
        return 0

    cdef int forget(self, future, bint releases_gil) except -1:
        self.futures.discard(future)
        self.long_transfers -= releases_gil
        if not (self.futures or self.keeps_running or self.stopped or self.loop.is_closed()):
            self.schedule_step()  # in order to stop
        return 0


cdef bint keep_driving(Engine* engine, double began) noexcept nogil:
    """Make progress while bytes keep moving, up to a limit. Returns whether any moved."""
    if not drive(engine):
        return False
    cdef double time = now(), last_move = time
    while (is_empty(&engine.finished) and not engine.oversubscribed
           and time < min(last_move + SLICE_SECONDS, began + STREAK_SECONDS)):
        if drive(engine):
            last_move = now()
        time = now()
    return True


cpdef LoopProgress loop_progress(Worker worker, loop):
    """Return a loop's progress for a worker, started if need be. Call it on the loop's thread."""
    key = id(loop), id(worker)
    cdef LoopProgress progress = running.get(key)
    if progress is None:
        require_open(worker)
        progress = LoopProgress.__new__(LoopProgress)
        progress.start(worker, loop)
        running[key] = progress
    return progress


cpdef wake(future):
    """Complete a future, which may be done already, or belong to another thread's loop."""
    if future.done():
        return
    loop = future.get_loop()
    if loop is _get_running_loop():
        future.set_result(None)
    else:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(wake, future)


def cancel_again(task):
    """Cancel a task again without raising its count of cancellations."""
    if task.cancelling() and not task.done():  # else it was a timeout, whose block has ended
        task.cancel()
        task.uncancel()


# Callbacks, and awaiting a request

@cython.final
@cython.internal
cdef class FinishNotifier(Request):
    """Calls functions when a request has finished, by taking the place of its parent."""

    cdef list callbacks

    cdef int resume(self, Request step) except -1:
        try:
            step.whole = self.whole
            # Unless it is a receive that `cancel_for_now` has cancelled.
            if not (step.interrupted and step._takes_message and not step.blocking):
                step.finished()
        finally:
            for callback in self.callbacks:
                callback()
        return 0


cdef inline list callbacks_of(Request request):
    return (<FinishNotifier>request.whole).callbacks if (
        type(request.whole) is FinishNotifier) else []


cpdef bint when_finished(Request request, callback) except -1:
    """Have a function called, on any thread, when the request finishes. False if it has already."""
    cdef FinishNotifier notifier = FinishNotifier.__new__(FinishNotifier)
    notifier.callbacks = [callback]
    if type(request.whole) is FinishNotifier:
        callbacks_of(request).append(callback)
        return is_pending(request.operation)
    notifier.whole = request.whole
    return request.hold_for(notifier)


@cython.final
cdef class RequestWatch:
    """Wakes a future when a request has finished, and keeps a loop's progress going until then.

    ``close`` must follow.
    """

    cdef LoopProgress progress
    cdef Request request
    cdef object future

    def __init__(self, LoopProgress progress not None, Request request, future):
        self.progress, self.request, self.future = progress, request, future
        progress.watch(future, request.releases_gil)
        if not when_finished(request, self):
            self()

    def __call__(self):
        wake(self.future)

    def close(self):
        self.progress.forget(self.future, self.request.releases_gil)
        if self in callbacks_of(self.request):
            callbacks_of(self.request).remove(self)


async def result_of(Request request):
    """Implement ``await request``. If the task is cancelled, no message is lost.

    A receive that has matched cannot be put back. So its message is returned, and the cancellation
    is delivered again at the task's next ``await``.
    """
    try:
        await until_finished(request)
    except asyncio.CancelledError:
        if not request._takes_message or callbacks_of(request) or cancel_for_now(request):
            raise
        task = asyncio.current_task()
        while is_pending(request.operation):
            with suppress(asyncio.CancelledError):
                await until_finished(request)
        task.get_loop().call_soon(cancel_again, task)
    return request.wait()


cdef bint cancel_for_now(Request request) except -1:
    """Cancel a receive until it is waited for again, and return whether that has worked.

    Its message then goes to the next receive, which may be this same request.
    """
    request.blocking = False
    request.interrupted = request.try_cancel()
    collect(request.worker)
    return request.interrupted or request._awaits_finished_ranks() or request.cancel()


async def until_finished(Request request):
    """Wait in the event loop, checking for failures and deadlocks as ``wait_for`` does."""
    cdef Worker worker = request.worker
    cdef double began = now()
    cdef BlockedWait blocked_wait = None
    try:
        while is_pending(request.operation):
            require_open(worker)
            if worker.engine.departures:
                request.on_blocked()
            loop = asyncio.get_running_loop()
            future = loop.create_future()
            watch = RequestWatch(loop_progress(worker, loop), request, future)
            timer = loop.call_later(BLOCKED_SECONDS, watch)
            try:
                await future
            finally:
                timer.cancel()
                watch.close()
            if is_pending(request.operation) and now() - began >= BLOCKED_SECONDS / 2:
                # As if it had a timeout, since other tasks may yet act.
                blocked_wait = check_long_wait(request, blocked_wait, began, began)
                blocked_wait.is_suspended = False
                raise_if_failed(blocked_wait, now())
    except Exception as error:
        error.request = request
        raise
    finally:
        if blocked_wait is not None:
            worker.blocked_waits.remove(blocked_wait)
        before_returning(worker)
