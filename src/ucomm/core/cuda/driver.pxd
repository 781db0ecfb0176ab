cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ucomm.core.datatype.view cimport Block


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)

cdef extern from *:
    """
    static _Thread_local int ucomm_entries, ucomm_capture_mode;
    """
    # Each module has its own, and its `enter` and `leave` come in pairs.
    int entries "ucomm_entries"
    int callers_capture_mode "ucomm_capture_mode"

cdef enum:  # statuses
    OUT_OF_MEMORY = 2
    DEINITIALIZED = 4
    NOT_READY = 600

cdef enum:
    NON_BLOCKING = 1  # as a stream's flags
    PORTABLE_AND_MAPPED = 3  # as those of pinned memory
    UNTIMED = 2  # as an event's
    RELAXED = 2  # as a capture mode
    BOUNCE_BYTES = 2097152

cdef enum:  # the handles of the default streams
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2

cdef struct IpcHandle:
    char opaque[64]

cdef struct Calls:  # for code without the GIL; the names are in driver.pyx, in this order
    int (*push_context)(void* context) noexcept nogil
    int (*pop_context)(void** context) noexcept nogil
    int (*allocate)(char** memory, size_t nbytes) noexcept nogil
    int (*allocate_pinned)(char** memory, size_t nbytes, unsigned flags) noexcept nogil
    int (*copy)(void* target, const void* source, size_t nbytes, void* stream) noexcept nogil
    int (*set_bytes)(void* target, unsigned char value, size_t nbytes, void* stream) noexcept nogil
    int (*create_stream)(void** stream, unsigned flags) noexcept nogil
    int (*destroy_stream)(void* stream) noexcept nogil
    int (*query_stream)(void* stream) noexcept nogil
    int (*finish_stream)(void* stream) noexcept nogil
    int (*is_capturing)(void* stream, int* status) noexcept nogil
    int (*wait_for_event)(void* stream, void* event, unsigned flags) noexcept nogil
    int (*create_event)(void** event, unsigned flags) noexcept nogil
    int (*record_event)(void* event, void* stream) noexcept nogil
    int (*query_event)(void* event) noexcept nogil
    int (*finish_event)(void* event) noexcept nogil
    int (*destroy_event)(void* event) noexcept nogil
    int (*describe_pointer)(
        unsigned count, const int* attributes, void** values, const void* pointer) noexcept nogil
    int (*launch)(
        void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared,
        void* stream, void** arguments, void** extra) noexcept nogil
    int (*exchange_capture_mode)(int* mode) noexcept nogil
    int (*wait_for_value)(void* stream, void* word, uint64_t value, unsigned flags) noexcept nogil
    int (*write_value)(void* stream, void* word, uint32_t value, unsigned flags) noexcept nogil
    int (*register_host)(void* memory, size_t nbytes, unsigned flags) noexcept nogil
    int (*device_pointer)(char** pointer, void* memory, unsigned flags) noexcept nogil
    int (*export_memory)(IpcHandle* handle, void* memory) noexcept nogil
    int (*open_memory)(char** memory, IpcHandle handle, unsigned flags) noexcept nogil
    int (*close_memory)(void* memory) noexcept nogil
    int (*describe_capture)(
        void* stream, int* status, uint64_t* identity, void** graph, void* dependencies,
        size_t* count) noexcept nogil
    int (*create_user_object)(
        void** created, void* data, void (*destroy)(void*) noexcept nogil, unsigned references,
        unsigned flags) noexcept nogil
    int (*context_of)(void* stream, void** context) noexcept nogil
    int (*give_to_graph)(
        void* graph, void* user_object, unsigned references, unsigned flags) noexcept nogil

cdef struct Gpu:  # one device, in its primary context. It lasts as long as the process.
    void* context
    int ordinal
    unsigned most_blocks  # of a launch
    void* copy_grid
    void* copy_runs
    void* copy_views
    int64_t total_bytes
    int64_t faulted  # its context has, so nothing more will run there
    void* stream  # for copies that are waited for
    void* consumer_stream  # which DLPack's producers are asked to order their work before
    void* idle_stream  # which answers only with a fault
    pthread_mutex_t bounce_lock
    char* bounce  # pinned
    pthread_mutex_t pool_lock
    Block* free_blocks
    int64_t pooled[2]  # bytes of device memory, and of pinned
    int64_t staged_bytes


@cython.final
cdef class Device:
    cdef Gpu* gpu
    cdef tuple capability
    cdef dict kernels
    cdef readonly bytes uuid
    cdef bint has_flags  # its streams can wait for words of 64 bits
    cdef bint is_set_up

    cdef void* kernel(self, str name) except NULL


cdef Calls cuda

cdef Device device_at(int ordinal)
cdef int current_ordinal() except -1
cdef Device device_of_stream(void* stream)
cdef bint note_failure(int status, const char* call) noexcept nogil
cdef int require(int status, const char* call) except -1
cdef bint is_capturing(void* stream) except -1
cdef void* new_event(void* stream) except NULL
cdef int order_streams(void* later, void* earlier) except -1


cdef inline bint succeeds(int status, const char* call) noexcept nogil:
    return status == 0 or note_failure(status, call)


cdef inline int push(const Gpu* gpu) noexcept nogil:
    """Make the context current. In relaxed mode, our calls invalidate nobody's graph capture."""
    global entries, callers_capture_mode
    cdef int status = cuda.push_context(gpu.context)
    if status == 0:
        entries += 1
        if entries == 1:
            callers_capture_mode = RELAXED
            cuda.exchange_capture_mode(&callers_capture_mode)
    return status


cdef inline int pop() noexcept nogil:
    global entries
    cdef void* context
    entries -= 1
    if entries == 0 and callers_capture_mode != RELAXED:
        cuda.exchange_capture_mode(&callers_capture_mode)
    return cuda.pop_context(&context)


cdef inline bint enter(const Gpu* gpu) noexcept nogil:
    """Make the device's context current, on any thread. If that succeeds, `leave` must follow."""
    return succeeds(push(gpu), "cuCtxPushCurrent")


cdef inline bint leave() noexcept nogil:
    return succeeds(pop(), "cuCtxPopCurrent")
