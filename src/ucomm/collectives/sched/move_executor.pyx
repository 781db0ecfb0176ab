"""Runs a schedule that moves parts, a round at a time, resumably and under the engine's lock.

A step with several parts sends one bundle: each part's descriptor, followed by its data if that is
small and on the host. The other parts follow as messages of their own, without a copy.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from ucomm.collectives.base.pending cimport (
    LARGE_PART_TAG, STEP_TAG, Flight, Run, add_run, free_run, launch, next_flight, round_is_over)
from ucomm.collectives.base.queue cimport ExchangeTask, Task, copy_own_parts, fail
from ucomm.collectives.sched.compiled cimport SEND_PARTS, Step, Steps
from ucomm.core.datatype.view cimport (
    FOLLOWS, TAKES_ANYTHING, Descriptor, Part, allocate, copy_descriptor, describe_bytes,
    descriptor_size, has_device_data, make_room, read_part, write_part)
from ucomm.core.transport.engine cimport DONE, NO_MEMORY

cdef enum:
    BUNDLED_UP_TO = 4096  # bytes of one part

cdef struct PartRun:
    Run run
    int next_step
    int unpacked


cdef inline bint follows(const Part* part) noexcept nogil:
    return part.descriptor.nbytes > BUNDLED_UP_TO or has_device_data(part)


cdef inline int64_t record_size(const Descriptor* descriptor, bint bare) noexcept nogil:
    return descriptor_size(descriptor) + (0 if bare else (descriptor.nbytes + 7) & ~7)


cdef bint send_bundle(ExchangeTask* task, Run* run, const Step* step) noexcept nogil:
    cdef Flight* flight = next_flight(run)
    cdef int64_t nbytes = 0
    cdef size_t head
    cdef Part* part
    cdef int index
    for index in range(step.count):
        part = &task.parts[step.operands[index].buffer]
        nbytes += record_size(&part.descriptor, follows(part))
    cdef char* record = allocate(nbytes)
    if record == NULL:
        return False
    memset(record, 0, nbytes)  # the padding travels too
    describe_bytes(&flight.carrier, record, nbytes)
    flight.carrier.owns_data = True
    for index in range(step.count):
        part = &task.parts[step.operands[index].buffer]
        head = copy_descriptor(record, &part.descriptor)
        if follows(part):
            (<Descriptor*>record).flags |= FOLLOWS
        else:
            read_part(record + head, part, 0, part.descriptor.nbytes)
        record += record_size(&part.descriptor, follows(part))
    launch(&task.task, run, step.peer, &flight.carrier, STEP_TAG, True)
    for index in range(step.count):
        part = &task.parts[step.operands[index].buffer]
        if follows(part):
            next_flight(run)
            launch(&task.task, run, step.peer, part, LARGE_PART_TAG, True)
    return True


cdef bint unpack_bundle(ExchangeTask* task, Run* run, const Flight* flight) noexcept nogil:
    cdef const Step* step = <const Step*>flight.unpacks
    cdef const char* record = flight.carrier.data
    cdef const Descriptor* descriptor
    cdef Part* part
    cdef int index
    for index in range(step.count):
        part = &task.parts[step.operands[index].buffer]
        descriptor = <const Descriptor*>record
        if descriptor.flags & FOLLOWS:
            next_flight(run)
            launch(&task.task, run, flight.peer, part, LARGE_PART_TAG, False)
        elif make_room(part, descriptor):
            write_part(part, 0, record + descriptor_size(descriptor), descriptor.nbytes)
        else:
            return False
        record += record_size(descriptor, descriptor.flags & FOLLOWS)
    return True


cdef bint unpack_bundles(ExchangeTask* task, PartRun* state) noexcept nogil:
    """In step order, which is the order that their large parts are sent in."""
    cdef Flight* flight
    while state.unpacked < state.run.flying:
        flight = &state.run.flights[state.unpacked]
        if flight.unpacks != NULL:
            if flight.transfer.operation.outcome != DONE:
                break
            if not unpack_bundle(task, &state.run, flight):
                return False
        state.unpacked += 1
    return True


cdef bint take_step(ExchangeTask* task, Run* run, const Step* step) noexcept nogil:
    cdef Flight* flight = next_flight(run)
    if step.count == 1:
        launch(&task.task, run, step.peer, &task.parts[step.operands[0].buffer], STEP_TAG,
               step.kind == SEND_PARTS)
    elif step.kind == SEND_PARTS:
        return send_bundle(task, run, step)
    else:
        flight.carrier.takes = TAKES_ANYTHING
        flight.carrier.residence = NULL
        flight.unpacks = step
        launch(&task.task, run, step.peer, &flight.carrier, STEP_TAG, False)
    return True


cdef bint advance_part_steps(Task* base) noexcept nogil:
    cdef ExchangeTask* task = <ExchangeTask*>base
    cdef const Steps* code = <const Steps*>base.steps
    if base.run == NULL and add_run(base, sizeof(PartRun), code.most_transfers) == NULL:
        return True
    cdef PartRun* state = <PartRun*>base.run
    cdef const Step* step
    cdef bint moved = False
    cdef int unpacked = state.unpacked
    while unpack_bundles(task, state):
        if not round_is_over(base, &state.run):
            return moved or state.unpacked != unpacked
        state.unpacked = 0
        moved = True
        if state.next_step == code.step_count:
            base.done = copy_own_parts(task)
            free_run(base)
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
