"""Point-to-point calls: their arguments, their requests and their results."""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from ucomm._util.arguments cimport integer, rank_argument
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Buffer, overlap, require_intact, same_memory
from ucomm.core.buffers.serialize cimport (
    apart_from, as_payload, as_target, fill, gate_of, misfit, rows_of, take_payload, take_to_fill)
from ucomm.core.buffers.stream_scope cimport Scope, current_scope
from ucomm.core.datatype.view cimport (
    AS_OBJECT, OPAQUE, TAKES_PREFIX, Descriptor, Part, has_device_data, release_part)
from ucomm.core.p2p.matching cimport (
    Message, credit_used, find_message, is_eager, move_message, prepare_transfer, start_receive,
    start_send, withdraw_receive)
from ucomm.core.p2p.progress cimport drive, spin_briefly
from ucomm.core.sys.interrupts cimport is_interrupt
from ucomm.core.sys.system cimport mix
from ucomm.core.transport.engine cimport (
    CANCELLED, DONE, MISFIT, PEER_LEFT, PENDING, Engine, Peer, Transfer, complete, is_pending, lock,
    unlock, unlock_after_change)
from ucomm.core.transport.protocol cimport ANY_VALUE, EAGER_CREDIT, EAGER_LIMIT, MAX_LABEL
from ucomm.core.worker.request cimport (
    LENGTHY_BYTES, SETTLING, UNSETTLED, Request, before_returning, deadline_of, failure,
    note_destination, wait_for)
from ucomm.core.worker.stream_request cimport Orderable
from ucomm.core.worker.worker cimport require_endpoint, require_open
from ucomm.runtime.p2p.brief cimport send_briefly

from ucomm import errors
from ucomm.core.arrays import host_arrays
from ucomm.runtime.p2p import wildcard

cdef enum:
    CREDIT_ROUNDS = 64  # of progress; enough to read all that a shared-memory queue holds

cdef object ANY = wildcard.ANY
cdef object snapshots = None


@cython.final
cdef class Status:
    """Where a message came from (``source``), its ``tag``, and its size (``nbytes``)."""

    def __init__(self):
        pass  # refuses arguments

    def __repr__(self):
        return f"Status(source={self.source}, tag={self.tag!r}, nbytes={self.nbytes})"


cdef inline Status status_argument(status, str call):
    if status is not None and type(status) is not Status:
        raise TypeError(f"{call}: status must be a ucomm.Status, not {status!r}")
    return <Status>status


cpdef int64_t key_tag(bytes key) noexcept:
    """The tag that a string key travels under. Keys that share one are told apart by their text."""
    cdef uint64_t hashed = 0
    cdef unsigned char byte
    for byte in key:
        hashed = mix(hashed, byte + 1)
    return -2 - <int64_t>(hashed >> 2)


cdef class PointToPoint(Orderable):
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
        self.transfer.request = <void*>self
        if self.key is not None:
            self.transfer.label = self.key
            self.transfer.label_length = len(self.key)
        return 0

    cdef list obstacles(self):
        cdef Peer* own = self.worker.engine.own_peer
        cdef Peer** peers = self.team.remote_peers
        cdef int rank
        if self.rank >= 0:
            return [{"any": [peers[self.rank].slot], "team": self.team.slots}]
        others = [peers[rank].slot for rank in range(self.team.remote_size)
                  if peers[rank] != own and peers[rank].absence != PEER_LEFT]
        return [{"any": others or [own.slot], "team": self.team.slots}]

    cdef tuple ranks(self):
        return self.team.queue.rank, self.rank if self.rank >= 0 else self.transfer.rank

    cdef bint is_enqueued(self) except -1:
        return self.work is not None

    cdef object result_on(self, size_t stream):
        self.work.order_before(stream, self.team.stream_work())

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


