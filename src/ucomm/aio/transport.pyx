"""Sends, probes and receives raw bytes between this process and one other, through the engine.

No receive is ever posted ahead of its message. A probe reports the arrival, and the message stays
queued until somebody has seen its size and given it a buffer.
"""

cimport cython
cimport numpy as cnp
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset, strcmp
from posix.unistd cimport close

from ucomm.core.buffers.buffer cimport (
    Buffer, as_buffer, as_output, device_error, device_libraries, is_plain, new_recv_buffer,
    numpy_type_of, parse_buffer)
from ucomm.core.datatype.layout cimport Layout, strided_layout
from ucomm.core.datatype.reduction cimport BFLOAT16, CLONGDOUBLE
from ucomm.core.datatype.view cimport (
    AS_BYTEARRAY, AS_BYTES, AS_OBJECT, BYTE_SWAPPED, LIBRARY_SHIFT, MAX_DESCRIBED_DIMS, ON_DEVICE,
    OPAQUE, BufferView, Descriptor, copy_data, describe_bytes, pack_view, unpack_view)
from ucomm.core.fault.peer_monitor cimport handle_peer_exit
from ucomm.core.p2p.matching cimport (
    Message, cancel_receive, drop_message, find_message, is_pushed, prepare_transfer, start_receive)
from ucomm.core.p2p.progress cimport CHANGED, Wait, drive, wait
from ucomm.core.sys.list cimport Entry, Key, make_empty, visit_entries
from ucomm.core.sys.system cimport now
from ucomm.core.transport.context_ids cimport CHUNKS, COLLECTIVE_BIT, context_of_team, team_id_of
from ucomm.core.transport.dispatch cimport connect
from ucomm.core.transport.engine cimport (
    CANCELLED, DEVICE_FAILED, DONE, NO_MEMORY, PEER_DEVICE_FAILED, PEER_FAILED, PENDING, Engine,
    Peer, Transfer, is_pending, lock, unlock, unlock_after_change)
from ucomm.core.transport.peer_state cimport reject
from ucomm.core.transport.protocol cimport EAGER_CREDIT
from ucomm.core.worker.message_task cimport (
    SEND, MessageArgs, MessageTask, needs_request, new_task, post_task, prepare_to_send,
    release_task)
from ucomm.core.worker.request cimport NOGIL_BYTES, Request, failure, record_destination
from ucomm.core.worker.worker cimport Worker

import math
import sys

import numpy as np

from ucomm.aio.exceptions import UCXMsgTruncated
from ucomm.core.arrays import host_arrays
from ucomm.core.arrays.subclasses import plain_view
from ucomm.core.worker.request import collect
from ucomm.errors import ConfigError, TransportError

cnp.import_array()

cdef enum:
    MAX_EXTRA_HEADER = 32

cdef double SPIN_SECONDS = 25e-6  # in a receive, while answers keep coming
cdef double PROMPT_SECONDS = 150e-6  # a wait this short makes the next receive spin
cdef double TIME_SLICE_SECONDS = 1e-3  # the longest that calls may keep the loop from running


def prepare_worker(Worker worker):
    """Set a new worker up to be driven by event loops, and to wait for no peer at its end."""
    worker.stop_progress_thread()
    # It has neither thread, and a reference cycle could keep these open long after its end.
    close(worker.engine.progress_thread_fd)
    close(worker.engine.watchdog_fd)
    worker.engine.progress_thread_fd = worker.engine.watchdog_fd = -1
    worker.add_job("", 1, 0)
    worker.engine.store_lost = True  # nothing would tell the exit handler of a death
    worker.engine.failure_seconds = -1


def progress_once(Worker worker):
    """Make one round of progress. Returns whether anything happened."""
    cdef bint moved
    with nogil:
        moved = drive(worker.engine)
    collect(worker)
    return moved


cdef Buffer in_own_byte_order(Buffer buffer):
    if not buffer.view.descriptor.flags & BYTE_SWAPPED:
        return buffer
    return as_buffer(buffer.original.view(f"V{buffer.original.itemsize}"))


cpdef Buffer raw_input(obj):
    """Describe the bytes of an array, in C order."""
    cdef Buffer buffer = obj if type(obj) is Buffer else as_buffer(plain_view(obj))
    if buffer is None:
        raise TypeError(
            f"an endpoint sends the bytes of a buffer or array, and a {type(obj).__name__} has "
            "none; serialise it first")
    return in_own_byte_order(buffer)


