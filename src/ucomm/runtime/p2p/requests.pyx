"""The requests of sends, receives and probes, for both APIs.

Each API derives from them only to turn a received message into its own result. A communicator's
messages and memory are kept for as long as its team is, so a request refers to the team only while
it is a pending receive. Otherwise two ranks' unreceived sends would keep each other for good.
"""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from ucomm.collectives.base.free_list cimport FreeList, new_free_list, take_from
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.p2p.matching cimport (
    Message, cancel_receive, credit_used, find_message, move_message)
from ucomm.core.p2p.progress cimport drive
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.interrupts cimport is_interrupt
from ucomm.core.transport.engine cimport (
    ABANDONED, CANCELLED, DOES_NOT_FIT, DONE, PEER_LEFT, PENDING, Engine, Peer, complete,
    is_pending, lock, unlock, unlock_after_change)
from ucomm.core.transport.protocol cimport ANY_VALUE, MAX_EXTRA_HEADER
from ucomm.core.worker.message_task cimport (
    MessageArgs, StreamRequest, drop_owner, new_task, post_task, release_task, waits_for_receive)
from ucomm.core.worker.request cimport (
    NOGIL_BYTES, NOT_FINALIZED, Request, before_returning, failure, spin_for, wait_for)
from ucomm.core.worker.worker cimport require_endpoint, require_open

from ucomm import errors


@cython.final
cdef class Status:
    """Where a message came from (``source``), its ``tag``, and its size (``nbytes``)."""

    def __init__(self):
        pass  # refuses arguments

    def __repr__(self):
        return f"Status(source={self.source}, tag={self.tag!r}, nbytes={self.nbytes})"


cdef object tag_of(int64_t number, const char* key, size_t length):
    """Return a message's tag as the program knows it: an integer, or a string key."""
    return number if number >= 0 else key[:length].decode("utf-8", "surrogatepass")


cdef int connect_peer(Team team, Peer* peer) except -1:
    """Connect to a peer, unless it is NULL. Raises if this rank has left its job."""
    require_open(team.worker)
    return 0 if peer == NULL else require_endpoint(team.worker, peer)


cdef class MessageRequest(StreamRequest):
    """The request of one send or receive. It owns the task."""

    def __dealloc__(self):
        release_task(self.task)

    cdef int bind(self, Team team, const MessageArgs* args, str call) except -1:
        """Take over the task that a blocking call has posted, or else make one."""
        self.task = new_task(args) if args.posted == NULL else args.posted
        self.task.transfer.request = <void*>self
        self.operation = &self.task.transfer.operation
        self.args = args[0]
        self.worker, self.job, self.call = team.worker, team.job, call
        self.releases_gil = args.view.descriptor.nbytes > NOGIL_BYTES
        return 0

    cdef void post(self) noexcept:
        if self.releases_gil:
            with nogil:
                post_task(self.task)
        else:
            post_task(self.task)

    cdef Team living_team(self):
        """Return the team, or None if the request no longer knows it."""
        raise NotImplementedError

    cdef object revocation(self):
        """Return the error to raise if the communicator has been revoked, and otherwise None."""
        return None

    cdef tuple ranks(self):
        cdef int peer = self.args.rank if self.args.rank >= 0 else self.task.transfer.rank
        return self.args.own_rank, peer

    cdef bint is_enqueued(self) except -1:
        return self.work is not None

    cdef object result_on(self, size_t stream):
        cdef Team team = self.living_team()
        if team is not None:
            self.work.order_before(stream, team.stream_work())
            return None
        from ucomm.core.cuda.completion import CompletionQueue

        # which housekeeping keeps while it has work
        self.work.order_before(stream, CompletionQueue())


cdef void release_request_task(request) noexcept:
    """Do what ``__dealloc__`` does, for a class with a free list."""
    release_task((<MessageRequest>request).task)


cdef str tag_text(MessageRequest request):
    if request.args.tag == ANY_VALUE:
        return "ANY"
    return repr(tag_of(
        request.args.tag, request.task.transfer.extra_header,
        request.task.transfer.extra_header_length))


