"""The messages of ucomm's own API, which carry any payload: their arguments and their results.

A ``parse_`` function fills a ``MessageArgs``, and returns what must be kept while that is in use.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from ucomm._util.arguments cimport integer, natural, rank_argument
from ucomm.collectives.base.free_list cimport FreeList, new_free_list, take_from
from ucomm.collectives.calls.array_args cimport parse_payload, parse_target
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport (
    Buffer, Scope, array_of, buffer_of, device_libraries, is_plain, new_scope, overlap,
    require_intact, result_of, runs_overlap, same_memory)
from ucomm.core.buffers.serialize cimport (
    does_not_fit, fill, private_copy_if_overlapping, rows_of, stream_dependency_of, take_payload,
    take_to_fill)
from ucomm.core.datatype.view cimport (
    AS_OBJECT, OPAQUE, TAKES_PREFIX, BufferView, Descriptor, has_device_data)
from ucomm.core.p2p.matching cimport credit_used
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.system cimport mix
from ucomm.core.transport.engine cimport DOES_NOT_FIT, DONE, PENDING, lock, unlock
from ucomm.core.transport.protocol cimport ANY_VALUE, MAX_EXTRA_HEADER
from ucomm.core.worker.message_task cimport (
    RECEIVE, SEND, MessageArgs, MessageKind, MessageTask, drop_owner, release_task,
    run_without_request, waits_for_receive)
from ucomm.core.worker.request cimport (
    FINALIZING, NOT_FINALIZED, Request, before_returning, record_destination)
from ucomm.core.worker.worker cimport require_open
from ucomm.runtime.p2p.requests cimport (
    MessageRequest, RecvRequest, SendRecvRequest, SendRequest, Status, address_message,
    new_send_request, post_requests, probe, release_request_task, tag_of)

from ucomm.runtime.p2p import wildcard


cdef object ANY = wildcard.ANY
cdef object gpu_messages = None  # loaded with the first stream


# Arguments

cpdef int64_t key_tag(bytes key) noexcept:
    """Return the tag that a string key travels under. Keys that share one differ in their text."""
    cdef uint64_t hashed = 0
    cdef unsigned char byte
    for byte in key:
        hashed = mix(hashed, byte + 1)
    return -2 - <int64_t>(hashed >> 2)


cdef bytes encoded_key(tag, str call):
    cdef bytes key = tag.encode("utf-8", "surrogatepass")
    if len(key) > MAX_EXTRA_HEADER:
        raise ValueError(
            f"{call}: a key can have {MAX_EXTRA_HEADER} bytes, but this has {len(key)}")
    return key


cdef int64_t integer_tag(tag, MessageKind kind, str call) except? -2:
    if tag is ANY and kind != RECEIVE:
        raise TypeError(f"{call}: a message needs a tag; ANY is only for receiving")
    cdef int64_t number = ANY_VALUE if tag is ANY else integer(
        tag, call, "tag, unless it is a string,")
    if number < 0 and tag is not ANY:
        raise ValueError(f"{call}: tag is {number}, but tags cannot be negative")
    return number


cdef inline object parse_envelope(
        MessageArgs* args, MessageKind kind, Team team, int rank, tag, owner, str call):
    cdef int64_t number = natural(tag)
    cdef bytes key
    args.owner = NULL if owner is None else <PyObject*>owner
    if number >= 0 or not isinstance(tag, str):
        address_message(args, kind, team, rank, number if number >= 0 else integer_tag(
            tag, kind, call))
        return owner
    key = encoded_key(tag, call)
    address_message(args, kind, team, rank, key_tag(key))
    args.key = <PyObject*>key
    return owner, key


cdef inline int peer_rank(Team team, value, str call, str name) except -1:
    cdef int64_t rank = natural(value)
    return rank if 0 <= rank < team.remote_size else rank_argument(
        value, team.remote_size, call, name)


cdef inline object parse_send(MessageArgs* args, Team team, x, dest, tag, str call):
    cdef int rank = peer_rank(team, dest, call, "dest")
    return parse_envelope(args, SEND, team, rank, tag, parse_payload(&args.view, x), call)


cdef inline object parse_receive(MessageArgs* args, Team team, source, tag, out, status, str call):
    """Parse a receive. Its view is empty without ``out``, or if that is filled after arrival."""
    cdef int rank = -1 if source is ANY else peer_rank(team, source, call, "source")
    require_status(status, call)
    owner = None if out is None else parse_target(&args.view, out, "out")
    if owner is None:
        memset(&args.view, 0, sizeof(BufferView))
    else:
        args.view.takes = TAKES_PREFIX
    return parse_envelope(args, RECEIVE, team, rank, tag, owner, call)


cdef inline int require_status(status, str call) except -1:
    if status is not None and type(status) is not Status:
        raise TypeError(f"{call}: status must be a ucomm.Status, not {status!r}")
    return 0


cdef inline object copy_if_overwritten(MessageArgs* send, const MessageArgs* receive):
    """Have a send read a copy if the receive would overwrite its data. Returns that, or None."""
    if receive.owner == NULL or (
            is_plain(<object>send.owner) and is_plain(<object>receive.owner)
            and not runs_overlap(&send.view, &receive.view)):
        return None
    return copy_if_overlapping(send, receive)


cdef object copy_if_overlapping(MessageArgs* send, const MessageArgs* receive):
    cdef Buffer payload = buffer_of(&send.view, <object>send.owner)
    cdef Buffer target = buffer_of(&receive.view, <object>receive.owner)
    cdef Buffer copy = payload
    if payload.array is None:
        copy = private_copy_if_overlapping(payload, target)
    elif overlap(payload, target):
        if not same_memory(&payload.view, payload, target):
            raise ValueError("sendrecv: x and out overlap in memory without being the same")
        copy = payload.copy()
    if copy is payload:
        return None
    if copy.device_buffer is not None and target.device_buffer is not None:
        target.device_buffer.follow(copy.device_buffer)  # the copy is only queued
    send.view, send.owner = copy.view, <PyObject*>copy
    return copy


# Results

cdef inline int fill_status(Status status, const MessageTask* task) except -1:
    if status is not None:
        status.source, status.nbytes = task.transfer.rank, task.view.descriptor.nbytes
        status.tag = tag_of(task.transfer.entry.key.tag, task.transfer.extra_header,
                            task.transfer.extra_header_length)
    return 0


cdef inline object received_view_of(owner, const BufferView* whole, const Descriptor* message):
    """Return ``out``, or its prefix that the message has filled."""
    if message.nbytes == whole.descriptor.nbytes and message.nbytes:
        return result_of(owner)
    cdef Buffer target = buffer_of(whole, owner)
    if target.array.ndim == 1:
        return rows_of(target, message.nbytes // target.array.itemsize)
    return rows_of(target, message.shape[0])


@cython.final
cdef class PayloadRecvRequest(RecvRequest):
    """A receive whose result is the payload, or the ``out`` that it has filled."""

    cdef Buffer stream_dependency  # the device arrays of ``out``
    cdef object out
    cdef Status status
    cdef bint has_result  # which a stream was given before the data had arrived

    _takes_message = True

    cdef int finished(self) except -1:
        if self.status is None and not self.task.view.owns_data and is_plain(self.out) and (
                self.task.owner == <PyObject*>self.out):
            self.finalizes_early = False  # there is nothing left to write
        return RecvRequest.finished(self)

    cdef bint is_enqueued(self) except -1:
        """Whether a stream can wait for it: the result needs no further copy, nor a host read."""
        cdef const BufferView* view = &self.task.view
        if self.work is None or self.finalization != NOT_FINALIZED:
            return False
        if self.has_result:
            return True
        if view.descriptor.form == AS_OBJECT or view.owns_data:
            return view.descriptor.form != AS_OBJECT and self.out is None
        return (view.descriptor.nbytes == self.args.view.descriptor.nbytes
                or device_libraries().can_be_sliced(self.out))

    cdef object result_on(self, size_t stream):
        RecvRequest.result_on(self, stream)
        if self.finalization != NOT_FINALIZED:  # by another thread, meanwhile
            return self.outcome()
        if not self.has_result:
            self.finalization = FINALIZING
            try:
                self.result, self.has_result = self.finalize_as(DONE), True
            finally:
                self.finalization = NOT_FINALIZED
        return self.result

    cdef object finalize(self):
        if self.has_result and self.has_message(self.operation.outcome):
            return self.result
        return self.finalize_as(self.operation.outcome)

    cdef object finalize_as(self, int64_t outcome):
        cdef BufferView* view = &self.task.view
        owner = None if self.task.owner == NULL else <object>self.task.owner
        drop_owner(self.task)  # or a kept request would stop a bytearray or mmap from changing size
        if not self.has_message(outcome):
            return None
        fill_status(self.status, self.task)
        if outcome == DOES_NOT_FIT:
            raise self.mismatch(owner)
        if not view.owns_data:
            return received_view_of(owner, &self.args.view, &view.descriptor)
        if self.stream_dependency is not None:
            require_intact(&self.stream_dependency.view)
        try:
            value = take_payload(view, self.destination) if self.out is None else (
                take_to_fill(view, self.destination, self.out))
        except Exception as error:
            error.add_note(
                f"{self.source_text()}: the message arrived, but could not be rebuilt here")
            raise
        return value if self.out is None else fill(self.out, value, self.source_text(), False)

    cdef int resume(self, Request step) except -1:
        require_open(self.worker)
        self.operation.outcome = PENDING
        self.post()
        if not self.hold():
            self.finished()
        return before_returning(self.worker)

    cdef str source_text(self):
        return f"{self.call} from rank {self.task.transfer.rank}"

    cdef object mismatch(self, owner):
        cdef const Descriptor* expected = &self.args.view.descriptor
        error = does_not_fit(self.source_text(), &self.task.view.descriptor, expected)
        dtype = f", with dtype {array_of(owner).dtype}" * (expected.dtype == OPAQUE)
        error.args = (f"{error}{dtype}. The message is still there to be received.",)
        return error


cdef inline object end_receive(Team team, const MessageArgs* args, status):
    """Return the result of a receive that has succeeded without a request."""
    try:
        fill_status(<Status>status, args.posted)
        result = received_view_of(<object>args.owner, &args.view, &args.posted.view.descriptor)
    finally:
        release_task(args.posted)
    before_returning(team.worker)
    return result


# Requests

cdef FreeList free_receives = new_free_list(PayloadRecvRequest, release_request_task)


cdef RecvRequest new_receive(Team team, const MessageArgs* args, out, status, str call):
    cdef PayloadRecvRequest request = <PayloadRecvRequest>take_from(free_receives)
    request.bind(team, args, call)
    request.out, request.status = out, <Status>status
    request.finalizes_early = status is not None or out is not None
    if args.owner == NULL or args.view.mem_info != NULL:
        record_destination(request)
        request.stream_dependency = stream_dependency_of(
            out) if args.owner == NULL else <Buffer>args.owner
        request.task.transfer.stream_dependency = (
            NULL if request.stream_dependency is None else &request.stream_dependency.view)
    return request


cdef inline object start(
        Scope scope, SendRequest send, RecvRequest receive, double deadline, bint is_copy=False):
    """Post the requests. Returns the result, or with NO_WAIT the call's request."""
    cdef Request request = post_requests(send, receive) if scope is None else (
        start_on_stream(scope, send, receive, is_copy))
    return request if deadline == NO_WAIT else request.run(deadline)


