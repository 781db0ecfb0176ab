"""MemoryHandle and RemoteKey: put and get between any processes, without a job or communicator.

A process has a worker of its own for this, and another one that is on the network. Within a host
they talk through rings; see ``rkey_peers``.
"""

cimport cython
from cpython.number cimport PyNumber_Index
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ucomm.core.buffers.buffer cimport Buffer, as_buffer, as_output
from ucomm.core.datatype.view cimport copy_data, is_plain_run
from ucomm.core.sys.list cimport (
    Entry, Key, ListNode, add_entry, detach, find_entry, insert_before, is_empty, make_empty,
    remove_entry)
from ucomm.core.transport.endpoint_params cimport create_endpoint
from ucomm.core.transport.engine cimport (
    DOES_NOT_FIT, DONE, PEER_FAILED, PENDING, Completion, Engine, Handler, Mapping, Peer,
    ProgressHook, complete, lock, unlock, unlock_after_change)
from ucomm.core.transport.peer_state cimport sender_of
from ucomm.core.transport.protocol cimport HANDLE_ACCESS, HANDLE_ANSWER
from ucomm.core.transport.shm_endpoint cimport post_bytes
from ucomm.core.transport.ucx_endpoint cimport (
    set_unchecked_handler, start_catching_log, stop_catching_log)
from ucomm.core.ucx cimport ucp
from ucomm.core.worker.request cimport Request, before_returning, deadline_of
from ucomm.core.worker.worker cimport Worker, require_open

import atexit
import os
import struct
import threading
import zlib

from ucomm import errors
from ucomm.core.arrays.subclasses import plain_view
from ucomm.core.arrays.version_counters import increment_version
from ucomm.core.rma import rkey_peers
from ucomm.core.transport.admission import ucx_address
from ucomm.core.ucx import worker_settings
from ucomm.core.worker.worker import can_share_memory


# The active messages behind MemoryHandle and RemoteKey.
#
# The origin splits a put or get into chunks, with a bounded amount unanswered, and the owner's
# engine checks and answers each. UCX's own put is not used, because its software emulation writes
# to any address that it is sent. Over a network the owner answers on UCX's reply endpoint, so it
# keeps no state per origin. Callers hold the engine's lock.

cdef extern from "<ucp/api/ucp.h>" nogil:
    enum:
        UCP_AM_SEND_FLAG_REPLY
        UCP_AM_RECV_ATTR_FIELD_REPLY_EP
    ctypedef struct ReplyParam "ucp_am_recv_param_t":
        ucp.ucp_ep_h reply_ep

cdef enum:  # the `source` of a key in the engine's table of control handlers
    A_HANDLE = -2
    AN_ENDPOINT = -3

cdef enum:
    CHUNK_BYTES = 32768  # with its header, it fits one of a ring's buffers
    CHUNK_COST = 512  # counted for each chunk, beside its data
    MAX_UNANSWERED = 1048576  # the most unanswered cost on one endpoint

# Identifies a MemoryHandle. It is random, so knowing it is also the permission to access it.
cdef struct HandleId:
    uint64_t high
    int64_t low

# The memory that a MemoryHandle exposes.
cdef struct ExposedMemory:
    Entry entry  # in the engine's table of control handlers, until it is revoked
    char* data
    int64_t nbytes

# The header of one chunk of a put or get, and of its answer.
cdef struct RkeyHeader:
    int32_t peer_index  # the sender's, if it comes by ring
    int32_t unused
    HandleId handle
    int64_t serial  # of the put or get
    int64_t start  # in the handle's memory
    int64_t length
    uint64_t remote  # the origin's number for its endpoint
    int32_t writes  # it is a put
    int32_t refused  # in an answer: the handle is closed, or the range invalid