cdef class SendRequest(MessageRequest):
    """The request of a send."""

    cdef int bind(self, Team team, const MessageArgs* args, str call) except -1:
        MessageRequest.bind(self, team, args, call)
        self.peer_indexes = team.peer_indexes
        if args.view.mem_info != NULL:
            self.weak_team = PyWeakref_NewRef(team, None)
        return 0

    cdef Team living_team(self):
        return None if self.weak_team is None else self.weak_team()

    cdef void account_for_finished_peer(self) noexcept:
        """Let an eager send to a rank that has finished succeed, as it would have just before.

        It uses credit all the same, so a loop that sends to that rank for ever still ends.
        """
        if self.operation.outcome != PEER_LEFT or self.is_undelivered:
            return
        lock(self.args.engine)
        self.is_undelivered = waits_for_receive(&self.args)
        if not self.is_undelivered:
            self.args.peer.credit -= credit_used(self.args.view.descriptor.nbytes)
            self.operation.outcome = DONE
        unlock(self.args.engine)

    cpdef bint _awaits_finished_ranks(self) except -1:
        self.account_for_finished_peer()
        return has_lost_its_peer(self)

    cdef int on_blocked(self) except -1:
        if (error := self.revocation()) is not None:
            raise error
        return 0

    cdef object finalize(self):
        self.account_for_finished_peer()
        drop_owner(self.task)
        cdef int64_t outcome = self.operation.outcome
        if outcome != DONE and not (outcome == CANCELLED and self.is_undelivered):
            raise failure(self.call, outcome, self.args.rank)

    cdef list wait_for_edges(self):
        if not is_pending(self.operation):
            return None
        return [{"any": [self.args.peer.peer_index], "team": self.peer_indexes}]

    cdef str describe(self):
        return f"{self.call} to rank {self.args.rank} with tag {tag_text(self)}"


@cython.final
@cython.internal
cdef class PooledSendRequest(SendRequest):
    """A plain ``SendRequest`` with a free list, which only a final class can have."""


cdef FreeList free_sends = new_free_list(PooledSendRequest, release_request_task)


cdef SendRequest new_send_request(Team team, const MessageArgs* args, str call):
    cdef PooledSendRequest request = <PooledSendRequest>take_from(free_sends)
    request.bind(team, args, call)
    return request


cdef inline bint has_lost_its_peer(Request request) noexcept:
    """Whether the engine has ended it because its peer has finished, and no wait has said so."""
    return (request.operation.outcome == PEER_LEFT and request.finalization == NOT_FINALIZED
            and not request.worker.engine.leaving)


cdef class RecvRequest(MessageRequest):
    """The request of a receive, up to the moment when the data is in its task's view."""

    cdef int bind(self, Team team, const MessageArgs* args, str call) except -1:
        self.team = team
        return MessageRequest.bind(self, team, args, call)

    cdef Team living_team(self):
        return self.team

    cdef int release_team(self) except -1:
        self.team = None
        return 0

    cdef int finished(self) except -1:
        release_team_if_finished(self)
        return MessageRequest.finished(self)

    cdef bint has_message(self, int64_t outcome) except -1:
        """Begin ``finalize``: raise the error, or return False if the receive was cancelled."""
        cdef bint has_matched = outcome == DONE or outcome == DOES_NOT_FIT
        error = None
        if not has_matched and (outcome != CANCELLED or self.args.engine.leaving):
            error = self.error_for(outcome, self.ranks()[1])
        if self.team is not None and not is_pending(self.operation):
            self.release_team()
        if error is not None:
            drop_owner(self.task)
            raise error
        return has_matched

    cdef object error_for(self, int64_t outcome, int rank):
        if outcome != PEER_LEFT or self.task.transfer.peer != NULL:
            return failure(self.call, outcome, rank)
        return errors.RankFailedError(
            f"{self.describe()}: every other rank has finished and left the job; "
            "check that the ranks make matching calls",
            [rank for rank in range(self.team.remote_size)
             if self.team.remote_peers[rank].departure_handled])

    cpdef bint _awaits_finished_ranks(self) except -1:
        cdef Engine* engine = self.args.engine
        cdef int absent = -1
        if engine.departures and is_pending(self.operation) and not engine.inherited:
            lock(engine)
            if is_unmatched(self):  # it is from any rank, so this one may yet send
                absent = find_fatal_departure(self)
            unlock(engine)
        if absent >= 0:
            return self.team.remote_peers[absent].departure == PEER_LEFT
        return has_lost_its_peer(self)

    cdef int on_blocked(self) except -1:
        cdef bint is_revoked = self.revocation() is not None
        cdef int absent
        lock(self.args.engine)
        if is_revoked:
            cancel_receive(self.args.engine, &self.task.transfer, ABANDONED)
        elif is_unmatched(self) and (absent := find_fatal_departure(self)) >= 0:
            self.task.transfer.rank = absent
            cancel_receive(self.args.engine, &self.task.transfer,
                           self.team.remote_peers[absent].departure)
        unlock_after_change(self.args.engine)
        return 0

    cdef bint try_cancel(self) except -1:
        lock(self.args.engine)
        cdef bint cancelled = cancel_receive(self.args.engine, &self.task.transfer, CANCELLED)
        unlock_after_change(self.args.engine)
        return cancelled

    cdef list wait_for_edges(self):
        return possible_senders(self) if is_unmatched(self) else None

    cdef str describe(self):
        source = "any rank" if self.args.rank < 0 else f"rank {self.args.rank}"
        return f"{self.call} from {source} with tag {tag_text(self)}"