# The calls

cdef object send_payload(Team team, x, dest, tag, stream, double deadline, str call):
    cdef MessageArgs args
    cdef Scope scope = open_scope(team, stream, deadline, call)
    _kept = parse_send(&args, team, x, dest, tag, call)
    if deadline != NO_WAIT and scope is None and run_without_request(&args, NULL):
        release_task(args.posted)
        before_returning(team.worker)
        return None
    return start(scope, new_send_request(team, &args, call), None, deadline)


cdef object receive_payload(Team team, source, tag, out, status, stream, double deadline, str call):
    cdef MessageArgs args
    cdef Scope scope = open_scope(team, stream, deadline, call)
    _kept = parse_receive(&args, team, source, tag, out, status, call)
    if may_do_without_request(scope, &args, out, deadline) and run_without_request(&args, NULL):
        return end_receive(team, &args, status)
    return start(scope, None, new_receive(team, &args, out, status, call), deadline)


cdef object sendrecv_payload(Team team, x, dest, source, tag, out, status, stream, double deadline):
    cdef MessageArgs send, receive
    cdef str call = "sendrecv"
    if source is None:
        require_status(status, call)
        if status is not None:
            (<Status>status).source = (<Status>status).tag = None
            (<Status>status).nbytes = 0
        if dest is not None:
            return send_payload(team, x, dest, tag, stream, deadline, call)
    elif dest is None:
        return receive_payload(team, source, tag, out, status, stream, deadline, call)
    cdef Scope scope = open_scope(team, stream, deadline, call)
    if source is None:
        scope = None  # which closes it
        return with_nobody(team) if deadline == NO_WAIT else with_nobody(team).run(deadline)
    _target = parse_receive(&receive, team, source, tag, out, status, call)
    _payload = parse_send(&send, team, x, dest, tag, call)
    copy = copy_if_overwritten(&send, &receive)
    if may_do_without_request(scope, &receive, out, deadline) and run_without_request(
            &send, &receive):
        release_task(send.posted)
        return end_receive(team, &receive, status)
    return start(scope, new_send_request(team, &send, call),
                 new_receive(team, &receive, out, status, call), deadline, copy is not None)


