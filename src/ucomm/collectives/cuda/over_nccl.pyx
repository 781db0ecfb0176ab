"""The NCCL route, for ranks that each have a GPU of their own.

NCCL does the reduction where that gives the result that ucomm documents. Otherwise it only moves
the data: each rank gathers one slice of all inputs, reduces it in rank order with ucomm's kernel,
and sends the result to the ranks that need it. That moves as many bytes as a ring would.

The cdef functions need the context to be current.
"""

cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport EVERYONE, CollQueue, ExchangeTask, own_source
from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLREDUCE, BARRIER, BCAST, EXSCAN, REDUCE_SCATTER, SCAN, kind_name)
from ucomm.collectives.cuda.operands cimport (
    INPUT, MAX_STAGING_BYTES, OUTPUT, ByteRange, Operand, Operands, address_of, has_data, intersect,
    length, share_of)
from ucomm.collectives.cuda.route_agreement cimport IRREGULAR, UNABLE, RouteSummary
from ucomm.collectives.cuda.work cimport (
    ON_STREAM, CollWork, GpuAttempt, broadcast_result, clear_summary, in_background, read_summary,
    revoke, start_agreement)
from ucomm.collectives.tasks.request cimport Reduction
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport device_error
from ucomm.core.cuda.device_ops cimport (
    UCOMM_MAX_SOURCES, CopyBatch, ReduceBatch, add_reduction, add_run, begin_copies,
    begin_reductions, launch_copies, launch_reductions)
from ucomm.core.cuda.handoff cimport (
    OwnedSlot, acquire_flags, failure_code, is_set, release_flags, write_flag)
from ucomm.core.cuda.nccl.nccl cimport (
    NCCL_AVG, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_INT32, NCCL_INT64, NCCL_INT8, NCCL_MAX, NCCL_MIN,
    NCCL_PROD, NCCL_SUM, NCCL_UINT32, NCCL_UINT64, NCCL_UINT8, NcclComm, join, nccl)
from ucomm.core.datatype.reduction cimport (
    COMPLEX128, COMPLEX64, FLOAT32, FLOAT64, INT32, INT64, INT8, MAX, MEAN, MIN, PROD, SUM, UINT32,
    UINT64, UINT8)
from ucomm.core.datatype.view cimport BufferView
from ucomm.core.sys.system cimport now
from ucomm.core.transport.engine cimport DEVICE_FAILED, PEER_LEFT, PENDING

import functools

from ucomm import errors
from ucomm._util.format import warn
from ucomm.collectives.cuda.routes import Route
from ucomm.core.cuda.nccl import nccl as nccl_library
from ucomm.core.cuda.nccl.loader import listening_on

cdef enum:
    SLICE_PADDING = 65536  # more than aligning every rank's slice can add

# A reduction as arguments for NCCL.
cdef struct NcclReduction:
    int dtype  # negative if NCCL cannot do it
    int op
    int64_t itemsize  # of NCCL's dtype, so half that of a complex number

# An open ncclGroupStart, whose calls are launched together.
cdef struct NcclGroup:
    void* comm
    void* stream
    int status  # the first error of its calls, or 0

cdef dict DTYPES = {
    INT8: NCCL_INT8, UINT8: NCCL_UINT8, INT32: NCCL_INT32, UINT32: NCCL_UINT32, INT64: NCCL_INT64,
    UINT64: NCCL_UINT64, FLOAT32: NCCL_FLOAT32, FLOAT64: NCCL_FLOAT64, COMPLEX64: NCCL_FLOAT32,
    COMPLEX128: NCCL_FLOAT64}
cdef dict OPS = {SUM: NCCL_SUM, PROD: NCCL_PROD, MIN: NCCL_MIN, MAX: NCCL_MAX, MEAN: NCCL_AVG}


cdef NcclReduction as_nccl_reduction(Operands operands) noexcept:
    """Translate a reduction for NCCL, if NCCL would give the documented result.

    It would not for 16-bit floats, which it rounds at every step; for the minimum or maximum of
    floats, where it ignores NaN; or for a mean, unless n is a power of two, since it multiplies
    each input by 1/n.
    """
    cdef int size = operands.request.team.queue.size
    cdef int dtype = operands.reduction.dtype
    cdef int op = operands.reduction.op
    cdef bint is_complex = dtype in (COMPLEX64, COMPLEX128)
    if ((<Reduction>operands.request).ordered or operands.request.family in (SCAN, EXSCAN)
            or op not in OPS or dtype not in DTYPES or (is_complex and op == PROD)
            or (dtype in (FLOAT32, FLOAT64) and op in (MIN, MAX))
            or (op == MEAN and size & (size - 1))):
        return NcclReduction(-1, 0, 0)
    return NcclReduction(DTYPES[dtype], OPS[op], operands.reduction.itemsize >> is_complex)


