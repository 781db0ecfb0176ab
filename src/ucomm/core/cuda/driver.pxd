cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ucomm.core.datatype.view cimport ScratchBlock


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)

cdef extern from *:
    """
    static _Thread_local int ucomm_entries, ucomm_capture_mode;
    """
    # How deeply this thread has pushed contexts, and its capture mode before the first push.
    # Each module has its own copy, so a push and its pop must be in the same module.
    int entries "ucomm_entries"
    int callers_capture_mode "ucomm_capture_mode"

cdef enum:  # values of CUresult
    OUT_OF_MEMORY = 2
    DEINITIALIZED = 4
    NOT_READY = 600

cdef enum:
    NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
    PORTABLE_AND_MAPPED = 3  # CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP
    LAZY_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    DISABLE_TIMING = 2  # CU_EVENT_DISABLE_TIMING
    RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
    BOUNCE_BYTES = 2097152  # the size of `Gpu.bounce`

cdef enum:  # the handles of the default streams
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2

# CUipcMemHandle
cdef struct IpcHandle:
    char opaque[64]

# The driver functions that are called without the GIL, in the order of CALL_NAMES in driver.pyx.
cdef struct DriverApi:
    int (*push_context)(void* context) noexcept nogil
    int (*pop_context)(void** context) noexcept nogil
    int (*allocate)(char** memory, size_t nbytes) noexcept nogil
    int (*allocate_pinned)(char** memory, size_t nbytes, unsigned flags) noexcept nogil
    int (*copy)(void* target, const void* source, size_t nbytes, void* stream) noexcept nogil
    int (*memset_async)(
        void* target, unsigned char value, size_t nbytes, void* stream) noexcept nogil
    int (*create_stream)(void** stream, unsigned flags) noexcept nogil
    int (*destroy_stream)(void* stream) noexcept nogil
    int (*query_stream)(void* stream) noexcept nogil
    int (*sync_stream)(void* stream) noexcept nogil
    int (*is_capturing)(void* stream, int* status) noexcept nogil
    int (*wait_for_event)(void* stream, void* event, unsigned flags) noexcept nogil
    int (*create_event)(void** event, unsigned flags) noexcept nogil
    int (*record_event)(void* event, void* stream) noexcept nogil
    int (*query_event)(void* event) noexcept nogil
    int (*sync_event)(void* event) noexcept nogil
    int (*destroy_event)(void* event) noexcept nogil
    int (*pointer_attributes)(
        unsigned count, const int* attributes, void** values, const void* pointer) noexcept nogil
    int (*launch)(
        void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared,
        void* stream, void** arguments, void** extra) noexcept nogil
    int (*exchange_capture_mode)(int* mode) noexcept nogil
    int (*wait_for_value)(void* stream, void* word, uint64_t value, unsigned flags) noexcept nogil
    int (*write_value)(void* stream, void* word, uint32_t value, unsigned flags) noexcept nogil
    int (*register_host)(void* memory, size_t nbytes, unsigned flags) noexcept nogil
    int (*device_pointer)(char** pointer, void* memory, unsigned flags) noexcept nogil
    int (*ipc_get_handle)(IpcHandle* handle, void* memory) noexcept nogil
    int (*ipc_open)(char** memory, IpcHandle handle, unsigned flags) noexcept nogil
    int (*ipc_close)(void* memory) noexcept nogil
    int (*capture_info)(
        void* stream, int* status, uint64_t* identity, void** graph, void* dependencies,
        size_t* count) noexcept nogil
    int (*create_user_object)(
        void** created, void* data, void (*destroy)(void*) noexcept nogil, unsigned references,
        unsigned flags) noexcept nogil
    int (*stream_context)(void* stream, void** context) noexcept nogil
    int (*retain_user_object)(
        void* graph, void* user_object, unsigned references, unsigned flags) noexcept nogil

# The state of one device that is usable without the GIL. It lasts as long as the process.
cdef struct Gpu:
    void* context  # the primary context, which array libraries use too
    int ordinal
    unsigned max_blocks  # the largest grid worth launching
    void* copy_grid  # this and the next two are the copy kernels; see kernels.h
    void* copy_runs
    void* copy_views
    int64_t total_bytes  # of device memory
    int64_t faulted  # the context has a sticky error, so nothing more will run in it
    void* stream  # for synchronous copies
    void* consumer_stream  # passed to `__dlpack__`, which makes it wait for the producer
    void* idle_stream  # never has work, so a query of it reports only sticky errors
    pthread_mutex_t bounce_lock
    char* bounce  # pinned host memory for synchronous copies, guarded by `bounce_lock`
    pthread_mutex_t pool_lock
    ScratchBlock* free_blocks  # the pool's free list, guarded by `pool_lock`
    void* remote_blocks  # other processes' that are mapped here, guarded likewise
    int64_t pooled[2]  # bytes that the pool has allocated: on the device, and pinned
    int64_t staged_bytes  # copied between this device and the host so far


@cython.final
cdef class Device:
    cdef Gpu* gpu
    cdef tuple capability  # compute capability, as (major, minor)
    cdef dict kernels  # handles of the loaded kernels, by name
    cdef readonly bytes uuid
    cdef bint has_flags  # it supports cuStreamWaitValue64, which `flags` needs
    cdef bint is_set_up

    cdef void* kernel(self, str name) except NULL


cdef DriverApi cuda

cdef Device device_at(int ordinal)
cdef uint64_t this_process() noexcept
cdef int current_ordinal() except -1
cdef Device device_of_stream(void* stream)
cdef bint record_failure(int status, const char* call) noexcept nogil
cdef int require(int status, const char* call) except -1
cdef bint is_capturing(void* stream) except -1
cdef void* new_event(void* stream) except NULL


cdef inline bint succeeds(int status, const char* call) noexcept nogil:
    """Return whether a driver call has succeeded. If not, ``latest_failure`` will say why."""
    return status == 0 or record_failure(status, call)


cdef inline int push(const Gpu* gpu) noexcept nogil:
    """Make the device's context current, and return the driver's status.

    The thread also switches to relaxed capture mode, so that ucomm's calls invalidate nobody's
    graph capture.
    """
    global entries, callers_capture_mode
    cdef int status = cuda.push_context(gpu.context)
    if status == 0:
        entries += 1
        if entries == 1:
            callers_capture_mode = RELAXED
            cuda.exchange_capture_mode(&callers_capture_mode)
    return status


cdef inline int pop() noexcept nogil:
    """Undo ``push``, and return the driver's status."""
    global entries
    cdef void* context
    entries -= 1
    if entries == 0 and callers_capture_mode != RELAXED:
        cuda.exchange_capture_mode(&callers_capture_mode)
    return cuda.pop_context(&context)


cdef inline bint enter_context(const Gpu* gpu) noexcept nogil:
    """Make the device's context current, on any thread. If True, ``leave_context`` must follow."""
    return succeeds(push(gpu), "cuCtxPushCurrent")


cdef inline bint leave_context() noexcept nogil:
    return succeeds(pop(), "cuCtxPopCurrent")