cdef inline bint may_do_without_request(
        Scope scope, const MessageArgs* receive, out, double deadline) noexcept:
    """Whether a receive can finish without a request.

    Any ``out`` but a plain array takes Python code to finalize, which can be interrupted.
    """
    return deadline != NO_WAIT and scope is None and receive.owner == <PyObject*>out


cdef Request with_nobody(Team team):
    """Return the request of a ``sendrecv`` that has neither peer."""
    cdef SendRecvRequest request = SendRecvRequest.__new__(SendRecvRequest)
    require_open(team.worker)
    request.worker, request.operation = team.worker, &request.joint
    return request


cdef Status probe_payload(Team team, source, tag, bint block, double deadline):
    cdef MessageArgs args
    cdef RecvRequest pattern = RecvRequest.__new__(RecvRequest)
    _key = parse_receive(&args, team, source, tag, None, None, "probe")
    pattern.bind(team, &args, "probe")
    return probe(pattern, block, deadline, 0)


# Calls with a CUDA stream

cdef inline Scope open_scope(Team team, stream, double deadline, str call):
    """Return the scope to parse a call with a CUDA stream in; None for a call without."""
    return None if stream is None else open_stream_scope(team, stream, deadline != NO_WAIT, call)


cdef Scope open_stream_scope(Team team, stream, bint blocking, str call):
    global gpu_messages
    cdef Scope scope = new_scope(stream, blocking)
    if gpu_messages is None:
        from ucomm.core.cuda import messages as gpu_messages
    gpu_messages.check_stream(scope.stream, team.outstanding, call, team.queue.rank)
    return scope