cpdef Buffer raw_output(obj):
    """Describe the bytes of an array that is to be written."""
    if type(obj) is Buffer:
        return obj
    return in_own_byte_order(as_output(plain_view(obj), "the buffer"))


cpdef Buffer host_bytes(int64_t nbytes):
    return as_buffer(cnp.PyArray_EMPTY(1, <cnp.npy_intp*>&nbytes, cnp.NPY_UINT8, 0))


def finish_output(Buffer buffer not None):
    """Finalize a buffer that has been written."""
    buffer.result()


def size_of(Buffer buffer not None):
    return buffer.view.descriptor.nbytes


def pack_into(bytearray target not None, Py_ssize_t offset, Buffer source not None):
    """Copy the bytes of a host buffer."""
    cdef int64_t nbytes = source.view.descriptor.nbytes
    if source.device_buffer is not None or not 0 <= offset <= len(target) - nbytes:
        raise ValueError("the buffer is not on the host, or does not fit")
    pack_view(PyByteArray_AS_STRING(target) + offset, &source.view, 0, nbytes)


def is_on_device(Buffer buffer not None):
    return buffer.device_buffer is not None


cdef inline bint describe_plain(BufferView* view, obj, bint writable) except -1:
    """Describe bytes, a bytearray or a plain array without allocating. False for anything else."""
    if type(obj) is bytearray:
        describe_bytes(view, PyByteArray_AS_STRING(obj), len(<bytearray>obj))
    elif type(obj) is bytes and not writable:
        describe_bytes(view, <bytes>obj, len(<bytes>obj))
    else:
        return is_plain(obj) and is_plain(
            parse_buffer(view, obj, "the buffer" if writable else None))
    return True


cdef class TransportRequest(Request):
    """The request of one message. With ``is_aborted`` it counts as failed, whatever the outcome."""

    cdef Transfer transfer
    cdef readonly UcxEndpoint ep
    cdef public bint is_aborted

    cdef void bind(self, UcxEndpoint ep) noexcept:
        self.ep = ep
        self.worker = ep.worker
        self.operation = &self.transfer.operation

    cdef str describe(self):
        return "an endpoint's message"

    @property
    def is_under_way(self):
        return is_pending(self.operation) and not (self.is_aborted or self.ep.is_disconnected)

    @property
    def has_succeeded(self):
        return self.operation.outcome == DONE and not self.is_aborted

    def spin_while_moving(self):
        """Drive UCX while bytes keep moving, until this has finished or the loop is due."""
        cdef Engine* engine = self.worker.engine
        cdef double time = now(), last_move = time
        if self.ep.is_local or engine.oversubscribed or not self.is_under_way:
            return
        with nogil:
            while (is_pending(self.operation) and time < self.ep.slice_ends
                   and time < last_move + SPIN_SECONDS):
                if drive(engine):
                    last_move = now()
                time = now()
        collect(self.worker)

    def local_error(self, str call):
        """Return the error of a failure that is not the connection's, or None."""
        if self.operation.outcome == NO_MEMORY:
            return MemoryError(f"{call}: there is not enough memory for the message")
        if self.operation.outcome == PEER_DEVICE_FAILED:
            return TransportError(f"{call}: a CUDA call has failed in the other process")
        return failure(call, DEVICE_FAILED, 0) if self.operation.outcome == DEVICE_FAILED else None


@cython.final
cdef class Send(TransportRequest):
    """The request of a send."""

    cdef MessageTask* task

    def __dealloc__(self):
        release_task(self.task)

    def start(self):
        """Post the send, unless it is eager and so has been already, and keep it until it ends."""
        if self.task == NULL or (
                (self.is_aborted or self.ep.is_disconnected) and not self.task.is_posted):
            self.operation.outcome = PEER_FAILED
            return
        self.operation = &self.task.transfer.operation
        if not self.task.is_posted:
            post_task(self.task)
        self.hold()


@cython.final
cdef class ProbeRequest(TransportRequest):
    """A probe, which finishes when a message has arrived or the peer has left or failed."""

    def cancel_probe(self):
        if is_pending(self.operation) and not self.worker.engine.inherited:
            lock(self.worker.engine)
            cancel_receive(self.worker.engine, &self.transfer, CANCELLED)
            unlock_after_change(self.worker.engine)


cdef struct UnexpectedScan:
    Peer* peer
    Key* keys
    size_t count