cdef class Send(PointToPoint):
    """It outlives its call without its team, which keeps a freed communicator's messages.

    Two ranks' unreceived sends would otherwise keep each other for good.
    """

    cdef int let_go(self) except -1:
        if self.team is not None:
            if is_pending(self.operation):
                self.weak_team = PyWeakref_NewRef(self.team, None)
            self.job, self.slots = self.team.job, self.team.slots
            self.team = None
        return 0

    cdef Team living_team(self):
        """For a pending send. None if its communicator is gone."""
        return self.team if self.weak_team is None else self.weak_team()

    cdef Request release_to_caller(self):
        try:
            return Request.release_to_caller(self)
        finally:
            self.let_go()

    cdef int given_up(self) except -1:
        return self.let_go()

    cdef list obstacles(self):
        if self.team is not None:
            return PointToPoint.obstacles(self)
        if not is_pending(self.operation):
            return None
        return [{"any": [self.transfer.peer.slot], "team": self.slots}]

    cdef tuple ranks(self):
        return self.transfer.rank, self.rank

    cdef object result_on(self, size_t stream):
        cdef Team team = self.living_team()
        if team is not None:
            self.work.order_before(stream, team.stream_work())
            return None
        from ucomm.core.cuda.completion import Outstanding

        self.work.order_before(stream, Outstanding())  # which housekeeping keeps while it has work

    cdef object settle(self):
        cdef bint is_sent = self.operation.outcome == DONE or is_left_unreceived(self)
        self.payload = None
        if not is_sent:
            raise failure(self.call, self.operation.outcome, self.rank)

    cdef str describe(self):
        return f"{self.call} to rank {self.rank} with tag {self.tag!r}"


cdef bint is_left_unreceived(Send send) noexcept:
    """Whether a send to a rank that has finished succeeds, as it would have a moment earlier.

    It uses credit all the same, so a loop that sends to that rank for ever still ends.
    """
    if send.operation.outcome != PEER_LEFT or send.payload is None:
        return False
    lock(send.worker.engine)
    cdef bint eager = is_eager(&send.transfer)
    if eager:
        send.transfer.peer.credit -= credit_used(send.payload.part.descriptor.nbytes)
        send.operation.outcome = DONE
    unlock(send.worker.engine)
    return eager


cdef void hear_of_credit(const Transfer* send) noexcept nogil:
    """A rank that only sends would never read the messages that return its credit."""
    cdef int _
    for _ in range(CREDIT_ROUNDS):
        if not drive(send.peer.engine) or is_eager(send) or (
                send.part.descriptor.nbytes > EAGER_LIMIT):
            break


cdef Send prepare_send(Send request, Team team, Buffer payload, int rank, tag, str call):
    if tag is ANY:
        raise TypeError(f"{call}: a message needs a tag; ANY is only for receiving")
    request.payload = payload
    request.address(team, rank, tag, &payload.part, call)
    request.transfer.rank = team.queue.rank
    request.lengthy = payload.part.descriptor.nbytes > LENGTHY_BYTES
    if request.transfer.peer.credit < EAGER_CREDIT // 8:
        with nogil:
            hear_of_credit(&request.transfer)
    return request


cdef Request start_sending(Team team, x, dest, tag, str call):
    cdef Scope scope = scope_of(team, call)
    if scope is None and send_briefly(team, x, dest, tag):
        return finished_send(Send.__new__(Send), team, dest, tag, call)
    cdef int rank = rank_argument(dest, team.remote_size, call, "dest")
    cdef Send request = prepare_send(Send.__new__(Send), team, as_payload(x), rank, tag, call)
    if scope is not None:
        return start_on_stream(scope, request, None, False)
    request.begin(start_send)
    return request


cdef Send finished_send(Send request, Team team, int rank, tag, str call):
    """The request for a message that ``brief`` has sent."""
    request.job, request.worker, request.rank, request.tag = team.job, team.worker, rank, tag
    request.call = call
    request.operation = &request.transfer.operation
    request.operation.outcome = DONE
    return request


cdef int fatal_absence(Team team, int source, const char* excused) noexcept:
    """The rank whose absence dooms a receive, or -1. Call it under the lock.

    A receive from anyone is doomed once a rank has failed, or all the others have left.
    """
    cdef Peer* peer
    cdef int rank
    cdef int left = -1
    cdef bint hope = False
    if source >= 0:
        return source if team.remote_peers[source].absence_handled else -1
    for rank in range(team.remote_size if team.worker.engine.absences else 0):
        peer = team.remote_peers[rank]
        if not peer.absence_handled:
            hope |= peer != team.worker.engine.own_peer
        elif peer.absence == PEER_LEFT or (excused != NULL and excused[rank]):
            left = rank
        else:
            return rank
    return -1 if hope else left