@cython.final
cdef class SnapshotSend(SendRequest):
    """The background send of a copied array. It uses credit, which bounds such copies."""

    cdef void change_credit(self, int sign) noexcept:
        lock(self.args.engine)
        self.args.peer.credit += sign * credit_used(self.args.view.descriptor.nbytes)
        unlock(self.args.engine)

    cdef int finished(self) except -1:
        self.change_credit(1)
        return 0


cdef inline bint takes_snapshot(const MessageArgs* send) noexcept:
    """Whether a send copies its array, so as to wait for neither its receive nor its stream."""
    return (has_device_data(&send.view) and send.view.descriptor.form != AS_OBJECT
            and not send.view.mem_info.mixed and not waits_for_receive(send)
            and send.peer.departure == PENDING)


cdef SnapshotSend new_snapshot_send(SendRequest send, bint is_copy):
    cdef SnapshotSend background = SnapshotSend.__new__(SnapshotSend)
    cdef MessageArgs args = send.args
    cdef Buffer copy = <Buffer>args.owner if is_copy else (<Buffer>args.owner).copy()
    args.view, args.owner = copy.view, <PyObject*>copy
    background.bind(send.living_team(), &args, send.call)
    background.task.transfer.stays_on_device = args.peer.shares_memory
    return background


cdef object start_on_stream(Scope scope, SendRequest send, RecvRequest receive, bint is_copy):
    """Post a send, a receive or both. ``is_copy`` says that nobody else has the send's data."""
    cdef SnapshotSend background = None
    cdef MessageRequest step
    if send is not None and takes_snapshot(&send.args):
        background = new_snapshot_send(send, is_copy)
    scope.close()
    scope.record_events()
    for step in (send, background, receive):
        if step is not None:
            step.stream, step.stream_object = scope.stream, scope.stream_object
            step.task.transfer.ordered = True
    if background is not None:
        snapshot = gpu_messages.SendSnapshot(
            send, <Buffer>background.task.owner, send.living_team().stream_work(), scope.blocking)
        background.change_credit(-1)
        background.post()
        if not background.hold():
            background.finished()
        send.task.is_posted = True  # it now stands for the making of the copy
        if scope.blocking:
            send.operation.outcome = DONE
        else:
            snapshot.finish_with(send)
    return post_requests(send, receive)
