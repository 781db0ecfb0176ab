"""What a call on a CUDA stream needs of the driver before its message is under way."""

cimport cython

from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.cuda.completion cimport (
    FlagPoll, GpuCompletion, Outstanding, error_of, new_completion)
from ucomm.core.cuda.driver cimport is_capturing
from ucomm.core.cuda.pointer_info cimport Resident
from ucomm.core.worker.stream_request cimport Orderable

from ucomm.core.cuda import driver


def check_stream(size_t stream, Outstanding outstanding, str call, int rank):
    """Check a message's ``stream=``: raise if it is being captured, or if earlier work has failed.
    """
    driver.load()  # and no context, since the stream need not be the current device's
    if is_capturing(<void*>stream):
        raise BufferError(f"{call}: a message cannot be captured in a CUDA graph")
    if outstanding is not None and outstanding.failure():
        outstanding.has_raised = True
        raise error_of(call, outstanding.first_failure, rank)


@cython.final
cdef class Snapshot:
    """The device copy that a small send makes of its array, so that the caller may reuse that."""

    cdef GpuCompletion completion
    cdef FlagPoll poll

    def __init__(self, Orderable request, Buffer copy, Outstanding outstanding, bint blocking):
        """Track the enqueued ``copy``. Unless ``blocking``, other streams can wait for it too."""
        cdef Resident resident = copy.resident
        self.completion = new_completion(
            request.worker, resident.device, <void*>request.stream, request.ranks()[0])
        self.completion.kept.append(copy)
        with resident.device:
            self.completion.end_at_marker()
            if not blocking:
                self.completion.record_event()
        outstanding.add(self.completion)

    def finish_with(self, Orderable request):
        """Complete the request when the copy is done. The caller must hold it while pending."""
        request.work = self
        self.completion.poll(&self.poll, request.operation)

    def order_before(self, size_t stream, _outstanding):
        self.completion.order_before(<void*>stream)
