"""Put and get between any processes, with no job or communicator.

A process has a worker of its own for this, and a second one if it uses the network.
"""

cimport cython
from cpython.number cimport PyNumber_Index
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t

from ucomm.core cimport ucp
from ucomm.core.buffer cimport Buffer, as_buffer, as_output
from ucomm.core.dialing cimport create_endpoint
from ucomm.core.endpoints cimport start_catching_log, stop_catching_log
from ucomm.core.engine cimport DONE, Engine, Mapping, lock, unlock, unlock_after_change
from ucomm.core.links cimport detach, insert_before
from ucomm.core.part cimport copy_part, is_plain_run
from ucomm.core.request cimport Request, before_returning, deadline_of
from ucomm.core.rma cimport (
    Registration, RemoteMemory, Rma, close_remote, open_remote, release_rma, start_rma)
from ucomm.core.worker cimport Worker, require_open

import atexit
import os
import struct
import threading
import zlib

from ucomm.core import errors, ucx_library

cdef object HEAD = struct.Struct("<8sI?qI")  # mark, checksum, network, size, the address's length
cdef bytes MARK = b"ucomm/k1"
cdef double FAILURE_SECONDS = 60

cdef dict workers = {}
cdef object workers_lock = threading.Lock()


cdef Worker own_worker(bint network):
    with workers_lock:
        key = os.getpid(), network
        if key not in workers:
            settings = ucx_library.worker_defaults(
                one_host=not network, loopback_only=False, failure_seconds=FAILURE_SECONDS)
            workers[key] = Worker(None, settings, False, FAILURE_SECONDS)
            atexit.register(workers[key].stop_helper)
        return workers[key]


cdef int keep_serving(Worker worker, int change) except -1:
    """Most transports need the target's worker to carry out a put or get."""
    lock(worker.engine)
    worker.engine.outstanding += change
    unlock(worker.engine)
    return before_returning(worker)


