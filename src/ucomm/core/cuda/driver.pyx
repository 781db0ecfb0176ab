"""The CUDA driver API, and ucomm's state for each device.

The driver is found through cuda-bindings, so ucomm is built without CUDA. The functions that are
needed without the GIL go into the table ``cuda``; ``call`` reaches all the others.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc

import os
import threading

from ucomm.core.cuda import nvrtc
from ucomm.errors import ConfigError, TransportError

cdef enum:
    API_VERSION = 12000
    BLOCKS_PER_MULTIPROCESSOR = 8

cdef tuple CALL_NAMES = (
    "cuCtxPushCurrent", "cuCtxPopCurrent", "cuMemAlloc", "cuMemHostAlloc", "cuMemcpyAsync",
    "cuMemsetD8Async", "cuStreamCreate", "cuStreamDestroy", "cuStreamQuery", "cuStreamSynchronize",
    "cuStreamIsCapturing", "cuStreamWaitEvent", "cuEventCreate", "cuEventRecord", "cuEventQuery",
    "cuEventSynchronize", "cuEventDestroy", "cuPointerGetAttributes", "cuLaunchKernel",
    "cuThreadExchangeStreamCaptureMode", "cuStreamWaitValue64", "cuStreamWriteValue32",
    "cuMemHostRegister", "cuMemHostGetDevicePointer", "cuIpcGetMemHandle", "cuIpcOpenMemHandle",
    "cuIpcCloseMemHandle", "cuStreamGetCaptureInfo", "cuUserObjectCreate",
    "cuStreamGetCtx", "cuGraphRetainUserObject")
# Loaded with the device, because loading a kernel later waits for all work on the device.
cdef tuple COMMON_KERNELS = tuple([
    f"reduce_{op}_{dtype}" for op in ("sum", "mean")
    for dtype in ("float32", "float16", "bfloat16")])
cdef str INSTALL = "pip install 'ucomm-ucx[cuda12]' or 'ucomm-ucx[cuda13]'"

cdef object bindings = None
cdef int device_count = 0
cdef dict devices = {}
cdef object set_up_lock = threading.RLock()
# with `failed_status`, the last failure in code that cannot raise
cdef const char* failed_call = "a CUDA call"
cdef int failed_status = 0


def load():
    """Initialize the driver and fill the ``cuda`` table, without creating a context.

    Raises ConfigError to say what is missing.
    """
    global bindings, device_count
    if device_count:
        return
    try:
        from cuda.bindings import driver as bindings
    except ImportError as error:
        raise ConfigError(f"device arrays need cuda-bindings: {INSTALL} ({error})") from None
    try:
        call("cuInit", 0)
        count = call("cuDeviceGetCount")
        for index, name in enumerate(CALL_NAMES):
            address, _ = call("cuGetProcAddress", name.encode(), API_VERSION, 0)
            if not address:
                raise RuntimeError(f"this driver has no {name}")
            (<void**>&cuda)[<int>index] = <void*><size_t>int(address)
    except (OSError, RuntimeError, TransportError) as error:
        raise ConfigError(
            "device arrays need a GPU that this process may use, and NVIDIA's driver for CUDA 12 "
            f"or later; install one, and check CUDA_VISIBLE_DEVICES ({error})") from None
    if count == 0:
        raise ConfigError("the CUDA driver finds no GPU; check CUDA_VISIBLE_DEVICES")
    nvrtc.load()
    device_count = count


def call(name, *arguments):
    """Call the driver through cuda-bindings, and return its results without the status."""
    status, *results = getattr(bindings, name)(*arguments)
    if status != 0:
        raise error_for(name, int(status))
    return results[0] if len(results) == 1 else results


cdef object error_for(str name, int status):
    try:
        reason = bindings.CUresult(status).name
    except ValueError:
        reason = f"status {status}"
    return (MemoryError if status == OUT_OF_MEMORY else TransportError)(f"{name} failed: {reason}")


cdef bint record_failure(int status, const char* call) noexcept nogil:
    """Remember a failed call for ``latest_failure``, and return False."""
    global failed_call, failed_status
    failed_call, failed_status = call, status
    return False


def latest_failure():
    """Return the exception for the last driver call that failed in code without the GIL."""
    return error_for(failed_call.decode(), failed_status)


cdef int require(int status, const char* call) except -1:
    """Raise unless a driver call has succeeded."""
    if not succeeds(status, call):
        raise error_for(call.decode(), status)
    return 0


# Streams and events. The device's context must be current.

cdef bint is_capturing(void* stream) except -1:
    """Whether the stream is being captured into a CUDA graph."""
    cdef int status = 0
    if stream != <void*>LEGACY_STREAM:  # which cannot be captured
        require(cuda.is_capturing(stream, &status), "cuStreamIsCapturing")
    return status != 0


cdef void* new_event(void* stream) except NULL:
    """Create an event and record it on the stream."""
    cdef void* event
    require(cuda.create_event(&event, DISABLE_TIMING), "cuEventCreate")
    cdef int status = cuda.record_event(event, stream)
    if status:
        cuda.destroy_event(event)
    require(status, "cuEventRecord")
    return event


@cython.final
cdef class Device:
    """The Python object of a GPU. As a context manager, it makes the primary context current."""

    def __enter__(self):
        require(push(self.gpu), "cuCtxPushCurrent")

    def __exit__(self, *_):
        require(pop(), "cuCtxPopCurrent")

    def consumer_stream(self):
        """Return the stream to pass to an array's ``__dlpack__``."""
        return <size_t>self.gpu.consumer_stream

    def load_kernel(self, str name):
        """Compile and load a kernel, unless that has been done. It waits for the whole device."""
        self.kernel(name)

    cdef void* kernel(self, str name) except NULL:
        """Return the handle of a kernel, which is compiled and loaded on first use."""
        if name not in self.kernels:
            image = nvrtc.image(name, self.capability)
            with self:
                module = call("cuModuleLoadData", image)
                self.kernels[name] = int(call("cuModuleGetFunction", module, name.encode()))
        return <void*><size_t>self.kernels[name]


