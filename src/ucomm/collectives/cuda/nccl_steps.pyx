"""The steps of a collective over NCCL, and of making NCCL's communicator."""

cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport Queue
from ucomm.collectives.cuda.attempt cimport (
    GpuAttempt, broadcast_result, clear_summary, read_summary, revoke, start_agreement)
from ucomm.collectives.cuda.local_waits cimport in_background
from ucomm.collectives.cuda.operands cimport Operands
from ucomm.collectives.cuda.over_nccl cimport enqueue_phase
from ucomm.collectives.cuda.route_agreement cimport UNABLE
from ucomm.collectives.cuda.work cimport ON_STREAM, CollWork
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.cuda.flags cimport (
    OwnedSlot, acquire_flags, failure_code, is_set, release_flags, write_flag)
from ucomm.core.cuda.nccl.communicator cimport NcclComm, join
from ucomm.core.sys.system cimport now
from ucomm.core.transport.engine cimport DEVICE_FAILED, PEER_LEFT, PENDING

import functools

from ucomm import errors
from ucomm._util.format import warn
from ucomm.collectives.cuda.routes import Route
from ucomm.core.cuda.nccl import nccl

cdef double CHECK_SECONDS = 0.1  # between checks for failures, while NCCL is busy
cdef double GRACE_SECONDS = 1  # to wait for an earlier call, or for a replay to end


def new_nccl_id():
    """Return the id for a new NCCL communicator; None, with a warning, if NCCL cannot start."""
    try:
        return nccl.unique_id()
    except errors.Error as error:
        warn(f"collectives between GPUs go over UCX, which is slower: {error}")
        return None


def true_on_all_ranks(GpuAttempt attempt, bint can):
    """Step: return whether ``can`` is true on all ranks."""
    clear_summary(attempt)
    attempt.summary.flags = 0 if can else UNABLE
    yield start_agreement(attempt, b"")
    read_summary(attempt)
    broadcast_result(attempt, b"")
    return not attempt.summary.flags & UNABLE


def join_nccl(GpuAttempt attempt, bytes nccl_id):
    """Steps: create the NCCL communicator. Returns False if some rank has no NCCL."""
    cdef Team team = attempt.work.team
    cdef NcclComm comm
    if not (yield from true_on_all_ranks(attempt, nccl.load())):
        return False
    comm = join(team.worker, attempt.work.device, nccl_id, team.queue.peers, team.queue.size,
                team.queue.rank)
    yield in_background(team, NcclMonitor(team, comm).wait)
    attempt.work.gpu.nccl = comm
    return True


@cython.final
@cython.no_gc_clear
@cython.internal
cdef class NcclMonitor:
    """Passes failures between the NCCL communicator and ours, since NCCL tells no peer of one."""

    cdef Team team
    cdef NcclComm comm
    cdef int64_t sequence  # of the agreement that preceded the work
    cdef OwnedSlot replaying  # a graph keeps its READY set while it runs NCCL's kernels
    cdef double peer_left_at  # when a replay was first seen running after a rank had left

    def __init__(self, Team team, NcclComm comm):
        self.team, self.comm, self.sequence = team, comm, team.queue.sequence

    def __dealloc__(self):
        if self.replaying is not None:
            release_flags(self.replaying)

    def check_health(self):
        """Abort NCCL if our communicator is revoked, and revoke ours if NCCL has failed."""
        cdef Queue* queue = &self.team.queue
        if queue.revocation.outcome == DEVICE_FAILED or (
                queue.revocation.outcome != PENDING and queue.revocation.sequence <= self.sequence):
            self.comm.abort(failure_code(queue.revocation.outcome, queue.revocation.ranks[0]))
        if self.replaying is not None and queue.engine.absences:
            self.check_departed_ranks()
        if not self.comm.check_errors():
            revoke(self.team, self.comm.state.failure, False)

    cdef void check_departed_ranks(self) noexcept:
        """Abort a graph replay that keeps running after a rank has left.

        If that rank took part in the replay, it ends soon. Otherwise it never would.
        """
        cdef Queue* queue = &self.team.queue
        cdef int rank
        if not is_set(&self.replaying.slot.ready, 1):
            self.peer_left_at = 0
            return
        for rank in range(queue.size):
            if queue.peers[rank].absence == PEER_LEFT:
                self.peer_left_at = self.peer_left_at or now()
                if now() > self.peer_left_at + GRACE_SECONDS:
                    self.comm.abort(failure_code(PEER_LEFT, rank))

    def wait(self):
        while not self.comm.wait(CHECK_SECONDS):
            self.check_health()


def await_earlier_calls(CollWork work):
    """Steps: wait until this thread's earlier calls on other communicators are enqueued.

    NCCL can deadlock unless all ranks launch on their communicators in the same order, so launches
    follow the order of the calls. But ranks may also make nonblocking calls in different orders, so
    a call that is not enqueued within a second is overtaken.
    """
    cdef CollWork earlier
    for earlier in work.earlier:
        if earlier.gpu.route != Route.CUDA_IPC and not earlier.enqueued.is_set():
            yield in_background(
                work.team, functools.partial(earlier.enqueued.wait, GRACE_SECONDS))
            earlier.enqueued.set()
    work.earlier = None


def run_over_nccl(GpuAttempt attempt):
    """Steps: enqueue the collective with NCCL, round by round."""
    cdef CollWork work = attempt.work
    cdef Operands operands = attempt.operands
    cdef NcclComm comm = work.gpu.nccl
    cdef int64_t rounds = attempt.summary.rounds
    cdef int64_t round
    cdef int phase
    cdef bint goes_on
    cdef NcclMonitor watch = NcclMonitor(work.team, comm)
    if work.earlier:
        yield from await_earlier_calls(work)
    work.completion.nccl_failure = &comm.state.failure
    work.end = ON_STREAM
    if work.in_graph and work.completion.watch is not None:  # as in a container's second step
        watch.replaying = (<NcclMonitor>work.completion.watch).replaying
        (<NcclMonitor>work.completion.watch).replaying = None
    work.completion.watch = watch
    if work.in_graph:
        with work.device:
            watch.replaying = watch.replaying or acquire_flags(True)
            write_flag(work.stream, &watch.replaying.on_device.ready, 1)
    for round in range(max(1, rounds)):
        operands.select_round(round, rounds)
        phase, goes_on = 0, True
        while goes_on:
            with work.device:
                if operands.staging is not None and not (round or phase):
                    operands.staging.begin_use(work.stream)
                if not phase:
                    operands.copy_staged(False)
                goes_on = enqueue_phase(operands, comm, &attempt.summary, phase)
            phase += 1
            if comm.is_busy():
                yield in_background(work.team, watch.wait)
        if operands.staging is not None:
            with work.device:
                operands.copy_staged(True)
                operands.staging.end_use(work.stream)
    if work.in_graph:
        with work.device:
            write_flag(work.stream, &watch.replaying.on_device.ready, 0)
    return True