cdef void list_message(Entry* entry, void* argument) noexcept nogil:
    cdef UnexpectedScan* scan = <UnexpectedScan*>argument
    cdef Message* message = <Message*>entry.owner
    if (message.peer == scan.peer and entry.key.context & COLLECTIVE_BIT
            and entry.key.context != CHUNKS):
        scan.keys[scan.count] = entry.key
        scan.count += 1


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
    """Reset a peer for reuse, unless UCX may still refer to it."""
    cdef Engine* engine = peer.engine
    cdef int peer_index = peer.peer_index
    if peer.in_flight or peer.deferred.next != NULL or engine.pipeline_count:
        return False
    drop_messages(peer)
    if peer.deferred.next != NULL:
        return False
    free(peer.detached_header)
    free(peer.address)
    engine.departures -= peer.departure_handled
    memset(peer, 0, sizeof(Peer))
    peer.engine = engine
    peer.peer_index = peer_index
    peer.our_peer_index = -1  # under which the other side ignores us
    peer.credit = peer.full_credit = EAGER_CREDIT
    make_empty(&peer.rendezvous)
    return True


@cython.final
cdef class UcxEndpoint:
    """The connection to one other process: a peer of a worker, with its UCX endpoint.

    It reuses the peer index of ``retired`` if it can. No tag may be -1.
    ``is_local`` says that this process has the other end too.
    """

    cdef readonly Worker worker
    cdef readonly int peer_index
    cdef public bint is_disconnected
    cdef public bint is_local
    cdef Peer* peer  # NULL once the peer index is free for another
    cdef bint spins
    cdef double slice_ends

    def __init__(self, Worker worker, UcxEndpoint retired=None):
        cdef bint renewed = False
        self.worker = worker
        if retired is not None:
            lock(worker.engine)
            renewed = renew(retired.peer)
            unlock(worker.engine)
        if renewed:
            self.peer_index = retired.peer_index
            retired.peer = NULL
        else:
            self.peer_index = worker.engine.peer_count
            worker.add_job("", 1, -1)
        self.peer = worker.engine.peers[self.peer_index]

    def connect(self, bytes address, int our_peer_index):
        """Connect, and return whether UCX has a transport to that address."""
        cdef const char* raw = address
        lock(self.worker.engine)
        self.peer.our_peer_index = our_peer_index
        connect(self.peer, raw, NULL)
        unlock_after_change(self.worker.engine)
        return not self.peer.broken

    def disconnect(self):
        """Take in what has arrived, and fail what is under way."""
        self.is_disconnected = True
        with nogil:
            handle_peer_exit(self.worker.engine, self.peer_index, PEER_FAILED)

    def drop_all(self):
        """Drop every message of a disconnected endpoint."""
        lock(self.worker.engine)
        drop_messages(self.peer)
        unlock(self.worker.engine)

    @property
    def transport(self):
        return "" if self.peer == NULL else (<char*>self.peer.transport).decode()

    @property
    def is_broken(self):
        return self.is_disconnected or self.peer.departure != PENDING

    @property
    def has_backlog(self):
        """Whether sends that count as finished are still in this process."""
        return not self.is_disconnected and self.peer.queued > 0

    @property
    def is_overdue(self):
        """Whether receives have kept the loop waiting for long enough."""
        return now() > self.slice_ends

    def start_time_slice(self):
        """Start a new time slice, because the event loop has just run."""
        self.slice_ends = now() + TIME_SLICE_SECONDS

    def record_wait(self, double began):
        """Record a receive's wait, which began then. If it was short, the next one spins."""
        self.spins = now() - began < PROMPT_SECONDS and not (
            self.is_local or self.worker.engine.oversubscribed)
        self.start_time_slice()

    cdef Message* find(self, uint64_t context, int64_t tag) noexcept nogil:
        cdef Transfer pattern
        if self.peer == NULL or self.worker.engine.worker == NULL:
            return NULL
        prepare_transfer(&pattern, engine_context(context), tag, self.peer, NULL)
        return find_message(self.worker.engine, &pattern)

    def send(self, uint64_t context, int64_t tag, obj, bytes extra_header=None):
        """Send the bytes of a buffer. Returns None if that is done, or else a request to start."""
        cdef MessageArgs args
        cdef MessageTask* task = NULL
        owner = memoryview(obj) if type(obj) is bytearray else obj  # which stops it from moving
        if not describe_plain(&args.view, obj, False):
            owner = raw_input(obj)
            args.view = (<Buffer>owner).view
        if not self.is_disconnected:
            prepare_to_send(self.peer, args.view.descriptor.nbytes)
        if not self.is_disconnected:  # which another thread may have changed while that polled
            args.kind, args.engine, args.peer = SEND, self.worker.engine, self.peer
            args.context, args.tag, args.rank, args.own_rank = engine_context(context), tag, 0, 0
            args.owner = <PyObject*>owner
            args.key = NULL if extra_header is None else <PyObject*>extra_header
            task = new_task(&args)
            if not needs_request(&args):
                post_task(task)
                if not is_pending(&task.transfer.operation) and (
                        task.transfer.operation.outcome == DONE):
                    release_task(task)
                    return None
        cdef Send send = Send.__new__(Send)
        send.bind(self)
        send.task, send.releases_gil = task, args.view.descriptor.nbytes > NOGIL_BYTES
        return send

    def spin_for_message(self, uint64_t context, int64_t tag):
        """Spin for a message, if answers have been prompt."""
        if self.spins and not self.is_disconnected and spin_for(
                self, context, tag, False, now()) != NULL:
            unlock(self.worker.engine)

    def receive_at_once(self, uint64_t context, int64_t tag, obj):
        """Receive a whole message into plain memory and return its size; or do nothing, and -1.

        A receive that succeeds here needs no ticket, which would cost several times as much.
        """
        cdef Engine* engine = self.worker.engine
        cdef double time = now()
        cdef Transfer transfer
        cdef BufferView view
        if (self.is_disconnected or time > self.slice_ends or not describe_plain(&view, obj, True)
                or view.descriptor.nbytes > NOGIL_BYTES):
            return -1
        cdef Message* message = spin_for(self, context, tag, True, time)
        if message == NULL:
            return -1
        if message.descriptor.nbytes > view.descriptor.nbytes or (
                message.descriptor.form == AS_OBJECT):
            unlock(engine)
            return -1
        take_message(&transfer, message, &view)
        unlock_after_change(engine)
        return view.descriptor.nbytes

    def probe(self, uint64_t context, int64_t tag):
        """Return a request that finishes when a message has arrived, without taking it."""
        cdef ProbeRequest probe = ProbeRequest.__new__(ProbeRequest)
        probe.bind(self)
        if self.is_disconnected:
            probe.operation.outcome = PEER_FAILED
            return probe
        prepare_transfer(&probe.transfer, engine_context(context), tag, self.peer, NULL)
        probe.transfer.collective = False
        probe.transfer.is_probe = True
        lock(self.worker.engine)
        start_receive(self.worker.engine, &probe.transfer)
        unlock(self.worker.engine)
        probe.hold()
        return probe

    def queued_keys(self):
        """Return the context and tag of each unexpected message."""
        cdef Engine* engine = self.worker.engine
        cdef UnexpectedScan scan = UnexpectedScan(self.peer, NULL, 0)
        cdef size_t index
        lock(engine)
        scan.keys = <Key*>malloc((engine.unexpected.count + 1) * sizeof(Key))
        if scan.keys != NULL:
            visit_entries(&engine.unexpected, list_message, &scan)
        unlock(engine)
        if scan.keys == NULL:
            raise MemoryError()
        try:
            return [(team_id_of(scan.keys[index].context), scan.keys[index].tag)
                    for index in range(scan.count)]
        finally:
            free(scan.keys)


