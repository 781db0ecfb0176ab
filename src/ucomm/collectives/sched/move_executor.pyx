"""Runs the schedule of an exchange, a round at a time, resumably and under the engine's lock.

A step with several blocks sends one *bundle*: each block's descriptor, followed by its data if that
is small and on the host. The other blocks follow as messages of their own, without a copy.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from ucomm.collectives.base.pending cimport (
    LARGE_BLOCK_TAG, STEP_TAG, ExecState, PendingTransfer, add_exec_state, free_exec_states,
    next_transfer, post_transfer, round_is_over)
from ucomm.collectives.base.queue cimport ExchangeTask, Task, copy_own_blocks, fail
from ucomm.collectives.sched.compiled cimport SEND_BLOCKS, Step, Steps
from ucomm.core.datatype.view cimport (
    FOLLOWS, TAKES_ANYTHING, BufferView, Descriptor, alloc_recv_buffer, allocate, copy_descriptor,
    describe_bytes, descriptor_size, has_device_data, pack_view, unpack_view)
from ucomm.core.transport.engine cimport DONE, NO_MEMORY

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
            next_transfer(run)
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
            next_transfer(run)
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


cdef bint take_step(ExchangeTask* task, ExecState* run, const Step* step) noexcept nogil:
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
            if not take_step(task, &state.run, step):
                fail(base.queue, NO_MEMORY, base.queue.rank)
                return True
            if step.ends_round:
                break
    fail(base.queue, NO_MEMORY, base.queue.rank)
    return True
