"""Requests, and waiting for them from Python."""

from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t

from ucomm.core.buffer cimport claim_room, device_error
from ucomm.core.engine cimport (
    CANCELLED, DEVICE_FAILED, NO_MEMORY, PEER_DEVICE_FAILED, PEER_LEFT, PENDING, UNREACHABLE,
    Engine, Operation, Transfer, is_pending, lock, unlock, unlock_after_change)
from ucomm.core.links cimport detach, is_empty
from ucomm.core.part cimport Descriptor, Part
from ucomm.core.progress cimport CHANGED, COLLECT, Wait, drive, spin_briefly, wait
from ucomm.core.streams cimport next_without_room, provide_room, refuse_unwanted_streams
from ucomm.core.system cimport load_acquire, now
from ucomm.core.worker cimport Worker, require_open

import types
from time import sleep

from ucomm.core import arrays, errors

cdef enum:
    UNSETTLED
    SETTLING
    SETTLED

# A signal that another thread took, or that came just before the sleep, does not end the sleep.
cdef double SIGNAL_SECONDS = 0.1
cdef double STALL_SECONDS = 1
cdef double OTHER_WORKERS_SECONDS = 1e-3


cdef double deadline_after(timeout) except -1:
    cdef double seconds
    try:
        seconds = timeout
    except TypeError:
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}") from None
    if not seconds >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}")
    return now() + seconds


def collect(Worker worker):
    """Let go of the held requests that have finished."""
    cdef Engine* engine = worker.engine
    cdef Operation* operation
    cdef Request request
    while not is_empty(&engine.finished):
        lock(engine)
        operation = NULL if is_empty(&engine.finished) else <Operation*>engine.finished.next
        if operation != NULL:
            detach(&operation.link)
        unlock(engine)
        if operation == &engine.errand:
            provide_rooms(engine)
        elif operation != NULL:
            request = <Request>operation.holder
            operation.holder = NULL
            Py_DECREF(request)
            request.finished()


cdef object destination_on(int ordinal):
    return ordinal, arrays.device_libraries().current_streams(ordinal)


cdef int provide_rooms(Engine* engine) except -1:
    """Have their libraries allocate the device arrays that are about to arrive."""
    cdef Descriptor wanted
    cdef Transfer* receive
    cdef Part room
    cdef bint claimed
    while True:
        lock(engine)
        receive = next_without_room(engine, &wanted)
        unlock(engine)
        if receive == NULL:
            return 0
        claimed = False
        try:
            claimed = claim_room(&room, &wanted, (<Request>receive.request).destination)
        finally:
            lock(engine)
            provide_room(engine, receive, &room if claimed else NULL)
            unlock_after_change(engine)


def finish_streams(Worker worker):
    """At exit. CUDA may be gone by the time that the exit handler runs."""
    cdef Engine* engine = worker.engine
    cdef int64_t seen
    while not engine.leaving:
        lock(engine)
        refuse_unwanted_streams(engine)
        seen = engine.events
        unlock_after_change(engine)
        if not engine.streams:
            return
        wait_for_change(worker, &engine.events, seen, NEVER, None)


cdef int tend_outstanding(Worker worker) except -1:
    if worker.engine.inherited:
        return 0
    collect(worker)
    if worker.engine.outstanding and worker.engine.helper_parked:
        worker.wake_helper(collect)
    return 0


cdef bint wait_for_change(
        Worker worker, const int64_t* watched, int64_t seen, double deadline,
        Request request) except -1:
    """False if the deadline comes first. The request, if any, is told when the wait stalls."""
    cdef Wait state = Wait(watched, seen, 0, 0, False)
    cdef double time = now()
    cdef double stall = time + STALL_SECONDS
    cdef int reason
    while True:
        state.until = min(deadline, time + SIGNAL_SECONDS)
        with nogil:
            reason = wait(worker.engine, &state)
        if reason == COLLECT:
            collect(worker)
        if reason == CHANGED or load_acquire(watched) != seen:
            return True
        PyErr_CheckSignals()
        require_open(worker)
        time = now()
        if time >= deadline:
            return False
        if time >= stall and request is not None:
            stall = time + STALL_SECONDS
            request.stalled()


