"""A rank's state in a window, and its accesses to the memory that it has mapped."""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from ucomm.core.buffers.buffer cimport Buffer, device_error, require_intact, type_fingerprint
from ucomm.core.datatype.layout cimport pack, unpack
from ucomm.core.datatype.view cimport BufferView, copy_data, describe_bytes, unpack_view
from ucomm.core.rma.bulk cimport cancel_bulk, cancel_bulk_within
from ucomm.core.rma.protocol cimport (
    advance_targets, cancel_accesses, compare_regions, serve_request, take_answer, take_bulk_answer,
    tdelete, tdestroy, tsearch)
from ucomm.core.rma.state cimport (
    ANSWER, BULK_ANSWER, KEEP, LOCK_STATE, MESSAGE_BYTES, ORPHANED, SWAP_IF, Locks, RmaArgs,
    RmaHeader, RmaState, Target, combine, keep_advancing, locks_bytes, read_any)
from ucomm.core.rma.ucx_rma cimport close_remote
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.interrupts cimport is_interrupt, postpone, raise_at_next_bytecode
from ucomm.core.sys.list cimport (
    Key, ListNode, add_entry, detach, insert_before, is_empty, make_empty, remove_entry)
from ucomm.core.sys.system cimport load_acquire, relax, replace_zero_acquire
from ucomm.core.transport.engine cimport (
    NO_MEMORY, PENDING, Engine, Peer, ProgressHook, lock, signal_event, unlock, unlock_after_change)
from ucomm.core.transport.peer_state cimport set_peer_state
from ucomm.core.worker.request cimport (
    NEVER, NOGIL_BYTES, Request, before_returning, failure, wait_for)
from ucomm.core.worker.worker cimport Worker

from ucomm.core.arrays.version_counters import increment_version, tensor_of


# Arriving messages, which go to the window's origin or target side

cdef struct DeferredRequest:  # a request that cannot be answered yet. Its body follows.
    ListNode link
    RmaHeader header
    size_t length


cdef void put_in_backlog(
        RmaState* rma, const RmaHeader* header, const char* body, size_t length) noexcept nogil:
    """Keep a request until the endpoint for its answer exists, after this round of progress."""
    cdef DeferredRequest* deferred = <DeferredRequest*>malloc(sizeof(DeferredRequest) + length)
    if deferred == NULL:
        rma.targets[header.rank].peer.broken = True  # or it would wait for the answer for ever
        set_peer_state(rma.targets[header.rank].peer, NO_MEMORY)
        return
    deferred.header = header[0]
    deferred.length = length
    memcpy(deferred + 1, body, length)
    insert_before(&rma.backlog, &deferred.link)
    keep_advancing(rma)


cdef void on_message(void* owner, Peer* sender, const char* data, size_t length) noexcept nogil:
    cdef RmaState* rma = <RmaState*>owner
    cdef RmaHeader header
    if length < sizeof(RmaHeader):
        return
    memcpy(&header, data, sizeof(RmaHeader))
    data += sizeof(RmaHeader)
    length -= sizeof(RmaHeader)
    if not 0 <= header.rank < rma.size or rma.targets[header.rank].peer != sender:
        return
    if header.kind == LOCK_STATE:
        if (0 <= header.low < rma.size and ORPHANED - rma.size < header.value < rma.size
                and rma.targets[header.low].lock_serial == header.serial):
            rma.targets[header.low].lock_state = header.value
            signal_event(rma.engine)
    elif rma.direct:
        return
    elif header.kind == ANSWER:
        take_answer(rma, &header, data, length)
    elif header.kind == BULK_ANSWER:
        take_bulk_answer(rma, &header, data, length)
    elif header.rank == rma.rank or (sender.is_connected and is_empty(&rma.backlog)):
        serve_request(rma, &header, data, length)
    else:
        put_in_backlog(rma, &header, data, length)


cdef bint clear_backlog(RmaState* rma, bint serving) noexcept nogil:
    cdef DeferredRequest* deferred
    cdef bint moved = not is_empty(&rma.backlog)
    while not is_empty(&rma.backlog):
        deferred = <DeferredRequest*>rma.backlog.next
        detach(&deferred.link)
        if serving and rma.targets[deferred.header.rank].peer.is_connected:
            serve_request(rma, &deferred.header, <char*>(deferred + 1), deferred.length)
        free(deferred)
    return moved


cdef bint advance_window(ProgressHook* hook) noexcept nogil:
    cdef RmaState* rma = <RmaState*>hook
    cdef bint moved = clear_backlog(rma, True) | advance_targets(rma)
    if is_empty(&rma.busy_targets):
        detach(&hook.link)
    return moved


# The exposed memory

cdef void keep_region(void* region) noexcept nogil:
    pass  # its attachment owns it


cdef void forget_regions(RmaState* rma) noexcept nogil:
    tdestroy(rma.regions, keep_region)
    rma.regions = NULL


@cython.final
cdef class Attachment:
    """An array that the other ranks can reach through the window."""