# One put or get. Its outcome is `DOES_NOT_FIT` if the owner refuses it.
cdef struct RkeyAccess:
    Completion operation
    ListNode link  # in its endpoint's `unsent` or `unanswered`
    HandleId handle
    char* data  # the local buffer
    int64_t start  # the offset in the handle's memory
    int64_t nbytes
    bint writes
    bint refused
    int64_t serial
    int64_t sent  # bytes whose chunks have been sent
    int64_t answered  # bytes whose chunks have been answered

# The way to another worker: by ring to a peer, or else by UCX. It has neither once it is closed.
cdef struct Destination:
    Peer* peer
    ucp.ucp_ep_h endpoint

# An endpoint to the worker of one owner, with its pending puts and gets.
cdef struct RkeyEndpoint:
    ProgressHook hook
    Mapping mapping  # has the engine close it before the worker is destroyed
    Entry entry  # by which answers find it
    Engine* engine
    Destination owner
    bint broken
    ListNode unsent  # accesses with chunks still to send
    ListNode unanswered  # those that only wait for answers
    int64_t unanswered_cost  # the cost of the chunks that the owner has yet to answer
    int64_t serials  # the last serial number used


cdef void on_sent(void* request, ucp.ucs_status_t _status, void* copy) noexcept nogil:
    free(copy)
    ucp.ucp_request_free(request)


cdef inline bint is_open(const RkeyEndpoint* remote) noexcept nogil:
    return remote.owner.peer != NULL or remote.owner.endpoint != NULL


cdef inline bint is_broken(const RkeyEndpoint* remote) noexcept nogil:
    return remote.broken or (remote.owner.peer != NULL and remote.owner.peer.departure != PENDING)


cdef bint send_chunk(
        Destination destination, unsigned kind, RkeyHeader* chunk, const char* data,
        size_t length) noexcept nogil:
    """Send a chunk or its answer; False on failure.

    UCX gets a copy of the data, since it can hold sends to a dead peer for longer than their arrays
    live.
    """
    cdef ucp.ucp_request_param_t param
    if destination.peer != NULL:
        chunk.peer_index = destination.peer.our_peer_index
        post_bytes(destination.peer, kind, chunk, sizeof(RkeyHeader), data, length)
        return not destination.peer.broken
    cdef RkeyHeader* copy = <RkeyHeader*>malloc(sizeof(RkeyHeader) + length)
    if copy == NULL:
        return False
    copy[0] = chunk[0]
    if length:
        memcpy(copy + 1, data, length)
    param.op_attr_mask = (
        ucp.UCP_OP_ATTR_FIELD_CALLBACK | ucp.UCP_OP_ATTR_FIELD_USER_DATA
        | ucp.UCP_OP_ATTR_FIELD_MEMORY_TYPE | ucp.UCP_OP_ATTR_FIELD_FLAGS)
    param.memory_type = ucp.UCS_MEMORY_TYPE_HOST
    param.flags = ucp.UCP_AM_SEND_FLAG_EAGER
    if kind == HANDLE_ACCESS:
        param.flags |= UCP_AM_SEND_FLAG_REPLY
    param.cb.send = on_sent
    param.user_data = copy
    cdef void* request = ucp.ucp_am_send_nbx(
        destination.endpoint, kind, copy, sizeof(RkeyHeader), copy + 1, length, &param)
    if request == NULL or ucp.UCS_PTR_IS_ERR(request):
        free(copy)
    return not ucp.UCS_PTR_IS_ERR(request)


cdef inline bint read_chunk(
        RkeyHeader* chunk, const void* header, size_t length,
        const ucp.ucp_am_recv_param_t* param) noexcept nogil:
    """Copy out a message's header, and return whether it is well-formed."""
    if length != sizeof(RkeyHeader) or param.recv_attr & ucp.UCP_AM_RECV_ATTR_FLAG_RNDV:
        return False
    memcpy(chunk, header, sizeof(RkeyHeader))
    return 0 <= chunk.length <= CHUNK_BYTES


