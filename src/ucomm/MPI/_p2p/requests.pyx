"""MPI.Request and MPI.Prequest, and MPI's side of the sends and receives behind them."""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport int64_t

from ucomm.collectives.base.free_list cimport FreeList, new_free_list, take_from
from ucomm.core.buffers.buffer cimport dtype_text, require_intact
from ucomm.core.datatype.view cimport TAKES_ANYTHING, BufferView, Descriptor, release_view
from ucomm.core.p2p.progress cimport spin_briefly
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.interrupts cimport is_interrupt, raise_postponed
from ucomm.core.sys.system cimport sched_yield
from ucomm.core.transport.engine cimport (
    ABANDONED, CANCELLED, DONE, PEER_LEFT, PENDING, Completion, complete, is_pending, lock,
    unlock_after_change)
from ucomm.core.worker.message_task cimport MessageArgs, drop_owner, waits_for_receive
from ucomm.core.worker.request cimport (
    NEVER, NOT_FINALIZED, before_returning, is_open, record_destination)
from ucomm.core.worker.request cimport Request as Native
from ucomm.MPI._base.comm_state cimport ANY_SOURCE, ANY_TAG, PROC_NULL, CommState
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport copy_packed, types_clash
from ucomm.MPI._p2p.pickling cimport unpickled
from ucomm.MPI._p2p.status cimport Status
from ucomm.runtime.p2p.requests cimport (
    RecvRequest, SendRecvRequest, SendRequest, new_send_request, post_requests,
    release_request_task)

from operator import index as as_index

from ucomm.core.worker.wait_any import await_any
from ucomm.errors import Error
from ucomm.MPI._base import constants, errors
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._base.errors import failure, revoked_error
from ucomm.runtime.ulfm import is_revoked


# The engine's requests, with MPI's revocation, truncation, type checks and statuses

@cython.final
cdef class UserRequest(Native):
    """A request that Python code finishes. ``hooks`` has a generalized request's callbacks."""

    cdef Completion state
    cdef int source  # for the status
    cdef readonly object hooks
    cdef object value

    def fulfil(self, value=None):
        self.value = value
        lock(self.worker.engine)
        complete(self.worker.engine, &self.state, DONE)
        unlock_after_change(self.worker.engine)

    @property
    def is_fulfilled(self):
        return not is_pending(&self.state)

    cdef object finalize(self):
        return self.value

    cdef str describe(self):
        return "a generalized request"


cpdef UserRequest new_user_request(CommState state, hooks=None):
    cdef UserRequest request = UserRequest.__new__(UserRequest)
    request.worker = state.team.worker
    request.operation = &request.state
    request.source = ANY_SOURCE
    request.hooks = hooks
    return request


cdef Native with_nobody(CommState state):
    cdef UserRequest request = new_user_request(state)
    request.source = PROC_NULL
    request.state.outcome = DONE
    return request


cdef int refuse_tag(int tag, str call) except -1:
    raise failure(constants.ERR_TAG, f"{call}: the tag is {tag}, but tags cannot be negative")


@cython.final
@cython.internal
cdef class RevocableSendRequest(SendRequest):
    """A send that waits for its receive, and so must hear of a revocation."""

    cdef object weak_state
    cdef object internal_team  # on which a revocation arrives, even after ``Free``

    cdef object revocation(self):
        cdef CommState state = self.weak_state()
        if state.is_revoked() if state is not None else is_revoked(self.internal_team):
            return revoked_error(self.call)
        return None


cdef SendRequest new_send(CommState state, const MessageArgs* args, str call):
    if args.posted != NULL or not (waits_for_receive(args) or args.view.mem_info != NULL):
        return new_send_request(state.team, args, call)
    cdef RevocableSendRequest request = RevocableSendRequest.__new__(RevocableSendRequest)
    request.weak_state, request.internal_team = PyWeakref_NewRef(state, None), state.internal
    request.bind(state.team, args, call)
    return request


cdef Native start_send(CommState state, const MessageArgs* args, SendMode mode, str call):
    """Post a send. A buffered one goes on in the background, so its request has finished."""
    cdef Native request = post_requests(new_send(state, args, call), None)
    if mode == BUFFERED and request.operation.outcome in (PENDING, PEER_LEFT):
        request.release_to_caller()
        return with_nobody(state)
    return request