@cython.final
@cython.no_gc_clear
cdef class WinMemory:
    """The memory that a rank exposes in a window, and the engine's state for that.

    Peers can reach it from ``open`` to ``close``. The objects in ``kept`` live until then.
    """

    def __init__(self, Worker worker, uint64_t context, peer_indexes, int rank):
        cdef RmaState* rma = &self.rma
        self.worker = worker
        self.attachments = {}
        self.tensors = []
        self.kept = []
        rma.engine = worker.engine
        rma.has_rma = worker.has_rma
        rma.rank = rank
        rma.size = len(peer_indexes)
        rma.hook.advance = advance_window
        rma.listener.entry.key = Key(context, 0, 0)
        rma.listener.entry.owner = rma
        rma.listener.notify = on_message
        make_empty(&rma.busy_targets)
        make_empty(&rma.backlog)
        rma.targets = <Target*>calloc(rma.size, sizeof(Target))
        rma.locks = <Locks*>calloc(1, locks_bytes(rma.size))
        rma.outgoing = <char*>malloc(3 * MESSAGE_BYTES)
        if rma.targets == NULL or rma.locks == NULL or rma.outgoing == NULL:
            raise MemoryError()
        rma.answer = rma.outgoing + MESSAGE_BYTES
        rma.operands = rma.answer + MESSAGE_BYTES
        for rank, peer_index in enumerate(peer_indexes):
            rma.targets[rank].peer = worker.engine.peers[<int>peer_index]
            make_empty(&rma.targets[rank].unsent)
            make_empty(&rma.targets[rank].unanswered)

    def __dealloc__(self):
        forget_regions(&self.rma)
        for rank in range(0 if self.rma.targets == NULL else self.rma.size):
            free(self.rma.targets[rank].own_bulk)
            free(self.rma.targets[rank].served_bulk)
        free(self.rma.targets)
        free(self.rma.locks)
        free(self.rma.outgoing)

    cdef int open(self, bint direct) except -1:
        """Start handling messages. Unless the window is direct, the progress thread serves them."""
        cdef Engine* engine = self.rma.engine
        Py_INCREF(self)  # peers may reach it until it is closed, even in the exit handler
        self.rma.direct = direct
        self.is_served = not direct and self.rma.size > 1
        lock(engine)
        add_entry(&engine.control_handlers, &self.rma.listener.entry)
        engine.outstanding += self.is_served
        unlock(engine)
        return 0

    cdef int attach(self, Buffer buffer, int64_t address, owner) except -1:
        """Expose a buffer. ``owner`` is the program's object whose memory it is."""
        cdef Attachment attachment = Attachment.__new__(Attachment)
        attachment.tensor = tensor_of(owner)
        attachment.buffer = buffer
        attachment.region.address = address
        attachment.region.view = buffer.view
        attachment.region.view.descriptor.fingerprint = type_fingerprint(buffer)
        is_new = self.attachments.setdefault(address, attachment) is attachment
        lock(self.rma.engine)
        cdef void** node = <void**>tsearch(&attachment.region, &self.rma.regions, compare_regions)
        cdef bint is_added = node != NULL and node[0] == &attachment.region
        unlock(self.rma.engine)
        if not is_added:
            if is_new:
                del self.attachments[address]
            raise MemoryError() if node == NULL else ValueError(
                "attach: the array overlaps one that is attached already")
        if attachment.tensor is not None:
            self.tensors.append(attachment)
        return 0

    cdef int detach_at(self, int64_t address) except -1:
        cdef Attachment attachment = self.attachments.pop(address)
        cdef int rank
        lock(self.rma.engine)
        tdelete(&attachment.region, &self.rma.regions, compare_regions)
        for rank in range(self.rma.size):
            cancel_bulk_within(self.rma.targets[rank].served_bulk, &attachment.region.view)
        unlock_after_change(self.rma.engine)
        if attachment.tensor is not None:
            self.increment_versions()
            self.tensors.remove(attachment)
        return 0

    cdef int increment_versions(self) except -1:
        """Increment the version counters of the tensors that accesses may have written to."""
        cdef Attachment attachment
        cdef bint written
        if not self.tensors:
            return 0
        for attachment in self.tensors[:]:
            lock(self.rma.engine)
            written, attachment.region.written = attachment.region.written, False
            unlock(self.rma.engine)
            if written or self.takes_rdma:
                increment_version(attachment.tensor)
        return 0

    cdef int close(self) except -1:
        """Stop serving, and release the memory. No peer may still be in an access."""
        cdef RmaState* rma = &self.rma
        cdef int rank
        if rma.listener.entry.link.next == NULL:
            return 0
        lock(rma.engine)
        remove_entry(&rma.engine.control_handlers, &rma.listener.entry)
        rma.engine.outstanding -= self.is_served
        rma.closing = True
        cancel_accesses(rma)
        clear_backlog(rma, False)
        forget_regions(rma)
        if rma.hook.link.next != NULL:
            detach(&rma.hook.link)
        for rank in range(rma.size):
            cancel_bulk(rma.targets[rank].served_bulk)
            close_remote(&rma.targets[rank].remote.mapping)
        unlock_after_change(rma.engine)
        while self.kept:
            self.kept.pop()  # a registration goes before its memory
        self.attachments = {}
        Py_DECREF(self)
        self.increment_versions()
        self.tensors = []
        return 0


