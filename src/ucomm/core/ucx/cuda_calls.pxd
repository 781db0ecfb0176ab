from libc.stdint cimport int64_t


cdef int64_t device_requests  # unfinished UCX requests on device memory, in this whole process
cdef int64_t ucx_cuda_failures  # how many of UCX's CUDA calls have failed so far

cdef void watch_ucx_cuda(bint (*record_failure)(int, const char*) noexcept nogil) noexcept
cdef int enter_ucx_cuda() noexcept nogil
cdef void leave_ucx_cuda(int capture_mode) noexcept nogil
