"""Point-to-point calls: their arguments, their requests and their results."""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from ucomm.collectives.team cimport Team
from ucomm.comm.arguments cimport integer, rank_argument
from ucomm.core.buffer cimport Buffer, overlap, same_memory
from ucomm.core.engine cimport (
    CANCELLED, DONE, MISFIT, Engine, Operation, Peer, Transfer, complete, is_pending, lock, unlock,
    unlock_after_change)
from ucomm.core.messages cimport (
    Message, find_message, prepare_transfer, start_receive, start_send, withdraw_receive)
from ucomm.core.part cimport TAKES_PREFIX, Descriptor, Part, release_part
from ucomm.core.payload cimport as_payload, as_target, fill, misfit, rows_of, take_payload
from ucomm.core.progress cimport drive
from ucomm.core.request cimport (
    LENGTHY_BYTES, Request, before_returning, deadline_of, failure, wait_for_change)
from ucomm.core.system cimport load_acquire, mix
from ucomm.core.wire cimport ANY_VALUE, MAX_LABEL
from ucomm.core.worker cimport require_endpoint, require_open

from ucomm.comm import wildcard
from ucomm.core import errors

cdef object ANY = wildcard.ANY


@cython.final
cdef class Status:
    """Where a message came from (``source``), its ``tag``, and its size (``nbytes``)."""

    def __repr__(self):
        return f"Status(source={self.source}, tag={self.tag!r}, nbytes={self.nbytes})"


cdef inline int64_t key_tag(bytes key) noexcept:
    cdef uint64_t hashed = 0
    cdef unsigned char byte
    for byte in key:
        hashed = mix(hashed, byte + 1)
    return -2 - <int64_t>(hashed >> 2)


cdef class PointToPoint(Request):
    cdef Transfer transfer
    cdef Team team
    cdef str call
    cdef int rank  # the peer's; negative for anyone
    cdef object tag
    cdef bytes key

    cdef int address(self, Team team, int rank, tag, Part* part, str call) except -1:
        cdef int64_t number
        cdef Peer* peer = NULL if rank < 0 else team.remote_peers[rank]
        if tag is ANY:
            number = ANY_VALUE
        elif isinstance(tag, str):
            self.key = tag.encode("utf-8", "surrogatepass")
            if len(self.key) > MAX_LABEL:
                raise ValueError(
                    f"{call}: a key can have {MAX_LABEL} bytes, but this has {len(self.key)}")
            number = key_tag(self.key)
        else:
            number = integer(tag, call, "tag, unless it is a string,")
            if number < 0:
                raise ValueError(f"{call}: tag is {number}, but tags cannot be negative")
        require_open(team.worker)
        if peer != NULL:
            require_endpoint(team.worker, peer)
        self.team = team
        self.worker = team.worker
        self.operation = &self.transfer.operation
        self.call = call
        self.rank = rank
        self.tag = tag
        prepare_transfer(&self.transfer, team.queue.context, number, peer, part)
        if self.key is not None:
            self.transfer.label = self.key
            self.transfer.label_length = len(self.key)
        return 0

    cdef void begin(self, void (*action)(Engine*, Transfer*) noexcept nogil) noexcept:
        cdef Engine* engine = self.worker.engine
        if self.lengthy:
            with nogil:
                lock(engine)
                action(engine, &self.transfer)
                unlock_after_change(engine)
        else:
            lock(engine)
            action(engine, &self.transfer)
            unlock_after_change(engine)


@cython.final
cdef class Send(PointToPoint):
    cdef Buffer payload

    cdef object settle(self):
        self.payload = None
        if self.operation.outcome != DONE:
            raise failure(self.call, self.operation.outcome, self.rank)

    cdef str describe(self):
        return f"{self.call} to rank {self.rank} with tag {self.tag!r}"


cdef Send new_send(Team team, Buffer payload, int rank, tag, str call):
    cdef Send request = Send.__new__(Send)
    if tag is ANY:
        raise TypeError(f"{call}: a message needs a tag; ANY is only for receiving")
    request.payload = payload
    request.address(team, rank, tag, &payload.part, call)
    request.transfer.rank = team.queue.rank
    request.lengthy = payload.part.descriptor.nbytes > LENGTHY_BYTES
    return request


cdef Request start_sending(Team team, x, dest, tag, str call):
    cdef int rank = rank_argument(dest, team.remote_size, call, "dest")
    cdef Send request = new_send(team, as_payload(x), rank, tag, call)
    request.begin(start_send)
    return request


@cython.final
cdef class Receive(PointToPoint):
    cdef Part part
    cdef Buffer target
    cdef object out
    cdef Status status

    def __dealloc__(self):
        release_part(&self.part)
        free(self.transfer.matched_label)

    cdef object settle(self):
        cdef int64_t outcome = self.operation.outcome
        if outcome == CANCELLED and not self.worker.engine.leaving:
            return None
        if outcome != DONE and outcome != MISFIT:
            raise failure(self.call, outcome, self.rank if self.rank >= 0 else self.transfer.rank)
        if self.status is not None:
            self.status.source = self.transfer.rank
            self.status.nbytes = self.part.descriptor.nbytes
            self.status.tag = tag_of(
                self.transfer.entry.key.tag, self.transfer.label, self.transfer.label_length)
        if outcome == MISFIT:
            error = misfit(f"{self.call} from rank {self.transfer.rank}", &self.part.descriptor,
                           &self.target.part.descriptor)
            error.args = (f"{error}. The message is still there to be received.",)
            raise error
        if not self.part.owns_data:
            return landed(self.target, &self.part.descriptor)
        value = take_payload(&self.part)
        return value if self.out is None else fill(self.out, value, self.call, False)

    cdef bint withdraw(self) except -1:
        lock(self.worker.engine)
        cdef bint withdrawn = withdraw_receive(self.worker.engine, &self.transfer, CANCELLED)
        unlock_after_change(self.worker.engine)
        return withdrawn

    cdef str describe(self):
        source = "any rank" if self.rank < 0 else f"rank {self.rank}"
        return f"{self.call} from {source} with tag {self.tag!r}"


