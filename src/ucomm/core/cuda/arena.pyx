"""A block of the pool that stream-ordered calls copy data through, one call after another.

Calls may be far ahead of the GPU, so they share a block for as long as any of them keeps it. A
graph has its own, since it may be replayed at any time. Callers have the context current.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from ucomm.core.cuda cimport pool
from ucomm.core.cuda.driver cimport Device, cuda, enter_context, leave_context, new_event, require
from ucomm.core.cuda.pointer_info cimport device_backend
from ucomm.core.datatype.view cimport Residence


@cython.final
@cython.no_gc_clear
cdef class StagingBuffer:
    """A pool block through which collectives copy data that cannot be used where it lies.

    The host may be many calls ahead of the GPU, so consecutive calls share one buffer, and an event
    orders their uses. A CUDA graph gets a buffer of its own, since it may be replayed at any time.
    Keep the object until the work that uses it has finished.
    """

    def __dealloc__(self):
        if self.event != NULL and enter_context(self.device.gpu):
            cuda.destroy_event(self.event)
            leave_context()
        if self.block != NULL:
            pool.give_back(self.block)

    cdef int begin_use(self, void* stream) except -1:
        """Make the stream wait for the previous use of the buffer."""
        if self.event != NULL and stream != self.last_stream:
            require(cuda.wait_for_event(stream, self.event, 0), "cuStreamWaitEvent")
        return 0

    cdef int end_use(self, void* stream) except -1:
        """Record that this use ends with the work now on the stream."""
        if self.event != NULL:
            require(cuda.record_event(self.event, stream), "cuEventRecord")
        else:
            self.event = new_event(stream)
        self.last_stream = stream
        return 0


cdef StagingBuffer staging_buffer_for(
        StagingBuffer last, Device device, int64_t nbytes, void* stream, bint in_graph):
    """Return ``last`` if it suits this call, or else a new buffer; None if the pool is exhausted.
    """
    cdef uint64_t capture = 0
    cdef int status
    if in_graph:
        require(cuda.capture_info(stream, &status, &capture, NULL, NULL, NULL),
                "cuStreamGetCaptureInfo")
    if last is not None and (last.device, last.capture) == (device, capture) and (
            last.block.size >= nbytes):
        return last
    cdef StagingBuffer staging = StagingBuffer.__new__(StagingBuffer)
    cdef Residence home
    memset(&home, 0, sizeof(home))
    home.backend, home.device = device_backend(), device.gpu
    staging.device, staging.capture = device, capture
    with nogil:
        staging.block = pool.take_block(&home, nbytes, False)
    return None if staging.block == NULL else staging
