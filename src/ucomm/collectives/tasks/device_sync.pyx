"""Makes a collective wait for the work that is queued on its device arrays.

Each function here stands in for the task's ``advance`` until the arrays are ready, and then hands
over to the algorithm, which is in ``proceed``.
"""

from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport ExchangeTask, ReduceTask, Task, fail, own_source
from ucomm.collectives.sched.reduce_executor cimport advance_reduce_schedule
from ucomm.collectives.shm.protocol cimport ShmTeam, conclude
from ucomm.core.buffers.buffer cimport claim_recv_buffer
from ucomm.core.datatype.view cimport BufferView, allocate, download_view, fits, take_over
from ucomm.core.sys.system cimport load_acquire, store_release
from ucomm.core.transport.engine cimport DEVICE_FAILED, NO_MEMORY, is_ready
from ucomm.core.transport.protocol cimport EAGER_LIMIT


cdef int keep_own_blocks_on_device(ExchangeTask* task, destination) except -1:
    """Allocate device arrays for the blocks that a rank sends itself, as the engine cannot."""
    cdef BufferView* target
    cdef const BufferView* source
    cdef BufferView buffer
    cdef int index
    for index in range(task.sends, task.sends + task.receives):
        target = &task.views[index]
        if target.peer != task.task.queue.rank or target.owns_data:
            continue
        source = own_source(task, target)
        if (source.mem_info != NULL and source.descriptor.nbytes > EAGER_LIMIT
                and not fits(target, &source.descriptor)
                and claim_recv_buffer(&buffer, &source.descriptor, destination)):
            take_over(target, &buffer, &source.descriptor)
    return 0


cdef inline bint proceed(Task* task) noexcept nogil:
    task.advance = task.proceed
    task.advance(task)
    return True


cdef bint await_blocks(Task* base) noexcept nogil:
    cdef ExchangeTask* task = <ExchangeTask*>base
    cdef int index
    for index in range(task.sends + task.receives):
        if not is_ready(base.queue.engine, &task.views[index]):
            return False
    if not is_ready(base.queue.engine, task.stream_dependency):
        return False
    if task.stream_dependency != NULL and task.stream_dependency.mem_info.failed:
        fail(base.queue, DEVICE_FAILED, base.queue.rank)
        return True
    return proceed(base)


cdef bint await_operands(Task* base) noexcept nogil:
    """Wait for a reduction's arrays. A small input moves to the host, where it reduces sooner."""
    cdef ReduceTask* task = <ReduceTask*>base
    cdef int64_t nbytes = task.count * task.itemsize
    cdef BufferView original = task.input
    if not (is_ready(base.queue.engine, &task.input) and is_ready(base.queue.engine, &task.output)):
        return False
    if original.mem_info != NULL and nbytes <= EAGER_LIMIT:
        task.input.data = allocate(nbytes)
        task.input.layout = NULL
        task.input.mem_info = NULL
        task.input.owns_data = True
        if task.input.data == NULL or not download_view(task.input.data, &original, 0, nbytes):
            fail(base.queue, DEVICE_FAILED if task.input.data else NO_MEMORY, base.queue.rank)
            return True
    elif original.mem_info != NULL and original.mem_info.failed:
        fail(base.queue, DEVICE_FAILED, base.queue.rank)
        return True
    return proceed(base)


cdef bint agree_on_memory_type(Task* base) noexcept nogil:
    """Find out whether any rank has a device array. If so, all leave shared memory for a schedule.

    Each rank publishes its answer in two counters by turns. Nobody writes a third answer before all
    have written the second, and so have read the first.
    """
    cdef ReduceTask* task = <ReduceTask*>base
    cdef ShmTeam* segments = <ShmTeam*>base.queue.segments
    cdef bint publishing = not task.sent_memory_type
    cdef bint any_device = task.input.mem_info != NULL or task.output.mem_info != NULL
    cdef int64_t answer
    cdef int rank
    if publishing:
        task.sent_memory_type = True
        segments.memory_type_turn ^= 1
        store_release(
            &segments.own.memory_types[segments.memory_type_turn].value,
            base.signature.sequence << 1 | any_device)
        conclude(segments, base, True)
    for rank in range(base.queue.size):
        answer = load_acquire(&segments.of[rank].memory_types[segments.memory_type_turn].value)
        if answer >> 1 != base.signature.sequence:
            return publishing or conclude(segments, base, False)
        any_device |= answer & 1
    if not any_device:
        return proceed(base)
    task.fell_back = True
    base.proceed = advance_fallback
    base.advance = await_operands
    return True


cdef bint advance_fallback(Task* task) noexcept nogil:
    cdef bint moved = advance_reduce_schedule(task)
    if task.done:
        conclude(<ShmTeam*>task.queue.segments, task, True)
    return moved