cdef object failure(str call, int64_t outcome, int rank):
    """The exception for an operation that a peer's absence or a lack of memory has ended."""
    if outcome == NO_MEMORY:
        return MemoryError(f"{call}: there is not enough memory for a message of rank {rank}")
    if outcome == DEVICE_FAILED:
        return device_error(call)
    if outcome == PEER_DEVICE_FAILED:
        return errors.TransportError(f"{call}: a CUDA call has failed on rank {rank}")
    if outcome == CANCELLED:
        return errors.ClosedError(f"{call} was cancelled, because this rank has left its job")
    if outcome == PEER_LEFT:
        what = "has finished and left the job; check that the ranks make matching calls"
    elif outcome == UNREACHABLE:
        what = "cannot be reached: it has ended, or UCX has no transport to it (see UCX_TLS)"
    else:
        what = "has failed, or the connection to it is lost; its own output may say why"
    return errors.RankFailedError(f"{call}: rank {rank} {what}", [rank])


cdef class Request:
    """An operation under way. It holds its buffers, and completes even if it is dropped."""

    def __init__(self):
        raise TypeError("requests come from calls such as comm.isend and comm.iallreduce")

    @classmethod
    def __class_getitem__(cls, result_type):
        return types.GenericAlias(cls, result_type)

    def __repr__(self):
        if self.worker is None:
            return object.__repr__(self)
        state = "pending" if is_pending(self.operation) else "finished"
        return f"<ucomm.Request {self.describe()}, {state}>"

    def __reduce__(self):
        raise TypeError("a request cannot be pickled or copied")

    def wait(self, timeout=None):
        """Wait for the operation and return its result. This can be repeated."""
        cdef double deadline = deadline_of(timeout)
        try:
            self.await_outcome(deadline)
        except BaseException as error:
            error.request = self
            raise
        finally:
            before_returning(self.worker)
        self.interrupted = False
        return self.outcome()

    def test(self):
        """Whether the operation has finished, so that ``wait`` would return at once."""
        if is_pending(self.operation):
            require_open(self.worker)
            self.worker.engine.waits += 1
            with nogil:
                drive(self.worker.engine)
            before_returning(self.worker)
            if is_pending(self.operation):
                return False
        self.interrupted = False
        self.finished()
        return True

    def cancel(self):
        """Cancel a receive that nothing has matched yet, and return whether that succeeded."""
        if is_pending(self.operation):
            require_open(self.worker)
            self.withdraw()
            before_returning(self.worker)
        return load_acquire(&self.operation.outcome) == CANCELLED

    cdef object settle(self):
        """Return the result of the finished operation, or raise its error. Called once."""
        raise NotImplementedError

    cdef str describe(self):
        raise NotImplementedError

    cdef bint withdraw(self) except -1:
        return False

    cdef int given_up(self) except -1:
        return 0

    cdef int stalled(self) except -1:
        return 0

    cdef int resume(self, Request step) except -1:
        return 0

    cdef int finished(self) except -1:
        cdef Request whole = self.whole
        if whole is not None:
            self.whole = None
            return whole.resume(self)
        if self.settles_early and self.settlement == UNSETTLED:
            try:
                self.outcome()
            except Exception:
                pass  # kept for whoever waits
        return 0

    cdef bint hold(self) noexcept:
        """Keep the request alive until it has finished. False if it has already."""
        cdef Engine* engine = self.worker.engine
        lock(engine)
        cdef bint pending = is_pending(self.operation)
        if pending and self.operation.holder == NULL:
            Py_INCREF(self)
            self.operation.holder = <void*>self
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
        """The end of every nonblocking call."""
        if not (is_pending(self.operation) and self.hold()):
            self.finished()
        before_returning(self.worker)
        return self

    cdef object run(self, double deadline):
        """The end of every blocking call."""
        if is_pending(self.operation) and (self.lengthy or not spin_briefly(
                self.worker.engine, &self.operation.outcome, PENDING)):
            return self.run_fully(deadline)
        before_returning(self.worker)
        return self.settle()

    cdef object run_fully(self, double deadline):
        self.finish(deadline)
        return self.settle()

    cdef int finish(self, double deadline) except -1:
        """Wait, in a blocking call. An exception gets the request, unless that is withdrawn."""
        try:
            self.await_outcome(deadline)
            PyErr_CheckSignals()  # or the interpreter would raise as the result is returned
        except BaseException as error:
            error.request = None
            if not (self.worker.engine.inherited or self.withdraw()):
                self.hold()
                self.interrupted = True
                self.given_up()
                error.request = self
            raise
        finally:
            before_returning(self.worker)
        return 0

    cdef int await_outcome(self, double deadline) except -1:
        if is_pending(self.operation):
            require_open(self.worker)
            if not wait_for_change(self.worker, &self.operation.outcome, PENDING, deadline, self):
                raise errors.TimeoutError(f"timed out in {self.describe()}")
        return 0

    cdef object outcome(self):
        while self.settlement == SETTLING:
            sleep(1e-4)  # another thread is unpickling the result
        if self.settlement == UNSETTLED:
            self.settlement = SETTLING
            try:
                self.result = self.settle()
            except BaseException as error:
                self.error = error
            self.settlement = SETTLED
        if self.error is not None:
            raise self.error
        return self.result


