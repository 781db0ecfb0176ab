cimport cython
from libc.stdint cimport int64_t, uint32_t

from ucomm.core.cuda.driver cimport Device, Gpu
from ucomm.core.cuda.handoff cimport OwnedSlot
from ucomm.core.transport.engine cimport Completion, Engine, ProgressHook
from ucomm.core.worker.worker cimport Worker


# A progress hook that completes an operation when a stream has written a flag.
cdef struct FlagPoll:
    ProgressHook hook
    Engine* engine
    Completion* operation
    const Gpu* gpu
    const int64_t* flag
    uint32_t value  # the flag is set once it is at least this


@cython.final
cdef class GpuCompletion:
    cdef Worker worker
    cdef Device device
    cdef int rank  # this process's, for error messages
    cdef void* stream
    cdef void* event  # at the end of the work, for other streams; NULL until needed
    cdef OwnedSlot marker  # the flags that `end_at_marker` took
    cdef const int64_t* flag  # reaches `value` at the end; NULL while nothing is enqueued
    cdef uint32_t value
    cdef list handoffs  # that are part of the work
    cdef list kept  # objects that must outlive the work
    cdef const int64_t* nccl_failure  # the failure code of the NCCL communicator, or NULL
    cdef object monitor  # its NcclMonitor, whose `check_health()` updates that code
    cdef int64_t* graph_destroyed  # set when the graph is destroyed; NULL outside a graph
    cdef bint is_released
    cdef int64_t final_failure  # the failure code at the time of release

    cdef int end_at_marker(self) except -1
    cdef int end_at_done(self) except -1
    cdef int end_with_graph(self) except -1
    cdef int record_event(self) except -1
    cdef int order_before(self, void* stream) except -1
    cdef bint is_finished(self) noexcept
    cdef void poll(self, FlagPoll* poll, Completion* operation) noexcept
    cdef int64_t failure(self) noexcept
    cdef int release(self) except -1


@cython.final
cdef class CompletionQueue:
    cdef object pending  # a deque of completions, oldest first
    cdef list graphs  # the completions of captured calls
    cdef int64_t first_failure  # a failure code, or 0
    cdef readonly bint has_raised  # the program has seen that failure
    cdef object __weakref__

    cdef int add(self, GpuCompletion completion) except -1
    cdef int retire(self) except -1
    cdef int64_t failure(self) except -1


cdef GpuCompletion new_completion(Worker worker, Device device, void* stream, int rank)
cdef int retire_everywhere() except -1
cdef object error_of(str call, int64_t cause, int own_rank)