cdef bint needs_kernel(Operands operands) noexcept:
    """Whether this is a reduction that ucomm's kernel must do."""
    return operands.exchange == NULL and operands.reduction.count and as_nccl_reduction(
        operands).dtype < 0


cdef bint lies_in_rank_order(const ExchangeTask* task) noexcept:
    """Whether an allgather's receive blocks are of equal size and adjacent, as NCCL needs."""
    cdef const BufferView* views = task.views + 1
    cdef int64_t nbytes = task.views[0].descriptor.nbytes
    cdef int rank
    for rank in range(task.receives):
        if views[rank].descriptor.nbytes != nbytes or (
                views[rank].data != views[0].data + rank * nbytes):
            return False
    return True


cdef int64_t plan_nccl(Operands operands, RouteSummary* summary) except -1:
    """Mark noncontiguous operands for staging, and fill in the summary.

    Returns the size of the staging buffer that the call needs.
    """
    cdef const BufferView* view
    cdef int64_t total
    cdef int index
    operands.stage_nothing()
    for index in range(operands.count):
        view = operands.items[index].view
        if has_data(operands, index) and (view.layout != NULL or view.mem_info.piece_count or (
                operands.exchange == NULL and <size_t>view.data % operands.reduction.itemsize)):
            operands.stage(index)
    if operands.request.family == ALLGATHER and not lies_in_rank_order(operands.exchange):
        summary.flags |= IRREGULAR
    if not needs_kernel(operands):
        summary.rounds = operands.rounds()
        return operands.staging_bytes() or operands.request.family == BARRIER
    if operands.kernel_name() is None:
        summary.flags |= UNABLE
    operands.chunk_bytes = MAX_STAGING_BYTES // 2 - SLICE_PADDING
    total = operands.reduction.count * operands.reduction.itemsize
    summary.rounds = (total - 1) // operands.chunk_bytes + 1
    return operands.staging_bytes() + min(total, operands.chunk_bytes) + SLICE_PADDING


cdef inline void keep_first_error(NcclGroup* group, int status) noexcept:
    group.status = group.status or status


cdef inline void send(NcclGroup* group, const char* data, int64_t nbytes, int peer) noexcept:
    if nbytes:
        keep_first_error(group, nccl.send(data, nbytes, NCCL_UINT8, peer, group.comm, group.stream))


cdef inline void receive(NcclGroup* group, char* data, int64_t nbytes, int peer) noexcept:
    if nbytes:
        keep_first_error(group, nccl.recv(data, nbytes, NCCL_UINT8, peer, group.comm, group.stream))


# Reductions

cdef void reduce_with_nccl(NcclGroup* group, Operands operands, bint is_whole) noexcept:
    """Enqueue NCCL's own reduction. ``is_whole`` says that the round covers all the data."""
    cdef NcclReduction reduction = as_nccl_reduction(operands)
    cdef ByteRange chunk = operands.items[INPUT].extent
    cdef char* source = address_of(&operands.items[INPUT])
    cdef char* target = address_of(&operands.items[OUTPUT])
    cdef int size = operands.request.team.queue.size
    cdef bint is_even = is_whole and operands.request.family == REDUCE_SCATTER
    cdef ByteRange wanted
    cdef int rank
    for rank in range(size if is_even else 0):
        is_even &= length(operands.result_range(rank)) * size == length(chunk)
    if operands.request.family == ALLREDUCE:
        keep_first_error(group, nccl.all_reduce(
            source, target, length(chunk) // reduction.itemsize, reduction.dtype, reduction.op,
            group.comm, group.stream))
    elif is_even:
        keep_first_error(group, nccl.reduce_scatter(
            source, target, length(chunk) // size // reduction.itemsize, reduction.dtype,
            reduction.op, group.comm, group.stream))
    else:
        for rank in range(size):
            wanted = intersect(chunk, operands.result_range(rank))
            if length(wanted):
                keep_first_error(group, nccl.reduce(
                    source + (wanted.start - chunk.start),
                    target if rank == operands.request.team.queue.rank else NULL,
                    length(wanted) // reduction.itemsize, reduction.dtype, reduction.op, rank,
                    group.comm, group.stream))


cdef inline ByteRange slice_of(Operands operands, int rank) noexcept:
    """Return the byte range of this round's input that a rank reduces."""
    cdef ByteRange chunk = operands.items[INPUT].extent
    cdef ByteRange share = share_of(length(chunk), rank, operands.request.team.queue.size)
    return ByteRange(chunk.start + share.start, chunk.start + share.stop)


cdef inline char* input_at(Operands operands, int64_t offset) noexcept:
    return address_of(&operands.items[INPUT]) + (offset - operands.items[INPUT].extent.start)