cdef inline bint is_unmatched(RecvRequest request) noexcept:
    return request.task.transfer.entry.link.next != NULL


cdef inline int release_team_if_finished(RecvRequest request) except -1:
    """Drop the reference to the team, unless the receive is still pending.

    It is if its source has finished, or if its ``await`` was cancelled.
    """
    cdef int64_t outcome = request.operation.outcome
    if request.team is not None and outcome != PENDING and outcome != PEER_LEFT and not (
            outcome == CANCELLED and request.interrupted):
        request.release_team()
    return 0


cdef list possible_senders(RecvRequest request):
    """Return the wait-for edges of a receive that nothing has matched."""
    cdef Team team = request.team
    cdef Peer* own = request.args.engine.own_peer
    cdef int rank
    if request.args.rank >= 0:
        return [{"any": [request.args.peer.peer_index], "team": team.peer_indexes}]
    others = [team.remote_peers[rank].peer_index for rank in range(team.remote_size)
              if team.remote_peers[rank] != own and team.remote_peers[rank].departure != PEER_LEFT]
    return [{"any": others or [own.peer_index], "team": team.peer_indexes}]


cdef int find_fatal_departure(RecvRequest request) noexcept:
    """Return the rank whose departure means that no message will come, or -1. It needs the lock.

    For a receive from any rank, that is so once one has failed, or all the others have finished.
    """
    cdef Engine* engine = request.args.engine
    cdef Peer* peer
    cdef int rank
    cdef int finished = -1
    cdef bint has_sender = False
    if request.args.rank >= 0:
        return request.args.rank if request.args.peer.departure_handled else -1
    for rank in range(request.team.remote_size if engine.departures else 0):
        peer = request.team.remote_peers[rank]
        if not peer.departure_handled:
            has_sender |= peer != engine.own_peer
        elif peer.departure == PEER_LEFT or (request.excused != NULL and request.excused[rank]):
            finished = rank
        else:
            return rank
    return -1 if has_sender else finished


cdef Request post_requests(SendRequest send, RecvRequest receive):
    """Post a send, a receive or both, unless that has been done. Returns the call's request."""
    if send is not None and not send.task.is_posted:
        send.post()
    if receive is None:
        return send
    if not receive.task.is_posted:
        receive.post()
    if send is None:
        return receive
    cdef SendRecvRequest both = <SendRecvRequest>take_from(free_sendrecvs)
    both.worker, both.operation = receive.worker, &both.joint
    both.send, both.receive = send, receive
    both.finalizes_early, both.stream = receive.finalizes_early, receive.stream
    return both


