"""Drops ucomm's references to stream-ordered memory at a moment when no graph is being captured.

Freeing such memory (``cuMemFreeAsync``) is work on a stream, which would invalidate a capture, and
ucomm's reference may be the last. Only the thread that captures can rule one out without a race. So
the references wait for the main thread's next bytecode, or any thread's next call on such memory.
"""

from ucomm.core.cuda.driver cimport LEGACY_STREAM, Device, cuda, enter_context, leave_context

from ucomm.core.arrays.streams import current_streams
from ucomm.core.cuda import housekeeping


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void*) except -1, void* argument)
    bint Py_IsInitialized()

cdef enum:
    STREAM_CAPTURE_IMPLICIT = 906  # the driver's error for the legacy stream during a capture

cdef dict deferred = {}  # the owners of memory, by device
cdef bint is_scheduled = False


cdef int defer_free(Device device, owner) except -1:
    """Keep a reference to the owner of the memory until it is safe to drop."""
    if Py_IsInitialized():
        deferred.setdefault(device, []).append(owner)
        if schedule_on_main_thread():
            housekeeping.schedule(schedule_on_main_thread)
    return 0


cdef int free_deferred() except -1:
    """Drop the references, on each device that no capture is using."""
    for device in list(deferred):
        if not is_capture_active(device):
            deferred.pop(device, None)
    return 0


def schedule_on_main_thread():
    """Have the main thread call ``free_deferred``. Returns whether Python's queue was full."""
    global is_scheduled
    if not is_scheduled:
        is_scheduled = Py_AddPendingCall(run_on_main_thread, NULL) == 0
    return not is_scheduled


cdef int run_on_main_thread(void* unused) except -1:
    global is_scheduled
    is_scheduled = False
    try:
        free_deferred()
    finally:
        if deferred:
            housekeeping.schedule(schedule_on_main_thread)
    return 0


cdef bint is_capture_active(Device device) except -1:
    """Whether a capture uses this thread's current stream, or blocks the legacy stream."""
    cdef int capturing = 0
    cdef int status = 0
    cdef size_t stream
    streams = [current.ptr for current in current_streams(device.gpu.ordinal).values()]
    if device.gpu.faulted or not enter_context(device.gpu):
        return False
    for stream in [LEGACY_STREAM, *filter(None, streams)]:
        if not capturing and status != STREAM_CAPTURE_IMPLICIT:
            status = cuda.is_capturing(<void*>stream, &capturing)
    leave_context()
    return capturing or status == STREAM_CAPTURE_IMPLICIT