cdef inline void* listener_at(Engine* engine, Key key) noexcept nogil:
    """Return the handle's memory or the endpoint that is registered under a key, or NULL."""
    cdef Entry* entry = find_entry(&engine.control_handlers, &key, NULL)
    return NULL if entry == NULL else entry.owner


# The owner's side

cdef ucp.ucs_status_t on_access(
        void* engine, const void* header, size_t header_length, void* data, size_t length,
        const ucp.ucp_am_recv_param_t* param) noexcept nogil:
    """Carry out a chunk of a put or get, if its handle and range are valid, and answer it."""
    cdef RkeyHeader chunk
    cdef Destination origin = Destination(NULL, NULL)
    if param.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP:
        origin.endpoint = (<const ReplyParam*>param).reply_ep
    else:
        origin.peer = sender_of(<Engine*>engine, header, header_length)
    if (origin.peer == NULL and origin.endpoint == NULL) or not read_chunk(
            &chunk, header, header_length, param):
        return ucp.UCS_OK
    cdef ExposedMemory* exposed = <ExposedMemory*>listener_at(
        <Engine*>engine, Key(chunk.handle.high, chunk.handle.low, A_HANDLE))
    chunk.refused = (
        exposed == NULL or not 0 <= chunk.start <= exposed.nbytes - chunk.length
        or <int64_t>length != (chunk.length if chunk.writes else 0))
    if chunk.refused:
        send_chunk(origin, HANDLE_ANSWER, &chunk, NULL, 0)
    elif chunk.writes:
        memcpy(exposed.data + chunk.start, data, length)
        send_chunk(origin, HANDLE_ANSWER, &chunk, NULL, 0)
    else:
        send_chunk(origin, HANDLE_ANSWER, &chunk, exposed.data + chunk.start, chunk.length)
    return ucp.UCS_OK


# The origin's side

cdef inline RkeyAccess* access_at(ListNode* link) noexcept nogil:
    return <RkeyAccess*>(<char*>link - sizeof((<RkeyAccess*>NULL).operation))


cdef inline void finish(RkeyEndpoint* remote, RkeyAccess* access, int64_t outcome) noexcept nogil:
    detach(&access.link)
    complete(remote.engine, &access.operation, outcome)


cdef inline void keep_advancing(RkeyEndpoint* remote) noexcept nogil:
    """Register the endpoint's progress hook, unless it is already."""
    if remote.hook.link.next == NULL:
        insert_before(&remote.engine.hooks, &remote.hook.link)


cdef RkeyAccess* find_access(ListNode* queue, int64_t serial) noexcept nogil:
    cdef ListNode* link = queue.next
    while link != queue and access_at(link).serial != serial:
        link = link.next
    return NULL if link == queue else access_at(link)


cdef ucp.ucs_status_t on_answer(
        void* engine, const void* header, size_t header_length, void* data, size_t length,
        const ucp.ucp_am_recv_param_t* param) noexcept nogil:
    cdef RkeyHeader chunk
    if not read_chunk(&chunk, header, header_length, param):
        return ucp.UCS_OK
    cdef RkeyEndpoint* remote = <RkeyEndpoint*>listener_at(
        <Engine*>engine, Key(chunk.remote, 0, AN_ENDPOINT))
    if remote == NULL:
        return ucp.UCS_OK
    remote.unanswered_cost -= chunk.length + CHUNK_COST
    cdef RkeyAccess* access = find_access(&remote.unanswered, chunk.serial)
    if access == NULL:
        access = find_access(&remote.unsent, chunk.serial)
    if access == NULL:
        return ucp.UCS_OK
    if chunk.refused:
        access.refused = True
    elif not access.writes:
        if <int64_t>length != chunk.length or not (
                access.start <= chunk.start <= access.start + access.nbytes - chunk.length):
            remote.broken = True
            return ucp.UCS_OK
        memcpy(access.data + (chunk.start - access.start), data, length)
    access.answered += chunk.length
    if access.answered == access.nbytes:
        finish(remote, access, DOES_NOT_FIT if access.refused else DONE)
    return ucp.UCS_OK