cdef list checked(requests, str call):
    if isinstance(requests, Request):
        raise TypeError(f"{call} takes a list of requests; for one, call its wait()")
    cdef list listed = list(requests)
    for index, request in enumerate(listed):
        if not isinstance(request, Request):
            raise TypeError(f"{call}: item {index} is {request!r}, not a ucomm.Request")
    return listed


def wait_all(requests, timeout=None):
    """Wait for all the requests, and return their results in order.

    If some fail, the rest are still waited for, and then the first one's error is raised.
    """
    cdef double deadline = deadline_of(timeout)
    cdef list listed = checked(requests, "wait_all")
    cdef Request request
    for request in listed:
        if is_pending(request.operation):
            try:
                request.await_outcome(deadline)
            except BaseException as error:
                error.request = request
                raise
            finally:
                before_returning(request.worker)
    return [request.wait() for request in listed]


def wait_any(requests, timeout=None):
    """Wait until one of the requests has finished, and return ``(index, result)``.

    A finished request stays finished, so take it out of the list before the next call.
    """
    cdef double deadline = deadline_of(timeout)
    cdef list listed = checked(requests, "wait_any")
    cdef Request request
    if not listed:
        raise ValueError("wait_any needs at least one request")
    cdef Worker worker = (<Request>listed[0]).worker
    cdef int64_t seen
    cdef double until
    cdef double stall = now() + STALL_SECONDS
    cdef bint late = False
    try:
        while True:
            seen = load_acquire(&worker.engine.events)
            until = min(deadline, stall)
            for index, request in enumerate(listed):
                if not is_pending(request.operation):
                    return index, request.wait()
                if request.worker is not worker:  # whose progress thread drives it
                    until = min(until, now() + OTHER_WORKERS_SECONDS)
            if late:
                waiting = "; ".join([request.describe() for request in listed[:8]])
                raise errors.TimeoutError(f"timed out in wait_any, with these pending: {waiting}")
            PyErr_CheckSignals()
            require_open(worker)
            wait_for_change(worker, &worker.engine.events, seen, until, None)
            late = now() >= deadline
            if now() >= stall:
                stall = now() + STALL_SECONDS
                for request in listed:
                    request.stalled()
    finally:
        before_returning(worker)
