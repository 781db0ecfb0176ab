"""The engine's requests for MPI's messages."""

cimport cython
from cpython.ref cimport PyObject
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport int64_t, uint64_t

from ucomm.core.buffers.buffer cimport Buffer, as_buffer, dtype_text, require_intact
from ucomm.core.datatype.view cimport Descriptor, Part, release_part
from ucomm.core.p2p.matching cimport is_eager, start_receive, start_send, withdraw_receive
from ucomm.core.sys.interrupts cimport is_interrupt
from ucomm.core.transport.engine cimport (
    ABANDONED, CANCELLED, DONE, PEER_LEFT, PENDING, complete, is_pending, lock, unlock_after_change)
from ucomm.core.transport.protocol cimport EAGER_LIMIT
from ucomm.core.worker.request cimport LENGTHY_BYTES, Request, note_destination
from ucomm.MPI._base.comm_state cimport ANY_SOURCE, ANY_TAG, PROC_NULL, CommState, team_rank
from ucomm.MPI._datatype.msgbuffer cimport Span, copy_packed, packed_copy
from ucomm.MPI._datatype.msgspec cimport parse_blocks
from ucomm.MPI._datatype.plain cimport describe_flat, types_clash
from ucomm.MPI._p2p.pickling cimport unpickled
from ucomm.MPI._p2p.status cimport Status
from ucomm.runtime.p2p.requests cimport Posting, Send, Swap, finished_send, join, prepare_send

from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure
from ucomm.runtime.p2p import wildcard

cdef object ANY = wildcard.ANY


@cython.final
cdef class Promise(Request):
    """A request that Python code finishes. ``hooks`` has a generalized request's callbacks."""

    def fulfil(self, value=None):
        self.value = value
        lock(self.worker.engine)
        complete(self.worker.engine, &self.state, DONE)
        unlock_after_change(self.worker.engine)

    @property
    def is_fulfilled(self):
        return not is_pending(&self.state)

    cdef object settle(self):
        return self.value

    cdef str describe(self):
        return "a generalized request"


cpdef Promise promise(CommState state, hooks=None):
    cdef Promise request = Promise.__new__(Promise)
    request.worker = state.team.worker
    request.operation = &request.state
    request.source = ANY_SOURCE
    request.hooks = hooks
    return request


cdef Promise with_nobody(CommState state):
    cdef Promise request = promise(state)
    request.source = PROC_NULL
    request.state.outcome = DONE
    return request


cdef inline Buffer flat_items(spec, bint writable):
    cdef Buffer items = Buffer.__new__(Buffer)
    cdef PyObject* array = describe_flat(&items.part, spec, writable)
    if array == NULL:
        return None
    items.source = <object>array
    return items


cdef Buffer outgoing_items(spec, int dest):
    cdef Buffer items = None if dest == PROC_NULL else flat_items(spec, False)
    if dest == PROC_NULL or items is not None:
        return items
    cdef Span span = parse_blocks(spec, False, 1)
    return span.items(0, span.count)


cdef Buffer incoming_items(spec, int source):
    cdef Buffer items = None if source == PROC_NULL else flat_items(spec, True)
    if source == PROC_NULL or items is not None:
        return items
    cdef Span span = parse_blocks(spec, True, 1)
    span.clip()
    return span.items(0, span.count)


cdef Buffer host_copy(Buffer items):
    if items is None:
        return None
    cdef Buffer copy = as_buffer(packed_copy(&items.part))
    copy.part.descriptor = items.part.descriptor
    copy.part.descriptor.flags = 0
    return copy


cdef int refuse_tag(int tag, str call) except -1:
    raise failure(constants.ERR_TAG, f"{call}: the tag is {tag}, but tags cannot be negative")


cdef object revocation(str call):
    return failure(constants.ERR_REVOKED, f"{call}: the communicator has been revoked")


# Sending

@cython.final
cdef class Sending(Send):
    cdef int let_go(self) except -1:
        if self.state is not None and is_pending(self.operation):
            self.weak_state = PyWeakref_NewRef(self.state, None)
        self.state = None
        return Send.let_go(self)

    cdef object settle(self):
        self.twin = None
        if self.operation.outcome != CANCELLED or self.worker.engine.parting:
            return Send.settle(self)
        self.payload = None  # its receiver had finished, so `Cancel` succeeded

    cdef int stalled(self) except -1:
        cdef CommState state = self.state if self.weak_state is None else self.weak_state()
        if state is not None:
            if state.is_revoked():
                raise revocation(self.call)
        elif self.twin is not None and self.twin.probe(ANY, "revoke", block=False) is not None:
            raise revocation(self.call)
        return 0


cdef Sending new_sending(CommState state, Buffer payload, int dest, int tag, str call):
    cdef Sending request = Sending.__new__(Sending)
    if tag < 0:
        refuse_tag(tag, call)
    request.state = state
    prepare_send(request, state.team, payload, team_rank(state, dest, call, "dest"), tag, call)
    return request


cdef Request sent(CommState state, int dest, int tag, str call):
    """The request for a message that has gone without one."""
    return finished_send(Sending.__new__(Sending), state.team, dest, tag, call)


