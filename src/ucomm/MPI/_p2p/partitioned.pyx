"""Partitioned messages: ``Psend_init`` and ``Precv_init``, as ordinary messages that stay hidden.

The two requests *match* once. The sender offers its terms at ``Psend_init``, under the program's
tag, and the receiver answers with its own at its first ``Start``. From both, each side works out
the same cuts:

- A *unit* is the fewest of the sender's partitions that fill whole items of the receiver's
  datatype. Usually that is one.
- A *chunk* is a run of units that travels as one message, because small messages cost more than
  their bytes. The receiver posts a receive for each at ``Start``.

A chunk is sent when all of it is ready. If a round of progress finds one partly ready, the sender
*splits* it, so that no ready partition waits for another: an empty message takes its place, and
its units then travel one by one.
"""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memchr, memcpy, memset

from ucomm.core.buffers.buffer cimport Buffer, dtype_text, is_plain
from ucomm.core.datatype.reduction cimport UINT8
from ucomm.core.datatype.view cimport BufferView, Descriptor
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.interrupts cimport despite_interrupt, is_interrupt, postpone, raise_postponed
from ucomm.core.sys.list cimport detach, insert_before
from ucomm.core.transport.context_ids cimport AGREEMENT_CONTEXT, INTERNAL_BIT
from ucomm.core.transport.engine cimport (
    DONE, Completion, Engine, ProgressHook, complete, is_pending, is_ready, lock, signal_event,
    unlock_after_change)
from ucomm.core.worker.message_task cimport MessageArgs
from ucomm.core.worker.request cimport NOGIL_BYTES, before_returning
from ucomm.core.worker.request cimport Request as Native
from ucomm.MPI._base.comm_state cimport ANY_SOURCE, ANY_TAG, PROC_NULL, CommState, state_of
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport (
    MessageOwner, MessageSpec, describe_items, describe_run, open_exporter, product_overflows,
    renew, types_clash)
from ucomm.MPI._datatype.msgspec cimport parse_message
from ucomm.MPI._datatype.typemap cimport TypeMap
from ucomm.MPI._p2p.requests cimport (
    STANDARD, PartitionedRequest, PersistentOp, address_receive, address_send, fill_status,
    new_receive, new_send, persistent)
from ucomm.MPI._p2p.status cimport Status
from ucomm.runtime.p2p.requests cimport MessageRequest

from math import gcd

from ucomm.errors import ClosedError, Error, MismatchError
from ucomm.MPI._base.constants import ERR_ARG, ERR_COUNT, ERR_TYPE
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._base.errors import failure, revoked_error
from ucomm.MPI._base.info import hints_of

cdef enum:
    CHUNK_BYTES = 65536  # unless a unit is larger
    MAX_SHIFT = 10  # which bounds the cost of a split
    LISTED_PARTITIONS = 8

cdef enum:  # the states of a sender's chunk
    IDLE
    BEGUN  # so the next round of progress splits it
    SPLIT
    SENT

cdef struct Terms:  # what one side tells the other
    int64_t number  # of the sender's request, among those of its process
    int64_t partitions
    int64_t nbytes  # of all partitions
    int64_t item_bytes
    int64_t dtype  # in an answer: the sender's, if the receiver's suits that

# A tag is the request's number, and then a message's: 2 c for chunk c, 2 u + 1 for unit u, or this.
cdef uint32_t ANSWER = 0xffffffffu
cdef int64_t sends_made = 0


cdef inline bint all_set(const char* flags, int64_t first, int64_t count) noexcept:
    return flags[first + count - 1] and memchr(flags + first, 0, count) == NULL


# These two spare a single ``Pready`` the calls of the C library.

cdef inline const char* first_set(const char* flags, int count) noexcept:
    return NULL if count == 1 and not flags[0] else <const char*>memchr(flags, True, count)


cdef inline void set_all(char* flags, int count) noexcept:
    flags[0] = True
    if count > 1:
        memset(flags, True, count)


