"""Owns a rank's state in a window, and passes arriving messages to its origin or target side."""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from ucomm.core.buffers.buffer cimport Buffer, type_fingerprint
from ucomm.core.rma.origin cimport advance_targets, cancel_accesses, take_answer, take_copy_answer
from ucomm.core.rma.state cimport (
    ANSWER, COPY_ANSWER, LOCK_STATE, MESSAGE_BYTES, ORPHANED, Locks, RmaHeader, RmaState, Target,
    keep_advancing, locks_bytes)
from ucomm.core.rma.target cimport compare_regions, serve_request, tdelete, tdestroy, tsearch
from ucomm.core.rma.ucx_rma cimport close_remote
from ucomm.core.sys.list cimport (
    Key, ListNode, add_entry, detach, insert_before, is_empty, make_empty, remove_entry)
from ucomm.core.transport.engine cimport (
    NO_MEMORY, Engine, Peer, ProgressHook, lock, signal_event, unlock, unlock_after_change)
from ucomm.core.transport.peer_state cimport set_peer_state
from ucomm.core.worker.worker cimport Worker

from ucomm.core.arrays.version_counters import increment_version, tensor_of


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
    elif header.kind == COPY_ANSWER:
        take_copy_answer(rma, &header)
    elif header.rank == rma.rank or (sender.endpoint != NULL and is_empty(&rma.backlog)):
        serve_request(rma, &header, data, length)
    else:
        put_in_backlog(rma, &header, data, length)


cdef bint clear_backlog(RmaState* rma, bint serving) noexcept nogil:
    cdef DeferredRequest* deferred
    cdef bint moved = not is_empty(&rma.backlog)
    while not is_empty(&rma.backlog):
        deferred = <DeferredRequest*>rma.backlog.next
        detach(&deferred.link)
        if serving and rma.targets[deferred.header.rank].peer.endpoint != NULL:
            serve_request(rma, &deferred.header, <char*>(deferred + 1), deferred.length)
        free(deferred)
    return moved


cdef bint advance_window(ProgressHook* hook) noexcept nogil:
    cdef RmaState* rma = <RmaState*>hook
    cdef bint moved = clear_backlog(rma, True) | advance_targets(rma)
    if is_empty(&rma.busy_targets):
        detach(&hook.link)
    return moved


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
            free(self.rma.targets[rank].timing)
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
        lock(self.rma.engine)
        tdelete(&attachment.region, &self.rma.regions, compare_regions)
        unlock(self.rma.engine)
        if attachment.tensor is not None:
            self.count_writes()
            self.tensors.remove(attachment)
        return 0

    cdef int count_writes(self) except -1:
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
            close_remote(&rma.targets[rank].remote.mapping)
        unlock_after_change(rma.engine)
        while self.kept:
            self.kept.pop()  # a registration goes before its memory
        self.attachments = {}
        Py_DECREF(self)
        self.count_writes()
        self.tensors = []
        return 0