cdef int attribute(handle, str name) except -1:
    kind = getattr(bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return call("cuDeviceGetAttribute", kind, handle)


cdef int set_up(Device device) except -1:
    """Create a device's context, streams and bounce buffer, and load its common kernels.

    After a failure the next call resumes where this one stopped, so nothing is created twice.
    """
    cdef Gpu* gpu = device.gpu
    handle = call("cuDeviceGet", gpu.ordinal)
    device.capability = (
        attribute(handle, "COMPUTE_CAPABILITY_MAJOR"),
        attribute(handle, "COMPUTE_CAPABILITY_MINOR"))
    gpu.max_blocks = BLOCKS_PER_MULTIPROCESSOR * attribute(handle, "MULTIPROCESSOR_COUNT")
    gpu.total_bytes = call("cuDeviceTotalMem", handle)
    device.uuid = bytes(call("cuDeviceGetUuid", handle).bytes)
    device.has_flags = attribute(handle, "CAN_USE_64_BIT_STREAM_MEM_OPS")
    if gpu.context == NULL:
        gpu.context = <void*><size_t>int(call("cuDevicePrimaryCtxRetain", handle))
    with device:
        if gpu.stream == NULL:
            require(cuda.create_stream(&gpu.stream, NON_BLOCKING), "cuStreamCreate")
        if gpu.consumer_stream == NULL:
            require(cuda.create_stream(&gpu.consumer_stream, NON_BLOCKING), "cuStreamCreate")
        if gpu.idle_stream == NULL:
            require(cuda.create_stream(&gpu.idle_stream, NON_BLOCKING), "cuStreamCreate")
        if gpu.bounce == NULL:
            require(cuda.allocate_pinned(&gpu.bounce, BOUNCE_BYTES, PORTABLE_AND_MAPPED),
                    "cuMemHostAlloc")
    gpu.copy_grid = device.kernel("copy_grid")
    gpu.copy_runs = device.kernel("copy_runs")
    gpu.copy_views = device.kernel("copy_views")
    for name in COMMON_KERNELS:
        device.kernel(name)
    device.is_set_up = True
    return 0


cdef Device device_at(int ordinal):
    """Return the device with this ordinal, which is set up on first use."""
    cdef Device device = devices.get(ordinal)
    if device is not None and device.is_set_up:
        return device
    with set_up_lock:
        load()
        if not 0 <= ordinal < device_count:
            raise BufferError(f"there is no CUDA device {ordinal}; this process has {device_count}")
        if ordinal not in devices:
            device = Device.__new__(Device)
            device.kernels = {}
            device.gpu = <Gpu*>calloc(1, sizeof(Gpu))  # which also unlocks its mutexes
            if device.gpu == NULL:
                raise MemoryError()
            device.gpu.ordinal = ordinal
            devices[ordinal] = device
        set_up(devices[ordinal])
    return devices[ordinal]


cdef int current_ordinal() except -1:
    """Return the ordinal of the calling thread's device; 0 if it has chosen none."""
    load()
    status, ordinal = bindings.cuCtxGetDevice()
    return 0 if status == bindings.CUresult.CUDA_ERROR_INVALID_CONTEXT else int(
        call("cuCtxGetDevice") if status else ordinal)


cdef Device device_of_stream(void* stream):
    """Return the device that a stream belongs to; for a default stream, the current device."""
    cdef void* context
    cdef int ordinal = current_ordinal()
    if <size_t>stream > PER_THREAD_STREAM:
        require(cuda.stream_context(stream, &context), "cuStreamGetCtx")
        require(cuda.push_context(context), "cuCtxPushCurrent")
        try:
            ordinal = current_ordinal()
        finally:
            cuda.pop_context(&context)
    return device_at(ordinal)


cdef int query_fault(const Gpu* gpu) noexcept nogil:
    """Query a stream that never has work, and return its error or 0."""
    cdef int status = push(gpu)
    if status == 0:
        status = cuda.query_stream(gpu.idle_stream)
        pop()
    return 0 if status in (NOT_READY, DEINITIALIZED) else status


def check_for_faults():
    """Set ``faulted`` on each device whose context has a sticky error, such as an illegal address.

    A sticky error is told from any other by asking twice, since only it comes again.
    """
    cdef Device device
    cdef int status
    for device in list(devices.values()):
        if device.is_set_up and not device.gpu.faulted:
            with nogil:
                status = query_fault(device.gpu) and query_fault(device.gpu)
            device.gpu.faulted = not succeeds(status, "cuStreamQuery")


def counters():
    """Return the bytes that this process has staged through the host, and holds in its pools."""
    cdef Device device
    totals = {"cuda.staged_bytes": 0, "cuda.scratch_bytes": 0, "cuda.pinned_bytes": 0}
    for device in list(devices.values()):
        totals["cuda.staged_bytes"] += device.gpu.staged_bytes
        totals["cuda.scratch_bytes"] += device.gpu.pooled[0]
        totals["cuda.pinned_bytes"] += device.gpu.pooled[1]
    return totals


cdef uint64_t process = int.from_bytes(os.urandom(8))


cdef uint64_t this_process() noexcept:
    """Return a random number that identifies this process, even across PID namespaces."""
    return process
