"""The memory of a device array: where it lies, and which queued work must finish before its use."""

cimport cython
from cpython.ref cimport Py_DECREF
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym
from posix.unistd cimport close, pipe, write

from ucomm.core.buffers.buffer cimport Buffer, Scope, current_scope, destination_on
from ucomm.core.cuda.device_ops cimport drop_events, fill_device_ops, wait_until_ready
from ucomm.core.cuda.driver cimport (
    LEGACY_STREAM, Device, Gpu, cuda, current_ordinal, device_at, enter_context, is_capturing,
    leave_context, new_event, require, this_process)
from ucomm.core.datatype.view cimport (
    MAX_CUDA_EVENTS, BufferView, DeviceAllocation, DeviceOps, MemInfo)
from ucomm.core.p2p cimport matching
from ucomm.core.sys.system cimport mix
from ucomm.core.transport.protocol cimport Origin

from ucomm.core.arrays.streams import current_streams
from ucomm.core.cuda import driver, housekeeping
from ucomm.core.datatype import reduction

cdef extern from "cuda/kernels.h":
    enum:
        UCOMM_MAX_SOURCES

cdef enum:  # values of CUpointer_attribute
    MEMORY_TYPE = 2
    BUFFER_ID = 7
    IS_MANAGED = 8
    DEVICE_ORDINAL = 9
    IS_LEGACY_IPC_CAPABLE = 10
    RANGE_START = 11
    RANGE_SIZE = 12
    MEMPOOL_HANDLE = 17

cdef enum:  # values of CUmemorytype
    UNKNOWN = 0
    DEVICE = 2

cdef DeviceOps backend
fill_device_ops(&backend)
backend.release = release


cdef const DeviceOps* device_backend() noexcept:
    """Return the table of functions through which the engine uses device memory."""
    return &backend


cdef void release(MemInfo* mem_info) noexcept nogil:
    """Drop the engine's reference to a device array that it allocated for a receive."""
    with gil:
        Py_DECREF(<object>mem_info.owner)


@cython.final
@cython.no_gc_clear
cdef class DeviceBuffer:
    """The memory of one device array during one call.

    It owns the memory info that the array's buffer views point to, with the CUDA events that the
    engine waits for before it touches the data.
    """

    def __dealloc__(self):
        drop_events(&self.mem_info)
        free(self.mem_info.pieces)
        if self.is_stream_ordered and self.kept is not None:
            defer_free(self.device, self.kept)

    cdef int await_stream(self, Device device, size_t stream) except -1:
        """Record an event on the stream, which the engine will wait for before using the array."""
        cdef MemInfo* mem_info = &self.mem_info
        if mem_info.event_count and self.latest == (device, stream):  # reuse that event
            with device:
                return require(cuda.record_event(
                    mem_info.events[mem_info.event_count - 1], <void*>stream), "cuEventRecord")
        if mem_info.event_count == MAX_CUDA_EVENTS:
            with nogil:
                wait_until_ready(mem_info)
        with device:
            if is_capturing(<void*>stream):
                raise BufferError(
                    "this call cannot be captured in a CUDA graph; only the collectives of a "
                    "ucomm.Comm can, on device arrays that the host need not read")
            mem_info.events[mem_info.event_count] = new_event(<void*>stream)
            mem_info.event_count += 1
            self.latest = device, stream
        return 0

    cpdef record_events(self):
        """Record events on the array's streams, if a scope has deferred that."""
        if self.events_deferred:
            self.events_deferred = False
            for stream in self.streams:
                self.await_stream(self.device, stream)

    cdef size_t own_stream(self) except 0:
        """Return the stream on which a new array can be written at once, and record its use."""
        self.queued = [(self.device, self.streams[0])]
        return self.streams[0]

    def follow(self, DeviceBuffer other):
        """Also wait for the copies that ucomm has enqueued into another array."""
        for device, stream in other.queued:
            if not (self.events_deferred and device is self.device and stream in self.streams):
                self.await_stream(device, stream)

    def clear(self, size_t address, size_t nbytes):
        """Enqueue the zeroing of a byte range of a new array."""
        if nbytes:
            with self.device:
                require(cuda.memset_async(<void*>address, 0, nbytes, <void*>self.own_stream()),
                        "cuMemsetD8Async")
            self.follow(self)

    def destination(self):
        """Return the device and streams on which to allocate results that go with this array."""
        if self.cached_destination is None:
            self.cached_destination = destination_on(self.device.gpu.ordinal)
        return self.cached_destination

    @property
    def ordinal(self):
        return self.device.gpu.ordinal

    def reduce_kernel(self, int op, int dtype, int source_count):
        """Return the handle of a reduction kernel; 0 if only the host can do this reduction."""
        name = reduction.DTYPE_NAMES[dtype]
        if "longdouble" in name or source_count > UCOMM_MAX_SOURCES:
            return 0
        return <size_t>self.device.kernel(f"reduce_{reduction.OP_NAMES[op]}_{name}")


