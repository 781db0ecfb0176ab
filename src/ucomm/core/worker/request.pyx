"""The base class of all requests, and the loop in which Python waits for one.

A request wraps an operation of the engine. Once that has finished, ``finalize`` makes its result
or raises its error. The engine holds a pending request that nobody waits for, until ``collect``.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_release_lock, PyThread_type_lock)
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t

from ucomm.core.buffers.buffer cimport claim_recv_buffer, cuda_backend, device_error, handle_of
from ucomm.core.datatype.view cimport BufferView, Descriptor
from ucomm.core.p2p.device_pipeline cimport next_without_buffer, provide_buffer
from ucomm.core.p2p.pipeline_state cimport DelegateStarter
from ucomm.core.p2p.progress cimport COLLECT, Wait, drive, wait
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.interrupts cimport (
    despite_interrupt, is_interrupt, postponed, raise_at_next_bytecode, raise_postponed)
from ucomm.core.sys.list cimport detach, insert_before, is_empty
from ucomm.core.sys.system cimport load_acquire, now
from ucomm.core.transport.engine cimport (
    CANCELLED, DEVICE_FAILED, NO_MEMORY, PEER_DEVICE_FAILED, PEER_LEFT, PENDING, PROTOCOL_ERROR,
    UNREACHABLE, Completion, Engine, Transfer, is_pending, lock, unlock, unlock_after_change)
from ucomm.core.worker.worker cimport Worker, require_open

import types
from _thread import get_ident
from importlib import import_module
from time import sleep

from ucomm import errors
from ucomm._util.timeouts import check_timeout

cdef extern from "Python.h":
    ctypedef struct PyFrameObject:
        pass
    PyFrameObject* PyEval_GetFrame()
    object frame_code "(PyObject*)PyFrame_GetCode"(PyFrameObject* frame)
    int PyFrame_GetLasti(PyFrameObject* frame)
    int PyThread_acquire_lock_timed(
        PyThread_type_lock lock, long long microseconds, bint until_signal) nogil

cdef enum:
    ENOUGH_WAITERS = 2  # in the wait loop, which every event wakes; further long waits stay out

# A signal that another thread took, or that came just before the sleep, does not end the sleep.
cdef double SIGNAL_SECONDS = 0.1
cdef double POLL_GAP_SECONDS = 50e-6  # a longer gap ends a run of polls
cdef double POLL_RUN_SECONDS = 250e-6  # a longer run is as good as a wait
BLOCKED_SECONDS = 0.5

cdef double polls_began = 0, last_poll_ended = 0  # of large requests

cdef int64_t blocked_wait_count = 0
cdef object asyncio_progress = None  # asyncio is slow to import, so left to the first await


cdef double deadline_after(timeout) except -1:
    cdef double seconds
    try:
        seconds = timeout
    except TypeError:
        seconds = -1
    return now() + (seconds if seconds >= 0 else <double>check_timeout(timeout))  # which raises


def collect(Worker worker):
    """Call ``finished`` on the held requests that have finished, and let go of them."""
    cdef Engine* engine = worker.engine
    cdef Completion* operation
    cdef Request request
    while not is_empty(&engine.finished):
        lock(engine)
        operation = NULL if is_empty(&engine.finished) else <Completion*>engine.finished.next
        if operation != NULL:
            detach(&operation.link)
        unlock(engine)
        if operation == &engine.gil_work:
            provide_buffers(engine)
        elif operation == &(<DelegateStarter*>engine.handoffs).operation:
            cuda_backend().start_delegates(worker)
        elif operation != NULL:
            request = <Request>operation.holder
            operation.holder = NULL
            Py_DECREF(request)
            request.finished()
    raise_at_next_bytecode()


cdef int provide_buffers(Engine* engine) except -1:
    """Allocate the device arrays for the messages that are about to arrive."""
    cdef Descriptor wanted
    cdef Transfer* receive
    cdef BufferView buffer
    cdef bint is_allocated
    while True:
        lock(engine)
        receive = next_without_buffer(engine, &wanted)
        unlock(engine)
        if receive == NULL:
            return 0
        is_allocated = False
        try:
            is_allocated = claim_recv_buffer(&buffer, &wanted, None if receive.request == NULL
                                             else ((<Request>receive.request).destination))
        finally:
            lock(engine)
            provide_buffer(engine, receive, &buffer if is_allocated else NULL)
            unlock_after_change(engine)


cdef void poll(Request request) noexcept:
    """Make one round of progress for ``test``.

    A wait keeps the progress thread off, and a poll counts as one. But a large transfer takes many
    rounds, so its polls count only while they follow each other without a break.
    """
    global polls_began, last_poll_ended
    cdef Engine* engine = request.worker.engine
    cdef double time = now() if request.releases_gil else 0
    if time - last_poll_ended > POLL_GAP_SECONDS:
        polls_began = time
    engine.waits += not request.releases_gil or time - polls_began > POLL_RUN_SECONDS
    with nogil:
        drive(engine)
    if request.releases_gil:
        last_poll_ended = now()


cdef int drive_outstanding(Worker worker) except -1:
    """Collect finished requests, and wake the progress thread if work is left."""
    if worker.engine.inherited:
        return 0
    collect(worker)
    if worker.engine.outstanding and worker.engine.progress_thread_parked:
        worker.wake_progress_thread(collect)
        raise_at_next_bytecode()
    return 0


@cython.final
cdef class BlockedWait:
    """A wait that has lasted long enough for the deadlock detector to look at it.

    ``is_suspended`` says that the thread runs other code meanwhile, such as a signal handler. The
    wait raises ``deadlock`` once ``released`` is set.
    """

    def set_deadlock(self, deadlock):
        """Give the wait a deadlock error to raise.

        A blocking receive is cancelled now, before a rank that was released sooner can send.
        """
        self.deadlock = deadlock
        if self.request.blocking:
            self.request.try_cancel()


cdef BlockedWait new_blocked_wait(Request request, double began, double deadline):
    global blocked_wait_count
    cdef BlockedWait blocked_wait = BlockedWait.__new__(BlockedWait)
    blocked_wait_count += 1
    blocked_wait.serial = blocked_wait_count
    blocked_wait.request = request
    blocked_wait.thread = get_ident()
    blocked_wait.began = began
    blocked_wait.timed = deadline != NEVER
    blocked_wait.is_suspended = True
    return blocked_wait


cdef int raise_if_failed(BlockedWait blocked_wait, double time) except -1:
    cdef Engine* engine = blocked_wait.request.worker.engine
    if blocked_wait.released:
        raise blocked_wait.deadlock
    if engine.store_lost and time - blocked_wait.began >= engine.failure_seconds:
        raise errors.TransportError(
            f"{blocked_wait.request.describe()}: no answer in {engine.failure_seconds:g} s, and "
            "the connection to the job's store is lost. The store has ended, or the network has "
            "split; UCOMM_FAILURE_TIMEOUT sets how long to wait then.")
    return 0


cdef BlockedWait check_long_wait(Request request, BlockedWait blocked_wait, double began,
                                 double deadline):
    """Have the request look for failed peers, and show the wait to the deadlock detector."""
    request.on_blocked()
    if blocked_wait is None:
        blocked_wait = new_blocked_wait(request, began, deadline)
        request.worker.blocked_waits.append(blocked_wait)
        if request.worker.on_blocked_wait is not None:
            request.worker.on_blocked_wait()
    return blocked_wait


@cython.final
@cython.internal
cdef class Waker(Request):
    """Wakes a thread that sleeps outside the wait loop, as the parent of its request.

    It has an ``operation`` if the engine holds the request only for this.
    """

    cdef PyThread_type_lock asleep

    def __cinit__(self):
        self.asleep = PyThread_allocate_lock()
        if self.asleep == NULL:
            raise MemoryError()
        PyThread_acquire_lock(self.asleep, NOWAIT_LOCK)

    def __dealloc__(self):
        if self.asleep != NULL:
            PyThread_free_lock(self.asleep)

    cdef int resume(self, Request step) except -1:
        PyThread_release_lock(self.asleep)
        return step.finished() if self.operation == NULL else 0


cdef inline bint may_leave_wait_loop(Request request) noexcept:
    cdef Engine* engine = request.worker.engine
    return (request.operation != NULL and request.whole is None
            and load_acquire(&engine.waiters) >= ENOUGH_WAITERS
            and not (engine.progress_thread_stopping or engine.finalizing))


cdef int sleep_until_finished(Request request, Waker waker, double seconds) except -1:
    """Sleep until a request finishes, a signal comes or the time is up, and make no progress.

    Another thread must be in the wait loop. Meanwhile the engine holds the request, so that thread
    collects it, or else wakes the progress thread as its call ends.
    """
    cdef Engine* engine = request.worker.engine
    cdef Completion* operation = request.operation
    waker.operation = operation if operation.holder == NULL else NULL
    if not request.hold_for(waker):
        return 0
    with nogil:
        PyThread_acquire_lock_timed(waker.asleep, <long long>(max(seconds, 0) * 1e6) + 1, True)
    lock(engine)
    if is_pending(operation) and request.whole is waker:
        request.whole = None
        if waker.operation != NULL:
            detach(&operation.link)
            operation.holder = NULL
            engine.outstanding -= 1
            Py_DECREF(request)
    unlock(engine)
    return 0


cdef int wait_for(Request request, double deadline, double longest_nap=1) except -1:
    """Wait until a request has finished or its condition is met, or raise TimeoutError.

    Every wait from Python goes through this, which handles signals, failures and deadlocks.
    """
    cdef Worker worker = request.worker
    cdef Completion* operation = request.operation
    cdef Wait state = Wait(&worker.engine.events, PENDING, 0, 0, False)
    if operation != NULL:
        state.watched = &operation.outcome
    cdef double began = now()
    cdef double time = began
    cdef double next_check = began + BLOCKED_SECONDS
    cdef BlockedWait blocked_wait = None
    cdef Waker waker
    cdef bint late = False
    cdef int reason
    try:
        while True:
            raise_postponed()
            if operation == NULL:
                state.seen = load_acquire(state.watched)
                if request.is_met():
                    break
            if late:
                if worker.engine.departures:
                    request.on_blocked()  # or short timeouts would hide a failure for ever
                    if request.is_met() if operation == NULL else not is_pending(operation):
                        break
                raise errors.TimeoutError(f"timed out in {request.describe()}")
            state.until = min(deadline, time + min(longest_nap, SIGNAL_SECONDS))
            waker = Waker.__new__(Waker) if (
                time - began >= SIGNAL_SECONDS and may_leave_wait_loop(request)) else None
            if blocked_wait is not None:
                blocked_wait.is_suspended = False
            # Asked again, since a garbage collection may have let other threads run.
            if waker is not None and may_leave_wait_loop(request):
                sleep_until_finished(request, waker, state.until - time)
                reason = COLLECT
            else:
                with nogil:
                    reason = wait(worker.engine, &state)
            if blocked_wait is not None:
                blocked_wait.is_suspended = True
            if reason == COLLECT:
                collect(worker)
                raise_postponed()
            if operation != NULL and not is_pending(operation):
                break
            PyErr_CheckSignals()
            require_open(worker)
            time = now()
            late = time >= deadline
            if time >= next_check:
                next_check = time + BLOCKED_SECONDS
                blocked_wait = check_long_wait(request, blocked_wait, began, deadline)
            if blocked_wait is not None:
                raise_if_failed(blocked_wait, time)
    finally:
        if blocked_wait is not None:
            worker.blocked_waits.remove(blocked_wait)
    if blocked_wait is not None and blocked_wait.deadlock is not None:
        while not blocked_wait.released:
            sleep(0.01)
        raise blocked_wait.deadlock
    return 0


cdef object failure(str call, int64_t outcome, int rank):
    """Return the exception for an operation that has ended with this outcome."""
    if outcome == NO_MEMORY:
        return MemoryError(
            f"{call}: there is not enough memory for a message of rank {rank}, or one of the two "
            "lacks the address space or descriptors to connect")
    if outcome == DEVICE_FAILED:
        return device_error(call)
    if outcome == PEER_DEVICE_FAILED:
        return errors.TransportError(f"{call}: a CUDA call has failed on rank {rank}")
    if outcome == CANCELLED:
        return errors.ClosedError(f"{call} was cancelled, because this rank has left its job")
    if outcome == PEER_LEFT:
        what = "has finished and left the job; check that the ranks make matching calls"
    elif outcome == PROTOCOL_ERROR:
        what = "has sent a garbled message; check that all ranks run the same version of ucomm"
    elif outcome == UNREACHABLE:
        what = "cannot be reached: it has ended, or UCX has no transport to it (see UCX_TLS)"
    else:
        what = "has failed, or the connection to it is lost; its own output may say why"
    return errors.RankFailedError(f"{call}: rank {rank} {what}", [rank])


cdef inline int record_waited_for(Request request) except -1:
    if request.interrupted:
        request.interrupted = False
        request.given_up()
    return 0


cdef inline int end_call(Request request) except -1:
    """Do the work that ends every call. An interrupt carries the request, to save its result."""
    if postponed is None and not needs_driving(request.worker.engine):
        return 0
    return end_busy_call(request)


cdef int end_busy_call(Request request) except -1:
    try:
        before_returning(request.worker)
        raise_postponed()
    except BaseException as error:
        error.request = request
        raise
    return 0


cdef inline object finalize_now(Request request):
    """Call ``finalize``. After an interrupt it can be called again, unless the message is lost."""
    try:
        return request.finalize()
    except BaseException as error:
        if is_interrupt(error):
            if request._takes_message and not hasattr(error, "request"):  # so it was not put back
                request.error = errors.ClosedError(
                    f"{request.describe()} was interrupted while it made its result")
            request.finalization = NOT_FINALIZED if request.error is None else FINALIZED
            error.request = request
        raise


cdef class Request:
    """An operation under way. It holds its buffers, and completes even if it is dropped.

    ``await request`` gives what ``wait`` does, and lets the event loop run meanwhile.
    """

    _takes_message = False  # such a request is posted again by ``resume``

    def __init__(self):
        raise TypeError("requests come from calls such as comm.isend and comm.iallreduce")

    @classmethod
    def __class_getitem__(cls, result_type):
        return types.GenericAlias(cls, result_type)

    def __repr__(self):
        if self.operation == NULL:
            return object.__repr__(self)
        state = "pending" if is_open(self) else "finished"
        return f"<ucomm.Request {self.describe()}, {state}>"

    def __reduce__(self):
        raise TypeError("a request cannot be pickled or copied")

    def __await__(self):
        global asyncio_progress
        if asyncio_progress is None:
            asyncio_progress = import_module("ucomm.core.worker.asyncio_progress")
        repost_if_cancelled(self)
        return asyncio_progress.result_of(self).__await__()

    def wait(self, timeout=None, *, stream=None):
        """Wait for the operation and return its result. This can be repeated.

        With a CUDA ``stream``, only that waits for the GPU, and the result is ready for it alone.
        """
        cdef double deadline = deadline_of(timeout)
        cdef size_t handle = 0 if stream is None else handle_of(stream)
        repost_if_cancelled(self)
        try:
            if handle and self.order_on(handle, deadline):
                record_waited_for(self)
                return self.result
            if is_pending(self.operation) and (self.worker.engine.leaving or not spin_for(self)):
                self.await_outcome(deadline)
        except BaseException as error:
            error.request = self
            before_returning(self.worker)
            raise
        end_call(self)
        record_waited_for(self)
        return self.outcome()

    def test(self):
        """Whether the operation has finished, so that ``wait`` would return at once.

        One that needs a rank which has ended normally stays pending, and can be cancelled.
        """
        repost_if_cancelled(self)
        if is_open(self):
            require_open(self.worker)
            poll(self)
            if self.worker.engine.departures and not self._awaits_finished_ranks():
                self.on_blocked()  # or a program that only polls would never hear of a failure
            end_call(self)
            if is_open(self):
                return False
        record_waited_for(self)
        self.finished()
        end_call(self)
        return True

    def cancel(self):
        """Cancel a receive that nothing has matched yet, and return whether that succeeded.

        A send that waits for a rank which has ended normally can be cancelled too.
        """
        repost_if_cancelled(self)
        if is_pending(self.operation):
            require_open(self.worker)
            self.try_cancel()
            before_returning(self.worker)
        if not is_pending(self.operation) and is_open(self):
            self.cancel_unanswered()
        return load_acquire(&self.operation.outcome) == CANCELLED

    cpdef bint _awaits_finished_ranks(self) except -1:
        """Whether only ranks that have ended normally could answer, and no wait has said so."""
        return False

    cdef int cancel_unanswered(self) except -1:
        """Cancel an operation that the engine has ended because its peer has finished."""
        self.operation.outcome = CANCELLED
        return self.finished()

    def _finalize_early(self):
        try:
            self.outcome()
        except BaseException as error:
            if is_interrupt(error):  # any other is kept for whoever waits
                raise

    cdef object finalize(self):
        """Return the result of the finished operation, or raise its error.

        It is called once, and again after an interrupt.
        """
        raise NotImplementedError

    cdef str describe(self):
        raise NotImplementedError

    cdef list wait_for_edges(self):
        """Return the wait-for edges, of which any could end the wait. None if it is under way.

        ``bootstrap/monitor/wait_graph.py`` has the kinds of edge.
        """
        return None

    cdef bint is_met(self) except -1:
        """Whether the wait is over, for a request that is a mere condition."""
        raise NotImplementedError

    cdef bint try_cancel(self) except -1:
        """Cancel the operation if that is still possible, and return whether it was."""
        return False

    cdef int given_up(self) except -1:
        """Called when ``interrupted`` has changed."""
        return 0

    cdef int on_blocked(self) except -1:
        """Look for failed peers, and end the operation if need be. Long waits and polls call it."""
        return 0

    cdef int resume(self, Request step) except -1:
        """Continue after a step has finished, or with None after the request was cancelled."""
        return 0

    cdef bint order_on(self, size_t stream, double deadline) except -1:
        """Wait until the work is enqueued, have the stream wait for it, and set ``result``.

        False if the host must wait for the whole operation instead.
        """
        return False

    cdef int finished(self) except -1:
        """Resume the request that this is a step of, or else fill the caller's ``out``."""
        cdef Request whole = self.whole
        if whole is not None:
            self.whole = None
            return whole.resume(self)
        if self.finalizes_early and self.finalization == NOT_FINALIZED and not is_open(self):
            despite_interrupt(self._finalize_early)  # `out` is to be filled even if nobody waits
        return 0

    cdef bint hold(self) noexcept:
        """Keep the request alive until it has finished. False if it has already."""
        cdef Engine* engine = self.worker.engine
        lock(engine)
        cdef bint pending = is_pending(self.operation)
        if pending and self.operation.holder == NULL:
            Py_INCREF(self)
            self.operation.holder = <void*>self
            insert_before(&engine.held, &self.operation.link)
            engine.outstanding += 1
        unlock(engine)
        return pending

    cdef bint hold_for(self, Request whole) noexcept:
        """Have ``whole`` resumed when this has finished. False if it has already."""
        if not (is_pending(self.operation) and self.hold()):
            return False
        self.whole = whole  # in time, since collecting takes the GIL
        return True

    cdef Request release_to_caller(self):
        """End a nonblocking call: record its source line, and have the engine hold the request."""
        cdef PyFrameObject* frame = PyEval_GetFrame()
        if frame != NULL:
            self.origin = frame_code(frame)
            self.origin_offset = PyFrame_GetLasti(frame)
        if not (is_pending(self.operation) and self.hold()):
            self.finished()
        end_call(self)
        return self

    cdef object run(self, double deadline):
        """End a blocking call: spin, wait if need be, and return the result."""
        if not spin_for(self):
            return self.run_fully(deadline)
        end_call(self)
        return finalize_now(self)

    cdef object run_fully(self, double deadline):
        self.finish(deadline)
        return finalize_now(self)

    cdef int finish(self, double deadline) except -1:
        """Wait, in a blocking call. An exception gets the request, unless that is cancelled."""
        self.blocking = True
        try:
            self.await_outcome(deadline)
            PyErr_CheckSignals()  # or the interpreter would raise as the result is returned
        except BaseException as error:
            error.request = None
            if not (self.worker.engine.inherited or self.try_cancel()
                    or self.operation.outcome == CANCELLED):
                self.hold()
                self.interrupted = True
                self.given_up()
                error.request = self
            before_returning(self.worker)
            raise
        return end_call(self)

    cdef int await_outcome(self, double deadline) except -1:
        if is_pending(self.operation):
            require_open(self.worker)
            wait_for(self, deadline)
        return 0

    cdef object outcome(self):
        """Return the result of a finished operation, or raise its error, as often as asked."""
        while self.finalization == FINALIZING:
            sleep(1e-4)  # another thread is unpickling the result
        if self.finalization == NOT_FINALIZED:
            self.finalization = FINALIZING
            try:
                self.result = finalize_now(self)
            except BaseException as error:
                if is_interrupt(error):
                    raise
                self.error = error
                if self.origin is not None:
                    error.add_note(f"The call was started at {self.started_at()}")
            self.finalization = FINALIZED
        if self.error is not None:
            raise self.error
        return self.result

    cdef str started_at(self):
        """Return the source line of a nonblocking call; empty for any other."""
        for start, end, line in () if self.origin is None else self.origin.co_lines():
            if start <= self.origin_offset < end:
                return f"{self.origin.co_filename}:{line}"
        return ""