cdef inline object tag_of(int64_t number, const char* label, size_t length):
    return number if number >= 0 else label[:length].decode("utf-8", "surrogatepass")


cdef inline object landed(Buffer target, const Descriptor* arrived):
    if arrived.nbytes == target.part.descriptor.nbytes:
        return target.result()
    if target.array.ndim == 1:
        return rows_of(target, arrived.nbytes // target.array.itemsize)
    return rows_of(target, arrived.shape[0])


cdef Receive new_receive(Team team, source, tag, out, status, str call):
    cdef Receive request = Receive.__new__(Receive)
    cdef int rank = -1 if source is ANY else rank_argument(source, team.remote_size, call, "source")
    if status is not None and type(status) is not Status:
        raise TypeError(f"{call}: status must be a ucomm.Status, not {status!r}")
    request.status = <Status>status
    request.settles_early = status is not None or out is not None
    if out is not None:
        request.out = out
        request.target = as_target(out, "out")
        if request.target is not None:
            request.part = request.target.part
            request.part.takes = TAKES_PREFIX
            request.lengthy = request.part.descriptor.nbytes > LENGTHY_BYTES
    request.address(team, rank, tag, &request.part, call)
    return request


cdef Request start_receiving(Team team, source, tag, out, status, str call):
    cdef Receive request = new_receive(team, source, tag, out, status, call)
    request.begin(start_receive)
    return request


@cython.final
cdef class Swap(Request):
    """A send and a receive, either of which may be missing, as one request."""

    cdef Operation joint
    cdef Send send
    cdef Receive receive

    cdef int resume(self, Request step) except -1:
        """Wait for one and then the other; both are under way from the start."""
        if self.send is not None and self.send.hold_for(self):
            return 0
        if self.receive is not None and self.receive.hold_for(self):
            return 0
        lock(self.worker.engine)
        complete(self.worker.engine, &self.joint, DONE)
        unlock_after_change(self.worker.engine)
        return 0

    cdef object settle(self):
        result = None if self.receive is None else self.receive.outcome()
        if self.send is not None:
            try:
                self.send.outcome()
            except errors.Error as error:
                error.payload = result
                raise
        return result

    cdef str describe(self):
        cdef Request step
        return " and ".join([
            step.describe() for step in (self.send, self.receive)
            if step is not None and is_pending(step.operation)]) or "sendrecv"


cdef Request start_swapping(Team team, x, dest, source, tag, out, status):
    cdef Swap swap = Swap.__new__(Swap)
    cdef Buffer payload, target
    cdef int rank
    require_open(team.worker)
    swap.worker = team.worker
    swap.operation = &swap.joint
    if source is not None:
        swap.receive = new_receive(team, source, tag, out, status, "sendrecv")
        swap.settles_early = swap.receive.settles_early
    if dest is not None:
        rank = rank_argument(dest, team.remote_size, "sendrecv", "dest")
        payload = as_payload(x)
        target = None if source is None else swap.receive.target
        if target is not None and payload.array is not None and overlap(payload, target):
            if not same_memory(&payload.part, payload, target):
                raise ValueError("sendrecv: x and out overlap in memory without being the same")
            payload = payload.copy()
        swap.send = new_send(team, payload, rank, tag, "sendrecv")
    if source is not None:
        swap.receive.begin(start_receive)
    if dest is not None:
        swap.send.begin(start_send)
    swap.resume(None)
    return swap


cdef Status probe_for(Team team, source, tag, bint block, timeout):
    cdef double deadline = deadline_of(timeout)
    cdef Receive pattern = new_receive(team, source, tag, None, None, "probe")
    cdef Engine* engine = team.worker.engine
    cdef Peer* peer = pattern.transfer.peer
    cdef Message* found
    cdef Message message
    cdef char[MAX_LABEL] label
    cdef int64_t seen
    cdef bint absent
    engine.waits += 1
    with nogil:
        drive(engine)
    try:
        while True:
            lock(engine)
            seen = load_acquire(&engine.events)
            absent = peer != NULL and peer.absence_handled
            found = find_message(engine, &pattern.transfer)
            if found != NULL:
                message = found[0]
                memcpy(label, found.label, found.label_length)
            unlock(engine)
            if found != NULL:
                break
            if not block:
                return None
            if absent:
                raise failure("probe", peer.absence, pattern.rank)
            if not wait_for_change(team.worker, &engine.events, seen, deadline, None):
                raise errors.TimeoutError(f"timed out in {pattern.describe()}")
    finally:
        before_returning(team.worker)
    cdef Status status = Status.__new__(Status)
    status.source = message.rank
    status.tag = tag_of(message.key.tag, label, message.label_length)
    status.nbytes = message.descriptor.nbytes
    return status
