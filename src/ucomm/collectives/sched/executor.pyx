"""Compiles schedules, and runs them a round at a time, resumably and under the engine's lock."""

cimport cython
from libc.stdint cimport int64_t, intptr_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset

from ucomm.collectives.base.pending cimport (
    LARGE_BLOCK_TAG, ODD_CHUNK_TAG, STEP_TAG, ExecState, PendingTransfer, add_exec_state,
    free_exec_states, next_transfer, post_transfer, round_is_over)
from ucomm.collectives.base.queue cimport ExchangeTask, ReduceTask, Task, copy_own_blocks, fail
from ucomm.collectives.base.signature cimport EXSCAN, SCAN
from ucomm.core.datatype.reduction cimport FLOAT32, narrow_items, reduce_inputs, widen_items
from ucomm.core.datatype.view cimport (
    FOLLOWS, TAKES_ANYTHING, BufferView, Descriptor, MemInfo, ScratchBlock, alloc_recv_buffer,
    allocate, copy_descriptor, describe_bytes, descriptor_size, download_view, has_device_data,
    is_plain_run, is_shareable_run, pack_view, unpack_view)
from ucomm.core.transport.engine cimport DEVICE_FAILED, DONE, NO_MEMORY, is_idle

from ucomm.collectives.algorithms import schedule as schedules


@cython.final
cdef class CompiledSchedule:
    """A schedule as C arrays. A reduction runs it once for every ``chunk_bytes`` of its data."""

    def __init__(self, schedule, int64_t chunk_bytes):
        kinds = (schedules.Send, schedules.Receive, schedules.Reduce, schedules.SendBlocks,
                 schedules.ReceiveBlocks)
        cdef Steps* code = &self.code
        cdef list slice_ranges = [(0, start, stop) for start, stop in schedule.temporaries]
        cdef list first_operands = []
        cdef Step* compiled
        cdef int transfers
        code.steps = <Step*>calloc(1 + sum(map(len, schedule.rounds)), sizeof(Step))
        if code.steps == NULL:
            raise MemoryError()
        self.peers = set()
        for steps in schedule.rounds:
            transfers = 0
            for step in steps:
                compiled = &code.steps[code.step_count]
                code.step_count += 1
                compiled.kind = kinds.index(type(step))
                first = len(slice_ranges)
                first_operands.append(first)
                if compiled.kind == REDUCE:
                    compiled.target = to_range(step.target)
                    slice_ranges += step.sources
                    compiled.final = step.final
                    code.joins_input |= any(map(is_joined_input, step.sources))
                else:
                    compiled.peer = step.peer
                    self.peers.add(step.peer)
                    if compiled.kind == SEND or compiled.kind == RECEIVE:
                        compiled.target = to_range(step.data)
                        code.joins_input |= is_joined_input(step.data)
                    else:
                        slice_ranges += [(view, 0, 0) for view in step.blocks]
                    transfers += 1 + len(slice_ranges) - first
                compiled.count = len(slice_ranges) - first
                code.most_operands = max(code.most_operands, compiled.count)
            compiled.ends_round = True
            code.most_transfers = max(code.most_transfers, transfers)

        self.slice_ranges = <SliceRange*>calloc(1 + len(slice_ranges), sizeof(SliceRange))
        if self.slice_ranges == NULL:
            raise MemoryError()
        for index, slices in enumerate(slice_ranges):
            self.slice_ranges[index] = to_range(slices)
        for index, first in enumerate(first_operands):
            code.steps[index].operands = self.slice_ranges + <Py_ssize_t>first
        code.temporaries = self.slice_ranges
        code.temporary_count = len(schedule.temporaries)
        code.slices = schedule.slices
        code.views = schedule.blocks
        code.chunk_bytes = chunk_bytes

    def __dealloc__(self):
        free(self.code.steps)
        free(self.slice_ranges)


def is_joined_input(slices):
    return slices.buffer == schedules.INPUT and slices.stop != slices.start + 1