cdef inline char* scratch_for(Operands operands, int rank) noexcept:
    """Return the scratch memory for that rank's input to our slice, and later for its result."""
    cdef int64_t slice_bytes = (length(slice_of(operands, 0)) + 255) & ~255
    return operands.staging.block.memory + operands.staging_bytes() + rank * slice_bytes


cdef inline char* result_for(Operands operands, int rank) noexcept:
    return scratch_for(operands, rank if operands.request.family in (SCAN, EXSCAN) else 0)


cdef void gather_slices(NcclGroup* group, Operands operands) noexcept:
    """Send each rank its slice of our input, and receive our slice of theirs."""
    cdef int own = operands.request.team.queue.rank
    cdef ByteRange theirs
    cdef int rank
    for rank in range(operands.request.team.queue.size):
        if rank != own:
            theirs = slice_of(operands, rank)
            send(group, input_at(operands, theirs.start), length(theirs), rank)
            receive(group, scratch_for(operands, rank), length(slice_of(operands, own)), rank)


cdef int reduce_slice(Operands operands) except -1:
    """Reduce our slice. A scan starts at the last rank, since each result overwrites an input."""
    cdef int size = operands.request.team.queue.size
    cdef int own = operands.request.team.queue.rank
    cdef bint is_scan = operands.request.family in (SCAN, EXSCAN)
    cdef int64_t count = length(slice_of(operands, own)) // operands.reduction.itemsize
    cdef void* kernel = operands.device.kernel(operands.kernel_name())
    cdef char* sources[UCOMM_MAX_SOURCES]
    cdef char* target
    cdef ReduceBatch batch
    cdef int rank, contributors
    for rank in range(size):
        sources[rank] = scratch_for(operands, rank)
    sources[own] = input_at(operands, slice_of(operands, own).start)
    for rank in range(size - 1 if is_scan else 0, -1, -1):
        contributors = operands.contributors(rank) if is_scan else size
        target = result_for(operands, rank)
        begin_reductions(
            &batch, operands.device.gpu, operands.stream, kernel, operands.reduction.itemsize,
            contributors, 1, contributors)
        if count and contributors and not (
                add_reduction(&batch, sources, &target, count) and launch_reductions(&batch)):
            raise device_error(kind_name(operands.request.family))
    return 0


cdef void send_reduced_slices(NcclGroup* group, Operands operands) noexcept:
    """Send the reduced slices to the ranks whose results they are part of."""
    cdef int own = operands.request.team.queue.rank
    cdef ByteRange ours = slice_of(operands, own)
    cdef ByteRange wanted = intersect(operands.items[INPUT].extent, operands.result_range(own))
    cdef ByteRange piece
    cdef int rank
    for rank in range(operands.request.team.queue.size):
        piece = intersect(ours, operands.result_range(rank))
        send(group, result_for(operands, rank) + (piece.start - ours.start), length(piece), rank)
        piece = intersect(slice_of(operands, rank), wanted)
        receive(group, address_of(&operands.items[OUTPUT]) + (piece.start - wanted.start),
                length(piece), rank)


# Data movement

cdef void broadcast_blocks(NcclGroup* group, Operands operands, bint is_regular) noexcept:
    """Enqueue a broadcast or an allgather. An irregular allgather is a broadcast by each rank."""
    cdef ExchangeTask* task = operands.exchange
    cdef char* source = address_of(operands.items) if task.sends else NULL
    cdef Operand* item
    cdef int index
    if is_regular and length(operands.items[0].extent):
        keep_first_error(group, nccl.all_gather(
            source, address_of(&operands.items[1]), length(operands.items[0].extent), NCCL_UINT8,
            group.comm, group.stream))
    for index in range(0 if is_regular else max(1, task.receives)):
        item = &operands.items[task.sends + index if task.receives else 0]  # a root may be in place
        if length(item.extent):
            keep_first_error(group, nccl.broadcast(
                source or address_of(item), address_of(item), length(item.extent), NCCL_UINT8,
                task.task.queue.rank if item.view.peer == EVERYONE else item.view.peer, group.comm,
                group.stream))


cdef void exchange_blocks(NcclGroup* group, Operands operands) noexcept:
    """Enqueue a send or receive for each block.

    NCCL matches those of two ranks in order, which is what neighbour collectives require.
    """
    cdef Operand* item
    cdef int index
    for index in range(operands.count):
        item = &operands.items[index]
        if has_data(operands, index) and item.view.peer != operands.request.team.queue.rank:
            if item.is_output:
                receive(group, address_of(item), length(item.extent), item.view.peer)
            else:
                send(group, address_of(item), length(item.extent), item.view.peer)