cdef inline uint64_t engine_context(uint64_t context) noexcept nogil:
    """Return the engine's id for a context of ``tags``: that of a team's collectives."""
    return context_of_team(context) | COLLECTIVE_BIT


cdef void take_message(Transfer* transfer, const Message* message, BufferView* view) noexcept:
    """Start to receive the message that ``find`` has returned. The caller holds the lock."""
    view.descriptor = message.descriptor  # so that it fits, whatever the dtypes
    prepare_transfer(transfer, message.key.context, message.key.tag, message.peer, view)
    transfer.collective = False
    start_receive(message.peer.engine, transfer)


cdef inline bint is_whole(const Message* message) noexcept:
    return (message.rendezvous == NULL and not message.stream
            and message.arrived == message.descriptor.nbytes)


cdef inline Message* spin_for(
        UcxEndpoint ep, uint64_t context, int64_t tag, bint wholly, double began) noexcept:
    """Spin for a message. If one is returned, the caller holds the engine's lock."""
    cdef Engine* engine = ep.worker.engine
    cdef bint is_coming
    cdef Wait state = Wait(&engine.events, 0, began + SPIN_SECONDS, 0, False)
    lock(engine)
    cdef Message* message = ep.find(context, tag)
    while message == NULL or (wholly and not is_whole(message)):
        state.seen = engine.events
        is_coming = message != NULL and message.rendezvous == NULL and not message.stream
        unlock(engine)
        if message != NULL:  # its further fragments are no events
            if not is_coming or ep.is_local or now() > state.until:
                return NULL
            drive(engine)
        elif not ep.spins or wait(engine, &state) != CHANGED or now() > state.until:
            ep.spins = False
            return NULL
        lock(engine)
        message = ep.find(context, tag)
    return message


