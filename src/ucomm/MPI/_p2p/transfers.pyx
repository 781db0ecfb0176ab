"""MPI's side of the send and receive requests: revocation, truncation, type checks and statuses."""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport int64_t

from ucomm.collectives.base.free_list cimport FreeList, new_free_list, take_from
from ucomm.core.buffers.buffer cimport dtype_text, parse_buffer, require_intact
from ucomm.core.datatype.view cimport TAKES_ANYTHING, BufferView, Descriptor, release_view
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.transport.engine cimport (
    ABANDONED, CANCELLED, DONE, PEER_LEFT, PENDING, complete, is_pending, lock, unlock_after_change)
from ucomm.core.worker.message_task cimport MessageArgs, drop_owner, waits_for_receive
from ucomm.core.worker.request cimport Request, record_destination
from ucomm.MPI._base.comm_state cimport ANY_SOURCE, ANY_TAG, PROC_NULL, CommState
from ucomm.MPI._datatype.msgbuffer cimport copy_packed, packed_copy, types_clash
from ucomm.MPI._p2p.pickling cimport unpickled
from ucomm.MPI._p2p.status cimport Status
from ucomm.runtime.p2p.requests cimport (
    RecvRequest, SendRecvRequest, SendRequest, new_send_request, post_requests,
    release_request_task)

from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure
from ucomm.runtime.ulfm import is_revoked


@cython.final
cdef class UserRequest(Request):
    """A request that Python code finishes. ``hooks`` has a generalized request's callbacks."""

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


cdef UserRequest with_nobody(CommState state):
    cdef UserRequest request = new_user_request(state)
    request.source = PROC_NULL
    request.state.outcome = DONE
    return request


cdef object copy_to_host(BufferView* view):
    """Make the view describe a packed copy of its items in host memory, and return its owner."""
    cdef Descriptor descriptor = view.descriptor
    owner = parse_buffer(view, packed_copy(view), None)
    view.descriptor = descriptor
    view.descriptor.flags = 0
    return owner


cdef int refuse_tag(int tag, str call) except -1:
    raise failure(constants.ERR_TAG, f"{call}: the tag is {tag}, but tags cannot be negative")


cdef object revoked_error(str call):
    return failure(constants.ERR_REVOKED, f"{call}: the communicator has been revoked")


@cython.final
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


cdef Request start_send(CommState state, const MessageArgs* args, SendMode mode, str call):
    """Post a send. A buffered one goes on in the background, so its request has finished."""
    cdef Request request = post_requests(new_send(state, args, call), None)
    if mode == BUFFERED and request.operation.outcome in (PENDING, PEER_LEFT):
        request.release_to_caller()
        return with_nobody(state)
    return request


@cython.final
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


cdef int check_revocation(Request request) except -1:
    """Check a pending send or receive for a revocation, for a program that only polls."""
    cdef CommState state
    if type(request) is SendRecvRequest:
        request = (<SendRecvRequest>request).receive
    if type(request) is MpiRecvRequest:
        state = (<MpiRecvRequest>request).state
    elif type(request) is RevocableSendRequest:
        state = (<RevocableSendRequest>request).weak_state()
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


cdef void fill_status(Status status, Request request) noexcept:
    """Describe a request that has finished, or None, in a status."""
    cdef MpiRecvRequest receive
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
    else:
        # A send has no source. Where it is half of a Sendrecv, the other half's is PROC_NULL.
        set_status(
            status, PROC_NULL if isinstance(request, SendRequest) else ANY_SOURCE, ANY_TAG, 0)
        status.cancelled = request is not None and request.operation.outcome == CANCELLED