cdef void send_next_chunk(RkeyEndpoint* remote) noexcept nogil:
    cdef RkeyAccess* access = access_at(remote.unsent.next)
    cdef int64_t length = min(access.nbytes - access.sent, <int64_t>CHUNK_BYTES)
    cdef const char* data = access.data + access.sent
    cdef RkeyHeader chunk = RkeyHeader(
        -1, 0, access.handle, access.serial, access.start + access.sent, length,
        remote.entry.key.context, access.writes, False)
    access.sent += length
    remote.unanswered_cost += length + CHUNK_COST
    if access.sent == access.nbytes:
        detach(&access.link)
        insert_before(&remote.unanswered, &access.link)
    if not send_chunk(remote.owner, HANDLE_ACCESS, &chunk, data, length if chunk.writes else 0):
        remote.broken = True


cdef bint advance_endpoint(ProgressHook* hook) noexcept nogil:
    """Progress hook: send chunks as far as the limit allows, and close a broken endpoint."""
    cdef RkeyEndpoint* remote = <RkeyEndpoint*>hook
    cdef bint moved = False
    while (not (is_broken(remote) or is_empty(&remote.unsent))
            and remote.unanswered_cost < MAX_UNANSWERED):
        send_next_chunk(remote)
        moved = True
    if is_broken(remote):
        close_rkey_endpoint(remote)
    elif is_empty(&remote.unsent) and is_empty(&remote.unanswered):
        detach(&hook.link)
    else:
        return moved
    return True


cdef void start_access(RkeyEndpoint* remote, RkeyAccess* access) noexcept nogil:
    if not is_open(remote):
        complete(remote.engine, &access.operation, PEER_FAILED)
        return
    remote.serials += 1
    access.serial = remote.serials
    insert_before(&remote.unsent, &access.link)
    keep_advancing(remote)
    advance_endpoint(&remote.hook)


cdef void on_endpoint_error(
        void* remote, ucp.ucp_ep_h _ep, ucp.ucs_status_t _status) noexcept nogil:
    (<RkeyEndpoint*>remote).broken = True
    keep_advancing(<RkeyEndpoint*>remote)


cdef void release_endpoint(Mapping* mapping) noexcept nogil:
    close_rkey_endpoint(<RkeyEndpoint*>(<char*>mapping - sizeof(ProgressHook)))


cdef bint open_rkey_endpoint(
        Engine* engine, RkeyEndpoint* remote, uint64_t number, int peer_index,
        const void* address) noexcept nogil:
    """Open the way to a peer, or with a negative index to a UCX address; False if UCX cannot.

    Answers find the endpoint by its ``number``.
    """
    remote.engine = engine
    remote.hook.advance = advance_endpoint
    make_empty(&remote.unsent)
    make_empty(&remote.unanswered)
    if peer_index >= 0:
        remote.owner.peer = engine.peers[peer_index]
    else:
        start_catching_log()
        create_endpoint(engine.worker, address, &remote.owner.endpoint, on_endpoint_error, remote)
        stop_catching_log()
    if not is_open(remote):
        return False
    remote.mapping.release = release_endpoint
    insert_before(&engine.mappings, &remote.mapping.link)
    remote.entry.key = Key(number, 0, AN_ENDPOINT)
    remote.entry.owner = remote
    add_entry(&engine.control_handlers, &remote.entry)
    return True