@cython.final
cdef class MemoryHandle:
    """Lets other processes put to and get from a contiguous host array, until ``close``.

    Only processes on this host can, unless ``network`` is set. ``nbytes`` is the array's size.
    """

    cdef Buffer buffer
    cdef Registration registration
    cdef Worker worker
    cdef bint network
    cdef bint published
    cdef readonly int64_t nbytes

    def __init__(self, array, *, bint network=False):
        if self.buffer is not None:
            raise TypeError("a MemoryHandle cannot be given another array")
        cdef Buffer buffer = as_output(array, "MemoryHandle: the array")
        self.nbytes = buffer.part.descriptor.nbytes
        if not is_plain_run(&buffer.part) or buffer.swapped is not None or not self.nbytes:
            raise ValueError(
                "MemoryHandle needs a C-contiguous array in host memory and native byte order, "
                "which is not empty; a Window takes the others")
        self.network = network
        self.worker = own_worker(network)
        self.registration = Registration(self.worker, <size_t>buffer.part.data, self.nbytes)
        self.buffer = buffer

    def __dealloc__(self):
        self.registration = None  # before its memory

    def pack(self):
        """Return the bytes from which another process makes a RemoteKey.

        From now on the array is kept, and open to whoever has those bytes, until ``close``.
        """
        if self.registration is None:
            raise errors.ClosedError("this MemoryHandle has been closed")
        require_open(self.worker)
        if not self.published:
            self.published = True
            Py_INCREF(self)  # nothing would stop a peer from writing to freed memory
            keep_serving(self.worker, 1)
        address = self.worker.address
        rest = HEAD.pack(b"", 0, self.network, self.nbytes, len(address))[12:] + (
            address + self.registration.packed)
        return MARK + zlib.crc32(rest).to_bytes(4, "little") + rest

    def close(self):
        """Let go of the array. Every other process must have finished with its key."""
        self.registration = None
        self.buffer = None
        if self.published:
            self.published = False
            keep_serving(self.worker, -1)
            Py_DECREF(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


cdef struct Route:
    Mapping mapping
    RemoteMemory remote
    ucp.ucp_ep_h endpoint
    bint broken


cdef void on_route_error(void* route, ucp.ucp_ep_h _ep, ucp.ucs_status_t _status) noexcept nogil:
    (<Route*>route).broken = True


cdef void close_route(Mapping* mapping) noexcept nogil:
    cdef Route* route = <Route*>mapping
    cdef ucp.ucp_request_param_t param
    param.op_attr_mask = ucp.UCP_OP_ATTR_FIELD_FLAGS
    param.flags = ucp.UCP_EP_CLOSE_FLAG_FORCE
    close_remote(&route.remote.mapping)
    cdef void* request = ucp.ucp_ep_close_nbx(route.endpoint, &param)
    if request != NULL and not ucp.UCS_PTR_IS_ERR(request):
        ucp.ucp_request_free(request)
    route.endpoint = NULL
    detach(&mapping.link)


cdef bint open_route(
        Engine* engine, Route* route, const char* address, const char* key) noexcept nogil:
    start_catching_log()
    cdef bint made = create_endpoint(engine.worker, address, &route.endpoint, on_route_error, route)
    stop_catching_log()
    if not made:
        return False
    route.mapping.release = close_route
    insert_before(&engine.mappings, &route.mapping.link)
    return open_remote(engine, &route.remote, route.endpoint, key)


@cython.final
@cython.no_gc_clear
cdef class RemoteKey:
    """Reaches the array of another process's MemoryHandle, given what its ``pack`` returned.

    ``nbytes`` is that array's size. Offsets count bytes, and dtypes are not checked.
    """

    cdef Route route
    cdef Worker worker
    cdef readonly int64_t nbytes

    def __init__(self, packed):
        cdef bytes text = bytes(memoryview(packed))
        cdef Py_ssize_t address_length
        cdef bint opened
        if self.worker is not None:
            raise TypeError("a RemoteKey cannot be given another handle")
        if len(text) <= HEAD.size or HEAD.unpack_from(text)[:2] != (MARK, zlib.crc32(text[12:])):
            raise ValueError("RemoteKey needs the bytes that MemoryHandle.pack returned, unchanged")
        network, self.nbytes, address_length = HEAD.unpack_from(text)[2:]
        self.worker = own_worker(network)
        cdef Engine* engine = self.worker.engine
        cdef const char* address = <const char*>text + <Py_ssize_t>HEAD.size
        require_open(self.worker)
        with nogil:
            lock(engine)
            opened = open_route(engine, &self.route, address, address + address_length)
            unlock_after_change(engine)
        if not opened:
            raise errors.TransportError(
                "the process that packed this key cannot be reached: it has ended, or is on "
                "another host and its MemoryHandle lacks network=True")

    def __dealloc__(self):
        if self.route.endpoint != NULL and not self.worker.engine.inherited:
            lock(self.worker.engine)
            if self.route.endpoint != NULL:
                close_route(&self.route.mapping)
            unlock_after_change(self.worker.engine)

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
cdef class RemoteTransfer(Request):
    cdef Rma* rma
    cdef RemoteKey key
    cdef str call
    cdef Buffer array
    cdef Buffer run_of_it  # a contiguous copy, unless the array is one run

    def __dealloc__(self):
        if self.rma != NULL and not self.worker.engine.inherited:
            lock(self.worker.engine)
            release_rma(self.rma)
            unlock(self.worker.engine)

    cdef object settle(self):
        cdef Buffer array = self.array, run = self.run_of_it
        self.array = self.run_of_it = None
        if self.operation.outcome != DONE:
            raise errors.TransportError(f"{self.describe()}: the connection to its process is lost")
        if self.call == "put":
            return None
        if run is not array:
            copy_part(&array.part, &run.part)
        return array.result()

    cdef str describe(self):
        return f"{self.call} by a remote key"


cdef RemoteTransfer start_transfer(RemoteKey key, str call, array, offset):
    cdef RemoteTransfer request = RemoteTransfer.__new__(RemoteTransfer)
    cdef bint writes = call == "put"
    cdef Buffer buffer = as_buffer(array) if writes else as_output(array, "get: out")
    if buffer is None or buffer.resident is not None:
        raise TypeError(f"{call}: a remote key takes host arrays, not a {type(array).__name__}")
    cdef int64_t nbytes = buffer.part.descriptor.nbytes
    offset = PyNumber_Index(offset)
    if not 0 <= offset <= key.nbytes - nbytes:
        raise ValueError(
            f"{call}: {nbytes} bytes at offset {offset} lie outside the remote array of "
            f"{key.nbytes}")
    require_open(key.worker)
    if key.route.broken or key.route.remote.key == NULL:
        raise errors.TransportError(
            f"{call} by a remote key: the connection to its process is lost")
    request.worker = key.worker
    request.key = key
    request.call = call
    request.array = buffer
    request.run_of_it = buffer if is_plain_run(&buffer.part) else buffer.copy()
    request.settles_early = request.lengthy = True
    cdef Engine* engine = key.worker.engine
    cdef int64_t start = offset
    with nogil:
        lock(engine)
        request.rma = start_rma(
            engine, key.route.endpoint, &key.route.remote, start, request.run_of_it.part.data,
            nbytes, writes)
        unlock_after_change(engine)
    if request.rma == NULL:
        raise MemoryError()
    request.operation = &request.rma.operation
    return request