def init_request(Handle comm, bint is_receive, buf, int partitions, int rank, int tag, info):
    """Return the persistent request of ``Psend_init`` or ``Precv_init``."""
    cdef PartitionedOp op = PartitionedOp.__new__(PartitionedOp)
    op.call = "Precv_init" if is_receive else "Psend_init"
    op.is_receive, op.rank, op.tag, op.partitions = is_receive, rank, tag, partitions
    hints_of(info, op.call)
    try:
        op.state = state_of(comm, op.call)
        if partitions < 1:
            raise failure(ERR_ARG, f"{op.call}: partitions is {partitions}, but must be at least 1")
        if rank != PROC_NULL:
            op.parse(buf)
            op.start_matching()
    except Error as error:
        raise report(comm, error)
    return persistent(op, comm)


@cython.final
@cython.internal
cdef class PartitionedOp(PersistentOp):
    """The state of a partitioned request: its buffer, its peer, and where the data is cut."""

    cdef CommState state
    cdef str call
    cdef bint is_receive
    cdef int rank, tag  # with wildcards, until it has matched
    cdef int partitions
    cdef MessageSpec message
    cdef object owner
    cdef int64_t items
    cdef Terms terms
    cdef bytearray their_terms
    cdef MessageRequest matching  # the receive of those; None once they have been read
    cdef object error  # after which the two sides are out of step for good
    cdef int units, unit_partitions
    cdef int shift  # a chunk has 2**shift units
    cdef int64_t unit_items

    def __dealloc__(self):
        # A receive still takes its offer, or the later ones would match the wrong sends.
        if not (self.is_receive or self.matching is None or self.matching.args.engine.inherited):
            self.matching.try_cancel()

    cdef int parse(self, buf) except -1:
        cdef BufferView whole
        self.owner = parse_message(&self.message, buf, self.is_receive, self.partitions)
        if product_overflows(self.message.count, self.partitions, &self.items):
            raise failure(ERR_COUNT, f"{self.call}: the partitions are more than any memory holds")
        describe_items(&whole, &self.message, self.owner, 0, self.items)  # which checks the bounds
        self.terms = Terms(0, self.partitions, whole.descriptor.nbytes,
                           (<TypeMap>self.message.typemap).size, whole.descriptor.dtype)
        return 0

    # Messages. Offers have a context to themselves, where a wildcard can match nothing else.

    cdef MessageRequest new_message(self, MessageArgs* args, bint receives, owner, int64_t tag):
        """Return a send or receive, not yet posted. With ANY_TAG for ``tag`` it is of an offer."""
        cdef uint64_t bits = INTERNAL_BIT
        if receives:
            address_receive(args, self.state, owner, self.rank, self.tag, self.call)
        else:
            address_send(args, self.state, owner, self.rank, self.tag, STANDARD, self.call)
        if tag == ANY_TAG:
            bits |= AGREEMENT_CONTEXT
        else:
            args.tag = self.terms.number << 32 | tag
        args.context |= bits
        if receives:
            return new_receive(self.state, args, self.call)
        return new_send(self.state, args, self.call)

    cdef MessageRequest new_data_message(self, uint32_t number, int first, int count):
        """Return the send or receive of some units."""
        cdef MessageArgs args
        kept = describe_items(&args.view, &self.message, self.owner, first * self.unit_items,
                              count * self.unit_items)
        return self.new_message(&args, self.is_receive, (self.owner, kept), number)

    cdef MessageRequest post_terms(self, bint receives):
        """Post the send of this side's terms, or the receive of the other's."""
        cdef MessageArgs args
        cdef bytearray memory = bytearray(sizeof(Terms))
        if receives:
            self.their_terms = memory
        else:
            memcpy(<char*>memory, &self.terms, sizeof(Terms))
        describe_run(&args.view, memory, sizeof(Terms), sizeof(Terms), UINT8)
        cdef MessageRequest request = self.new_message(
            &args, receives, memory, ANY_TAG if receives == self.is_receive else <int64_t>ANSWER)
        request.post()
        request.hold()
        return request

    # Matching

    cdef int start_matching(self) except -1:
        global sends_made
        if not self.is_receive:
            sends_made += 1
            self.terms.number = sends_made & 0x7fffffff
            self.post_terms(False)
        self.matching = self.post_terms(True)
        return before_returning(self.state.team.worker)

    cdef int match(self) except -1:
        """Read the other side's terms, answer an offer, and cut the data."""
        cdef Terms theirs
        cdef Descriptor offered
        cdef Status status
        memcpy(&theirs, <char*>self.their_terms, sizeof(Terms))
        if self.is_receive:
            status = Status()
            fill_status(status, self.matching)
            self.rank, self.tag, self.terms.number = status.source, status.tag, theirs.number
            offered = self.matching.task.view.descriptor
            offered.dtype, offered.nbytes = theirs.dtype, theirs.nbytes
            if not types_clash(self.terms.dtype, &offered):
                self.terms.dtype = theirs.dtype
            self.post_terms(False)
        self.cut(theirs if self.is_receive else self.terms,
                 self.terms if self.is_receive else theirs)
        self.matching = None
        return 0

    cdef int cut(self, Terms send, Terms receive) except -1:
        if send.nbytes != receive.nbytes:
            raise MismatchError(
                f"{self.describe()}: the sender has {send.nbytes} bytes in {send.partitions} "
                f"partitions, but the receiver {receive.nbytes} in {receive.partitions}; the "
                "bytes must be equal")
        if send.dtype != receive.dtype:
            raise failure(
                ERR_TYPE,
                f"{self.describe()}: the sender has {dtype_text(send.dtype)}, but the receiver "
                f"{dtype_text(receive.dtype)}. Use the same type on both sides, or MPI.BYTE.")
        cdef int64_t unit_partitions = send.partitions if send.nbytes == 0 else (
            receive.item_bytes // gcd(receive.item_bytes, send.nbytes // send.partitions))
        self.unit_partitions, self.units = unit_partitions, send.partitions // unit_partitions
        self.unit_items = self.items // self.units
        while self.shift < MAX_SHIFT and send.nbytes // self.units <= CHUNK_BYTES >> self.shift + 1:
            self.shift += 1
        return 0

    cdef inline int units_in(self, int chunk) noexcept:
        return min(1 << self.shift, self.units - (chunk << self.shift))

    cdef str describe(self):
        peer = "any rank" if self.rank == ANY_SOURCE else f"rank {self.rank}"
        tag = "ANY" if self.tag == ANY_TAG else self.tag
        return f"{self.call} {'from' if self.is_receive else 'to'} {peer} with tag {tag}"

    # The calls of the request

    cdef Native begin(self):
        if self.error is not None:
            raise self.error
        cdef Transmission transmission
        if self.is_receive:
            if self.rank != PROC_NULL:
                renew(self.owner)
            transmission = Receiving.__new__(Receiving)
        else:
            transmission = Sending.__new__(Sending)
        transmission.start(self)
        return transmission

    cdef int mark_ready(self, str call, int low, int high) except -1:
        cdef Sending sending = self.sending(call)
        cdef Buffer device = self.export_again()
        if low > <int64_t>high + 1:
            raise failure(ERR_ARG, f"{call}: the range from {low} to {high} runs backwards")
        if low <= high:
            sending.claim(call, low, high)
            sending.release(low, high, device)
        return self.end_call()

    cdef int mark_listed(self, list partitions) except -1:
        cdef Sending sending = self.sending("Pready_list")
        cdef Buffer device = self.export_again()
        cdef Py_ssize_t index
        for index in range(len(partitions)):
            try:
                sending.claim("Pready_list", partitions[index], partitions[index])
            except BaseException:
                for partition in partitions[:index]:
                    sending.unclaim(partition)
                raise
        for partition in partitions:
            sending.release(partition, partition, device)
        return self.end_call()

    cdef bint has_arrived(self, int partition) except -1:
        if not self.is_receive:
            return PersistentOp.has_arrived(self, partition)
        self.require_partition("Parrived", partition)
        return self.active is None or (<Receiving>self.active).has_arrived(partition)

    cdef inline Sending sending(self, str call):
        if self.is_receive or self.active is None:
            self.refuse(call, "a partitioned send that has been started")
        return <Sending>self.active

    cdef inline int require_partition(self, str call, int partition) except -1:
        if not 0 <= partition < self.partitions:
            raise failure(
                ERR_ARG,
                f"{call}: there is no partition {partition}, only 0 to {self.partitions - 1}")
        return 0

    cdef inline Buffer export_again(self):
        """Return a device array anew, to learn of the work queued on it since. None on the host."""
        cdef MessageSpec unused
        if self.rank == PROC_NULL or is_plain(self.owner) or (
                (<MessageOwner>self.owner).device is None):
            return None
        return open_exporter(&unused, (<MessageOwner>self.owner).obj, True, False).device

    cdef inline int end_call(self) except -1:
        before_returning(self.state.team.worker)
        return raise_postponed()


@cython.internal
cdef class Transmission(PartitionedRequest):
    """One use of a partitioned request, from ``Start`` to its end. Its steps are messages."""

    cdef Completion completion
    cdef PartitionedOp op
    cdef set steps  # that are pending
    cdef int64_t remaining  # units, and a sender's empty messages
    cdef char* flags  # the subclass's

    def __dealloc__(self):
        free(self.flags)

    cdef int start(self, PartitionedOp op) except -1:
        self.op, self.state, self.steps = op, op.state, set()
        self.worker, self.operation = op.state.team.worker, &self.completion
        self.releases_gil = op.terms.nbytes > NOGIL_BYTES
        self.source, self.tag = PROC_NULL, ANY_TAG
        if op.rank == PROC_NULL:
            self.completion.outcome = DONE
        elif op.matching is not None:
            self.follow(op.matching)
        else:
            try:
                self.on_matched()
            except BaseException as error:
                self.fail(error)
        return 0

    cdef int on_matched(self) except -1:
        """Begin to move data, now that the cuts are known."""
        raise NotImplementedError

    cdef int on_moved(self, MessageRequest step, int first, int count) except -1:
        """Account for a message that has finished, which stood for these units."""
        raise NotImplementedError

    cdef int post(self, uint32_t number, int first, int count) except -1:
        cdef MessageRequest step = despite_interrupt(
            lambda: self.op.new_data_message(number, first, count))
        if is_pending(self.operation):
            step.post()
            self.follow(step)
        return 0

    cdef int follow(self, Native step) except -1:
        if not step.hold_for(self):
            return self.resume(step)
        self.steps.add(step)
        return 0

    cdef int resume(self, Native step) except -1:
        self.steps.discard(step)
        if is_pending(self.operation):
            try:
                self.conclude(step)
            except BaseException as error:  # which is not for the call that happens to collect
                self.fail(error)
        return 0

    cdef int conclude(self, Native step) except -1:
        step.outcome()
        if step is self.op.matching:
            self.op.match()
            return self.on_matched()
        cdef uint32_t number = <uint32_t>(<MessageRequest>step).args.tag
        cdef int index = number >> 1
        if number & 1:
            self.on_moved(<MessageRequest>step, index, 1)
        else:
            self.on_moved(<MessageRequest>step, index << self.op.shift, self.op.units_in(index))
        return 0 if self.remaining else self.end()

    cdef int end(self) except -1:
        cdef Native step
        if not is_pending(self.operation):
            return 0
        lock(self.worker.engine)
        complete(self.worker.engine, self.operation, DONE)
        unlock_after_change(self.worker.engine)
        if self.steps:
            for step in list(self.steps):
                step.try_cancel()
        return 0

    cdef int fail(self, error) except -1:
        if is_interrupt(error):
            postpone(error)
            error = ClosedError(f"{self.op.describe()} was interrupted, and cannot go on")
        if is_pending(self.operation):
            self.op.error = error
        return self.end()

    cdef object finalize(self):
        if self.op.error is not None:
            raise self.op.error

    cdef int on_blocked(self) except -1:
        if not is_pending(self.operation):
            return 0
        if self.state.is_revoked():
            return self.fail(revoked_error(self.op.call))
        return 0 if self.op.matching is None else self.op.matching.on_blocked()

    cdef list wait_for_edges(self):
        cdef Native step
        edges = None
        for step in list(self.steps):  # all of which have the same peer
            edges = step.wait_for_edges() if is_pending(step.operation) else None
            if edges is None:
                break
        return edges

    cdef str describe(self):
        return self.op.describe() + (", yet to be matched" if self.op.matching is not None else "")


@cython.final
@cython.internal
cdef class Receiving(Transmission):
    """A partitioned receive. Its flags say which units have arrived."""

    cdef int on_matched(self) except -1:
        cdef PartitionedOp op = self.op
        cdef int chunk
        self.source, self.tag, self.count = op.rank, op.tag, op.terms.nbytes
        self.flags, self.remaining = new_flags(op.units), op.units
        for chunk in range(((op.units - 1) >> op.shift) + 1):
            self.post(2 * <uint32_t>chunk, chunk << op.shift, op.units_in(chunk))
        return 0

    cdef int on_moved(self, MessageRequest step, int first, int count) except -1:
        cdef int unit
        if count > 1 and step.task.view.descriptor.nbytes == 0:
            for unit in range(first, first + count):
                self.post(2 * <uint32_t>unit + 1, unit, 1)
        else:
            set_all(self.flags + first, count)
            self.remaining -= count
        return 0

    cdef bint has_arrived(self, int64_t partition) except -1:
        cdef int64_t units = self.op.units
        cdef int64_t first = partition * units // self.op.partitions
        cdef int64_t last = ((partition + 1) * units - 1) // self.op.partitions
        if self.flags != NULL and all_set(self.flags, first, last - first + 1):
            return True
        self.finalize()
        return not is_pending(self.operation)


@cython.final
@cython.internal
cdef class Sending(Transmission):
    """A partitioned send. A partition is *claimed* by ``Pready``, and ready once a GPU is done."""

    cdef char* claimed  # by partition
    cdef char* ready
    cdef char* sent  # by unit, in chunks that are split
    cdef char* chunks  # IDLE and so on
    cdef int unclaimed
    cdef list begun  # the chunks that the next round of progress looks at; or None

    cdef int start(self, PartitionedOp op) except -1:
        cdef int64_t most = op.partitions  # and so of units and chunks
        self.claimed = self.flags = new_flags(4 * most)
        self.ready, self.sent = self.flags + most, self.flags + 2 * most
        self.chunks, self.unclaimed = self.flags + 3 * most, op.partitions
        return Transmission.start(self, op)

    cdef inline int claim(self, str call, int low, int high) except -1:
        self.op.require_partition(call, low)
        self.op.require_partition(call, high)
        cdef const char* twice = first_set(self.claimed + low, high - low + 1)
        if twice != NULL:
            raise failure(
                ERR_ARG, f"{call}: partition {twice - self.claimed} is marked as ready already")
        set_all(self.claimed + low, high - low + 1)
        self.unclaimed -= high - low + 1
        if not self.unclaimed:  # which changes the edges that a wait for several has kept
            lock(self.worker.engine)
            signal_event(self.worker.engine)
            unlock_after_change(self.worker.engine)
        return 0

    cdef void unclaim(self, int partition) noexcept:
        self.claimed[partition] = False
        self.unclaimed += 1

    cdef int release(self, int low, int high, Buffer device) except -1:
        """Send what these partitions complete, once any work on their device has finished."""
        if not is_pending(self.operation):
            return 0
        try:
            if device is not None:
                return self.follow(defer(self, device, low, high))
            set_all(self.ready + low, high - low + 1)
            if self.op.matching is None:
                self.send_around(low, high)
        except BaseException as error:
            self.fail(error)
        return 0

    cdef int on_matched(self) except -1:
        self.remaining = self.op.units
        if self.unclaimed < self.op.partitions:
            self.send_around(0, self.op.partitions - 1)
        return 0

    cdef inline bint are_ready(self, int first, int count) noexcept:
        return all_set(
            self.ready, first * self.op.unit_partitions, count * self.op.unit_partitions)

    cdef int send_around(self, int low, int high) except -1:
        """Send what is ready of the chunks that hold these partitions."""
        cdef PartitionedOp op = self.op
        cdef int chunk, first, count
        if op.unit_partitions > 1:
            low, high = low // op.unit_partitions, high // op.unit_partitions
        for chunk in range(low >> op.shift, (high >> op.shift) + 1):
            first, count = chunk << op.shift, op.units_in(chunk)
            if self.chunks[chunk] == SPLIT:
                self.send_units(max(first, low), min(first + count - 1, high))
            elif self.chunks[chunk] != SENT and self.are_ready(first, count):
                self.chunks[chunk] = SENT
                self.post(2 * <uint32_t>chunk, first, count)
            elif self.chunks[chunk] == IDLE and count > 1:
                self.split_soon(chunk)
        return 0

    cdef int send_units(self, int first, int last) except -1:
        cdef int unit
        for unit in range(first, last + 1):
            if not self.sent[unit] and self.are_ready(unit, 1):
                self.sent[unit] = True
                self.post(2 * <uint32_t>unit + 1, unit, 1)
        return 0

    cdef int split_soon(self, int chunk) except -1:
        self.chunks[chunk] = BEGUN
        if self.begun is not None:
            self.begun.append(chunk)
            return 0
        self.begun = [chunk]
        return self.follow(defer(self, None, 0, 0))

    cdef int split(self, int chunk) except -1:
        """Split a chunk that has been begun, unless it has been sent, or has no ready unit."""
        cdef int first = chunk << self.op.shift
        cdef int last = first + self.op.units_in(chunk) - 1
        cdef int unit
        if self.chunks[chunk] != BEGUN:
            return 0
        self.chunks[chunk] = IDLE
        for unit in range(first, last + 1):
            if self.are_ready(unit, 1):
                self.chunks[chunk] = SPLIT
                self.remaining += 1
                self.post(2 * <uint32_t>chunk, first, 0)
                return self.send_units(unit, last)
        return 0

    cdef int conclude(self, Native step) except -1:
        if type(step) is not Deferral:
            return Transmission.conclude(self, step)
        if (<Deferral>step).device is not None:
            return self.release((<Deferral>step).low, (<Deferral>step).high, None)
        begun, self.begun = self.begun, None
        for chunk in begun:
            self.split(chunk)
        return 0

    cdef int on_moved(self, MessageRequest step, int first, int count) except -1:
        self.remaining -= count if step.args.view.descriptor.nbytes else 1
        return 0

    cdef list wait_for_edges(self):
        if self.unclaimed:  # so only this rank can end the wait
            own = self.worker.engine.own_peer.peer_index
            return [{"any": [own], "team": self.state.team.peer_indexes}]
        return Transmission.wait_for_edges(self)

    cdef str describe(self):
        cdef int partition
        if not self.unclaimed:
            return Transmission.describe(self)
        lacking = []
        for partition in range(self.op.partitions):
            if not self.claimed[partition] and len(lacking) < LISTED_PARTITIONS:
                lacking.append(str(partition))
        more = ", ..." * (self.unclaimed > len(lacking))
        return f"{self.op.describe()}, which lacks Pready({', '.join(lacking)}{more})"


cdef char* new_flags(int64_t count) except NULL:
    cdef char* flags = <char*>calloc(count, 1)
    if flags == NULL:
        raise MemoryError()
    return flags


# Work that waits for a round of progress

cdef struct Poll:
    ProgressHook hook
    Completion completion
    Engine* engine
    const BufferView* view  # whose device must be ready first; or NULL


@cython.final
@cython.internal
cdef class Deferral(Native):
    """A step that ends in the next round of progress; with a ``device``, once that is ready."""

    cdef Poll poll
    cdef Buffer device
    cdef int low, high  # the partitions that wait for that

    cdef str describe(self):
        return "the partitions of a send that are yet to be posted"

    cdef bint try_cancel(self) except -1:
        lock(self.poll.engine)
        if is_pending(self.operation):
            end_poll(&self.poll)
        unlock_after_change(self.poll.engine)
        return True


cdef Deferral defer(Native whole, Buffer device, int low, int high):
    cdef Deferral step = Deferral.__new__(Deferral)
    step.worker, step.operation = whole.worker, &step.poll.completion
    step.device, step.low, step.high = device, low, high
    step.poll.engine, step.poll.hook.advance = whole.worker.engine, advance_poll
    if device is not None:
        step.poll.view = &device.view
    step.hold()  # before the engine can reach its memory
    lock(step.poll.engine)
    insert_before(&step.poll.engine.hooks, &step.poll.hook.link)
    unlock_after_change(step.poll.engine)
    return step


cdef bint advance_poll(ProgressHook* hook) noexcept nogil:
    cdef Poll* poll = <Poll*>hook
    if not is_ready(poll.engine, poll.view):
        return False
    end_poll(poll)
    return True


cdef void end_poll(Poll* poll) noexcept nogil:
    detach(&poll.hook.link)
    complete(poll.engine, &poll.completion, DONE)
