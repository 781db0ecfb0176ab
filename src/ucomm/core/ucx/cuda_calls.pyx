"""Guards the CUDA calls that UCX makes on ucomm's threads.

They must not invalidate a graph capture on another thread, and their failures must reach the
request that they belong to. So UCX calls on device memory go between ``enter_ucx_cuda`` and
``leave_ucx_cuda``.
"""

from libc.stdio cimport snprintf
from libc.string cimport strcmp
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym

from ucomm.core.sys.system cimport add_relaxed


cdef extern from "ucx/cuda_calls.h" nogil:
    void (*on_failed_call)(const char* call, const char* reason) noexcept nogil
    const char* shut_down_reason
    void install_cuda_log_reader()

cdef enum:
    RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
    DEINITIALIZED = 4  # CUDA_ERROR_DEINITIALIZED
    UNKNOWN_ERROR = 999  # CUDA_ERROR_UNKNOWN, the highest status

cdef int (*exchange_capture_mode)(int* mode) noexcept nogil
cdef int (*describe_status)(int status, const char** text) noexcept nogil
cdef bint (*pass_on_failure)(int status, const char* call) noexcept nogil
cdef char[64] failed_call

install_cuda_log_reader()


cdef void watch_ucx_cuda(bint (*record_failure)(int, const char*) noexcept nogil) noexcept:
    """Have UCX's CUDA failures reported to a function. Call it before UCX gets device memory."""
    global pass_on_failure
    cdef void* driver = dlopen("libcuda.so.1", RTLD_LAZY)
    pass_on_failure = record_failure
    if driver != NULL:
        (<void**>&exchange_capture_mode)[0] = dlsym(driver, "cuThreadExchangeStreamCaptureMode")
        (<void**>&describe_status)[0] = dlsym(driver, "cuGetErrorString")
    if describe_status != NULL:
        describe_status(DEINITIALIZED, &shut_down_reason)


cdef int status_of(const char* reason) noexcept nogil:
    """Return the CUDA status whose error string this is, since UCX logs only the string."""
    cdef const char* text
    cdef int status
    for status in range(1, UNKNOWN_ERROR):
        if describe_status(status, &text) == 0 and strcmp(text, reason) == 0:
            return status
    return UNKNOWN_ERROR


cdef void count_failure(const char* call, const char* reason) noexcept nogil:
    snprintf(failed_call, sizeof(failed_call), "UCX's %s", call)
    pass_on_failure(status_of(reason), failed_call)
    add_relaxed(&ucx_cuda_failures, 1)


cdef int enter_ucx_cuda() noexcept nogil:
    """Catch this thread's CUDA errors in UCX, and switch it to relaxed capture mode.

    Returns the value to pass to ``leave_ucx_cuda``.
    """
    global on_failed_call
    cdef int mode = RELAXED
    if on_failed_call != NULL:
        return -1  # a callback of UCX's is calling it again
    on_failed_call = count_failure
    if exchange_capture_mode != NULL:
        exchange_capture_mode(&mode)
    return mode


cdef void leave_ucx_cuda(int capture_mode) noexcept nogil:
    global on_failed_call
    if capture_mode >= 0:
        on_failed_call = NULL
        if capture_mode != RELAXED:
            exchange_capture_mode(&capture_mode)
