"""The engine's messages to and from one other process, as raw bytes.

No receive is ever posted ahead of its message. A lookout reports the arrival, and the message
stays queued until somebody has seen its size and given it a place; see ``arrivals``.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset
from posix.unistd cimport close

from ucomm.core.buffers.buffer cimport Buffer, as_buffer, as_output, is_plain, parse_buffer
from ucomm.core.datatype.view cimport AS_OBJECT, BYTE_SWAPPED, Part, describe_bytes, read_part
from ucomm.core.fault.peer_monitor cimport handle_peer_exit
from ucomm.core.p2p.matching cimport (
    Message, drop_message, find_message, is_eager, prepare_transfer, start_receive, start_send,
    withdraw_receive)
from ucomm.core.p2p.progress cimport CHANGED, Wait, drive, wait
from ucomm.core.sys.list cimport Entry, Key, make_empty, visit_entries
from ucomm.core.sys.system cimport now
from ucomm.core.transport.endpoint cimport ALWAYS_COPIED, connect
from ucomm.core.transport.engine cimport (
    CANCELLED, DEVICE_FAILED, DONE, NO_MEMORY, PEER_DEVICE_FAILED, PEER_FAILED, PENDING, Engine,
    Peer, Transfer, is_pending, lock, unlock, unlock_after_change)
from ucomm.core.transport.protocol cimport CHUNKS, EAGER_CREDIT
from ucomm.core.worker.request cimport LENGTHY_BYTES, Request, failure
from ucomm.core.worker.worker cimport Worker

from ucomm import errors
from ucomm.core.arrays.subclasses import plain_view
from ucomm.core.worker.request import collect

cdef double SPIN_SECONDS = 25e-6  # in a receive, while answers keep coming
cdef double PROMPT_SECONDS = 150e-6  # or sooner
cdef double TURN_SECONDS = 1e-3  # of calls that need not pause, before the loop gets a turn


def fit_out(Worker worker):
    """Make a new worker one that event loops drive, and whose end waits for no peer."""
    worker.stop_helper()
    # It has neither thread, and a reference cycle could keep these open long after its end.
    close(worker.engine.helper_fd)
    close(worker.engine.watcher_fd)
    worker.engine.helper_fd = worker.engine.watcher_fd = -1
    worker.add_job("", 1, 0)
    worker.engine.store_lost = True  # nothing would tell the exit handler of a death
    worker.engine.failure_seconds = -1


def advance(Worker worker):
    """One round of progress. Returns whether anything happened."""
    cdef bint moved
    with nogil:
        moved = drive(worker.engine)
    collect(worker)
    return moved


cdef Buffer in_own_byte_order(Buffer buffer):
    if not buffer.part.descriptor.flags & BYTE_SWAPPED:
        return buffer
    return as_buffer(buffer.swapped.view(f"V{buffer.swapped.itemsize}"))


cpdef Buffer raw_input(obj):
    """The bytes of an array, in C order."""
    cdef Buffer buffer = obj if type(obj) is Buffer else as_buffer(plain_view(obj))
    if buffer is None:
        raise TypeError(
            f"an endpoint sends the bytes of a buffer or array, and a {type(obj).__name__} has "
            "none; serialise it first")
    return in_own_byte_order(buffer)


cpdef Buffer raw_output(obj):
    """The same, to be written."""
    if type(obj) is Buffer:
        return obj
    return in_own_byte_order(as_output(plain_view(obj), "the buffer"))


def size_of(Buffer buffer not None):
    return buffer.part.descriptor.nbytes


def pack_into(bytearray target not None, Py_ssize_t offset, Buffer source not None):
    """Copy the bytes of a host buffer."""
    cdef int64_t nbytes = source.part.descriptor.nbytes
    if source.resident is not None or not 0 <= offset <= len(target) - nbytes:
        raise ValueError("the buffer is not on the host, or does not fit")
    read_part(PyByteArray_AS_STRING(target) + offset, &source.part, 0, nbytes)


def is_on_device(Buffer buffer not None):
    return buffer.resident is not None


cdef inline bint describe_quickly(Part* part, obj, bint writable) except -1:
    """For use within one call, since nothing stops a bytearray from moving."""
    if type(obj) is bytearray:
        describe_bytes(part, PyByteArray_AS_STRING(obj), len(<bytearray>obj))
    elif type(obj) is bytes and not writable:
        describe_bytes(part, <bytes>obj, len(<bytes>obj))
    else:
        return is_plain(obj) and is_plain(
            parse_buffer(part, obj, "the buffer" if writable else None))
    return True


cdef class Passage(Request):
    """One message on its way. ``refused`` says that it counts as failed, whatever the outcome."""

    cdef void bind(self, Pipe pipe) noexcept:
        self.pipe = pipe
        self.worker = pipe.worker
        self.operation = &self.transfer.operation

    cdef str describe(self):
        return "an endpoint's message"

    @property
    def is_under_way(self):
        return is_pending(self.operation) and not (self.refused or self.pipe.severed)

    @property
    def has_succeeded(self):
        return self.operation.outcome == DONE and not self.refused

    def hurry(self):
        """Drive UCX while bytes keep moving, until this has finished or the loop is due."""
        cdef Engine* engine = self.worker.engine
        cdef double time = now(), last_move = time
        if self.pipe.is_local or engine.crowded or not self.is_under_way:
            return
        with nogil:
            while (is_pending(self.operation) and time < self.pipe.turn_ends
                   and time < last_move + SPIN_SECONDS):
                if drive(engine):
                    last_move = now()
                time = now()
        collect(self.worker)

    def fault(self, str call):
        """The error of a failure that is not the connection's; else None."""
        if self.operation.outcome == NO_MEMORY:
            return MemoryError(f"{call}: there is not enough memory for the message")
        if self.operation.outcome == PEER_DEVICE_FAILED:
            return errors.TransportError(f"{call}: a CUDA call has failed in the other process")
        return failure(call, DEVICE_FAILED, 0) if self.operation.outcome == DEVICE_FAILED else None


