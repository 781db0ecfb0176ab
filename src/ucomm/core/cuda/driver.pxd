cimport cython
from libc.stdint cimport int64_t

from ucomm.core.part cimport Block


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)

cdef enum:  # statuses
    OUT_OF_MEMORY = 2
    NOT_READY = 600

cdef enum:
    NON_BLOCKING = 1  # as a stream's flags
    PORTABLE_AND_MAPPED = 3  # as those of pinned memory
    UNTIMED = 2  # as an event's
    BOUNCE_BYTES = 2097152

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

cdef struct Gpu:  # one device, in its primary context. It lasts as long as the process.
    void* context
    int ordinal
    unsigned most_blocks  # of a launch
    void* copy_grid
    void* copy_runs
    void* stream  # for copies that are waited for
    void* consumer_stream  # which DLPack's producers are asked to order their work before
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

    cdef void* kernel(self, str name) except NULL


cdef Calls cuda

cdef Device device_at(int ordinal)
cdef int current_ordinal() except -1
cdef bint note_failure(int status, const char* call) noexcept nogil
cdef int require(int status, const char* call) except -1


cdef inline bint succeeds(int status, const char* call) noexcept nogil:
    return status == 0 or note_failure(status, call)


cdef inline bint enter(const Gpu* gpu) noexcept nogil:
    """Make the device's context current, on any thread. If that succeeds, `leave` must follow."""
    return succeeds(cuda.push_context(gpu.context), "cuCtxPushCurrent")


cdef inline bint leave() noexcept nogil:
    cdef void* context
    return succeeds(cuda.pop_context(&context), "cuCtxPopCurrent")