cdef bint awaits_finished_rank(Request request) noexcept:
    """Whether this is a receive, or a send that needs one, whose peer has ended normally.

    Such a receive just stays pending, and may be polled or cancelled. So does MPI's send. Only a
    wait for it is an error.
    """
    if request.operation.outcome != PEER_LEFT or request.worker.engine.leaving:
        return False
    if isinstance(request, Send):  # it has no payload once it has raised
        return (<Send>request).payload is None or not is_eager(&(<Send>request).transfer)
    return isinstance(request, Posting)


cdef class Posting(PointToPoint):
    """A receive, up to the moment when its part has arrived."""

    def __dealloc__(self):
        release_part(&self.part)
        free(self.transfer.matched_label)

    def _awaits_finished_ranks(self):
        cdef Engine* engine = self.worker.engine
        cdef int absent = -1
        if engine.absences and is_pending(self.operation) and not engine.inherited:
            lock(engine)
            if self.transfer.entry.link.next != NULL:  # from anyone, so this rank may yet send
                absent = fatal_absence(self.team, self.rank, self.excused)
            unlock(engine)
        if absent >= 0:
            return self.team.remote_peers[absent].absence == PEER_LEFT
        return self.settlement == UNSETTLED and awaits_finished_rank(self)

    cdef object error_for(self, int64_t outcome, int rank):
        if outcome != PEER_LEFT or self.transfer.peer != NULL:
            return failure(self.call, outcome, rank)
        return errors.RankFailedError(
            f"{self.describe()}: every other rank has finished and left the job; "
            "check that the ranks make matching calls",
            [rank for rank in range(self.team.remote_size)
             if self.team.remote_peers[rank].absence_handled])

    cdef int stalled(self) except -1:
        cdef Engine* engine = self.worker.engine
        lock(engine)
        cdef int absent = fatal_absence(self.team, self.rank, self.excused)
        if absent >= 0 and self.transfer.entry.link.next != NULL:
            self.transfer.rank = absent
            withdraw_receive(engine, &self.transfer, self.team.remote_peers[absent].absence)
        unlock_after_change(engine)
        return 0

    cdef list obstacles(self):
        return None if self.transfer.entry.link.next == NULL else PointToPoint.obstacles(self)

    cdef bint withdraw(self) except -1:
        lock(self.worker.engine)
        cdef bint withdrawn = withdraw_receive(self.worker.engine, &self.transfer, CANCELLED)
        unlock_after_change(self.worker.engine)
        return withdrawn

    cdef str describe(self):
        source = "any rank" if self.rank < 0 else f"rank {self.rank}"
        return f"{self.call} from {source} with tag {self.tag!r}"


@cython.final
cdef class Receive(Posting):
    cdef Buffer target
    cdef Buffer gate
    cdef object out
    cdef Status status
    cdef bint has_result  # which a stream was given before the data had landed

    _takes_message = True

    cdef bint is_enqueued(self) except -1:
        """Not if the result takes a further copy, or the host has to read the data."""
        if self.work is None or self.settlement != UNSETTLED:
            return False
        if self.has_result:
            return True
        if self.part.descriptor.form == AS_OBJECT or self.part.owns_data:
            return self.part.descriptor.form != AS_OBJECT and self.out is None
        return (self.part.descriptor.nbytes == self.target.part.descriptor.nbytes
                or host_arrays.device_libraries().can_be_sliced(self.out))

    cdef object result_on(self, size_t stream):
        PointToPoint.result_on(self, stream)
        if self.settlement != UNSETTLED:  # by another thread, meanwhile
            return self.outcome()
        if not self.has_result:
            self.settlement = SETTLING
            try:
                self.result, self.has_result = self.settle_as(DONE), True
            finally:
                self.settlement = UNSETTLED
        return self.result

    cdef object settle(self):
        if self.has_result and self.operation.outcome == DONE:
            return self.result
        return self.settle_as(self.operation.outcome)

    cdef object settle_as(self, int64_t outcome):
        cdef Buffer target = self.target
        self.target = None  # or a kept request would stop a bytearray or mmap from changing size
        if outcome == CANCELLED and not self.worker.engine.leaving:
            return None
        if outcome != DONE and outcome != MISFIT:
            raise self.error_for(outcome, self.rank if self.rank >= 0 else self.transfer.rank)
        if self.status is not None:
            self.status.source = self.transfer.rank
            self.status.nbytes = self.part.descriptor.nbytes
            self.status.tag = tag_of(
                self.transfer.entry.key.tag, self.transfer.label, self.transfer.label_length)
        if outcome == MISFIT:
            raise self.refusal(target)
        if not self.part.owns_data:
            return landed(target, &self.part.descriptor)
        if self.gate is not None:
            require_intact(&self.gate.part)
        try:
            value = take_payload(&self.part, self.destination) if self.out is None else (
                take_to_fill(&self.part, self.destination, self.out))
        except Exception as error:
            error.add_note(
                f"{self.source_text()}: the message arrived, but could not be rebuilt here")
            raise
        return value if self.out is None else fill(self.out, value, self.source_text(), False)

    cdef int resume(self, Request step) except -1:
        require_open(self.worker)
        self.operation.outcome = PENDING
        self.begin(start_receive)
        if not self.hold():
            self.finished()
        return before_returning(self.worker)

    cdef str source_text(self):
        return f"{self.call} from rank {self.transfer.rank}"

    cdef object refusal(self, Buffer target):
        error = misfit(self.source_text(), &self.part.descriptor, &target.part.descriptor)
        dtype = f", with dtype {target.array.dtype}" * (target.part.descriptor.dtype == OPAQUE)
        error.args = (f"{error}{dtype}. The message is still there to be received.",)
        return error


