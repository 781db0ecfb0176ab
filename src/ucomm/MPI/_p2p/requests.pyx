"""MPI.Request and MPI.Prequest: handles on the engine's requests, and their waits and tests."""

from ucomm.core.p2p.progress cimport spin_briefly
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.interrupts cimport is_interrupt, raise_postponed
from ucomm.core.sys.system cimport sched_yield
from ucomm.core.transport.engine cimport PENDING, is_pending
from ucomm.core.worker.request cimport (
    NEVER, NOT_FINALIZED, Request as Native, before_returning, is_open)
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._p2p.status cimport Status
from ucomm.MPI._p2p.transfers cimport UserRequest, check_revocation, fill_status

from ucomm.core.worker.wait_any import await_any
from ucomm.errors import Error
from ucomm.MPI._base import constants, errors
from ucomm.MPI._base.errhandlers import report

cdef object UNDEFINED = constants.UNDEFINED
cdef bint has_numbered = False  # any request; until then there is no number to give up


cdef class PersistentOp:
    """The state of a persistent request, which makes the engine's request at each ``Start``."""

    cdef Native begin(self):
        raise NotImplementedError


cdef Request pending(Native native, Handle comm):
    """End a nonblocking call, and return the handle on its request."""
    cdef Request request = Request.__new__(Request)
    request._state = native.release_to_caller()
    request.comm = comm
    return request


cdef Request persistent(PersistentOp persistent_op, Handle comm):
    cdef Request request = Prequest.__new__(Prequest)
    request._state = persistent_op
    request.comm = comm
    return request


cdef inline Native active(Request request):
    """Return the engine's request; None for a null handle, or an inactive persistent one."""
    if not isinstance(request._state, Native) and request._state is not None:
        return (<PersistentOp>request._state).active
    return <Native>request._state


cdef inline object callbacks_of(Native native):
    return (<UserRequest>native).hooks if type(native) is UserRequest else None


cdef void let_others_run(Native request) noexcept:
    """Yield an oversubscribed core after a failed poll, since the awaited rank may need it."""
    if request.worker.engine.oversubscribed:
        with nogil:
            sched_yield()


cdef inline int await_request(Request request, Native native) except -1:
    if native is None or not is_pending(native.operation):
        return 0
    try:
        if native.releases_gil or not spin_briefly(native.worker.engine, &native.operation.outcome,
                                                   PENDING):
            native.await_outcome(NEVER)
    except Error as error:
        raise report(request.comm, error)
    finally:
        before_returning(native.worker)
    return 0


cdef bint has_finished(Request request) except -1:
    cdef Native native = active(request)
    if native is None or not is_open(native):
        return True
    try:
        check_revocation(native)
        return native.test()
    except Error as error:
        raise report(request.comm, error)


cdef object wait_and_complete(Request request, Status status):
    cdef Native native = active(request)
    await_request(request, native)
    return complete_active(request, native, status, True)


cdef object complete(Request request, Status status, bint deallocates):
    """Return a finished request's result. If it ``deallocates``, it becomes null or inactive."""
    return complete_active(request, active(request), status, deallocates)


cdef inline object complete_active(Request request, Native native, Status status, bint deallocates):
    hooks = callbacks_of(native)
    raise_postponed()
    try:
        result = None if native is None else native.outcome()
        if request.then is not None:
            then, request.then = request.then, None
            result = then(result)
        return result
    except BaseException as error:
        if is_interrupt(error) and native is not None and native.finalization == NOT_FINALIZED:
            deallocates, hooks = False, None  # the next wait gets the result
        if isinstance(error, Error):
            raise report(request.comm, error)
        raise
    finally:
        if status is not None:
            fill_status(status, native)
            if native is None:
                status.error = 0
        if deallocates and native is not None:
            native.interrupted = False
            if native is request._state:
                deallocate(request)
            else:
                (<PersistentOp>request._state).active = None
        if hooks is not None:
            hooks.finish(Status() if status is None else status, deallocates)


cdef inline int deallocate(Request request) except -1:
    if has_numbered:
        request._clear()
    request._state = request.comm = None
    return 0


cdef list listed(requests):
    cdef list items = list(requests)
    for item in items:
        if not isinstance(item, Request):
            raise TypeError(f"expected MPI.Request objects, but got {item!r}")
    return items


cdef int finalize_all(list requests) except -1:
    """Finalize all the finished requests first, so that an interrupt loses no result."""
    cdef Native native
    for request in requests:
        native = active(<Request>request)
        if native is not None and native.finalization == NOT_FINALIZED:
            try:
                native.outcome()
            except BaseException as error:
                if is_interrupt(error):  # any other is raised again when it is completed
                    raise
    return raise_postponed()