@cython.final
cdef class Send(Passage):
    cdef Buffer payload
    cdef bytes label


@cython.final
cdef class Lookout(Passage):
    """Finishes when a message is there, or the peer is not. It takes nothing."""

    def recall(self):
        if is_pending(self.operation) and not self.worker.engine.inherited:
            lock(self.worker.engine)
            withdraw_receive(self.worker.engine, &self.transfer, CANCELLED)
            unlock_after_change(self.worker.engine)


cdef struct Census:
    Peer* peer
    Key* keys
    size_t count


cdef void count_message(Entry* entry, void* argument) noexcept nogil:
    cdef Census* census = <Census*>argument
    cdef Message* message = <Message*>entry.owner
    if (message.peer == census.peer and entry.key.context & 1 and entry.key.context != CHUNKS):
        census.keys[census.count] = entry.key
        census.count += 1


cdef void drop_messages(Peer* peer) noexcept nogil:
    cdef Engine* engine = peer.engine
    cdef Message* message
    cdef size_t index
    cdef Entry* entry
    for index in range(engine.unexpected.width):
        entry = <Entry*>engine.unexpected.buckets[index].next
        while &entry.link != &engine.unexpected.buckets[index]:
            message = <Message*>entry.owner
            entry = <Entry*>entry.link.next
            if message.peer == peer:
                drop_message(engine, message)  # which may have had the next entry too
                entry = <Entry*>engine.unexpected.buckets[index].next


cdef bint renew(Peer* peer) noexcept nogil:
    """Make a slot as good as new, unless UCX may still refer to it."""
    cdef Engine* engine = peer.engine
    cdef int slot = peer.slot
    if peer.in_flight or peer.chore.next != NULL or engine.streams:
        return False
    drop_messages(peer)
    if peer.chore.next != NULL:
        return False
    free(peer.preface)
    free(peer.address)
    engine.absences -= peer.absence_handled
    memset(peer, 0, sizeof(Peer))
    peer.engine = engine
    peer.slot = slot
    peer.our_slot = -1  # under which the other side ignores us
    peer.credit = EAGER_CREDIT
    make_empty(&peer.rendezvous)
    return True


