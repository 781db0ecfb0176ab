"""What comes before a collective's algorithm where device arrays may take part.

Each prelude stands in for the task's ``advance`` until it hands over to ``proceed``.
"""

from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport ExchangeTask, ReduceTask, Task, fail, own_source
from ucomm.collectives.sched.reduce_executor cimport advance_span_steps
from ucomm.collectives.shm.protocol cimport Segments, conclude
from ucomm.core.buffers.buffer cimport claim_room
from ucomm.core.datatype.view cimport Part, allocate, download_part, fits, take_over
from ucomm.core.sys.system cimport load_acquire, store_release
from ucomm.core.transport.engine cimport DEVICE_FAILED, NO_MEMORY, is_ready
from ucomm.core.transport.protocol cimport EAGER_LIMIT


cdef int keep_own_parts_on_device(ExchangeTask* task, destination) except -1:
    """The engine could make room only on the host for what a rank sends to itself."""
    cdef Part* target
    cdef const Part* source
    cdef Part room
    cdef int index
    for index in range(task.sends, task.sends + task.receives):
        target = &task.parts[index]
        if target.peer != task.task.queue.rank or target.owns_data:
            continue
        source = own_source(task, target)
        if (source.residence != NULL and source.descriptor.nbytes > EAGER_LIMIT
                and not fits(target, &source.descriptor)
                and claim_room(&room, &source.descriptor, destination)):
            take_over(target, &room, &source.descriptor)
    return 0


cdef inline bint proceed(Task* task) noexcept nogil:
    task.advance = task.proceed
    task.advance(task)
    return True


cdef bint await_parts(Task* base) noexcept nogil:
    cdef ExchangeTask* task = <ExchangeTask*>base
    cdef int index
    for index in range(task.sends + task.receives):
        if not is_ready(base.queue.engine, &task.parts[index]):
            return False
    if not is_ready(base.queue.engine, task.gate):
        return False
    if task.gate != NULL and task.gate.residence.failed:
        fail(base.queue, DEVICE_FAILED, base.queue.rank)
        return True
    return proceed(base)


cdef bint await_operands(Task* base) noexcept nogil:
    """A small input moves to the host, which folds it sooner than a kernel would start."""
    cdef ReduceTask* task = <ReduceTask*>base
    cdef int64_t nbytes = task.count * task.itemsize
    cdef Part original = task.input
    if not (is_ready(base.queue.engine, &task.input) and is_ready(base.queue.engine, &task.output)):
        return False
    if original.residence != NULL and nbytes <= EAGER_LIMIT:
        task.input.data = allocate(nbytes)
        task.input.layout = NULL
        task.input.residence = NULL
        task.input.owns_data = True
        if task.input.data == NULL or not download_part(task.input.data, &original, 0, nbytes):
            fail(base.queue, DEVICE_FAILED if task.input.data else NO_MEMORY, base.queue.rank)
            return True
    elif original.residence != NULL and original.residence.failed:
        fail(base.queue, DEVICE_FAILED, base.queue.rank)
        return True
    return proceed(base)


cdef bint vote_on_route(Task* base) noexcept nogil:
    """A large reduction leaves shared memory for its schedule if any rank has a device array.

    Two ballots take turns: nobody casts a third before all have cast the second, and so have read
    the first.
    """
    cdef ReduceTask* task = <ReduceTask*>base
    cdef Segments* segments = <Segments*>base.queue.segments
    cdef bint casting = not task.voted
    cdef bint any_device = task.input.residence != NULL or task.output.residence != NULL
    cdef int64_t vote
    cdef int rank
    if casting:
        task.voted = True
        segments.ballot ^= 1
        store_release(
            &segments.own.votes[segments.ballot].value, base.signature.sequence << 1 | any_device)
        conclude(segments, base, True)
    for rank in range(base.queue.size):
        vote = load_acquire(&segments.of[rank].votes[segments.ballot].value)
        if vote >> 1 != base.signature.sequence:
            return casting or conclude(segments, base, False)
        any_device |= vote & 1
    if not any_device:
        return proceed(base)
    task.detoured = True
    base.proceed = take_detour
    base.advance = await_operands
    return True


cdef bint take_detour(Task* task) noexcept nogil:
    cdef bint moved = advance_span_steps(task)
    if task.done:
        conclude(<Segments*>task.queue.segments, task, True)
    return moved
