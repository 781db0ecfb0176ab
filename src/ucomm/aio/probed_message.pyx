"""Probes for a message without taking it, and receives it once it has a buffer."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, strcmp

from ucomm.aio.transport cimport TransportRequest, UcxEndpoint, raw_output, take_message
from ucomm.core.buffers.buffer cimport (
    Buffer, as_buffer, device_error, device_libraries, new_recv_buffer, numpy_type_of)
from ucomm.core.datatype.layout cimport Layout, strided_layout
from ucomm.core.datatype.reduction cimport BFLOAT16, CLONGDOUBLE
from ucomm.core.datatype.view cimport (
    AS_BYTEARRAY, AS_BYTES, AS_OBJECT, LIBRARY_SHIFT, MAX_DESCRIBED_DIMS, ON_DEVICE, OPAQUE,
    BufferView, Descriptor, copy_data, pack_view, unpack_view)
from ucomm.core.p2p.matching cimport Message, drop_message, is_pushed
from ucomm.core.transport.engine cimport (
    PEER_FAILED, Engine, is_pending, lock, unlock, unlock_after_change)
from ucomm.core.transport.peer_state cimport reject
from ucomm.core.worker.request cimport NOGIL_BYTES, record_destination

import math
import sys

import numpy as np

from ucomm.aio.exceptions import UCXMsgTruncated
from ucomm.core.arrays import host_arrays
from ucomm.errors import ConfigError

cnp.import_array()

cdef enum:
    MAX_EXTRA_HEADER = 32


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

    cpdef require_capacity(self, Buffer target):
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


cpdef Buffer host_bytes(int64_t nbytes):
    return as_buffer(cnp.PyArray_EMPTY(1, <cnp.npy_intp*>&nbytes, cnp.NPY_UINT8, 0))


def finish_output(Buffer buffer not None):
    """Finalize a buffer that has been written."""
    buffer.result()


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