@cython.final
@cython.internal
cdef class MpiRecvRequest(RecvRequest):
    """A receive into an MPI buffer, or of a pickled object."""

    cdef CommState state  # None once it has finished
    cdef int source  # from then on: the sender's rank in its group

    cdef int release_team(self) except -1:
        self.source = self.state.group_ranks[self.task.transfer.rank]
        self.state, self.excused = None, NULL
        return RecvRequest.release_team(self)

    cdef object revocation(self):
        return revoked_error(self.call) if self.state is not None and (
            self.state.is_revoked()) else None

    cdef object error_for(self, int64_t outcome, int rank):
        if outcome == ABANDONED:
            return revoked_error(self.call)
        return RecvRequest.error_for(self, outcome, rank)

    cdef object finalize(self):
        cdef bint has_message = self.has_message(self.operation.outcome)
        if self.args.view.takes == TAKES_ANYTHING:
            return unpickled(&self.task.view, self.destination) if has_message else None
        try:
            if has_message:
                self.check_message()
        finally:
            drop_owner(self.task)

    cdef int check_message(self) except -1:
        """Raise if the message has another type, or is too long. A long one fills the buffer."""
        cdef BufferView* message = &self.task.view
        cdef Descriptor* expected = &self.args.view.descriptor
        if message.owns_data:
            error = truncation(self.call, self.source, expected.nbytes, &message.descriptor)
            message.descriptor.nbytes = expected.nbytes
            copy_packed(&self.args.view, message)
            release_view(message)
            raise error
        require_intact(message)
        if types_clash(expected.dtype, &message.descriptor):
            raise clash(self.call, self.source, expected.dtype, &message.descriptor)
        return 0


cdef FreeList free_receives = new_free_list(MpiRecvRequest, release_request_task)


cdef RecvRequest new_receive(CommState state, const MessageArgs* args, str call):
    cdef MpiRecvRequest request = <MpiRecvRequest>take_from(free_receives)
    request.state, request.excused = state, state.excused
    request.bind(state.team, args, call)
    if args.owner == NULL or args.view.mem_info != NULL:
        record_destination(request)
        request.task.transfer.stream_dependency = NULL if args.owner == NULL else &request.args.view
    return request


cdef class PartitionedRequest(Native):
    """What statuses and polls need of a partitioned message; see ``partitioned.pyx``."""


cdef int check_revocation(Native request) except -1:
    """Check a pending send or receive for a revocation, for a program that only polls."""
    cdef CommState state
    if type(request) is SendRecvRequest:
        request = (<SendRecvRequest>request).receive
    if type(request) is MpiRecvRequest:
        state = (<MpiRecvRequest>request).state
    elif type(request) is RevocableSendRequest:
        state = (<RevocableSendRequest>request).weak_state()
    elif isinstance(request, PartitionedRequest):
        state = (<PartitionedRequest>request).state
    else:
        return 0
    if state is None or state.team.queue.revocation.outcome != PENDING:
        request.on_blocked()
    return 0


cdef object truncation(str call, int source, int64_t capacity, const Descriptor* arrived):
    return failure(
        constants.ERR_TRUNCATE,
        f"{call}: rank {source} sent {arrived.nbytes} bytes, but their buffer has room for "
        f"{capacity}; pass a larger buffer or count")


cdef object clash(str call, int source, int expected, const Descriptor* arrived):
    return failure(
        constants.ERR_TYPE,
        f"{call}: rank {source} sent {dtype_text(arrived.dtype)}, but the buffer's datatype is "
        f"{dtype_text(expected)}. Use the same type on both sides, or MPI.BYTE to take the bytes "
        "as they are; UCOMM_MPI_TYPE_CHECK=0 turns this check off.")


cdef void fill_status(Status status, Native request) noexcept:
    """Describe a request that has finished, or None, in a status."""
    cdef MpiRecvRequest receive
    cdef PartitionedRequest partitioned
    if type(request) is SendRecvRequest:
        request = (<SendRecvRequest>request).receive
    if type(request) is MpiRecvRequest and request.operation.outcome == DONE:
        receive = <MpiRecvRequest>request
        if receive.state is not None:
            receive.release_team()
        set_status(status, receive.source, receive.task.transfer.entry.key.tag,
                   receive.task.view.descriptor.nbytes)
    elif type(request) is UserRequest:
        set_status(status, (<UserRequest>request).source, ANY_TAG, 0)
    elif isinstance(request, PartitionedRequest):
        partitioned = <PartitionedRequest>request
        set_status(status, partitioned.source, partitioned.tag, partitioned.count)
    else:
        # A send has no source. Where it is half of a Sendrecv, the other half's is PROC_NULL.
        set_status(
            status, PROC_NULL if isinstance(request, SendRequest) else ANY_SOURCE, ANY_TAG, 0)
        status.cancelled = request is not None and request.operation.outcome == CANCELLED