def probe_message(UcxEndpoint ep, uint64_t context, int64_t tag):
    """Describe the oldest message under this key, which stays queued; or return None."""
    cdef Engine* engine = ep.worker.engine
    cdef Message seen
    cdef char[MAX_EXTRA_HEADER] extra_header
    lock(engine)
    cdef Message* message = ep.find(context, tag)
    if message != NULL and (
            message.descriptor.form == AS_OBJECT
            or message.extra_header_length > MAX_EXTRA_HEADER):
        reject(message.peer)  # no endpoint sends a pickle
        unlock_after_change(engine)
        return None
    if message != NULL:
        seen = message[0]
        memcpy(extra_header, message.extra_header, message.extra_header_length)
    unlock(engine)
    if message == NULL:
        return None
    cdef ProbedMessage probed = ProbedMessage.__new__(ProbedMessage)
    probed.bind(ep)
    probed.context = context
    probed.tag = tag
    probed.descriptor = seen.descriptor
    probed.nbytes = seen.descriptor.nbytes
    probed.extra_header = extra_header[:seen.extra_header_length]
    probed.needs_sender = seen.rendezvous != NULL or (
        seen.stream and not is_pushed(probed.nbytes, seen.from_device))
    probed.releases_gil = probed.nbytes > NOGIL_BYTES
    return probed


