"""The device arrays of a collective, as the CUDA IPC and NCCL routes use them.

An operand that a route cannot use where it lies is *staged*: copied through a staging buffer. That
buffer is bounded, so a large call then takes several *rounds*, the same number on all ranks. A
round of a reduction covers one chunk of the data. A round of a data movement covers an equal
fraction of every block.
"""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from ucomm.collectives.base.queue cimport EVERYONE, NOBODY, ExchangeTask
from ucomm.collectives.base.signature cimport BARRIER, EXSCAN, REDUCE, SCAN
from ucomm.collectives.cuda.route_agreement cimport NOT_ORDERED, ORDERED, UNSIZED, RouteSummary
from ucomm.collectives.tasks.request cimport Collective, Exchange, Reduction
from ucomm.core.buffers.buffer cimport device_error
from ucomm.core.cuda.device_ops cimport (
    UCOMM_MAX_SOURCES, drop_events, enqueue_copy, enqueue_event_waits, give_back, take_block)
from ucomm.core.cuda.driver cimport (
    Device, Gpu, cuda, enter_context, leave_context, new_event, require)
from ucomm.core.cuda.pointer_info cimport device_backend
from ucomm.core.datatype.reduction cimport CLONGDOUBLE, LONGDOUBLE
from ucomm.core.datatype.view cimport (
    AS_OBJECT, MAX_DESCRIBED_DIMS, TAKES_ANYTHING, BufferView, Descriptor, MemInfo)
from ucomm.core.sys.system cimport mix

from ucomm.core.datatype import reduction as reductions


@cython.final
@cython.no_gc_clear
cdef class StagingBuffer:
    """A pool block through which collectives copy data that cannot be used where it lies.

    The host may be many calls ahead of the GPU, so consecutive calls share one buffer, and an event
    orders their uses. A CUDA graph gets a buffer of its own, since it may be replayed at any time.
    Keep the object until the work that uses it has finished.
    """

    def __dealloc__(self):
        if self.event != NULL and enter_context(self.device.gpu):
            cuda.destroy_event(self.event)
            leave_context()
        if self.block != NULL:
            give_back(self.block)

    cdef int begin_use(self, void* stream) except -1:
        """Make the stream wait for the previous use of the buffer."""
        if self.event != NULL and stream != self.last_stream:
            require(cuda.wait_for_event(stream, self.event, 0), "cuStreamWaitEvent")
        return 0

    cdef int end_use(self, void* stream) except -1:
        """Record that this use ends with the work now on the stream."""
        if self.event != NULL:
            require(cuda.record_event(self.event, stream), "cuEventRecord")
        else:
            self.event = new_event(stream)
        self.last_stream = stream
        return 0


cdef StagingBuffer staging_buffer_for(
        StagingBuffer last, Device device, int64_t nbytes, void* stream, bint in_graph):
    """Return ``last`` if it suits this call, or else a new buffer; None if the pool is exhausted.
    """
    cdef uint64_t capture = 0
    cdef int status
    if in_graph:
        require(cuda.capture_info(stream, &status, &capture, NULL, NULL, NULL),
                "cuStreamGetCaptureInfo")
    if last is not None and (last.device, last.capture) == (device, capture) and (
            last.block.size >= nbytes):
        return last
    cdef StagingBuffer staging = StagingBuffer.__new__(StagingBuffer)
    cdef MemInfo home
    memset(&home, 0, sizeof(home))
    home.backend, home.device = device_backend(), device.gpu
    staging.device, staging.capture = device, capture
    with nogil:
        staging.block = take_block(&home, nbytes, False)
    return None if staging.block == NULL else staging


cdef enum:
    ALIGNMENT = 256  # of each operand in the staging buffer


cdef inline int64_t aligned(int64_t nbytes) noexcept:
    return (nbytes + ALIGNMENT - 1) & -ALIGNMENT