cdef SliceRange to_range(slices):
    return SliceRange(slices[0], slices[1], slices[2])


# Exchanges
#
# A step with several blocks sends one *bundle*: each block's descriptor, followed by its data if
# that is small and on the host. The other blocks follow as messages of their own, without a copy.

cdef enum:
    BUNDLED_UP_TO = 4096  # bytes of one block

cdef struct MoveState:
    ExecState run
    int next_step
    int unpacked


cdef inline bint follows(const BufferView* block) noexcept nogil:
    return block.descriptor.nbytes > BUNDLED_UP_TO or has_device_data(block)


cdef inline int64_t record_size(const Descriptor* descriptor, bint bare) noexcept nogil:
    return descriptor_size(descriptor) + (0 if bare else (descriptor.nbytes + 7) & ~7)


cdef bint send_bundle(ExchangeTask* task, ExecState* run, const Step* step) noexcept nogil:
    cdef PendingTransfer* pending = next_transfer(run)
    cdef int64_t nbytes = 0
    cdef size_t head
    cdef BufferView* block
    cdef int index
    for index in range(step.count):
        block = &task.views[step.operands[index].buffer]
        nbytes += record_size(&block.descriptor, follows(block))
    cdef char* record = allocate(nbytes)
    if record == NULL:
        return False
    memset(record, 0, nbytes)  # the padding travels too
    describe_bytes(&pending.view, record, nbytes)
    pending.view.owns_data = True
    for index in range(step.count):
        block = &task.views[step.operands[index].buffer]
        head = copy_descriptor(record, &block.descriptor)
        if follows(block):
            (<Descriptor*>record).flags |= FOLLOWS
        else:
            pack_view(record + head, block, 0, block.descriptor.nbytes)
        record += record_size(&block.descriptor, follows(block))
    post_transfer(&task.task, run, step.peer, &pending.view, STEP_TAG, True)
    for index in range(step.count):
        block = &task.views[step.operands[index].buffer]
        if follows(block):
            post_transfer(&task.task, run, step.peer, block, LARGE_BLOCK_TAG, True)
    return True


cdef bint unpack_bundle(
        ExchangeTask* task, ExecState* run, const PendingTransfer* pending) noexcept nogil:
    cdef const Step* step = <const Step*>pending.unpacks
    cdef const char* record = pending.view.data
    cdef const Descriptor* descriptor
    cdef BufferView* block
    cdef int index
    for index in range(step.count):
        block = &task.views[step.operands[index].buffer]
        descriptor = <const Descriptor*>record
        if descriptor.flags & FOLLOWS:
            post_transfer(&task.task, run, pending.peer, block, LARGE_BLOCK_TAG, False)
        elif alloc_recv_buffer(block, descriptor):
            unpack_view(block, 0, record + descriptor_size(descriptor), descriptor.nbytes)
        else:
            return False
        record += record_size(descriptor, descriptor.flags & FOLLOWS)
    return True


cdef bint unpack_bundles(ExchangeTask* task, MoveState* state) noexcept nogil:
    """Unpack the bundles that have arrived, in the order that their large blocks are sent in."""
    cdef PendingTransfer* pending
    while state.unpacked < state.run.posted:
        pending = &state.run.transfers[state.unpacked]
        if pending.unpacks != NULL:
            if pending.transfer.operation.outcome != DONE:
                break
            if not unpack_bundle(task, &state.run, pending):
                return False
        state.unpacked += 1
    return True


cdef bint take_move_step(ExchangeTask* task, ExecState* run, const Step* step) noexcept nogil:
    cdef PendingTransfer* pending = next_transfer(run)
    if step.count == 1:
        post_transfer(&task.task, run, step.peer, &task.views[step.operands[0].buffer], STEP_TAG,
                      step.kind == SEND_BLOCKS)
    elif step.kind == SEND_BLOCKS:
        return send_bundle(task, run, step)
    else:
        pending.view.takes = TAKES_ANYTHING
        pending.view.mem_info = NULL
        pending.unpacks = step
        post_transfer(&task.task, run, step.peer, &pending.view, STEP_TAG, False)
    return True