cdef void close_rkey_endpoint(RkeyEndpoint* remote) noexcept nogil:
    """Close the endpoint at once, and fail its puts and gets."""
    cdef ucp.ucp_request_param_t param
    if not is_open(remote):
        return
    param.op_attr_mask = ucp.UCP_OP_ATTR_FIELD_FLAGS
    param.flags = ucp.UCP_EP_CLOSE_FLAG_FORCE
    cdef void* request = NULL if remote.owner.endpoint == NULL else ucp.ucp_ep_close_nbx(
        remote.owner.endpoint, &param)
    if request != NULL and not ucp.UCS_PTR_IS_ERR(request):
        ucp.ucp_request_free(request)
    remote.owner = Destination(NULL, NULL)
    remote.broken = True
    detach(&remote.mapping.link)
    remove_entry(&remote.engine.control_handlers, &remote.entry)
    if remote.hook.link.next != NULL:
        detach(&remote.hook.link)
    while not is_empty(&remote.unanswered):
        finish(remote, access_at(remote.unanswered.next), PEER_FAILED)
    while not is_empty(&remote.unsent):
        finish(remote, access_at(remote.unsent.next), PEER_FAILED)


cdef int install_access_handlers(Engine* engine) except -1:
    """Set the handlers. They need no password, as handle ids and endpoint numbers are random."""
    engine.handlers[<int>HANDLE_ACCESS] = Handler(engine, on_access)
    engine.handlers[<int>HANDLE_ANSWER] = Handler(engine, on_answer)
    set_unchecked_handler(engine, HANDLE_ACCESS, on_access, engine)
    return set_unchecked_handler(engine, HANDLE_ANSWER, on_answer, engine)


# The public classes

# The start of a packed key: a mark, a checksum, whether it uses the network, the size, the handle's
# id, and the name under which the owner accepts peers. The worker's address follows.
cdef object HEAD = struct.Struct(f"<8sI?qQq{rkey_peers.NAME_BYTES}s")
cdef bytes MARK = b"ucomm/k4"
cdef double FAILURE_SECONDS = 60

cdef dict workers = {}  # by (pid, uses the network)
cdef dict listener_names = {}  # by the workers that serve handles
cdef dict connections = {}  # by pid and the owner's packed name and address
cdef object workers_lock = threading.Lock()


cdef Worker own_worker(bint network):
    """Return this process's worker on the network or on none, which is created on first use."""
    cdef Worker worker
    with workers_lock:
        key = os.getpid(), network
        if key not in workers:
            settings = worker_settings.worker_defaults(
                one_host=not network, loopback_only=False, failure_seconds=FAILURE_SECONDS,
                has_rings=can_share_memory())
            worker = Worker(None, settings, False, FAILURE_SECONDS)
            worker.add_job("", 1, 0)
            worker.engine.leaves_at_once = True
            install_access_handlers(worker.engine)
            atexit.register(worker.stop_progress_thread)
            workers[key] = worker
        return workers[key]


cdef bytes keep_serving(Worker worker):
    """Answer keys for good, since even a closed handle's need that. Returns the listener's name."""
    with workers_lock:
        if worker not in listener_names:
            listener_names[worker] = (
                rkey_peers.listen(worker, FAILURE_SECONDS) if can_share_memory() else b"")
            lock(worker.engine)
            worker.engine.outstanding += 1
            unlock(worker.engine)
    before_returning(worker)
    return listener_names[worker]