cdef ByteRange share_of(int64_t nbytes, int64_t round, int64_t rounds) noexcept:
    """Split ``nbytes`` into ``rounds`` nearly equal, aligned ranges, and return one of them."""
    cdef int64_t share = aligned((nbytes + rounds - 1) // rounds)
    return ByteRange(min(nbytes, round * share), min(nbytes, (round + 1) * share))


cdef bint is_on(const BufferView* view, const Gpu* gpu) noexcept:
    """Whether all of the data is array items in memory that this GPU's kernels can access."""
    cdef const MemInfo* mem_info = view.mem_info
    cdef int index
    if view.descriptor.nbytes == 0:
        return True
    if (mem_info == NULL or mem_info.device != gpu or mem_info.mixed or mem_info.failed
            or view.descriptor.form == AS_OBJECT):
        return False
    for index in range(mem_info.piece_count):
        if not is_on(&mem_info.pieces[index], gpu):
            return False
    return True


cdef int await_events_of(const MemInfo* mem_info, void* stream) except -1:
    cdef int index
    if mem_info != NULL:
        enqueue_event_waits(mem_info, stream)
        for index in range(mem_info.piece_count):
            await_events_of(mem_info.pieces[index].mem_info, stream)
    return 0


cdef void drop_events_of(MemInfo* mem_info) noexcept:
    cdef int index
    if mem_info != NULL:
        drop_events(mem_info)
        for index in range(mem_info.piece_count):
            drop_events_of(mem_info.pieces[index].mem_info)


cdef uint64_t hash_edge(int source, int target, int turn, const Descriptor* data) noexcept:
    """Hash one block's sender, receiver and descriptor. ``turn`` tells apart a pair's blocks."""
    cdef uint64_t hashed = mix(mix(mix(source + 1, target), turn), data.nbytes)
    cdef int axis
    hashed = mix(hashed, <uint64_t>data.fingerprint << 16 | data.dtype << 8 | data.ndim)
    for axis in range(min(<int>data.ndim, <int>MAX_DESCRIBED_DIMS)):
        hashed = mix(hashed, data.shape[axis] + 1)
    return hashed


cdef void add_block_checksums(const ExchangeTask* task, RouteSummary* summary) noexcept:
    """Add this rank's blocks to the summary's checksum.

    A block's hash is added by its sender and subtracted by its receiver. So the sum over all ranks
    is 0 if every block exactly fits its receive buffer.
    """
    cdef int own = task.task.queue.rank
    cdef const BufferView* view
    cdef int index, other, turn
    for index in range(task.sends):
        view = &task.views[index]
        turn = 0
        for other in range(index if task.by_occurrence else 0):
            turn += task.views[other].peer == view.peer
        if view.peer >= 0:
            summary.checksum += hash_edge(own, view.peer, turn, &view.descriptor)
        for other in range(task.task.queue.size if view.peer == EVERYONE else 0):
            if other != own or task.receives:
                summary.checksum += hash_edge(own, other, 0, &view.descriptor)
    for index in range(task.sends, task.sends + task.receives):
        view = &task.views[index]
        if view.peer != NOBODY:
            turn = view.position if task.by_occurrence else 0
            summary.checksum -= hash_edge(view.peer, own, turn, &view.descriptor)
            summary.flags |= UNSIZED if view.takes == TAKES_ANYTHING else 0


@cython.final
cdef class Operands:
    """The arrays of one reduction or data movement, and the stream that works on them."""

    def __dealloc__(self):
        PyMem_Free(self.items)

    cdef bint are_on_device(self) noexcept:
        """Whether a GPU route can run this rank's side of the call."""
        cdef int index
        for index in range(self.count):
            if has_data(self, index) and not is_on(self.items[index].view, self.device.gpu):
                return False
        if self.exchange != NULL:
            return (<Exchange>self.request).fits_directory
        return self.request.family == BARRIER or (
            self.reduction.dtype not in (LONGDOUBLE, CLONGDOUBLE))

    cdef int await_events(self) except -1:
        """Make the stream wait for the events of arrays that were parsed outside a scope."""
        cdef int index
        for index in range(self.count):
            await_events_of(self.items[index].view.mem_info, self.stream)
        return 0

    cdef void forget_events(self) noexcept:
        """Drop the arrays' events. The stream has waited for them, so the host need not."""
        cdef int index
        for index in range(self.count):
            drop_events_of(self.items[index].view.mem_info)

    cdef void add_to_summary(self, RouteSummary* summary) noexcept:
        """Add to the summary what the ranks must compare: block sizes, or the reduction order."""
        if self.exchange != NULL:
            add_block_checksums(self.exchange, summary)
        else:
            summary.flags |= ORDERED if (<Reduction>self.request).ordered else NOT_ORDERED

    # Staging

    cdef void stage_nothing(self) noexcept:
        cdef int index
        self.staged_bytes = 0
        for index in range(self.count):
            self.items[index].is_staged = False

    cdef void stage(self, int index) noexcept:
        self.items[index].is_staged = True
        self.staged_bytes += self.items[index].view.descriptor.nbytes

    cdef int64_t rounds(self) noexcept:
        """Return the number of rounds that this rank needs; 0 if it stages nothing."""
        if self.staged_bytes == 0:
            return 0
        if self.exchange == NULL:
            return (self.reduction.count * self.reduction.itemsize - 1) // self.chunk_bytes + 1
        return (self.staged_bytes - 1) // max(
            MAX_STAGING_BYTES - 2 * ALIGNMENT * <int64_t>self.count,
            <int64_t>MAX_STAGING_BYTES // 2) + 1

    cdef int64_t staging_bytes(self) noexcept:
        """Return the size of staging buffer needed. A reduction's input and output share it."""
        if self.staged_bytes == 0:
            return 0
        if self.exchange == NULL:
            return aligned(min(self.chunk_bytes, self.reduction.count * self.reduction.itemsize))
        return self.staged_bytes // self.rounds() + 2 * ALIGNMENT * self.count

    cdef void select_round(self, int64_t round, int64_t rounds) noexcept:
        """Set each operand's byte range and staging address for a round. 0 rounds means all data.
        """
        cdef char* place = NULL if self.staging is None else self.staging.block.memory
        cdef Operand* item
        cdef ByteRange chunk, wanted
        cdef int index
        if self.exchange != NULL:
            for index in range(self.count):
                item = &self.items[index]
                item.extent = share_of(item.view.descriptor.nbytes, round, max(1, rounds))
                if item.is_staged:
                    item.staged = place
                    place += aligned(length(item.extent))
            return
        chunk = ByteRange(0, self.reduction.count * self.reduction.itemsize)
        if rounds:
            chunk = intersect(chunk, ByteRange(
                round * self.chunk_bytes, (round + 1) * self.chunk_bytes))
        wanted = self.result_range(self.request.team.queue.rank)
        self.items[INPUT].extent, self.items[INPUT].staged = chunk, place
        chunk = intersect(chunk, wanted)
        self.items[OUTPUT].extent = ByteRange(
            chunk.start - wanted.start, chunk.stop - wanted.start)
        self.items[OUTPUT].staged = place + (chunk.start - self.items[INPUT].extent.start)

    cdef int copy_staged(self, bint outputs) except -1:
        """Enqueue this round's copies: of inputs to the staging buffer, or of outputs from it."""
        cdef Operand* item
        cdef bint queued = True
        cdef int index
        for index in range(self.count):
            item = &self.items[index]
            if item.is_staged and item.is_output == outputs:
                with nogil:
                    queued = enqueue_copy(
                        self.device.gpu, self.stream, item.staged, False, item.view,
                        item.extent.start, item.extent.stop - item.extent.start, not outputs)
                if not queued:
                    raise device_error("copying through the staging buffer")
        return 0

    # Reductions

    cdef int contributors(self, int rank) noexcept:
        """Return how many ranks, from rank 0 on, contribute to that rank's result."""
        cdef int kind = self.request.family
        if kind == SCAN or kind == EXSCAN:
            return rank + (kind == SCAN)
        return self.request.team.queue.size if (
            kind != REDUCE or rank == self.request.task.signature.root) else 0

    cdef ByteRange result_range(self, int rank) noexcept:
        """Return the byte range of the reduced data that is that rank's result."""
        cdef int64_t itemsize = self.reduction.itemsize
        if self.reduction.displacements != NULL:
            return ByteRange(self.reduction.displacements[rank] * itemsize,
                             self.reduction.displacements[rank + 1] * itemsize)
        return ByteRange(0, self.reduction.count * itemsize if self.contributors(rank) else 0)

    cdef str kernel_name(self):
        """Return the reduction kernel's name; None if none is needed, or none can do it."""
        if (self.exchange != NULL or self.reduction.count == 0 or not self.reduction.has_input
                or self.request.team.queue.size > UCOMM_MAX_SOURCES
                or self.reduction.dtype in (LONGDOUBLE, CLONGDOUBLE)):
            return None
        op = reductions.OP_NAMES[self.reduction.op]
        return f"reduce_{op}_{reductions.DTYPE_NAMES[self.reduction.dtype]}"


cdef Operands operands_of(Collective request, Device device, void* stream, bint in_graph):
    cdef Operands operands = Operands.__new__(Operands)
    cdef int index
    operands.request, operands.device = request, device
    operands.stream, operands.in_graph = stream, in_graph
    operands.chunk_bytes = MAX_STAGING_BYTES
    if type(request) is Reduction:
        operands.reduction, operands.count = &(<Reduction>request).state, 2
    else:
        operands.exchange = &(<Exchange?>request).state
        operands.count = operands.exchange.sends + operands.exchange.receives
    operands.items = <Operand*>PyMem_Calloc(operands.count + 1, sizeof(Operand))
    if operands.items == NULL:
        raise MemoryError()
    if operands.exchange == NULL:
        operands.items[INPUT].view = &operands.reduction.input
        operands.items[OUTPUT].view = &operands.reduction.output
        operands.items[OUTPUT].is_output = True
    for index in range(0 if operands.exchange == NULL else operands.count):
        operands.items[index].view = &operands.exchange.views[index]
        operands.items[index].is_output = index >= operands.exchange.sends
    return operands
