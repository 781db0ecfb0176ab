cimport cython
from libc.stdint cimport int64_t

from ucomm.core.buffers.buffer cimport destination_on
from ucomm.core.p2p.progress cimport spin_briefly
from ucomm.core.sys.list cimport is_empty
from ucomm.core.transport.engine cimport (
    CANCELLED, PEER_LEFT, PENDING, Completion, Engine, is_pending)
from ucomm.core.worker.worker cimport Worker


cdef enum:
    NOGIL_BYTES = 65536  # more are moved without the GIL

cdef enum:  # whether a request's result has been made
    NOT_FINALIZED
    FINALIZING
    FINALIZED


cdef class Request:
    cdef Worker worker
    cdef Completion* operation  # NULL for a mere condition, which provides `is_met`
    cdef Request whole  # what this is a step of, while it is pending
    cdef object destination  # of the device arrays that it receives; None for the default
    cdef object result
    cdef object error
    cdef int finalization
    cdef bint finalizes_early  # because finalizing may write to the caller's `out`
    cdef bint releases_gil  # so the GIL must not be kept while it moves
    cdef bint blocking  # the call that made it waits for it
    cdef bint interrupted  # a blocking call gave up on it
    cdef object origin  # the code that started it, if that did not wait
    cdef int origin_offset

    # What subclasses provide
    cdef object finalize(self)
    cdef str describe(self)
    cdef list wait_for_edges(self)
    cdef bint is_met(self) except -1
    cdef bint try_cancel(self) except -1
    cpdef bint _awaits_finished_ranks(self) except -1
    cdef int cancel_unanswered(self) except -1
    cdef int given_up(self) except -1
    cdef int on_blocked(self) except -1
    cdef int resume(self, Request step) except -1
    cdef int finished(self) except -1
    cdef bint order_on(self, size_t stream, double deadline) except -1

    cdef bint hold(self) noexcept
    cdef bint hold_for(self, Request whole) noexcept
    cdef Request release_to_caller(self)
    cdef object run(self, double deadline)
    cdef object run_fully(self, double deadline)
    cdef int finish(self, double deadline) except -1
    cdef int await_outcome(self, double deadline) except -1
    cdef object outcome(self)
    cdef str started_at(self)


@cython.final
cdef class BlockedWait:
    cdef readonly Request request
    cdef readonly object thread
    cdef readonly int64_t serial
    cdef readonly double began
    cdef readonly bint timed
    cdef readonly bint is_suspended
    cdef readonly object deadlock
    cdef public bint released
    cdef public bint logged


cdef double BLOCKED_SECONDS  # how often a long wait calls `check_long_wait`

cdef double deadline_after(timeout) except -1
cdef int wait_for(Request request, double deadline, double longest_nap=*) except -1
cdef BlockedWait check_long_wait(
    Request request, BlockedWait blocked_wait, double began, double deadline)
cdef int raise_if_failed(BlockedWait blocked_wait, double time) except -1
cdef int drive_outstanding(Worker worker) except -1
cdef object failure(str call, int64_t outcome, int rank)

cdef extern from "<math.h>":
    const double NEVER "HUGE_VAL"


cdef inline double deadline_of(timeout) except -1:
    return NEVER if timeout is None else deadline_after(timeout)


cdef inline bint is_unanswered(Request request) except -1:
    """Whether it has ended only because its peer has left the job normally."""
    return request.operation.outcome == PEER_LEFT and request._awaits_finished_ranks()


cdef inline bint is_open(Request request) except -1:
    """Whether the program sees a request as pending, which can outlast the engine's work on it."""
    return is_pending(request.operation) or is_unanswered(request)


cdef inline bint spin_for(Request request) noexcept:
    """Whether it has finished, after a brief spin unless that would keep the GIL for too long."""
    return not is_pending(request.operation) or (not request.releases_gil and spin_briefly(
        request.worker.engine, &request.operation.outcome, PENDING))


cdef inline int repost_if_cancelled(Request request) except -1:
    """Post a receive again that was cancelled along with an ``await``."""
    if request.interrupted and request.operation.outcome == CANCELLED:
        request.interrupted = False
        request.resume(None)
    return 0


cdef inline int record_destination(Request request) except -1:
    """Record the calling thread's current device and streams, for the arrays that will arrive."""
    cdef Engine* engine = request.worker.engine
    cdef int ordinal
    if engine.current_device != NULL and engine.current_device(&ordinal) == 0:
        request.destination = destination_on(ordinal)
    return 0


cdef inline bint needs_driving(Engine* engine) noexcept:
    return (engine.outstanding and engine.progress_thread_parked) or not is_empty(&engine.finished)


cdef inline int before_returning(Worker worker) except -1:
    """Make sure that some thread drives the outstanding work. Every call ends with this."""
    if needs_driving(worker.engine):
        drive_outstanding(worker)
    return 0