@cython.final
cdef class MemoryHandle:
    """Lets other processes put to and get from a contiguous host array, until ``close``.

    Only processes on this host can, unless ``network`` is set. ``nbytes`` is the array's size.
    """

    cdef Buffer buffer
    cdef ExposedMemory exposed
    cdef HandleId identity
    cdef Worker worker
    cdef bint network
    cdef bint published
    cdef readonly int64_t nbytes

    def __init__(self, array, *, bint network=False):
        if self.worker is not None:
            raise TypeError("a MemoryHandle cannot be given another array")
        cdef Buffer buffer = as_output(plain_view(array), "MemoryHandle: the array")
        self.nbytes = buffer.view.descriptor.nbytes
        if not is_plain_run(&buffer.view) or buffer.original is not None or not self.nbytes:
            raise ValueError(
                "MemoryHandle needs a C-contiguous array in host memory and native byte order, "
                "which is not empty; a Window takes the others")
        self.network = network
        self.worker = own_worker(network)
        self.identity.high, self.identity.low = struct.unpack("Qq", os.urandom(16))
        self.exposed.entry.key = Key(self.identity.high, self.identity.low, A_HANDLE)
        self.exposed.entry.owner = &self.exposed
        self.exposed.data, self.exposed.nbytes = buffer.view.data, self.nbytes
        self.buffer = buffer

    def pack(self):
        """Return the bytes from which another process makes a RemoteKey.

        From now on the array is kept, and open to whoever has those bytes, until ``close``.
        """
        if self.buffer is None:
            raise errors.ClosedError("this MemoryHandle has been closed")
        require_open(self.worker)
        if not self.published:
            self.published = True
            Py_INCREF(self)  # the engine points at it
            lock(self.worker.engine)
            add_entry(&self.worker.engine.control_handlers, &self.exposed.entry)
            unlock(self.worker.engine)
        head = HEAD.pack(b"", 0, self.network, self.nbytes, self.identity.high, self.identity.low,
                         keep_serving(self.worker))
        rest = head[12:] + self.worker.address
        return MARK + zlib.crc32(rest).to_bytes(4, "little") + rest

    def close(self):
        """Let go of the array. From now on, a put or get by its keys raises ClosedError."""
        if self.published:
            self.published = False
            lock(self.worker.engine)
            remove_entry(&self.worker.engine.control_handlers, &self.exposed.entry)
            unlock(self.worker.engine)
            Py_DECREF(self)
            increment_version(self.buffer.source)
        self.buffer = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@cython.final
@cython.internal
@cython.no_gc_clear
cdef class RkeyConnection:
    """The endpoint to one owner. All its keys share it, since each costs the owner an endpoint."""

    cdef RkeyEndpoint remote
    cdef Worker worker

    def __dealloc__(self):
        if is_open(&self.remote) and not self.worker.engine.inherited:
            lock(self.worker.engine)
            close_rkey_endpoint(&self.remote)
            unlock_after_change(self.worker.engine)


cdef RkeyConnection connection_to(bytes name, bytes address, bint network):
    """Return a working connection to the owner with this name and address, making one if needed."""
    key = os.getpid(), name, address
    cdef RkeyConnection connection = connections.get(key)
    if connection is not None and not is_broken(&connection.remote):
        return connection
    for other, connection in list(connections.items()):
        if is_broken(&connection.remote):
            connections.pop(other, None)
    cdef Worker worker = own_worker(network)
    require_open(worker)
    cdef int peer_index = -1
    problem = (
        "it has ended, or is on another host or container network and its MemoryHandle lacks "
        "network=True")
    if any(name) and can_share_memory():
        try:
            peer_index = rkey_peers.connect(worker, name, FAILURE_SECONDS)
        except ConnectionRefusedError:
            pass
        except OSError as error:
            problem = str(error)
    connection = RkeyConnection.__new__(RkeyConnection)
    connection.worker = worker
    cdef uint64_t number = int.from_bytes(os.urandom(8))
    cdef bytes bare = ucx_address(worker.learn_key(address))
    cdef const char* raw = bare
    cdef bint opened
    with nogil:
        lock(worker.engine)
        opened = open_rkey_endpoint(worker.engine, &connection.remote, number, peer_index, raw)
        unlock_after_change(worker.engine)
    if not opened:
        raise errors.TransportError(
            f"the process that packed this key cannot be reached: {problem}")
    connections[key] = connection
    return connection