# The handles on them, and their waits and tests

cdef object UNDEFINED = constants.UNDEFINED
cdef bint has_numbered = False  # any request; until then there is no number to give up


cdef class PersistentOp:
    """The state of a persistent request, which makes the engine's request at each ``Start``."""

    cdef Native begin(self):
        raise NotImplementedError

    cdef int mark_ready(self, str call, int low, int high) except -1:
        return self.refuse(call, "a partitioned send")

    cdef int mark_listed(self, list partitions) except -1:
        return self.refuse("Pready_list", "a partitioned send")

    cdef bint has_arrived(self, int partition) except -1:
        return self.refuse("Parrived", "a partitioned receive")

    cdef int refuse(self, str call, str wanted) except -1:
        raise failure(constants.ERR_REQUEST, f"{call}: the request is not {wanted}")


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


cdef object conclude(Request request, Status status, bint deallocates):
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
            results.append(conclude(<Request>requests[index], status, deallocates))
            code = 0
        except errors.Exception as error:
            failures.append(error)
            code = error.Get_error_code()
        if status is not None:
            status.error = code
    if failures and statuses is not None:
        raise failure(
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
        return UNDEFINED, True, conclude(Request(), status, False)
    if not done:
        return UNDEFINED, False, None
    return done[0], True, conclude(<Request>items[done[0]], status, deallocates)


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
        return poll(self) and (conclude(self, status, True), True)[1]

    def test(self, Status status=None):
        """Return whether the operation has finished, and the object received."""
        return (True, conclude(self, status, True)) if poll(self) else (False, None)

    def Get_status(self, Status status=None):
        """Like ``Test``, but the request stays as it is."""
        return poll(self) and (conclude(self, status, False), True)[1]

    get_status = Get_status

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

    get_status_any = Get_status_any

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

    get_status_all = Get_status_all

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

    get_status_some = Get_status_some

    def Cancel(self):
        """Cancel a receive that nothing has matched yet. The request must still be waited for."""
        self._live("Cancel")
        cdef Native native = active(self)
        if callbacks_of(native) is not None:
            callbacks_of(native).cancel(not is_pending(native.operation))
        elif native is not None:
            native.cancel()

    cancel = Cancel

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

    def Pready(self, int partition):
        """Say that a partition of a started send holds its data, so that it can leave."""
        mark(self, "Pready", partition, partition)

    def Pready_range(self, int partition_low, int partition_high):
        """Do ``Pready`` for these two partitions and all between."""
        mark(self, "Pready_range", partition_low, partition_high)

    def Pready_list(self, partitions):
        """Do ``Pready`` for each of the partitions; after an error, for none."""
        try:
            op_of(self, "Pready_list").mark_listed([as_index(each) for each in partitions])
        except Error as error:
            raise report(self.comm, error)

    def Parrived(self, int partition):
        """Return whether a partition of a receive holds its data. True if it is not active."""
        if self._state is None or has_arrived(self, partition):
            return True
        poll(self)
        return has_arrived(self, partition)


cdef inline PersistentOp op_of(Request request, str call):
    return <PersistentOp>(request._live(call) if request._state is None else request._state)


cdef inline int mark(Request request, str call, int low, int high) except -1:
    try:
        return op_of(request, call).mark_ready(call, low, high)
    except Error as error:
        raise report(request.comm, error)


cdef bint has_arrived(Request request, int partition) except -1:
    try:
        return op_of(request, "Parrived").has_arrived(partition)
    except Error as error:
        raise report(request.comm, error)


cdef int start(Request request) except -1:
    try:
        if not isinstance(request._state, PersistentOp):
            raise failure(constants.ERR_REQUEST, "Start: the request is not persistent")
        if active(request) is not None:
            raise failure(
                constants.ERR_REQUEST, "Start: the request is still active; wait for it first")
        (<PersistentOp>request._state).active = (
            <PersistentOp>request._state).begin().release_to_caller()
    except Error as error:
        raise report(request.comm, error)
    return 0


REQUEST_NULL = Request._constant("REQUEST_NULL", None)
