cimport cython
from libc.stdint cimport int64_t, uint32_t

from ucomm.core.cuda.driver cimport Device, Gpu
from ucomm.core.cuda.flags cimport Flags
from ucomm.core.transport.engine cimport Activity, Engine, Operation
from ucomm.core.worker.worker cimport Worker


cdef struct Poll:  # completes an operation when a flag is set
    Activity activity
    Engine* engine
    Operation* operation
    const Gpu* gpu
    const int64_t* flag
    uint32_t value


@cython.final
cdef class Completion:
    cdef Worker worker
    cdef Device device
    cdef int rank
    cdef void* stream
    cdef void* event
    cdef Flags marker
    cdef const int64_t* flag  # NULL while nothing is enqueued
    cdef uint32_t value
    cdef list handoffs
    cdef list kept  # until the work has finished
    cdef const int64_t* outside_failure  # where something else that the work needs notes its own
    cdef object watch  # whose `look()` keeps that up to date
    cdef int64_t* graph_is_gone  # NULL unless the work is in a graph
    cdef bint is_released
    cdef int64_t final_failure

    cdef int end_at_marker(self) except -1
    cdef int end_at_done(self) except -1
    cdef int end_with_graph(self) except -1
    cdef int record_event(self) except -1
    cdef int order_before(self, void* stream) except -1
    cdef bint is_finished(self) noexcept
    cdef void poll(self, Poll* poll, Operation* operation) noexcept
    cdef int64_t failure(self) noexcept
    cdef int release(self) except -1


@cython.final
cdef class Outstanding:
    cdef object pending
    cdef list graphs
    cdef int64_t first_failure
    cdef readonly bint has_raised  # that failure
    cdef object __weakref__

    cdef int add(self, Completion completion) except -1
    cdef int retire(self) except -1
    cdef int64_t failure(self) except -1


cdef Completion new_completion(Worker worker, Device device, void* stream, int rank)
cdef int retire_everywhere() except -1
cdef object error_of(str call, int64_t cause, int own_rank)