@cython.final
cdef class Pipe:
    """A slot of a worker: that of the ``retired`` pipe if it can be had, or else a new one.

    Contexts are odd, and no tag is -1. ``is_local`` says that this process has the other end.
    """

    def __init__(self, Worker worker, Pipe retired=None):
        cdef bint renewed = False
        self.worker = worker
        if retired is not None:
            lock(worker.engine)
            renewed = renew(retired.peer)
            unlock(worker.engine)
        if renewed:
            self.slot = retired.slot
            retired.peer = NULL
        else:
            self.slot = worker.engine.peer_count
            worker.add_job("", 1, -1)
        self.peer = worker.engine.peers[self.slot]

    def connect(self, bytes address, int our_slot):
        """Returns whether UCX has a transport to that address."""
        cdef const char* raw = address
        lock(self.worker.engine)
        self.peer.our_slot = our_slot
        connect(self.peer, raw)
        unlock_after_change(self.worker.engine)
        return not self.peer.broken

    def sever(self):
        """Take in what has arrived, and fail what is under way."""
        self.severed = True
        with nogil:
            handle_peer_exit(self.worker.engine, self.slot, PEER_FAILED)

    def disown(self):
        self.severed = True

    def empty(self):
        """Drop every message of a severed pipe."""
        lock(self.worker.engine)
        drop_messages(self.peer)
        unlock(self.worker.engine)

    @property
    def transport(self):
        return "" if self.peer == NULL else (<char*>self.peer.transport).decode()

    @property
    def is_broken(self):
        return self.severed or self.peer.absence != PENDING

    @property
    def has_backlog(self):
        """Whether sends that count as finished are still in this process."""
        return not self.severed and self.peer.queued > 0

    @property
    def is_overdue(self):
        """Whether receives have kept the loop waiting for long enough."""
        return now() > self.turn_ends

    def note_turn(self):
        """The loop has run."""
        self.turn_ends = now() + TURN_SECONDS

    def note_pause(self, double began):
        """A receive that began then has let the loop run, and has its message now."""
        self.spins = now() - began < PROMPT_SECONDS and not (
            self.is_local or self.worker.engine.crowded)
        self.note_turn()

    cdef Message* find(self, uint64_t context, int64_t tag) noexcept nogil:
        cdef Transfer pattern
        if self.peer == NULL or self.worker.engine.worker == NULL:
            return NULL
        prepare_transfer(&pattern, context, tag, self.peer, NULL)
        return find_message(self.worker.engine, &pattern)

    def send_at_once(self, uint64_t context, int64_t tag, obj):
        """Send a few plain bytes and return True; or leave no trace and return False."""
        cdef Engine* engine = self.worker.engine
        cdef Transfer transfer
        cdef Part part
        if (self.severed or not describe_quickly(&part, obj, False)
                or part.descriptor.nbytes > ALWAYS_COPIED or self.peer.credit < EAGER_CREDIT // 8):
            return False
        prepare_transfer(&transfer, context, tag, self.peer, &part)
        transfer.rank = 0
        lock(engine)
        if is_eager(&transfer):
            start_send(engine, &transfer)  # which finishes it, since it may copy the data
        unlock_after_change(engine)
        return transfer.operation.outcome == DONE

    def send(self, uint64_t context, int64_t tag, Buffer payload not None, bytes label=b""):
        cdef Engine* engine = self.worker.engine
        cdef Send send = Send.__new__(Send)
        send.bind(self)
        send.payload = payload
        send.label = label
        send.lengthy = payload.part.descriptor.nbytes > LENGTHY_BYTES
        if self.severed:
            send.operation.outcome = PEER_FAILED
            return send
        prepare_transfer(&send.transfer, context, tag, self.peer, &payload.part)
        send.transfer.rank = 0
        send.transfer.label = label
        send.transfer.label_length = len(label)
        if self.peer.credit < EAGER_CREDIT // 8:
            drive(engine)  # a task that only sends would never hear of returned credit
        lock(engine)
        start_send(engine, &send.transfer)
        unlock_after_change(engine)
        if is_pending(send.operation):
            send.hold()
        return send

    def expect(self, uint64_t context, int64_t tag):
        """Spin for a message, if answers have been prompt."""
        if self.spins and not self.severed and spin_for(self, context, tag, False, now()) != NULL:
            unlock(self.worker.engine)

    def receive_at_once(self, uint64_t context, int64_t tag, obj):
        """Receive a whole message into plain memory and return its size; or do nothing, and -1."""
        cdef Engine* engine = self.worker.engine
        cdef double time = now()
        cdef Transfer transfer
        cdef Part part
        if (self.severed or time > self.turn_ends or not describe_quickly(&part, obj, True)
                or part.descriptor.nbytes > LENGTHY_BYTES):
            return -1
        cdef Message* message = spin_for(self, context, tag, True, time)
        if message == NULL:
            return -1
        if message.descriptor.nbytes > part.descriptor.nbytes or (
                message.descriptor.form == AS_OBJECT):
            unlock(engine)
            return -1
        part.descriptor = message.descriptor
        prepare_transfer(&transfer, context, tag, self.peer, &part)
        transfer.collective = False
        start_receive(engine, &transfer)
        unlock_after_change(engine)
        return part.descriptor.nbytes

    def lookout(self, uint64_t context, int64_t tag):
        cdef Lookout lookout = Lookout.__new__(Lookout)
        lookout.bind(self)
        if self.severed:
            lookout.operation.outcome = PEER_FAILED
            return lookout
        prepare_transfer(&lookout.transfer, context, tag, self.peer, NULL)
        lookout.transfer.collective = False
        lookout.transfer.is_probe = True
        lock(self.worker.engine)
        start_receive(self.worker.engine, &lookout.transfer)
        unlock(self.worker.engine)
        lookout.hold()
        return lookout

    def queued_keys(self):
        """The context and tag of each message that nobody has taken."""
        cdef Engine* engine = self.worker.engine
        cdef Census census = Census(self.peer, NULL, 0)
        cdef size_t index
        lock(engine)
        census.keys = <Key*>malloc((engine.unexpected.count + 1) * sizeof(Key))
        if census.keys != NULL:
            visit_entries(&engine.unexpected, count_message, &census)
        unlock(engine)
        if census.keys == NULL:
            raise MemoryError()
        try:
            return [(census.keys[index].context, census.keys[index].tag)
                    for index in range(census.count)]
        finally:
            free(census.keys)


cdef inline bint is_whole(const Message* message) noexcept:
    return (message.rendezvous == NULL and not message.stream
            and message.arrived == message.descriptor.nbytes)


cdef inline Message* spin_for(
        Pipe pipe, uint64_t context, int64_t tag, bint wholly, double began) noexcept:
    """Holds the engine's lock if it returns a message."""
    cdef Engine* engine = pipe.worker.engine
    cdef bint is_coming
    cdef Wait state = Wait(&engine.events, 0, began + SPIN_SECONDS, 0, False)
    lock(engine)
    cdef Message* message = pipe.find(context, tag)
    while message == NULL or (wholly and not is_whole(message)):
        state.seen = engine.events
        is_coming = message != NULL and message.rendezvous == NULL and not message.stream
        unlock(engine)
        if message != NULL:  # its further fragments are no events
            if not is_coming or pipe.is_local or now() > state.until:
                return NULL
            drive(engine)
        elif not pipe.spins or wait(engine, &state) != CHANGED or now() > state.until:
            pipe.spins = False
            return NULL
        lock(engine)
        message = pipe.find(context, tag)
    return message