cdef inline object tag_of(int64_t number, const char* label, size_t length):
    return number if number >= 0 else label[:length].decode("utf-8", "surrogatepass")


cdef inline object landed(Buffer target, const Descriptor* arrived):
    if arrived.nbytes == target.part.descriptor.nbytes and arrived.nbytes:
        return target.result()
    if target.array.ndim == 1:
        return rows_of(target, arrived.nbytes // target.array.itemsize)
    return rows_of(target, arrived.shape[0])


cdef Receive new_receive(Team team, source, tag, out, status, str call):
    cdef Receive request = Receive.__new__(Receive)
    cdef int rank = -1 if source is ANY else rank_argument(source, team.remote_size, call, "source")
    request.status = status_argument(status, call)
    request.settles_early = status is not None or out is not None
    if out is not None:
        request.out = out
        request.target = as_target(out, "out")
        if request.target is not None:
            request.part = request.target.part
            request.part.takes = TAKES_PREFIX
            request.lengthy = request.part.descriptor.nbytes > LENGTHY_BYTES
    request.address(team, rank, tag, &request.part, call)
    if request.target is None or request.target.resident is not None:
        note_destination(request)
        request.gate = gate_of(out) if request.target is None else request.target
        request.transfer.gate = NULL if request.gate is None else &request.gate.part
    return request


cdef Request start_receiving(Team team, source, tag, out, status, str call):
    cdef Scope scope = scope_of(team, call)
    cdef Receive request = new_receive(team, source, tag, out, status, call)
    if scope is not None:
        return start_on_stream(scope, None, request, False)
    request.begin(start_receive)
    return request


@cython.final
cdef class Swap(Orderable):
    """A send and a receive, under way together, as one request. Both are missing or neither."""

    cdef bint spin_for(self, Request step) noexcept:
        return not is_pending(step.operation) or (not step.lengthy and spin_briefly(
            self.worker.engine, &step.operation.outcome, PENDING))

    cdef object run(self, double deadline):
        if self.send is None or (self.spin_for(self.receive) and self.spin_for(self.send)):
            before_returning(self.worker)
            return self.settle()
        self.resume(None)
        return self.run_fully(deadline)

    cdef Request release_to_caller(self):
        self.resume(None)
        return Request.release_to_caller(self)

    cdef int resume(self, Request step) except -1:
        if self.send is not None:
            self.send.hold()
            if self.receive.hold_for(self):
                return 0
            # If the peer's receive has failed too, nothing will ever take what we send.
            if self.receive.operation.outcome == DONE and self.send.hold_for(self):
                return 0
        lock(self.worker.engine)
        complete(self.worker.engine, &self.joint, DONE)
        unlock_after_change(self.worker.engine)
        return 0

    cdef int stalled(self) except -1:
        return 0 if self.receive is None else self.receive.stalled()

    cdef list obstacles(self):
        if is_pending(self.receive.operation):
            return self.receive.obstacles()
        return self.send.obstacles() if is_pending(self.send.operation) else None

    cdef bint is_enqueued(self) except -1:
        return self.send is not None and can_order(self.send) and can_order(self.receive)

    cdef object result_on(self, size_t stream):
        return self.settle_on(stream)

    cdef object settle(self):
        return self.settle_on(0)

    cdef object settle_on(self, size_t stream):
        if self.send is None:
            return None
        try:
            result = result_of(self.receive, stream)
        except Exception as error:
            if not is_interrupt(error):  # whose request still gives the result
                error.request = self.send if is_pending(self.send.operation) else None
            raise
        try:
            result_of(self.send, stream)
        except errors.Error as error:
            error.payload = result
            raise
        return result

    cdef str describe(self):
        cdef Request step
        return " and ".join([
            step.describe() for step in (self.send, self.receive)
            if step is not None and is_pending(step.operation)]) or "sendrecv"


cdef inline bint can_order(PointToPoint step) except -1:
    return step.is_enqueued() if is_pending(step.operation) else step.operation.outcome == DONE


cdef inline object result_of(PointToPoint step, size_t stream):
    return step.result_on(stream) if stream and is_pending(step.operation) else step.outcome()


cdef Buffer safe_to_send(Buffer payload, Buffer target):
    """The payload, or a copy of it where the receive would overwrite it."""
    cdef Buffer safe = payload
    if payload.array is None:
        safe = apart_from(payload, target)
    elif overlap(payload, target):
        if not same_memory(&payload.part, payload, target):
            raise ValueError("sendrecv: x and out overlap in memory without being the same")
        safe = payload.copy()
    if safe is not payload and safe.resident is not None and target.resident is not None:
        target.resident.follow(safe.resident)  # the copy is only queued
    return safe


cdef Swap join(Send send, Posting receive):
    cdef Swap swap = Swap.__new__(Swap)
    swap.worker = receive.worker
    swap.operation = &swap.joint
    swap.send, swap.receive, swap.settles_early = send, receive, receive.settles_early
    return swap


cdef Request finish_swapping(Team team, dest, source, tag, out):
    """For a ``sendrecv`` whose message ``brief`` has sent."""
    cdef Receive receive = new_receive(team, source, tag, out, None, "sendrecv")
    cdef Swap swap = join(finished_send(Send.__new__(Send), team, dest, tag, "sendrecv"), receive)
    receive.begin(start_receive)
    return swap


cdef Request start_swapping(Team team, x, dest, source, tag, out, status):
    cdef Status blank
    if source is None:
        blank = status_argument(status, "sendrecv")
        if blank is not None:
            blank.source = blank.tag = None
            blank.nbytes = 0
        if dest is not None:
            return start_sending(team, x, dest, tag, "sendrecv")
    elif dest is None:
        return start_receiving(team, source, tag, out, status, "sendrecv")

    cdef Swap swap
    cdef Scope scope = scope_of(team, "sendrecv")
    require_open(team.worker)
    if source is None:
        if scope is not None:
            scope.close()
        swap = Swap.__new__(Swap)
        swap.worker, swap.operation = team.worker, &swap.joint
        return swap
    cdef int rank = rank_argument(dest, team.remote_size, "sendrecv", "dest")
    cdef Receive receive = new_receive(team, source, tag, out, status, "sendrecv")
    cdef Buffer payload = as_payload(x)
    cdef Buffer safe = payload if receive.target is None else safe_to_send(payload, receive.target)
    cdef Send send = prepare_send(Send.__new__(Send), team, safe, rank, tag, "sendrecv")
    if scope is not None:
        return start_on_stream(scope, send, receive, safe is not payload)
    swap = join(send, receive)
    swap.send.begin(start_send)
    swap.receive.begin(start_receive)
    return swap


# Calls with a CUDA stream

cdef inline Scope scope_of(Team team, str call):
    """The scope of a call with a stream, or None."""
    cdef Scope scope = current_scope()
    return None if scope is None else checked_scope(scope, team, call)


cdef Scope checked_scope(Scope scope, Team team, str call):
    global snapshots
    if not scope.stream or call not in ("send", "isend", "recv", "irecv", "sendrecv"):
        return None  # it is another call's, within which a window is being freed
    if snapshots is None:
        from ucomm.core.cuda import snapshots
    snapshots.check_stream(scope.stream, team.outstanding, call, team.queue.rank)
    return scope


@cython.final
cdef class SnapshotSend(Send):
    """Sends a copy in the background. It uses credit meanwhile, which bounds such copies."""

    cdef void change_credit(self, int sign) noexcept:
        lock(self.worker.engine)
        self.transfer.peer.credit += sign * credit_used(self.payload.part.descriptor.nbytes)
        unlock(self.worker.engine)

    cdef int finished(self) except -1:
        self.change_credit(1)
        return 0


cdef inline bint takes_snapshot(Send send) noexcept:
    """A send that would not wait for its receive must not wait for its stream either."""
    cdef const Part* part = &send.payload.part
    return (has_device_data(part) and part.descriptor.form != AS_OBJECT
            and not part.residence.mixed and is_eager(&send.transfer)
            and send.transfer.peer.absence == PENDING)


cdef Request start_on_stream(Scope scope, Send send, Receive receive, bint is_copy):
    """Start a send or a receive, or both. ``is_copy`` says that nobody else has the payload."""
    cdef SnapshotSend background = None
    cdef PointToPoint step
    if send is not None and takes_snapshot(send):
        background = prepare_send(
            SnapshotSend.__new__(SnapshotSend), send.team,
            send.payload if is_copy else send.payload.copy(), send.rank, send.tag, send.call)
        background.transfer.stays_on_device = background.transfer.peer.shares_memory
    scope.close()
    scope.record_events()
    for step in (send, background, receive):
        if step is not None:
            step.stream, step.stream_object = scope.stream, scope.stream_object
            step.transfer.ordered = True

    if background is not None:
        snapshot = snapshots.Snapshot(
            send, background.payload, send.team.stream_work(), scope.blocking)
        background.change_credit(-1)
        background.begin(start_send)
        if not background.hold():
            background.finished()
        if scope.blocking:
            send.operation.outcome = DONE
        else:
            snapshot.finish_with(send)
    elif send is not None:
        send.begin(start_send)
    if receive is None:
        return send
    receive.begin(start_receive)
    if send is None:
        return receive
    cdef Swap swap = join(send, receive)
    swap.stream = scope.stream
    return swap


@cython.final
cdef class Probe(Request):
    """The condition that a receive would match."""

    cdef Posting pattern
    cdef bint block
    cdef uint64_t new_context

    cdef bint is_met(self) except -1:
        cdef Engine* engine = self.worker.engine
        cdef Team team = self.pattern.team
        cdef Message message
        cdef char[MAX_LABEL] label
        lock(engine)
        cdef int absent = fatal_absence(team, self.pattern.rank, self.pattern.excused)
        cdef Message* found = find_message(engine, &self.pattern.transfer)
        if found != NULL:
            message = found[0]
            memcpy(label, found.label, found.label_length)
            if self.new_context:
                move_message(engine, found, self.new_context)
        unlock(engine)
        if found == NULL:
            # MPI's probes, which can excuse ranks, tell a program that only polls of a failure.
            if absent >= 0 and (self.block or (
                    self.pattern.excused != NULL
                    and team.remote_peers[absent].absence != PEER_LEFT)):
                raise self.pattern.error_for(team.remote_peers[absent].absence, absent)
            return False
        cdef Status status = Status.__new__(Status)
        status.source = message.rank
        status.tag = tag_of(message.key.tag, label, message.label_length)
        status.nbytes = message.descriptor.nbytes
        self.result = status
        return True

    cdef int stalled(self) except -1:
        return self.pattern.stalled()

    cdef list obstacles(self):
        return PointToPoint.obstacles(self.pattern)

    cdef str describe(self):
        return self.pattern.describe()


cdef Status probe_for(Team team, source, tag, bint block, timeout):
    cdef double deadline = deadline_of(timeout)
    return look_for(new_receive(team, source, tag, None, None, "probe"), block, deadline, 0)


cdef Status look_for(Posting pattern, bint block, double deadline, uint64_t new_context):
    """Find what a receive would match. Given a new context, move the message there."""
    cdef Probe probe = Probe.__new__(Probe)
    cdef Engine* engine = pattern.worker.engine
    probe.pattern = pattern
    probe.worker = pattern.worker
    probe.new_context = new_context
    probe.block = block
    engine.waits += 1
    with nogil:
        drive(engine)
    try:
        if not probe.is_met() and block and not wait_for(probe, deadline):
            raise errors.TimeoutError(f"timed out in {probe.describe()}")
    finally:
        before_returning(probe.worker)
    return probe.result