cdef int describe_allocation(DeviceAllocation* allocation, const char* pointer) except -1:
    """Ask the driver for the allocation that contains ``pointer``."""
    cdef int[3] attributes = [BUFFER_ID, RANGE_START, RANGE_SIZE]
    cdef void** values = [&allocation.identity, &allocation.start, &allocation.nbytes]
    return require(
        cuda.pointer_attributes(3, attributes, values, pointer), "cuPointerGetAttributes")


cdef DeviceBuffer new_device_buffer(Device device):
    cdef DeviceBuffer device_buffer = DeviceBuffer.__new__(DeviceBuffer)
    device_buffer.device = device
    device_buffer.queued = []
    device_buffer.mem_info.backend = &backend
    device_buffer.mem_info.owner = <void*>device_buffer
    device_buffer.mem_info.device = device.gpu
    return device_buffer


cdef int claimed_ordinal(exporter) except -1:
    """Return the device to use for managed, pinned or pageable memory, which has none."""
    if hasattr(exporter, "__dlpack_device__"):
        return exporter.__dlpack_device__()[1]
    return current_ordinal()


cdef DeviceBuffer locate(exporter, char* low, char* high, tuple streams):
    """Look up the memory from ``low`` to ``high``, which may be empty, and check its bounds.

    ``streams`` may have work queued on it. Their events are recorded now, unless a scope is open,
    which then lists the array instead.
    """
    cdef int[8] attributes = [
        MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL, IS_LEGACY_IPC_CAPABLE, RANGE_START, RANGE_SIZE,
        BUFFER_ID, MEMPOOL_HANDLE]
    cdef unsigned kind = UNKNOWN
    cdef unsigned managed = 0
    cdef unsigned mappable = 0
    cdef int ordinal = -1
    cdef char* start = NULL
    cdef size_t size = 0
    cdef uint64_t identity = 0
    cdef void* pool = NULL
    cdef void** values = [&kind, &managed, &ordinal, &mappable, &start, &size, &identity, &pool]
    driver.load()
    if low < high:
        require(cuda.pointer_attributes(8, attributes, values, low), "cuPointerGetAttributes")
    cdef bint ordinary = kind == DEVICE and not managed
    if (managed or ordinary and mappable) and size and high > start + size:
        raise BufferError(
            f"this {type(exporter).__name__} reaches {high - start - size} bytes past the end of "
            "its device allocation; check its shape and strides")
    if kind == UNKNOWN and low < high and not is_mapped(low, high):
        raise BufferError(
            f"this {type(exporter).__name__} points to memory that the CUDA driver does not know; "
            "has it been freed?")
    cdef DeviceBuffer device_buffer = new_device_buffer(
        device_at(ordinal if ordinary else claimed_ordinal(exporter)))
    device_buffer.mem_info.shareable = ordinary and mappable
    device_buffer.mem_info.pageable = device_buffer.mem_info.mixed = kind == UNKNOWN and low < high
    device_buffer.mem_info.allocation = DeviceAllocation(identity, start, size)
    device_buffer.streams = streams
    if pool != NULL:
        device_buffer.is_stream_ordered = True
        free_deferred()
    device_buffer.events_deferred = True
    cdef Scope scope = current_scope()
    if scope is None:
        device_buffer.record_events()
    elif scope.device_arrays_seen is None:
        scope.device_arrays_seen = [device_buffer]
    else:
        scope.device_arrays_seen.append(device_buffer)
    return device_buffer