# Accesses to a window whose memory this rank has mapped.
#
# Atomic operations hold the target's spinlock, which is in shared memory, for one chunk at a time.
# Taking it acquires and leaving it releases, which orders the items between them on any processor.

cdef enum:
    CHUNK_BYTES = 16384
    BRIEF_SPINS = 64

cdef double SPINLOCK_NAP_SECONDS = 5e-6  # leaving the spinlock wakes nobody


cdef int require_live_holder(WinMemory memory, int rank) except -1:
    """Raise if the holder of a spinlock has died, which blocks the atomics and the lock queue."""
    cdef Target* targets = memory.rma.targets
    cdef int64_t* spinlock = &targets[rank].locks.spinlock
    cdef int64_t holder = load_acquire(spinlock)
    if holder and targets[
            holder - 1].peer.departure != PENDING and load_acquire(spinlock) == holder:
        raise failure(f"an atomic operation on the window of rank {rank}",
                      targets[holder - 1].peer.departure, holder - 1)
    return 0


@cython.final
cdef class SpinlockWait(Request):
    """A wait that ends when this rank has taken the spinlock of a target."""

    cdef WinMemory memory
    cdef int rank

    cdef bint is_met(self) except -1:
        cdef int64_t* spinlock = &self.memory.rma.targets[self.rank].locks.spinlock
        cdef int64_t holder = self.memory.rma.rank + 1
        cdef int _
        for _ in range(BRIEF_SPINS):
            if not load_acquire(spinlock) and replace_zero_acquire(spinlock, holder):
                return True
            relax()
        require_live_holder(self.memory, self.rank)
        return False

    cdef str describe(self):
        return f"an atomic operation on the window of rank {self.rank}"


cdef int await_spinlock(WinMemory memory, int rank, double deadline) except -1:
    cdef SpinlockWait condition = SpinlockWait.__new__(SpinlockWait)
    condition.worker = memory.worker
    condition.memory = memory
    condition.rank = rank
    try:
        wait_for(condition, deadline, SPINLOCK_NAP_SECONDS)
    except BaseException:
        before_returning(memory.worker)
        raise
    return 0


cdef int copy_without_gil(char* items, RmaArgs* args) except -1:
    cdef BufferView place
    cdef bint copied = True
    describe_bytes(&place, items, args.nbytes)
    place.layout = args.layout
    with nogil:
        if is_one_copy(args):
            copy_run(items, args)
        elif args.fetches:
            copied = copy_data(&args.result, &place)
        else:
            copied = copy_data(&place, &args.source)
    if not copied:
        raise device_error("copying a device array")
    return require_intact(&args.result)


cdef inline int update_chunk(
        WinMemory memory, RmaArgs* args, int64_t offset, int64_t length,
        double deadline) except -1:
    cdef long double[CHUNK_BYTES >> 4] old_items, operand_items  # aligned for any dtype
    cdef char* old = <char*>old_items
    cdef char* operands = <char*>operand_items
    cdef Target* target = &memory.rma.targets[args.rank]
    cdef char* items = target.data + args.start
    if args.op != KEEP and not read_any(
            operands, &args.source, offset, 2 * length if args.op == SWAP_IF else length):
        raise device_error("reading a device array")
    take_spinlock(memory, args.rank, deadline)
    if args.layout == NULL:
        memcpy(old, items + offset, length)
    else:
        pack(old, items, args.layout, offset, length)
    if args.op != KEEP:
        combine(args.op, args.dtype, operands, old, length, args.itemsize)
        if args.layout == NULL:
            memcpy(items + offset, operands, length)
        else:
            unpack(items, args.layout, offset, operands, length)
    release_spinlock(target)
    if args.fetches:
        unpack_view(&args.result, offset, old, length)
    return 0


cdef bint update_items(WinMemory memory, RmaArgs* args, double deadline) except -1:
    """Carry out an atomic operation. False if an interrupt has been postponed meanwhile."""
    cdef int64_t chunk = args.nbytes if args.nbytes <= CHUNK_BYTES else (
        CHUNK_BYTES // args.itemsize * args.itemsize)
    update_chunk(memory, args, 0, chunk, deadline)
    cdef bint undisturbed = chunk == args.nbytes or update_rest(memory, args, chunk)
    require_intact(&args.result)
    before_returning(memory.worker)
    return undisturbed


cdef bint update_rest(WinMemory memory, RmaArgs* args, int64_t chunk) except -1:
    """Apply the remaining chunks, postponing one interrupt: a retry would apply some twice."""
    cdef int64_t done = chunk
    interrupt = None
    while done < args.nbytes:
        if args.nbytes > NOGIL_BYTES:
            with nogil:
                relax()  # other threads' turn
        try:
            update_chunk(memory, args, done, min(chunk, args.nbytes - done), NEVER)
            done += chunk
        except BaseException as error:
            if interrupt is not None or not is_interrupt(error):
                raise
            interrupt = error
    if interrupt is not None:
        postpone(interrupt)
        raise_at_next_bytecode()
    return interrupt is None