cdef list complete_all(list requests, statuses, bint deallocates):
    """Return all the results. An error is raised last, and the statuses say which failed."""
    cdef Status status = None
    cdef list results = []
    cdef list failures = []
    cdef Py_ssize_t index
    finalize_all(requests)
    if isinstance(statuses, list):
        statuses.extend([Status() for _ in range(len(requests) - len(statuses))])
    for index in range(len(requests)):
        if statuses is not None:
            status = statuses[index] if index < len(statuses) else None
        try:
            results.append(complete(<Request>requests[index], status, deallocates))
            code = 0
        except errors.Exception as error:
            failures.append(error)
            code = error.Get_error_code()
        if status is not None:
            status.error = code
    if failures and statuses is not None:
        raise errors.failure(
            constants.ERR_IN_STATUS,
            f"{len(failures)} of the requests failed; the first: {failures[0]}") from failures[0]
    if failures:
        raise failures[0]
    return results


cdef list await_all(requests, statuses):
    cdef list items = listed(requests)
    for request in items:
        await_request(<Request>request, active(<Request>request))
    return complete_all(items, statuses, True)


cdef list poll_all(requests, statuses, bint deallocates):
    cdef list items = listed(requests)
    for request in items:
        if not has_finished(<Request>request):
            let_others_run(active(<Request>request))
            return None
    return complete_all(items, statuses, deallocates)


cdef list first_finished(list requests, Py_ssize_t start, Py_ssize_t most):
    """Return the indices of up to ``most`` active requests that have finished, from ``start``."""
    cdef list done = []
    cdef Native native
    cdef Py_ssize_t index
    for index in range(start, len(requests)):
        native = active(<Request>requests[index])
        if native is not None and not is_open(native):
            done.append(index)
            if len(done) == most:
                break
    return done


cdef list finished_among(list requests, bint blocks, Py_ssize_t most):
    """Return the indices of up to ``most`` requests that have finished; None if none is active."""
    cdef Native native
    cdef Py_ssize_t start
    for start in range(len(requests)):
        native = active(<Request>requests[start])
        if native is not None:
            break
    else:
        return None
    cdef Request first = <Request>requests[start]
    has_finished(first)  # which drives the engine
    if native.worker.engine.departures:
        for request in requests:
            has_finished(<Request>request)
    cdef list done = first_finished(requests, start, most)
    if done:
        return done
    if not blocks:
        let_others_run(native)
        return done
    cdef list natives = [
        active(<Request>request) for request in requests if active(<Request>request) is not None]
    try:
        await_any(natives or [native], NEVER)  # another thread may have completed them all
    except Error as error:
        raise report(first.comm, error)
    # If all their peers have finished, the first one raises that.
    return first_finished(requests, start, most) or [start]


cdef tuple take_any(requests, Status status, bint blocks, bint deallocates):
    """Implement ``Waitany`` and its variants. Returns ``(index, flag, result)``."""
    cdef list items = listed(requests)
    cdef list done = finished_among(items, blocks, 1)
    if done is None:
        return UNDEFINED, True, complete(Request(), status, False)
    if not done:
        return UNDEFINED, False, None
    return done[0], True, complete(<Request>items[done[0]], status, deallocates)


cdef tuple take_some(requests, statuses, bint blocks, bint deallocates):
    """Implement ``Waitsome`` and its variants. Returns ``(indices, results)``."""
    cdef list items = listed(requests)
    cdef list done = finished_among(items, blocks, len(items))
    if done is None:
        return None, None
    return done, complete_all([items[index] for index in done], statuses, deallocates)


cdef bint poll(Request request) except -1:
    if has_finished(request):
        return True
    let_others_run(active(request))
    return False