cdef bint advance_move_schedule(Task* base) noexcept nogil:
    cdef ExchangeTask* task = <ExchangeTask*>base
    cdef const Steps* code = <const Steps*>base.steps
    if base.run == NULL and add_exec_state(base, sizeof(MoveState), code.most_transfers) == NULL:
        return True
    cdef MoveState* state = <MoveState*>base.run
    cdef const Step* step
    cdef bint moved = False
    cdef int unpacked = state.unpacked
    while unpack_bundles(task, state):
        if not round_is_over(base, &state.run):
            return moved or state.unpacked != unpacked
        state.unpacked = 0
        moved = True
        if state.next_step == code.step_count:
            base.done = copy_own_blocks(task)
            free_exec_states(base)
            return True
        while True:
            step = &code.steps[state.next_step]
            state.next_step += 1
            if not take_move_step(task, &state.run, step):
                fail(base.queue, NO_MEMORY, base.queue.rank)
                return True
            if step.ends_round:
                break
    fail(base.queue, NO_MEMORY, base.queue.rank)
    return True


# Reductions
#
# Large data is cut into chunks, and the schedule is repeated for each. Two runs of it take turns
# with the chunks, so that one's transfers between hosts overlap the other's work within a host, or
# on a device, where copies and reductions are only enqueued. Odd chunks have a tag of their own.

cdef enum:
    INPUT = 0
    OUTPUT = 1
    RUNS = 2
    DEVICE_CHUNK_BYTES = 16777216

cdef enum:  # where a run stands in its chunk
    UNOPENED
    BETWEEN_ROUNDS
    IN_ROUND
    CLOSED

cdef struct ReduceState:
    ExecState run
    const ReduceTask* task
    const Steps* code
    int stage
    int next_step
    int64_t chunk
    int64_t chunks
    int64_t itemsize  # in the schedule's buffers
    int64_t chunk_items  # of the whole data, or in a reduce-scatter of each slice
    int64_t* bounds  # of the chunk's slices, in bytes
    intptr_t* origins  # where slice 0 would lie in each buffer; no pointer may go there
    const void** sources
    char* scratch
    int64_t scratch_bytes
    bint on_device
    ScratchBlock* block  # which then holds the scratch memory
    bint busy  # its stream has work
    bint stages_input
    bint stages_output


cdef void release_scratch(ExecState* base) noexcept nogil:
    cdef ReduceState* run = <ReduceState*>base
    if run.block == NULL:
        free(run.scratch)
    else:
        run.block.mem_info.backend.give_back(run.block)
    run.scratch = NULL
    run.block = NULL