@cython.final
cdef class ProbedMessage(TransportRequest):
    """A message that has arrived, and the request that receives it.

    ``needs_sender`` says that the sender still has the data. ``owner`` is for whoever starts it.
    """

    cdef readonly int64_t nbytes
    cdef readonly bytes extra_header
    cdef readonly bint needs_sender
    cdef public object owner
    cdef public int64_t consumed
    cdef uint64_t context
    cdef int64_t tag
    cdef Descriptor descriptor
    cdef BufferView view
    cdef Buffer target
    cdef Layout indirection  # makes UCX pass the bytes through the engine, which can divert them

    @property
    def is_from_device(self):
        return self.descriptor.flags & ON_DEVICE != 0

    @property
    def can_be_diverted(self):
        return not self.is_under_way or is_divertible(self)

    cdef Message* find_again(self) noexcept:
        cdef Message* message = self.ep.find(self.context, self.tag)
        if message == NULL or message.descriptor.nbytes != self.nbytes or (
                message.descriptor.form == AS_OBJECT):
            return NULL
        return message

    cdef require_capacity(self, Buffer target):
        if self.nbytes > target.view.descriptor.nbytes:
            raise UCXMsgTruncated(
                f"the message has {self.nbytes} bytes, but the buffer has room for "
                f"{target.view.descriptor.nbytes}. The message is still there to be received.")

    def start(self, Buffer target not None, bint is_user_buffer):
        """Start receiving into the front of a buffer. False if the message has gone since."""
        cdef Engine* engine = self.worker.engine
        self.require_capacity(target)
        self.target = target
        self.view = target.view
        self.indirection = strided_layout(0, NULL, NULL, self.nbytes) if is_user_buffer else None
        lock(engine)
        cdef Message* message = self.find_again()
        if message != NULL:
            if is_user_buffer and self.view.layout == NULL and self.view.mem_info == NULL and (
                    message.stream or (message.rendezvous != NULL and is_copied_anyway(message))):
                self.view.layout = self.indirection.tree
            take_message(&self.transfer, message, &self.view)
        unlock_after_change(engine)
        if message != NULL and is_pending(self.operation):
            self.hold()
        return message != NULL

    def drop(self):
        """Take the message unread. Its sender cannot tell."""
        cdef Engine* engine = self.worker.engine
        lock(engine)
        cdef Message* message = self.find_again()
        cdef bint has_chunk = message != NULL and message.stream and not self.needs_sender
        if message != NULL and not has_chunk:
            drop_message(engine, message)
            self.operation.outcome = PEER_FAILED
        unlock_after_change(engine)
        if has_chunk:
            self.start(host_bytes(self.nbytes), False)
        self.is_aborted = True

    def divert(self):
        """Give the buffer back. Its bytes, and those that are yet to come, go to new memory."""
        cdef Engine* engine = self.worker.engine
        cdef Buffer own = host_bytes(self.nbytes)
        if is_pending(self.operation) and not is_divertible(self):
            self.is_aborted = True
            return
        if self.view.mem_info != NULL and self.has_succeeded:
            copy(&own.view, &self.view)
        with nogil:
            lock(engine)
            if self.view.mem_info == NULL:
                pack_view(own.view.data, &self.view, 0, self.nbytes)
            self.view.data = own.view.data
            self.view.layout = NULL
            self.view.mem_info = NULL
            unlock(engine)
        self.target = own

    def result(self):
        """Return the array that the message was received into."""
        return self.target.result()

    def copy_to(self, Buffer target not None):
        """Copy a received message to the start of another buffer, and return its array."""
        self.require_capacity(target)
        copy(&target.view, &self.view)
        return target.result()

    def copy_range(self, int64_t start, int64_t nbytes, Buffer target not None, int64_t offset):
        """Copy some bytes of a message that was received into contiguous host memory."""
        if not (0 <= start <= start + nbytes <= self.nbytes
                and 0 <= offset <= target.view.descriptor.nbytes - nbytes
                and self.view.layout == NULL and self.view.mem_info == NULL):
            raise ValueError("the range lies outside the message or the buffer")
        with nogil:
            unpack_view(&target.view, offset, self.view.data + start, nbytes)

    def new_bytes(self):
        """Allocate bytes for the message, on the current device if it comes from one."""
        cdef Descriptor wanted = self.descriptor
        wanted.dtype = OPAQUE
        return self.new_on_device(&wanted) or host_bytes(self.nbytes)

    def new_array(self):
        """Allocate an array of the sender's dtype and shape, or bytes if those are not plain."""
        cdef Descriptor wanted = self.descriptor
        cdef int axis
        if wanted.form in (AS_BYTES, AS_BYTEARRAY) and not self.is_from_device:
            return raw_output(bytearray(self.nbytes))
        if wanted.dtype > CLONGDOUBLE or wanted.fingerprint or wanted.ndim > MAX_DESCRIBED_DIMS:
            return self.new_bytes()
        dtype = cnp.PyArray_DescrFromType(numpy_type_of(wanted.dtype))
        shape = [wanted.shape[axis] for axis in range(wanted.ndim)]
        if (math.prod(shape) * dtype.itemsize != self.nbytes or min(shape, default=0) < 0
                or math.prod(filter(None, shape)) >> 56):
            return self.new_bytes()
        return self.new_on_device(&wanted) or raw_output(
            host_arrays.host_stand_in(np.empty(shape, dtype), wanted.dtype == BFLOAT16))

    cdef Buffer new_on_device(self, Descriptor* wanted):
        """Allocate on the device, or return None. A peer can make us import no library but CuPy."""
        if not self.is_from_device:
            return None
        cdef int library = wanted.flags >> LIBRARY_SHIFT
        libraries = list(device_libraries().LIBRARIES.values())
        if library >= len(libraries) or libraries[library].module not in sys.modules:
            wanted.flags = ON_DEVICE
        try:
            record_destination(self)
            return new_recv_buffer(wanted, self.destination)
        except ConfigError:
            return None


cdef inline bint is_divertible(ProbedMessage probed) noexcept:
    """Whether the rest of the data can go to other memory, as UCX lacks the buffer's address."""
    return probed.view.mem_info == NULL and (probed.view.layout != NULL or not probed.needs_sender)


cdef inline bint is_copied_anyway(const Message* message) noexcept:
    return message.peer.shares_memory or strcmp(message.peer.transport, "tcp") == 0


cdef int copy(BufferView* target, const BufferView* source) except -1:
    cdef bint done
    with nogil:
        done = copy_data(target, source)
    if not done:
        raise device_error("copying a message")
    return 0