@cython.final
cdef class SendRecvRequest(StreamRequest):
    """A send and a receive as one request. With no peers, both are None."""

    cdef object run(self, double deadline):
        if self.send is None or (spin_for(self.receive) and spin_for(self.send)):
            before_returning(self.worker)
            return self.finalize()
        self.resume(None)
        return self.run_fully(deadline)

    cdef Request release_to_caller(self):
        self.resume(None)
        return Request.release_to_caller(self)

    cdef int resume(self, Request step) except -1:
        cdef bint is_unanswered = False
        if self.send is not None:
            self.send.hold()
            if self.receive.hold_for(self):
                return 0
            release_team_if_finished(self.receive)
            if self.receive.operation.outcome != DONE:
                # If the peer's receive has failed too, nothing will ever take what we send.
                is_unanswered = self.receive._awaits_finished_ranks()
            elif self.send.hold_for(self):
                return 0
            else:
                is_unanswered = self.send._awaits_finished_ranks()
        lock(self.worker.engine)
        complete(self.worker.engine, &self.joint, PEER_LEFT if is_unanswered else DONE)
        unlock_after_change(self.worker.engine)
        return 0

    cpdef bint _awaits_finished_ranks(self) except -1:
        if is_pending(&self.joint):
            return self.receive._awaits_finished_ranks()
        return has_lost_its_peer(self) and self.send.operation.outcome in (PENDING, DONE, PEER_LEFT)

    cdef int cancel_unanswered(self) except -1:
        """Cancel the half whose peer has finished. A message that has arrived stays the result."""
        cdef Request step
        if is_pending(self.send.operation):  # to another rank, so its buffer is still in use
            return 0
        for step in (self.send, self.receive):
            if step._awaits_finished_ranks():
                step.cancel_unanswered()
        return Request.cancel_unanswered(self)

    cdef int on_blocked(self) except -1:
        return 0 if self.receive is None else self.receive.on_blocked()

    cdef list wait_for_edges(self):
        return (self.receive if is_pending(self.receive.operation) else self.send).wait_for_edges()

    cdef bint is_enqueued(self) except -1:
        return self.send is not None and can_order(self.send) and can_order(self.receive)

    cdef object finalize(self):
        return self.result_on(0)

    cdef object result_on(self, size_t stream):
        """A ``stream`` of 0 stands for the host."""
        if self.send is None:
            return None
        try:
            result = step_result(self.receive, stream)
        except Exception as error:
            if not is_interrupt(error):  # whose request still gives the result
                error.request = self.send if is_pending(self.send.operation) else None
            raise
        try:
            step_result(self.send, stream)
        except errors.Error as error:
            error.payload = result
            raise
        return result

    cdef str describe(self):
        cdef Request step
        return " and ".join([
            step.describe() for step in (self.send, self.receive)
            if step is not None and is_pending(step.operation)]) or "sendrecv"


cdef void release_nothing(request) noexcept:
    pass


cdef FreeList free_sendrecvs = new_free_list(SendRecvRequest, release_nothing)


cdef inline bint can_order(MessageRequest step) except -1:
    return step.is_enqueued() if is_pending(step.operation) else step.operation.outcome == DONE


cdef inline object step_result(MessageRequest step, size_t stream):
    return step.result_on(stream) if stream and is_pending(step.operation) else step.outcome()


@cython.final
@cython.internal
cdef class ProbeRequest(Request):
    """The condition that a message waits which a receive would match. That is never posted."""

    cdef RecvRequest pattern
    cdef bint block
    cdef uint64_t new_context

    cdef bint is_met(self) except -1:
        cdef Engine* engine = self.worker.engine
        cdef Message message
        cdef char[MAX_EXTRA_HEADER] key
        cdef int64_t departure
        lock(engine)
        cdef int absent = find_fatal_departure(self.pattern)
        cdef Message* found = find_message(engine, &self.pattern.task.transfer)
        if found != NULL:
            message = found[0]
            memcpy(key, found.extra_header, found.extra_header_length)
            if self.new_context:
                move_message(engine, found, self.new_context)
        unlock(engine)
        if found == NULL:
            departure = PENDING if absent < 0 else self.pattern.team.remote_peers[absent].departure
            # MPI's probes, which can excuse ranks, tell a program that only polls of a failure.
            if departure != PENDING and (
                    self.block or (self.pattern.excused != NULL and departure != PEER_LEFT)):
                raise self.pattern.error_for(departure, absent)
            return False
        cdef Status status = Status.__new__(Status)
        status.source = message.rank
        status.tag = tag_of(message.key.tag, key, message.extra_header_length)
        status.nbytes = message.descriptor.nbytes
        self.result = status
        return True

    cdef int on_blocked(self) except -1:
        if (error := self.pattern.revocation()) is not None:
            raise error
        return 0

    cdef list wait_for_edges(self):
        return possible_senders(self.pattern)

    cdef str describe(self):
        return self.pattern.describe()


cdef Status probe(RecvRequest pattern, bint block, double deadline, uint64_t new_context):
    """Describe the message that a receive would match. Unless it blocks, None if there is none.

    Given a new context, the message moves there, where no other receive can take it.
    """
    cdef ProbeRequest request = ProbeRequest.__new__(ProbeRequest)
    cdef Engine* engine = pattern.worker.engine
    request.pattern, request.worker = pattern, pattern.worker
    request.new_context, request.block = new_context, block
    engine.waits += 1
    with nogil:
        drive(engine)
    try:
        if not request.is_met() and block:
            wait_for(request, deadline)
    finally:
        before_returning(request.worker)
    return request.result