cdef bint is_mapped(char* low, char* high) noexcept:
    """Whether the CPU can read the first and last byte. A write to a pipe tests that safely."""
    cdef int[2] ends
    if pipe(ends) != 0:
        return False
    cdef bint readable = write(ends[1], low, 1) == 1 and write(ends[1], high - 1, 1) == 1
    close(ends[0])
    close(ends[1])
    return readable


cdef DeviceBuffer join(list buffers, int64_t* nbytes):
    """Return the memory of a concatenation of buffers, of which at least one is on a device."""
    cdef Buffer buffer
    cdef list device_arrays_seen = [buffer.device_buffer for buffer in buffers
                                    if buffer.device_buffer is not None]
    cdef DeviceBuffer device_buffer = new_device_buffer(
        (<DeviceBuffer>device_arrays_seen[0]).device)
    cdef MemInfo* mem_info = &device_buffer.mem_info
    cdef Py_ssize_t count = len(buffers)
    device_buffer.kept = buffers
    mem_info.pieces = <BufferView*>malloc(count * (sizeof(BufferView) + sizeof(int64_t)))
    if mem_info.pieces == NULL:
        raise MemoryError()
    mem_info.ends = <int64_t*>(mem_info.pieces + count)
    nbytes[0] = 0
    for buffer in buffers:
        nbytes[0] += buffer.view.descriptor.nbytes
        mem_info.pieces[mem_info.piece_count] = buffer.view
        mem_info.ends[mem_info.piece_count] = nbytes[0]
        mem_info.piece_count += 1
        if buffer.device_buffer is None:
            mem_info.mixed |= buffer.view.layout != NULL
        else:
            device_buffer.queued += (<DeviceBuffer>buffer.device_buffer).queued
            mem_info.mixed |= (buffer.view.mem_info.mixed
                               or buffer.view.mem_info.device != mem_info.device)
    return device_buffer


# Which GPU and process an array is in. The engine sends this with each device message, so that the
# two ends can choose a route.


cdef enum:
    API_VERSION = 12000  # from which on the MIG instances of one GPU have different UUIDs
    MAX_DEVICES = 64

cdef uint64_t process = this_process()
cdef uint64_t[MAX_DEVICES] hashes  # of the UUIDs, by ordinal


cdef uint64_t hash_of_uuid(int ordinal) noexcept nogil:
    """Return a nonzero hash of a device's UUID; 0 if the driver does not tell it."""
    cdef int (*look_up)(const char*, void** function, int, uint64_t, int*) noexcept nogil
    cdef int (*get_uuid)(uint64_t* uuid, int device) noexcept nogil
    cdef uint64_t[2] uuid
    (<void**>&look_up)[0] = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuGetProcAddress_v2")
    if (look_up == NULL or look_up("cuDeviceGetUuid", <void**>&get_uuid, API_VERSION, 0, NULL) != 0
            or get_uuid == NULL or get_uuid(uuid, ordinal) != 0):
        return 0
    return mix(mix(0, uuid[0]), uuid[1]) | 1


cdef void locate_origin(Origin* origin, const MemInfo* mem_info) noexcept nogil:
    """Fill in which GPU and process hold an array, for a peer to compare with its own."""
    cdef int ordinal = (<Gpu*>mem_info.device).ordinal
    if ordinal < MAX_DEVICES:
        hashes[ordinal] = hashes[ordinal] or hash_of_uuid(ordinal)
        origin.gpu, origin.process = hashes[ordinal], process


matching.locate_origin = locate_origin


# Deferred release of stream-ordered memory
#
# Freeing such memory (cuMemFreeAsync) is work on a stream, which would invalidate a graph capture,
# and ucomm's reference may be the last. Only the thread that captures can rule out a capture
# without a race. So the references are dropped at the main thread's next bytecode, or in any
# thread's next call on such memory.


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