cdef Request send(CommState state, Buffer payload, int dest, int tag, int mode, str call):
    if dest == PROC_NULL:
        return with_nobody(state)
    # Small device arrays, and those for this rank, would not wait for their receive.
    if mode == BUFFERED or (mode == SYNCHRONOUS and payload.resident is not None and (
            payload.part.descriptor.nbytes <= EAGER_LIMIT or dest == state.rank)):
        payload = host_copy(payload)
    cdef Sending request = new_sending(state, payload, dest, tag, call)
    request.transfer.synchronous = mode == SYNCHRONOUS
    if mode == SYNCHRONOUS or not is_eager(&request.transfer):
        request.twin = state.hidden
    request.begin(start_send)
    if mode == BUFFERED and request.operation.outcome in (PENDING, PEER_LEFT):
        request.release_to_caller()
        return with_nobody(state)
    return request


# Receiving

@cython.final
cdef class Reception(Posting):
    cdef object settle(self):
        try:
            result = deliver(self)
        except BaseException as error:
            if not is_interrupt(error):
                self.target = None
            raise
        self.target = None
        return result

    cdef int stalled(self) except -1:
        if not self.state.is_revoked():
            return Posting.stalled(self)
        lock(self.worker.engine)
        cdef bint was_posted = withdraw_receive(self.worker.engine, &self.transfer, ABANDONED)
        unlock_after_change(self.worker.engine)
        if not was_posted and self.call.endswith("robe"):
            raise revocation(self.call)
        return 0


cdef object deliver(Reception request):
    cdef int64_t outcome = request.operation.outcome
    cdef Buffer target = request.target
    cdef Part start
    if outcome == CANCELLED and not request.worker.engine.leaving:
        return None
    if outcome == ABANDONED:
        raise revocation(request.call)
    if outcome != DONE:
        raise request.error_for(
            outcome, request.rank if request.rank >= 0 else request.transfer.rank)
    if target is None:
        return unpickled(&request.part, request.destination)
    cdef int source = request.state.group_ranks[request.transfer.rank]
    if request.part.owns_data:
        error = truncation(
            request.call, source, target.part.descriptor.nbytes, &request.part.descriptor)
        request.part.descriptor.nbytes = target.part.descriptor.nbytes
        start = request.part
        copy_packed(&target.part, &start)
        release_part(&request.part)
        raise error
    require_intact(&request.part)
    if types_clash(target.part.descriptor.dtype, &request.part.descriptor):
        raise clash(request.call, source, target.part.descriptor.dtype, &request.part.descriptor)


cdef object truncation(str call, int source, int64_t room, const Descriptor* arrived):
    return failure(
        constants.ERR_TRUNCATE,
        f"{call}: rank {source} sent {arrived.nbytes} bytes, but their buffer has room for {room}; "
        "pass a larger buffer or count")


cdef object clash(str call, int source, int expected, const Descriptor* arrived):
    return failure(
        constants.ERR_TYPE,
        f"{call}: rank {source} sent {dtype_text(arrived.dtype)}, but the buffer's datatype is "
        f"{dtype_text(expected)}. Use the same type on both sides, or MPI.BYTE to take the bytes "
        "as they are; UCOMM_MPI_TYPE_CHECK=0 turns this check off.")


cdef Reception new_reception(CommState state, Buffer target, int source, int tag, str call):
    cdef Reception request = Reception.__new__(Reception)
    cdef int rank = -1 if source == ANY_SOURCE else team_rank(state, source, call, "source")
    if tag < ANY_TAG:
        refuse_tag(tag, call)
    request.state = state
    request.excused = state.excused
    if target is not None:
        request.target = target
        request.part = target.part
        request.lengthy = target.part.descriptor.nbytes > LENGTHY_BYTES
    request.address(state.team, rank, ANY if tag == ANY_TAG else tag, &request.part, call)
    request.transfer.request = <void*>request
    if target is None or target.resident is not None:
        note_destination(request)
        request.transfer.gate = NULL if target is None else &target.part
    return request


cdef Request receive(CommState state, Buffer target, int source, int tag, str call,
                     uint64_t context=0):
    """``context`` is where a matched probe has put the message."""
    if source == PROC_NULL:
        return with_nobody(state)
    cdef Reception request = new_reception(state, target, source, tag, call)
    if context:
        request.transfer.entry.key.context = context
    request.begin(start_receive)
    return request


cdef Request swap(CommState state, Buffer payload, int dest, int sendtag, Buffer target,
                  int source, int recvtag, str call):
    if dest == PROC_NULL:
        return receive(state, target, source, recvtag, call)
    if source == PROC_NULL:
        return send(state, payload, dest, sendtag, STANDARD, call)
    cdef Reception reception = new_reception(state, target, source, recvtag, call)
    cdef Swap both = join(new_sending(state, payload, dest, sendtag, call), reception)
    both.send.begin(start_send)
    both.receive.begin(start_receive)
    return both


cdef void fill_status(Status status, Request request) noexcept:
    """For a request that has finished, or for None."""
    cdef Reception reception
    if type(request) is Swap:
        request = (<Swap>request).receive
    if type(request) is Reception and request.operation.outcome == DONE:
        reception = <Reception>request
        set_status(status, reception.state.group_ranks[reception.transfer.rank],
                   reception.transfer.entry.key.tag, reception.part.descriptor.nbytes)
    elif type(request) is Promise:
        set_status(status, (<Promise>request).source, ANY_TAG, 0)
    else:
        # A send has no source. Where it is half of a Sendrecv, the other half's is PROC_NULL.
        set_status(status, PROC_NULL if type(request) is Sending else ANY_SOURCE, ANY_TAG, 0)
        status.cancelled = request is not None and request.operation.outcome == CANCELLED