cdef class Request(Handle):
    """An operation under way. The lower-case methods also return the objects received."""

    @classmethod
    def _over(cls, Native native not None, Handle comm=None, then=None):
        """Return a handle on a ucomm.Request. ``then`` turns its result into this one's."""
        cdef Request request = cls._of(native)
        request.comm, request.then = comm, then
        return request

    def toint(self):
        """Return the number that stands for the request in this process."""
        global has_numbered
        has_numbered = True
        return Handle.toint(self)

    def Wait(self, Status status=None):
        """Wait until the operation has finished."""
        wait_and_complete(self, status)
        return True

    def wait(self, Status status=None):
        """Wait until the operation has finished, and return the object received."""
        return wait_and_complete(self, status)

    def Test(self, Status status=None):
        """Return whether the operation has finished; if so, this acts as ``Wait``."""
        return poll(self) and (complete(self, status, True), True)[1]

    def test(self, Status status=None):
        """Return whether the operation has finished, and the object received."""
        return (True, complete(self, status, True)) if poll(self) else (False, None)

    def Get_status(self, Status status=None):
        """Like ``Test``, but the request stays as it is."""
        return poll(self) and (complete(self, status, False), True)[1]

    def get_status(self, Status status=None):
        """The same as ``Get_status``."""
        return Request.Get_status(self, status)

    @classmethod
    def Waitany(cls, requests, Status status=None):
        """Wait for one of the requests, and return its index; UNDEFINED if none is active."""
        return take_any(requests, status, True, True)[0]

    @classmethod
    def waitany(cls, requests, Status status=None):
        """Like ``Waitany``; return the index and the object."""
        return take_any(requests, status, True, True)[::2]

    @classmethod
    def Testany(cls, requests, Status status=None):
        """Return the index of a request that has finished, and whether there is one."""
        return take_any(requests, status, False, True)[:2]

    @classmethod
    def testany(cls, requests, Status status=None):
        """Like ``Testany``; also return the object."""
        return take_any(requests, status, False, True)

    @classmethod
    def Get_status_any(cls, requests, Status status=None):
        """Like ``Testany``, but the requests stay as they are."""
        return take_any(requests, status, False, False)[:2]

    @classmethod
    def get_status_any(cls, requests, Status status=None):
        """The same as ``Get_status_any``."""
        return take_any(requests, status, False, False)[:2]

    @classmethod
    def Waitall(cls, requests, statuses=None):
        """Wait for all the requests. A list of statuses is extended as needed."""
        await_all(requests, statuses)
        return True

    @classmethod
    def waitall(cls, requests, statuses=None):
        """Like ``Waitall``; return the objects."""
        return await_all(requests, statuses)

    @classmethod
    def Testall(cls, requests, statuses=None):
        """Return whether all the requests have finished; if so, this acts as ``Waitall``."""
        return poll_all(requests, statuses, True) is not None

    @classmethod
    def testall(cls, requests, statuses=None):
        """Like ``Testall``; also return the objects, or None."""
        results = poll_all(requests, statuses, True)
        return results is not None, results

    @classmethod
    def Get_status_all(cls, requests, statuses=None):
        """Like ``Testall``, but the requests stay as they are."""
        return poll_all(requests, statuses, False) is not None

    @classmethod
    def get_status_all(cls, requests, statuses=None):
        """The same as ``Get_status_all``."""
        return poll_all(requests, statuses, False) is not None

    @classmethod
    def Waitsome(cls, requests, statuses=None):
        """Wait for at least one request, and return the indices; None if none is active."""
        return take_some(requests, statuses, True, True)[0]

    @classmethod
    def waitsome(cls, requests, statuses=None):
        """Like ``Waitsome``; return the indices and the objects."""
        return take_some(requests, statuses, True, True)

    @classmethod
    def Testsome(cls, requests, statuses=None):
        """Like ``Waitsome``, without waiting."""
        return take_some(requests, statuses, False, True)[0]

    @classmethod
    def testsome(cls, requests, statuses=None):
        """Like ``waitsome``, without waiting."""
        return take_some(requests, statuses, False, True)

    @classmethod
    def Get_status_some(cls, requests, statuses=None):
        """Like ``Testsome``, but the requests stay as they are."""
        return take_some(requests, statuses, False, False)[0]

    @classmethod
    def get_status_some(cls, requests, statuses=None):
        """The same as ``Get_status_some``."""
        return take_some(requests, statuses, False, False)[0]

    def Cancel(self):
        """Cancel a receive that nothing has matched yet. The request must still be waited for."""
        self._live("Cancel")
        cdef Native native = active(self)
        if callbacks_of(native) is not None:
            callbacks_of(native).cancel(not is_pending(native.operation))
        elif native is not None:
            native.cancel()

    def cancel(self):
        """The same as ``Cancel``."""
        Request.Cancel(self)

    def Free(self):
        """Let go of the request. An operation that is under way still completes."""
        self._live("Free")
        hooks = callbacks_of(active(self))
        deallocate(self)
        if hooks is not None:
            hooks.release()


cdef class Prequest(Request):
    """A persistent request, which can be started any number of times."""

    def __cinit__(self, request=None):
        if self._state is not None and not isinstance(self._state, PersistentOp):
            raise TypeError("expected a persistent request")

    def Start(self):
        """Start the operation, with what its buffers hold now."""
        start(self)

    @classmethod
    def Startall(cls, requests):
        """Start the requests, in order."""
        for request in listed(requests):
            start(<Request>request)

    def Pready(self, partition):
        """Not implemented: there is no partitioned communication."""
        raise errors.not_implemented("Pready", "partitioned communication")

    def Pready_range(self, partition_low, partition_high):
        """Not implemented: there is no partitioned communication."""
        raise errors.not_implemented("Pready_range", "partitioned communication")

    def Pready_list(self, partitions):
        """Not implemented: there is no partitioned communication."""
        raise errors.not_implemented("Pready_list", "partitioned communication")

    def Parrived(self, partition):
        """Not implemented: there is no partitioned communication."""
        raise errors.not_implemented("Parrived", "partitioned communication")


cdef int start(Request request) except -1:
    try:
        if not isinstance(request._state, PersistentOp):
            raise errors.failure(constants.ERR_REQUEST, "Start: the request is not persistent")
        if active(request) is not None:
            raise errors.failure(
                constants.ERR_REQUEST, "Start: the request is still active; wait for it first")
        (<PersistentOp>request._state).active = (
            <PersistentOp>request._state).begin().release_to_caller()
    except Error as error:
        raise report(request.comm, error)
    return 0


REQUEST_NULL = Request._constant("REQUEST_NULL", None)
