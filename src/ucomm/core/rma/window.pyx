"""Owns a rank's site in a window, and hands the notes that arrive to the right side of it."""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from ucomm.core.buffers.buffer cimport Buffer, type_fingerprint
from ucomm.core.rma.origin cimport advance_targets, cancel_accesses, take_answer
from ucomm.core.rma.state cimport (
    ANSWER, LOCK_STATE, NOTE_BYTES, ORPHANED, Locks, Note, Site, Target, keep_advancing,
    locks_bytes)
from ucomm.core.rma.target cimport serve_note
from ucomm.core.rma.ucx_rma cimport close_remote
from ucomm.core.sys.list cimport (
    Key, Link, add_entry, detach, insert_before, is_empty, make_empty, remove_entry)
from ucomm.core.transport.endpoint cimport mark_absent
from ucomm.core.transport.engine cimport (
    NO_MEMORY, Activity, Engine, Peer, lock, note_event, unlock, unlock_after_change)
from ucomm.core.worker.worker cimport Worker

from ucomm.core.arrays.host_arrays import is_torch_type
from ucomm.core.arrays.version_counters import note_write


cdef struct Waiting:  # its body follows
    Link link
    Note note
    size_t length


cdef void put_in_backlog(
        Site* site, const Note* note, const char* body, size_t length) noexcept nogil:
    """The endpoint for an answer is made only after the round of progress that brings a note."""
    cdef Waiting* waiting = <Waiting*>malloc(sizeof(Waiting) + length)
    if waiting == NULL:
        site.targets[note.rank].peer.broken = True  # or it would wait for the answer for ever
        mark_absent(site.targets[note.rank].peer, NO_MEMORY)
        return
    waiting.note = note[0]
    waiting.length = length
    memcpy(waiting + 1, body, length)
    insert_before(&site.backlog, &waiting.link)
    keep_advancing(site)


cdef void on_note(void* owner, Peer* sender, const char* data, size_t length) noexcept nogil:
    cdef Site* site = <Site*>owner
    cdef Note note
    if length < sizeof(Note):
        return
    memcpy(&note, data, sizeof(Note))
    data += sizeof(Note)
    length -= sizeof(Note)
    if not 0 <= note.rank < site.size or site.targets[note.rank].peer != sender:
        return
    if note.kind == LOCK_STATE:
        if (0 <= note.low < site.size and ORPHANED - site.size < note.value < site.size
                and site.targets[note.low].claim == note.serial):
            site.targets[note.low].claim_state = note.value
            note_event(site.engine)
    elif site.direct:
        return
    elif note.kind == ANSWER:
        take_answer(site, &note, data, length)
    elif note.rank == site.rank or (sender.endpoint != NULL and is_empty(&site.backlog)):
        serve_note(site, &note, data, length)
    else:
        put_in_backlog(site, &note, data, length)


cdef bint clear_backlog(Site* site, bint serving) noexcept nogil:
    cdef Waiting* waiting
    cdef bint moved = not is_empty(&site.backlog)
    while not is_empty(&site.backlog):
        waiting = <Waiting*>site.backlog.next
        detach(&waiting.link)
        if serving and site.targets[waiting.note.rank].peer.endpoint != NULL:
            serve_note(site, &waiting.note, <char*>(waiting + 1), waiting.length)
        free(waiting)
    return moved


cdef bint advance_site(Activity* activity) noexcept nogil:
    cdef Site* site = <Site*>activity
    cdef bint moved = clear_backlog(site, True) | advance_targets(site)
    if is_empty(&site.busy_targets):
        detach(&activity.link)
    return moved


@cython.final
cdef class Attachment:
    """An array that is exposed."""


@cython.final
@cython.no_gc_clear
cdef class Exposure:
    """From ``open`` to ``close`` the peers can reach what is attached, and it keeps ``kept``."""

    def __init__(self, Worker worker, uint64_t context, slots, int rank):
        cdef Site* site = &self.site
        self.worker = worker
        self.attachments = {}
        self.tensors = []
        self.kept = []
        site.engine = worker.engine
        site.has_rma = worker.has_rma
        site.rank = rank
        site.size = len(slots)
        site.activity.advance = advance_site
        site.listener.entry.key = Key(context, 0, 0)
        site.listener.entry.owner = site
        site.listener.notify = on_note
        make_empty(&site.busy_targets)
        make_empty(&site.regions)
        make_empty(&site.backlog)
        site.targets = <Target*>calloc(site.size, sizeof(Target))
        site.locks = <Locks*>calloc(1, locks_bytes(site.size))
        site.outgoing = <char*>malloc(3 * NOTE_BYTES)
        if site.targets == NULL or site.locks == NULL or site.outgoing == NULL:
            raise MemoryError()
        site.answer = site.outgoing + NOTE_BYTES
        site.operands = site.answer + NOTE_BYTES
        for rank, slot in enumerate(slots):
            site.targets[rank].peer = worker.engine.peers[<int>slot]
            make_empty(&site.targets[rank].unsent)
            make_empty(&site.targets[rank].unanswered)

    def __dealloc__(self):
        free(self.site.targets)
        free(self.site.locks)
        free(self.site.outgoing)

    cdef int open(self, bint direct) except -1:
        """Unless the window is direct, the progress thread serves it from now on."""
        cdef Engine* engine = self.site.engine
        Py_INCREF(self)  # peers may reach it until it is closed, even in the exit handler
        self.site.direct = direct
        self.is_served = not direct and self.site.size > 1
        lock(engine)
        add_entry(&engine.listeners, &self.site.listener.entry)
        engine.outstanding += self.is_served
        unlock(engine)
        return 0

    cdef int attach(self, Buffer buffer, int64_t address, owner) except -1:
        """Expose a buffer. ``owner`` is the program's object whose memory it is."""
        cdef Attachment attachment = Attachment.__new__(Attachment)
        if is_torch_type(type(owner)):
            attachment.tensor = owner
            self.tensors.append(attachment)
        attachment.buffer = buffer
        attachment.region.address = address
        attachment.region.part = buffer.part
        attachment.region.part.descriptor.fingerprint = type_fingerprint(buffer)
        self.attachments[address] = attachment
        lock(self.site.engine)
        insert_before(&self.site.regions, &attachment.region.link)
        unlock(self.site.engine)
        return 0

    cdef int withdraw(self, int64_t address) except -1:
        cdef Attachment attachment = self.attachments.pop(address)
        lock(self.site.engine)
        detach(&attachment.region.link)
        unlock(self.site.engine)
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
            lock(self.site.engine)
            written, attachment.region.written = attachment.region.written, False
            unlock(self.site.engine)
            if written or self.takes_rdma:
                note_write(attachment.tensor)
        return 0

    cdef int close(self) except -1:
        """Only once no peer can be in an access."""
        cdef Site* site = &self.site
        cdef int rank
        if site.listener.entry.link.next == NULL:
            return 0
        lock(site.engine)
        remove_entry(&site.engine.listeners, &site.listener.entry)
        site.engine.outstanding -= self.is_served
        site.closing = True
        cancel_accesses(site)
        clear_backlog(site, False)
        make_empty(&site.regions)
        if site.activity.link.next != NULL:
            detach(&site.activity.link)
        for rank in range(site.size):
            close_remote(&site.targets[rank].remote.mapping)
        unlock_after_change(site.engine)
        while self.kept:
            self.kept.pop()  # a registration goes before its memory
        self.attachments = {}
        Py_DECREF(self)
        self.count_writes()
        self.tensors = []
        return 0