cdef int copy_own_blocks(Operands operands) except -1:
    """Enqueue the copies of the blocks that this rank sends to itself."""
    cdef ExchangeTask* task = operands.exchange
    cdef Operand* item
    cdef char* source
    cdef CopyBatch batch
    cdef bint queued = True
    cdef int index
    begin_copies(&batch, operands.device.gpu, operands.stream)
    for index in range(task.sends, operands.count):
        item = &operands.items[index]
        if item.view.peer == task.task.queue.rank and length(item.extent):
            source = address_of(&operands.items[own_source(task, item.view) - task.views])
            queued = queued and (source == address_of(item) or add_run(
                &batch, address_of(item), source, length(item.extent)))
    if not (queued and launch_copies(&batch)):
        raise device_error(kind_name(task.task.signature.kind))
    return 0


cdef bint enqueue_phase(
        Operands operands, NcclComm comm, const RouteSummary* summary, int phase) except -1:
    """Launch one NCCL group of the current round.

    Returns whether another phase follows. Only a reduction with ucomm's kernel has two: one before
    the kernel, and one after.
    """
    cdef int family = operands.request.family
    cdef bint uses_kernel = needs_kernel(operands)
    cdef bint broadcasts = operands.exchange != NULL and family in (BCAST, ALLGATHER)
    if uses_kernel and phase:
        reduce_slice(operands)
    elif operands.exchange != NULL and not broadcasts:
        copy_own_blocks(operands)
    cdef NcclGroup group = NcclGroup(comm.begin_group(), operands.stream, 0)
    if family == BARRIER:
        keep_first_error(&group, nccl.all_reduce(
            operands.staging.block.memory, operands.staging.block.memory, 1, NCCL_UINT8, NCCL_MAX,
            group.comm, group.stream))
    elif uses_kernel:
        (send_reduced_slices if phase else gather_slices)(&group, operands)
    elif broadcasts:
        broadcast_blocks(
            &group, operands, family == ALLGATHER
            and not (summary.rounds or summary.flags & IRREGULAR))
    elif operands.exchange != NULL:
        exchange_blocks(&group, operands)
    elif operands.reduction.count:
        reduce_with_nccl(&group, operands, summary.rounds == 0)
    comm.end_group(group.status, kind_name(operands.request.task.signature.kind))
    return uses_kernel and not phase


# The steps of a call, and of creating the NCCL communicator


cdef double CHECK_SECONDS = 0.1  # between checks for failures, while NCCL is busy
cdef double GRACE_SECONDS = 1  # to wait for an earlier call, or for a replay to end


def new_nccl_id(Team team):
    """Return the id for a new NCCL communicator; None, with a warning, if NCCL cannot start."""
    try:
        with listening_on(team.job.nccl_interface()):
            return nccl_library.unique_id()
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
    if not (yield from true_on_all_ranks(attempt, nccl_library.load())):
        return False
    with listening_on(team.job.nccl_interface()):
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
        cdef CollQueue* queue = &self.team.queue
        if queue.revocation.outcome == DEVICE_FAILED or (
                queue.revocation.outcome != PENDING and queue.revocation.sequence <= self.sequence):
            self.comm.abort(failure_code(queue.revocation.outcome, queue.revocation.ranks[0]))
        if self.replaying is not None and queue.engine.departures:
            self.check_departed_ranks()
        if not self.comm.check_errors():
            revoke(self.team, self.comm.state.failure, False)

    cdef void check_departed_ranks(self) noexcept:
        """Abort a graph replay that keeps running after a rank has left.

        If that rank took part in the replay, it ends soon. Otherwise it never would.
        """
        cdef CollQueue* queue = &self.team.queue
        cdef int rank
        if not is_set(&self.replaying.slot.ready, 1):
            self.peer_left_at = 0
            return
        for rank in range(queue.size):
            if queue.peers[rank].departure == PEER_LEFT:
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
    cdef NcclMonitor monitor = NcclMonitor(work.team, comm)
    if work.earlier:
        yield from await_earlier_calls(work)
    work.completion.nccl_failure = &comm.state.failure
    work.end = ON_STREAM
    if work.in_graph and work.completion.monitor is not None:  # as in a container's second step
        monitor.replaying = (<NcclMonitor>work.completion.monitor).replaying
        (<NcclMonitor>work.completion.monitor).replaying = None
    work.completion.monitor = monitor
    if work.in_graph:
        with work.device:
            monitor.replaying = monitor.replaying or acquire_flags(True)
            write_flag(work.stream, &monitor.replaying.on_device.ready, 1)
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
                yield in_background(work.team, monitor.wait)
        if operands.staging is not None:
            with work.device:
                operands.copy_staged(True)
                operands.staging.end_use(work.stream)
    if work.in_graph:
        with work.device:
            write_flag(work.stream, &monitor.replaying.on_device.ready, 0)
    return True