cdef ReduceState* open_run(ReduceTask* task, int64_t chunk) noexcept nogil:
    cdef const Steps* code = <const Steps*>task.task.steps
    cdef ReduceState* run = <ReduceState*>add_exec_state(
        &task.task,
        sizeof(ReduceState) + 8 * (code.slices + 1 + 2 + code.temporary_count + code.most_operands),
        code.most_transfers)
    if run == NULL:
        return NULL
    run.run.release = release_scratch
    run.task, run.code = task, code
    run.bounds = <int64_t*>(run + 1)
    run.origins = <intptr_t*>(run.bounds + code.slices + 1)
    run.sources = <const void**>(run.origins + 2 + code.temporary_count)
    cdef int64_t longest = task.count
    cdef int index
    cdef int64_t chunk_bytes = DEVICE_CHUNK_BYTES if task.fell_back else code.chunk_bytes
    run.itemsize = task.itemsize << task.widens
    run.chunk_items = chunk_bytes // run.itemsize
    if task.displacements != NULL:
        run.chunk_items = max(1, run.chunk_items // code.slices)
        longest = 0
        for index in range(code.slices):
            longest = max(longest, task.displacements[index + 1] - task.displacements[index])
    run.chunks = max(1, (longest + run.chunk_items - 1) // run.chunk_items)
    run.chunk = chunk
    run.on_device = task.kernel != NULL
    return run


cdef inline int64_t slice_start(
        const ReduceTask* task, const ReduceState* run, int index) noexcept nogil:
    """The offset in the input of a slice's share of the current chunk."""
    cdef int64_t skipped = run.chunk * run.chunk_items
    if task.displacements == NULL or run.chunks == 1:
        return skipped * run.itemsize + run.bounds[index]
    return min(task.displacements[index] + skipped, task.displacements[index + 1]) * run.itemsize


cdef inline int64_t output_offset(const ReduceTask* task, const ReduceState* run) noexcept nogil:
    return run.chunk * run.chunk_items * run.itemsize


cdef inline SliceRange output_range(const ReduceTask* task, const ReduceState* run) noexcept nogil:
    cdef int rank = task.task.queue.rank
    if task.displacements == NULL:
        return SliceRange(OUTPUT, 0, run.code.slices)
    return SliceRange(OUTPUT, rank, rank + 1)


cdef inline char* address(const ReduceState* run, SliceRange slices) noexcept nogil:
    if slices.buffer == INPUT and not run.stages_input:
        return run.task.input.data + slice_start(run.task, run, slices.start)
    return <char*>(run.origins[slices.buffer] + run.bounds[slices.start])


cdef inline int64_t extent(const ReduceState* run, SliceRange slices) noexcept nogil:
    return run.bounds[slices.stop] - run.bounds[slices.start]


cdef void cut_chunk(const ReduceTask* task, ReduceState* run) noexcept nogil:
    cdef int slices = run.code.slices
    cdef int64_t skipped = run.chunk * run.chunk_items
    cdef int64_t items = min(run.chunk_items, task.count - skipped)
    cdef int index
    for index in range(slices):
        if task.displacements == NULL:
            run.bounds[index + 1] = items * (index + 1) // slices * run.itemsize
        else:
            items = min(run.chunk_items,
                        task.displacements[index + 1] - task.displacements[index] - skipped)
            run.bounds[index + 1] = run.bounds[index] + max(0, items) * run.itemsize


cdef int64_t place_buffers(const ReduceTask* task, ReduceState* run) noexcept nogil:
    """Lay out the staged and temporary buffers in the scratch memory, and return its size."""
    cdef int64_t used = 0
    cdef SliceRange slices
    cdef int buffer
    run.origins[OUTPUT] = (
        <intptr_t>task.output.data + output_offset(task, run)
        - run.bounds[output_range(task, run).start])
    for buffer in range(2 + run.code.temporary_count):
        if buffer > OUTPUT:
            slices = run.code.temporaries[buffer - 2]
        elif buffer == INPUT and run.stages_input:
            slices = SliceRange(INPUT, 0, run.code.slices)
        elif buffer == OUTPUT and run.stages_output:
            slices = output_range(task, run)
        else:
            continue
        run.origins[buffer] = <intptr_t>run.scratch + used - run.bounds[slices.start]
        used += (extent(run, slices) + 63) & ~63
    return used


cdef inline bint serves_in_place(
        const ReduceTask* task, const ReduceState* run, const BufferView* view) noexcept nogil:
    if not run.on_device:
        return is_plain_run(view) and not task.widens
    return is_shareable_run(view) and <size_t>view.data % run.itemsize == 0


cdef bint find_scratch(const ReduceTask* task, ReduceState* run) noexcept nogil:
    cdef MemInfo* home = task.input.mem_info
    run.stages_input = task.has_input and (
        not serves_in_place(task, run, &task.input) or task.overwrites_input
        or (task.displacements != NULL and run.chunks > 1 and run.code.joins_input))
    run.stages_output = task.has_output and not serves_in_place(task, run, &task.output)
    cdef int64_t needed = place_buffers(task, run)
    if run.scratch != NULL and needed <= run.scratch_bytes:
        return True
    release_scratch(&run.run)
    if run.on_device:
        run.block = home.backend.take_block(home, needed, False)
        if run.block == NULL:
            run.on_device = False  # slower, but it cannot wait for another collective's block
            return find_scratch(task, run)
    run.scratch = <char*>malloc(needed + 1) if run.block == NULL else run.block.memory
    run.scratch_bytes = needed if run.block == NULL else run.block.size
    place_buffers(task, run)
    return run.scratch != NULL


cdef inline void copy_on_device(ReduceState* run, char* packed, const BufferView* view,
                                int64_t offset, int64_t nbytes, bint packs) noexcept nogil:
    run.block.mem_info.backend.start_copy(run.block, packed, view, offset, nbytes, packs)
    run.busy = True


cdef bint stage_input(const ReduceTask* task, char* target, int64_t start,
                      int64_t nbytes) noexcept nogil:
    """Copy input to host memory, widening it if need be. False if its device has failed.

    ``start`` and ``nbytes`` count the bytes of the widened items.
    """
    cdef char* packed = target
    if task.widens:
        start, nbytes = start // 2, nbytes // 2
        packed += nbytes
    if task.widens and is_plain_run(&task.input):
        packed = task.input.data + start
    elif task.input.mem_info == NULL:
        pack_view(packed, &task.input, start, nbytes)
    elif not download_view(packed, &task.input, start, nbytes):
        return False
    if task.widens:
        widen_items(task.dtype, target, packed, nbytes // 2)
    return True


cdef void unstage_output(ReduceTask* task, char* source, int64_t start,
                         int64_t nbytes) noexcept nogil:
    """Do the reverse of ``stage_input`` for results."""
    if not task.widens:
        unpack_view(&task.output, start, source, nbytes)
    elif is_plain_run(&task.output):
        narrow_items(task.dtype, task.output.data + start // 2, source, nbytes // 4)
    else:
        narrow_items(task.dtype, source, source, nbytes // 4)
        unpack_view(&task.output, start // 2, source, nbytes // 2)


cdef bint open_chunk(ReduceTask* task, ReduceState* run) noexcept nogil:
    cdef SliceRange slices
    cdef int64_t start
    cdef int index
    cut_chunk(task, run)
    if not find_scratch(task, run):
        fail(task.task.queue, NO_MEMORY, task.task.queue.rank)
        return False
    for index in range(run.code.slices if run.stages_input else 0):
        slices = SliceRange(INPUT, index, index + 1)
        start = slice_start(task, run, index)
        if extent(run, slices) == 0:
            continue
        if run.on_device:
            copy_on_device(run, address(run, slices), &task.input, start, extent(run, slices), True)
        elif not stage_input(task, address(run, slices), start, extent(run, slices)):
            fail(task.task.queue, DEVICE_FAILED, task.task.queue.rank)
            return False
    run.next_step = 0
    return True


cdef void close_chunk(ReduceTask* task, ReduceState* run) noexcept nogil:
    cdef SliceRange slices = output_range(task, run)
    cdef int64_t start = output_offset(task, run)
    if run.stages_output and extent(run, slices):
        if run.on_device:
            copy_on_device(run, address(run, slices), &task.output, start, extent(run, slices),
                           False)
        else:
            unstage_output(task, address(run, slices), start, extent(run, slices))


cdef inline bint has_caught_up(Task* task, ReduceState* run) noexcept nogil:
    """Whether the device has finished all that was queued on it, without a failure."""
    run.busy = run.busy and not is_idle(task.queue.engine, run.block)
    cdef const MemInfo* output = (<ReduceTask*>task).output.mem_info
    # Either may also have failed in a copy from a peer's host.
    if run.block != NULL and (run.block.mem_info.failed or (output != NULL and output.failed)):
        fail(task.queue, DEVICE_FAILED, task.queue.rank)
        return False
    return not run.busy


cdef inline int64_t divisor(const Task* task, const Step* step) noexcept nogil:
    """What a mean divides by. In a scan, the final step reduces this rank's whole prefix."""
    if not step.final:
        return 1
    return step.count if task.signature.kind in (SCAN, EXSCAN) else task.queue.size


cdef inline void describe_range(BufferView* view, const ReduceTask* task, ReduceState* run,
                                SliceRange slices) noexcept nogil:
    describe_bytes(view, address(run, slices), extent(run, slices))
    if not run.on_device:
        return
    if slices.buffer == INPUT and not run.stages_input:
        view.mem_info = task.input.mem_info
    elif slices.buffer == OUTPUT and not run.stages_output:
        view.mem_info = task.output.mem_info
    else:
        view.mem_info = &run.block.mem_info


cdef void take_step(ReduceTask* task, ReduceState* run, const Step* step) noexcept nogil:
    cdef char* target = address(run, step.target)
    cdef int64_t nbytes = extent(run, step.target)
    cdef PendingTransfer* pending
    cdef int index
    if step.kind == SEND or step.kind == RECEIVE:
        pending = next_transfer(&run.run)
        describe_range(&pending.view, task, run, step.target)
        post_transfer(&task.task, &run.run, step.peer, &pending.view,
                      ODD_CHUNK_TAG if run.chunk & 1 else STEP_TAG, step.kind == SEND)
    elif nbytes:
        for index in range(step.count):
            run.sources[index] = address(run, step.operands[index])
        if run.on_device:
            run.block.mem_info.backend.start_reduce(run.block, task.kernel, target, run.sources,
                                                    step.count, nbytes // run.itemsize,
                                                    run.itemsize, divisor(&task.task, step))
            run.busy = True
        else:
            reduce_inputs(task.op, <int>FLOAT32 if task.widens else task.dtype, target, NULL,
                          run.sources, step.count, nbytes // run.itemsize,
                          divisor(&task.task, step))


cdef inline bint is_ahead(const ReduceTask* task, const ReduceState* run) noexcept nogil:
    """Whether the other run has yet to open an earlier chunk."""
    cdef const ReduceState* other = <ReduceState*>(run.run.next if run.run.next else task.task.run)
    return other.chunk + (other.stage != UNOPENED) < run.chunk


cdef bint advance_run(ReduceTask* task, ReduceState* run) noexcept nogil:
    """Go as far as possible within one chunk."""
    cdef const Step* step
    cdef bint moved = run.stage == UNOPENED
    if run.stage == UNOPENED:
        if task.overwrites_input and is_ahead(task, run):  # its output may lie on that one's input
            return False
        if not open_chunk(task, run):
            return True
        run.stage = BETWEEN_ROUNDS
    while run.stage != CLOSED:
        if run.stage == BETWEEN_ROUNDS:
            if not round_is_over(&task.task, &run.run):
                return moved
            if run.next_step == run.code.step_count:
                close_chunk(task, run)
                run.stage = CLOSED
                moved = True
                break
            run.stage = IN_ROUND
        step = &run.code.steps[run.next_step]
        if (step.kind == SEND or step.kind == RECEIVE) and not has_caught_up(&task.task, run):
            return moved
        take_step(task, run, step)
        run.next_step += 1
        run.stage = BETWEEN_ROUNDS if step.ends_round else IN_ROUND
        moved = True
    if not has_caught_up(&task.task, run):
        return moved
    run.chunk += RUNS
    run.stage = UNOPENED
    return True


cdef bint advance_reduce_schedule(Task* base) noexcept nogil:
    cdef ReduceTask* task = <ReduceTask*>base
    cdef ReduceState* run = <ReduceState*>base.run
    cdef bint moved = False
    cdef bint done = True
    if run == NULL:
        run = open_run(task, 0)
        if run != NULL and run.chunks > 1:
            run = open_run(task, 1)
        if run == NULL:
            return True
    while run != NULL:
        if run.chunk < run.chunks:
            moved |= advance_run(task, run)
        done &= run.chunk >= run.chunks
        run = <ReduceState*>run.run.next
    if done:
        base.done = True
        free_exec_states(base)
    return moved
