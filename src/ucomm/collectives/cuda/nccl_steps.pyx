"""The steps of a collective over NCCL, and of making NCCL's communicator."""

cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.cuda.attempt cimport (
    Attempt, announce, cast_vote, clear_tally, read_tally, revoke)
from ucomm.collectives.cuda.operands cimport Operands
from ucomm.collectives.cuda.over_nccl cimport enqueue_phase, needs_kernel
from ucomm.collectives.cuda.pauses cimport in_background
from ucomm.collectives.cuda.vote cimport UNABLE
from ucomm.collectives.cuda.work cimport ON_STREAM, Work
from ucomm.collectives.queue cimport Queue
from ucomm.collectives.team cimport Team
from ucomm.core.cuda.flags cimport as_failure
from ucomm.core.cuda.nccl_comm cimport NcclComm, join
from ucomm.core.engine cimport DEVICE_FAILED
from ucomm.core.progress cimport drive

from ucomm.collectives.cuda.attempt import load_kernel
from ucomm.core import errors
from ucomm.core.cuda import nccl
from ucomm.core.wording import warn

cdef double LOOK_SECONDS = 0.1


def new_nccl_id():
    """None, with a warning, if NCCL cannot start."""
    try:
        return nccl.unique_id()
    except errors.Error as error:
        warn(f"collectives between GPUs go over UCX, which is slower: {error}")
        return None


def all_can(Attempt attempt, bint can):
    clear_tally(attempt)
    attempt.tally.flags = 0 if can else UNABLE
    yield cast_vote(attempt, b"")
    read_tally(attempt)
    announce(attempt, b"")
    return not attempt.tally.flags & UNABLE


def join_nccl(Attempt attempt, bytes nccl_id):
    """Returns whether all ranks have NCCL, and so have joined."""
    cdef Team team = attempt.work.team
    cdef NcclComm comm
    if not (yield from all_can(attempt, nccl.load())):
        return False
    comm = join(team.worker, attempt.work.device, nccl_id, team.queue.peers, team.queue.size,
                team.queue.rank)
    yield in_background(team, NcclWatch(team, comm).wait)
    attempt.work.gpu.nccl = comm
    return True


@cython.final
cdef class NcclWatch:
    """Passes failures between NCCL's communicator and ours, since NCCL tells no peer of one."""

    cdef Team team
    cdef NcclComm comm

    def __init__(self, Team team, NcclComm comm):
        self.team, self.comm = team, comm

    def look(self):
        """The program may be waiting for a stream, so this listens for a revocation itself."""
        cdef Queue* queue = &self.team.queue
        with nogil:
            drive(queue.engine)
        if queue.revocation.outcome == DEVICE_FAILED:
            self.comm.abort(as_failure(DEVICE_FAILED, queue.revocation.ranks[0]))
        if not self.comm.look_for_errors():
            revoke(self.team, self.comm.state.failure, False)

    def wait(self):
        while not self.comm.wait(LOOK_SECONDS):
            self.look()


def run_over_nccl(Attempt attempt):
    cdef Work work = attempt.work
    cdef Operands operands = attempt.operands
    cdef NcclComm comm = work.gpu.nccl
    cdef int64_t rounds = attempt.tally.rounds
    cdef int64_t round
    cdef int phase
    cdef bint goes_on
    if needs_kernel(operands):
        yield from load_kernel(operands)
    work.completion.outside_failure = &comm.state.failure
    work.completion.watch = watch = NcclWatch(work.team, comm)
    work.end = ON_STREAM
    for round in range(max(1, rounds)):
        operands.cut(round, rounds)
        phase, goes_on = 0, True
        while goes_on:
            with work.device:
                if operands.arena is not None and not (round or phase):
                    operands.arena.begin_use(work.stream)
                if not phase:
                    operands.copy_staged(False)
                goes_on = enqueue_phase(operands, comm, &attempt.tally, phase)
            phase += 1
            if comm.is_busy():
                yield in_background(work.team, watch.wait)
        if operands.arena is not None:
            with work.device:
                operands.copy_staged(True)
                operands.arena.end_use(work.stream)
    return True
