"""MemoryHandle and RemoteKey: put and get between any processes, without a job or communicator.

A process has a worker of its own for this, and another one for each set of transports needed.
``rkey_protocol`` has the messages.
"""

cimport cython
from cpython.number cimport PyNumber_Index
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint64_t

from ucomm.core.buffers.buffer cimport Buffer, as_buffer, as_output
from ucomm.core.datatype.view cimport copy_data, is_plain_run
from ucomm.core.rma.rkey_protocol cimport (
    ExposedMemory, HandleId, RkeyAccess, RkeyEndpoint, close_rkey_endpoint, install_access_handlers,
    open_rkey_endpoint, start_access, start_serving, stop_serving)
from ucomm.core.sys.list cimport detach
from ucomm.core.transport.engine cimport (
    DOES_NOT_FIT, DONE, Engine, lock, unlock, unlock_after_change)
from ucomm.core.transport.fifo_repair cimport repair_without_peers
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
from ucomm.core.transport.admission import ucx_address
from ucomm.core.ucx import tls, worker_settings

# The start of a packed key: a mark, a checksum, whether it uses the network, the size, the handle's
# id and the network namespace. The worker's address follows.
cdef object HEAD = struct.Struct("<8sI?qQqQ")
cdef bytes MARK = b"ucomm/k3"
cdef double FAILURE_SECONDS = 60

cdef dict workers = {}  # by (pid, uses the network, uses shared memory)
cdef set serving_workers = set()
cdef dict connections = {}  # by worker and the owner's address
cdef object workers_lock = threading.Lock()


cdef uint64_t network_namespace():
    """Return the id of this process's network namespace; 0 if it is unknown."""
    try:
        return os.stat("/proc/self/ns/net").st_ino
    except OSError:
        return 0


cdef Worker own_worker(bint network, bint shares_memory=True):
    """Return this process's worker for these transports, which is created on first use."""
    cdef Worker worker
    with workers_lock:
        key = os.getpid(), network, shares_memory
        if key not in workers:
            settings = worker_settings.worker_defaults(
                one_host=not network, loopback_only=False, failure_seconds=FAILURE_SECONDS,
                lacking=() if shares_memory else tls.SHARED_MEMORY)
            worker = Worker(None, settings, False, FAILURE_SECONDS, repairs_fifos=True)
            repair_without_peers(worker.engine)
            install_access_handlers(worker.engine)
            atexit.register(worker.stop_progress_thread)
            workers[key] = worker
        return workers[key]


cdef int keep_serving(Worker worker) except -1:
    """Keep the progress thread answering for good, since even a closed handle's keys need it."""
    if worker not in serving_workers:
        serving_workers.add(worker)
        lock(worker.engine)
        worker.engine.outstanding += 1
        unlock(worker.engine)
    return before_returning(worker)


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
            start_serving(self.worker.engine, &self.exposed, self.identity)
            unlock(self.worker.engine)
        keep_serving(self.worker)
        head = HEAD.pack(b"", 0, self.network, self.nbytes, self.identity.high, self.identity.low,
                         network_namespace())
        rest = head[12:] + self.worker.address
        return MARK + zlib.crc32(rest).to_bytes(4, "little") + rest

    def close(self):
        """Let go of the array. From now on, a put or get by its keys raises ClosedError."""
        if self.published:
            self.published = False
            lock(self.worker.engine)
            stop_serving(self.worker.engine, &self.exposed)
            unlock(self.worker.engine)
            Py_DECREF(self)
            increment_version(self.buffer.source)
        self.buffer = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@cython.final
@cython.no_gc_clear
cdef class RkeyConnection:
    """The endpoint to one owner. All its keys share it, since each costs the owner an endpoint."""

    cdef RkeyEndpoint remote
    cdef Worker worker

    def __dealloc__(self):
        if self.remote.endpoint != NULL and not self.worker.engine.inherited:
            lock(self.worker.engine)
            close_rkey_endpoint(&self.remote)
            unlock_after_change(self.worker.engine)


cdef RkeyConnection connection_to(Worker worker, bytes address):
    """Return a working connection to the worker with this address, making one if needed."""
    cdef RkeyConnection connection = connections.get((worker, address))
    if connection is not None and not connection.remote.broken:
        return connection
    for name, connection in list(connections.items()):
        if connection.remote.broken:
            connections.pop(name, None)
    connection = RkeyConnection.__new__(RkeyConnection)
    connection.worker = worker
    cdef uint64_t number = int.from_bytes(os.urandom(8))
    cdef bytes bare = ucx_address(worker.learn_key(address))
    cdef const char* raw = bare
    cdef bint opened
    with nogil:
        lock(worker.engine)
        opened = open_rkey_endpoint(worker.engine, &connection.remote, number, raw)
        unlock_after_change(worker.engine)
    if not opened:
        raise errors.TransportError(
            "the process that packed this key cannot be reached: it has ended, or is on "
            "another host or container network and its MemoryHandle lacks network=True")
    connections[worker, address] = connection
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
        network, self.nbytes, self.handle.high, self.handle.low, namespace = (
            HEAD.unpack_from(text)[2:])
        # Between namespaces a process could neither wake the other, nor tell that it is alive.
        cdef Worker worker = own_worker(network, namespace == network_namespace())
        require_open(worker)
        self.connection = connection_to(worker, text[HEAD.size:])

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