@cython.final
@cython.no_gc_clear
cdef class RemoteKey:
    """Reaches the array of another process's MemoryHandle, given what its ``pack`` returned.

    ``nbytes`` is that array's size. Offsets count bytes, and dtypes are not checked.
    """

    cdef RkeyConnection connection
    cdef HandleId handle
    cdef readonly int64_t nbytes

    def __init__(self, packed):
        cdef bytes text = bytes(memoryview(packed))
        if self.connection is not None:
            raise TypeError("a RemoteKey cannot be given another handle")
        if len(text) <= HEAD.size or HEAD.unpack_from(text)[:2] != (MARK, zlib.crc32(text[12:])):
            raise ValueError("RemoteKey needs the bytes that MemoryHandle.pack returned, unchanged")
        network, self.nbytes, self.handle.high, self.handle.low, name = HEAD.unpack_from(text)[2:]
        self.connection = connection_to(name, text[HEAD.size:], network)

    def put(self, x, offset=0, *, timeout=None):
        """Write the bytes of ``x`` to the remote array, and return once they are there."""
        cdef double deadline = deadline_of(timeout)
        start_transfer(self, "put", x, offset).run(deadline)

    def iput(self, x, offset=0):
        """Start ``put``, and return its Request."""
        return start_transfer(self, "put", x, offset).release_to_caller()

    def get(self, out, offset=0, *, timeout=None):
        """Fill ``out`` from the remote array, and return it."""
        cdef double deadline = deadline_of(timeout)
        return start_transfer(self, "get", out, offset).run(deadline)

    def iget(self, out, offset=0):
        """Start ``get``, and return its Request."""
        return start_transfer(self, "get", out, offset).release_to_caller()


@cython.final
@cython.internal
@cython.no_gc_clear
cdef class RkeyRequest(Request):
    """The request of one put or get."""

    cdef RkeyAccess access
    cdef RemoteKey key
    cdef str call  # "put" or "get"
    cdef Buffer array
    cdef Buffer contiguous  # `array` if that is contiguous, and otherwise a copy

    def __dealloc__(self):
        if self.access.link.next != NULL and not self.worker.engine.inherited:
            lock(self.worker.engine)
            if self.access.link.next != NULL:
                detach(&self.access.link)
            unlock(self.worker.engine)

    cdef object finalize(self):
        cdef Buffer array = self.array, run = self.contiguous
        self.array = self.contiguous = None
        if self.operation.outcome == DOES_NOT_FIT:
            raise errors.ClosedError(f"{self.describe()}: its MemoryHandle has been closed")
        if self.operation.outcome != DONE:
            raise errors.TransportError(f"{self.describe()}: the connection to its process is lost")
        if self.call == "put":
            return None
        if run is not array:
            copy_data(&array.view, &run.view)
        return array.result()

    cdef str describe(self):
        return f"{self.call} by a remote key"


cdef RkeyRequest start_transfer(RemoteKey key, str call, array, offset):
    """Check the arguments of a put or get, and start it."""
    cdef RkeyRequest request = RkeyRequest.__new__(RkeyRequest)
    cdef bint writes = call == "put"
    cdef Buffer buffer = as_buffer(plain_view(array)) if writes else as_output(
        plain_view(array), "get: out")
    if buffer is None or buffer.device_buffer is not None:
        raise TypeError(f"{call}: a remote key takes host arrays, not a {type(array).__name__}")
    buffer.source = array
    cdef int64_t nbytes = buffer.view.descriptor.nbytes
    offset = PyNumber_Index(offset)
    if not 0 <= offset <= key.nbytes - nbytes:
        raise ValueError(
            f"{call}: {nbytes} bytes at offset {offset} lie outside the remote array of "
            f"{key.nbytes}")
    cdef RkeyConnection connection = key.connection
    require_open(connection.worker)
    request.worker = connection.worker
    request.key = key
    request.call = call
    request.array = buffer
    request.contiguous = buffer if is_plain_run(&buffer.view) else buffer.copy()
    request.finalizes_early = request.releases_gil = True
    request.operation = &request.access.operation
    request.access.handle = key.handle
    request.access.data = request.contiguous.view.data
    request.access.start, request.access.nbytes, request.access.writes = offset, nbytes, writes
    cdef Engine* engine = connection.worker.engine
    with nogil:
        lock(engine)
        start_access(&connection.remote, &request.access)
        unlock_after_change(engine)
    return request
