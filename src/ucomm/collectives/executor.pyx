"""Runs schedules, a round at a time, resumably. Everything but set-up runs under the lock."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memmove

from ucomm.collectives.queue cimport (
    ExchangeTask, Queue, ReduceTask, Task, copy_own_parts, disagree, fail)
from ucomm.collectives.signature cimport EXSCAN, SCAN, Signature
from ucomm.core.engine cimport (
    CANCELLED, DISAGREED, DONE, NO_MEMORY, PENDING, Transfer, is_pending)
from ucomm.core.messages cimport (
    find_message, prepare_transfer, start_receive, start_send, withdraw_receive)
from ucomm.core.part cimport (
    TAKES_ANYTHING, Descriptor, Part, copy_descriptor, describe_bytes, descriptor_size, make_room,
    read_part, release_part, write_part)
from ucomm.core.reduction cimport fold

from ucomm.collectives import schedule as schedules

cdef enum:
    SEND
    RECEIVE
    COPY
    REDUCE
    SEND_PARTS
    RECEIVE_PARTS

cdef enum:
    INPUT = 0
    OUTPUT = 1
    STEP_TAG = 0
    LARGE_PART_TAG = 1
    BUNDLED_UP_TO = 4096  # bytes of one part

cdef struct Flight:
    Transfer transfer
    Part carrier  # of a span or a bundle
    int peer
    const Step* unpacks  # the step whose bundle this receives

cdef struct Run:
    const Steps* code
    int next_step
    Flight* flights
    int flying
    int landed
    int unpacked
    bint begun
    # Reductions
    int64_t window
    int64_t windows
    int64_t window_items  # of the whole data, or with cuts of each slice
    int64_t* bounds  # of the window's slices, in bytes
    char** origins  # where slice 0 would lie in each buffer
    const void** sources
    char* scratch
    int64_t scratch_bytes
    bint stages_input
    bint stages_output


@cython.final
cdef class CompiledSchedule:
    """A schedule as C arrays. ``window_bytes`` of the data go through it at a time."""

    def __init__(self, schedule, int64_t window_bytes):
        kinds = (schedules.Send, schedules.Receive, schedules.Copy, schedules.Reduce,
                 schedules.SendParts, schedules.ReceiveParts)
        cdef Steps* code = &self.code
        cdef list spans = [(0, start, stop) for start, stop in schedule.temporaries]
        cdef list firsts = []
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
                firsts.append(len(spans))
                if compiled.kind == COPY or compiled.kind == REDUCE:
                    compiled.target = to_span(step.target)
                    spans += [step.source] if compiled.kind == COPY else step.sources
                    compiled.final = compiled.kind == REDUCE and step.final
                else:
                    compiled.peer = step.peer
                    self.peers.add(step.peer)
                    if compiled.kind == SEND or compiled.kind == RECEIVE:
                        compiled.target = to_span(step.span)
                    else:
                        spans += [(part, 0, 0) for part in step.parts]
                    transfers += 1 + len(spans) - firsts[len(firsts) - 1]
                compiled.count = len(spans) - firsts[len(firsts) - 1]
                code.most_operands = max(code.most_operands, compiled.count)
            compiled.ends_round = True
            code.most_transfers = max(code.most_transfers, transfers)

        self.spans = <Span*>calloc(1 + len(spans), sizeof(Span))
        if self.spans == NULL:
            raise MemoryError()
        for index, span in enumerate(spans):
            self.spans[index] = to_span(span)
        for index, first in enumerate(firsts):
            code.steps[index].operands = self.spans + <Py_ssize_t>first
        code.temporaries = self.spans
        code.temporary_count = len(schedule.temporaries)
        code.slices = schedule.slices
        code.parts = schedule.parts
        code.window_bytes = window_bytes

    def __dealloc__(self):
        free(self.code.steps)
        free(self.spans)


cdef Span to_span(span):
    return Span(span[0], span[1], span[2])


# Transfers

cdef inline Flight* next_flight(Run* run) noexcept nogil:
    cdef Flight* flight = &run.flights[run.flying]
    flight.carrier.owns_data = False
    flight.unpacks = NULL
    return flight


cdef void launch(Task* task, int peer, Part* part, int64_t tag, bint sending) noexcept nogil:
    """Start the next flight's transfer."""
    cdef Run* run = <Run*>task.run
    cdef Queue* queue = task.queue
    cdef Flight* flight = &run.flights[run.flying]
    run.flying += 1
    flight.peer = peer
    prepare_transfer(&flight.transfer, queue.context | 1, tag, queue.peers[peer], part)
    flight.transfer.rank = queue.rank
    flight.transfer.label = <const char*>&task.signature
    flight.transfer.label_length = sizeof(Signature)
    (start_send if sending else start_receive)(queue.engine, &flight.transfer)


cdef void report(Task* task, Flight* flight) noexcept nogil:
    cdef Signature theirs
    if flight.transfer.operation.outcome == DISAGREED:
        memcpy(&theirs, find_message(task.queue.engine, &flight.transfer).label, sizeof(theirs))
        disagree(task.queue, flight.peer, &theirs)
    else:
        fail(task.queue, flight.transfer.operation.outcome, flight.peer)


cdef bint round_is_over(Task* task) noexcept nogil:
    cdef Run* run = <Run*>task.run
    cdef bint over = True
    cdef int64_t outcome
    cdef int index
    for index in range(run.landed, run.flying):
        outcome = run.flights[index].transfer.operation.outcome
        if outcome == PENDING:
            over = False
        elif outcome != DONE:
            report(task, &run.flights[index])
            return False
        elif over:
            run.landed += 1
    if over:
        for index in range(run.flying):
            release_part(&run.flights[index].carrier)
        run.flying = run.landed = run.unpacked = 0
    return over


cdef void halt(Task* task) noexcept nogil:
    cdef Run* run = <Run*>task.run
    cdef int index
    for index in range(run.landed, run.flying):
        withdraw_receive(task.queue.engine, &run.flights[index].transfer, CANCELLED)
        task.leaked |= is_pending(&run.flights[index].transfer.operation)


cdef bint run_awaits(const Task* task, int rank) noexcept nogil:
    cdef Run* run = <Run*>task.run
    cdef int index
    for index in range(run.landed, run.flying):
        if run.flights[index].peer == rank and is_pending(&run.flights[index].transfer.operation):
            return True
    return False


cdef Run* new_run(Task* task, const Steps* code, size_t trailing) except NULL:
    cdef Run* run = <Run*>calloc(1, sizeof(Run) + code.most_transfers * sizeof(Flight) + trailing)
    if run == NULL:
        raise MemoryError()
    run.code = code
    run.flights = <Flight*>(run + 1)
    task.run = run
    task.halt = halt
    return run


cdef void free_run(Task* task) noexcept:
    cdef Run* run = <Run*>task.run
    cdef int index
    for index in range(run.flying):
        release_part(&run.flights[index].carrier)
    free(run.scratch)
    free(run)
    task.run = NULL


# Reductions

cdef int start_reduction(Task* base, CompiledSchedule schedule) except -1:
    cdef ReduceTask* task = <ReduceTask*>base
    cdef const Steps* code = &schedule.code
    cdef Run* run = new_run(
        base, code, 8 * (code.slices + 1 + 2 + code.temporary_count + code.most_operands))
    run.bounds = <int64_t*>(run.flights + code.most_transfers)
    run.origins = <char**>(run.bounds + code.slices + 1)
    run.sources = <const void**>(run.origins + 2 + code.temporary_count)
    cdef int64_t longest = task.count
    cdef int index
    run.window_items = code.window_bytes // task.itemsize
    if task.cuts != NULL:
        run.window_items = max(1, run.window_items // code.slices)
        longest = 0
        for index in range(code.slices):
            longest = max(longest, task.cuts[index + 1] - task.cuts[index])
    run.windows = max(1, (longest + run.window_items - 1) // run.window_items)
    run.stages_input = task.has_input and (
        task.input.layout != NULL or (task.cuts != NULL and run.windows > 1))
    run.stages_output = task.has_output and task.output.layout != NULL
    base.advance = advance_reduction
    return 0


cdef inline int64_t slice_start(const ReduceTask* task, const Run* run, int index) noexcept nogil:
    """The offset in the input of a slice's share of the current window."""
    cdef int64_t skipped = run.window * run.window_items
    if task.cuts == NULL:
        return skipped * task.itemsize + run.bounds[index]
    return min(task.cuts[index] + skipped, task.cuts[index + 1]) * task.itemsize


cdef inline int64_t output_offset(const ReduceTask* task, const Run* run) noexcept nogil:
    return run.window * run.window_items * task.itemsize


cdef inline Span output_span(const ReduceTask* task, const Run* run) noexcept nogil:
    cdef int rank = task.task.queue.rank
    return Span(OUTPUT, 0, run.code.slices) if task.cuts == NULL else Span(OUTPUT, rank, rank + 1)


cdef inline char* address(const Run* run, Span span) noexcept nogil:
    return run.origins[span.buffer] + run.bounds[span.start]


cdef inline int64_t extent(const Run* run, Span span) noexcept nogil:
    return run.bounds[span.stop] - run.bounds[span.start]


cdef void cut_window(const ReduceTask* task, Run* run) noexcept nogil:
    cdef int slices = run.code.slices
    cdef int64_t skipped = run.window * run.window_items
    cdef int64_t items = min(run.window_items, task.count - skipped)
    cdef int index
    for index in range(slices):
        if task.cuts == NULL:
            run.bounds[index + 1] = items * (index + 1) // slices * task.itemsize
        else:
            items = min(run.window_items, task.cuts[index + 1] - task.cuts[index] - skipped)
            run.bounds[index + 1] = run.bounds[index] + max(0, items) * task.itemsize


cdef int64_t place_buffers(const ReduceTask* task, Run* run) noexcept nogil:
    """Lay out the staged and temporary buffers in the scratch memory, and return its size."""
    cdef int64_t used = 0
    cdef Span span
    cdef int buffer
    run.origins[INPUT] = task.input.data + slice_start(task, run, 0)
    run.origins[OUTPUT] = (
        task.output.data + output_offset(task, run) - run.bounds[output_span(task, run).start])
    for buffer in range(2 + run.code.temporary_count):
        if buffer > OUTPUT:
            span = run.code.temporaries[buffer - 2]
        elif buffer == INPUT and run.stages_input:
            span = Span(INPUT, 0, run.code.slices)
        elif buffer == OUTPUT and run.stages_output:
            span = output_span(task, run)
        else:
            continue
        run.origins[buffer] = run.scratch + used - run.bounds[span.start]
        used += (extent(run, span) + 63) & ~63
    return used


cdef bint open_window(ReduceTask* task, Run* run) noexcept nogil:
    cdef Span span
    cdef int index
    cut_window(task, run)
    cdef int64_t needed = place_buffers(task, run)
    if run.scratch == NULL or needed > run.scratch_bytes:
        free(run.scratch)
        run.scratch = <char*>malloc(needed + 1)
        run.scratch_bytes = needed
        if run.scratch == NULL:
            fail(task.task.queue, NO_MEMORY, task.task.queue.rank)
            return False
        place_buffers(task, run)
    for index in range(run.code.slices if run.stages_input else 0):
        span = Span(INPUT, index, index + 1)
        if extent(run, span):
            read_part(address(run, span), &task.input, slice_start(task, run, index),
                      extent(run, span))
    return True


cdef void close_window(ReduceTask* task, Run* run) noexcept nogil:
    cdef Span span = output_span(task, run)
    if run.stages_output and extent(run, span):
        write_part(&task.output, output_offset(task, run), address(run, span), extent(run, span))
    run.window += 1
    run.next_step = 0
    run.begun = False


cdef inline int64_t divisor(const Task* task, const Step* step) noexcept nogil:
    """A scan takes its mean by an ordered algorithm, where one step folds a whole prefix."""
    if not step.final:
        return 1
    return step.count if task.signature.kind in (SCAN, EXSCAN) else task.queue.size


cdef void take_span_step(ReduceTask* task, Run* run, const Step* step) noexcept nogil:
    cdef char* target = address(run, step.target)
    cdef int64_t nbytes = extent(run, step.target)
    cdef Flight* flight
    cdef int index
    if step.kind == SEND or step.kind == RECEIVE:
        flight = next_flight(run)
        describe_bytes(&flight.carrier, target, nbytes)
        launch(&task.task, step.peer, &flight.carrier, STEP_TAG, step.kind == SEND)
    elif nbytes and step.kind == COPY:
        if target != address(run, step.operands[0]):
            memmove(target, address(run, step.operands[0]), nbytes)
    elif nbytes:
        for index in range(step.count):
            run.sources[index] = address(run, step.operands[index])
        fold(task.op, task.dtype, target, NULL, run.sources, step.count, nbytes // task.itemsize,
             divisor(&task.task, step))


cdef bint advance_reduction(Task* base) noexcept nogil:
    cdef ReduceTask* task = <ReduceTask*>base
    cdef Run* run = <Run*>base.run
    cdef const Step* step
    cdef bint moved = False
    while round_is_over(base):
        moved = True
        if not run.begun:
            run.begun = open_window(task, run)
            if not run.begun:
                break
        if run.next_step == run.code.step_count:
            close_window(task, run)
            base.done = run.window == run.windows
            break
        while True:
            step = &run.code.steps[run.next_step]
            run.next_step += 1
            take_span_step(task, run, step)
            if step.ends_round:
                break
    return moved


# Exchanges. A step with several parts sends one bundle: each part's descriptor, followed by its
# data if that is small. The large parts follow as messages of their own, without a copy.

cdef int start_exchange(Task* base, CompiledSchedule schedule) except -1:
    new_run(base, &schedule.code, 0)
    base.advance = advance_exchange
    return 0


cdef inline int64_t bundled_bytes(const Descriptor* descriptor) noexcept nogil:
    return descriptor.nbytes if descriptor.nbytes <= BUNDLED_UP_TO else 0


cdef inline int64_t record_size(const Descriptor* descriptor) noexcept nogil:
    return descriptor_size(descriptor) + ((bundled_bytes(descriptor) + 7) & ~7)


cdef bint send_bundle(ExchangeTask* task, Run* run, const Step* step) noexcept nogil:
    cdef Flight* flight = next_flight(run)
    cdef int64_t nbytes = 0
    cdef Part* part
    cdef int index
    for index in range(step.count):
        nbytes += record_size(&task.parts[step.operands[index].buffer].descriptor)
    cdef char* record = <char*>calloc(1, nbytes + 1)
    if record == NULL:
        return False
    describe_bytes(&flight.carrier, record, nbytes)
    flight.carrier.owns_data = True
    for index in range(step.count):
        part = &task.parts[step.operands[index].buffer]
        read_part(record + copy_descriptor(record, &part.descriptor), part, 0,
                  bundled_bytes(&part.descriptor))
        record += record_size(&part.descriptor)
    launch(&task.task, step.peer, &flight.carrier, STEP_TAG, True)
    for index in range(step.count):
        part = &task.parts[step.operands[index].buffer]
        if part.descriptor.nbytes > BUNDLED_UP_TO:
            next_flight(run)
            launch(&task.task, step.peer, part, LARGE_PART_TAG, True)
    return True


cdef bint unpack_bundle(ExchangeTask* task, Run* run, const Flight* flight) noexcept nogil:
    cdef const char* record = flight.carrier.data
    cdef const Descriptor* descriptor
    cdef Part* part
    cdef int index
    for index in range(flight.unpacks.count):
        part = &task.parts[flight.unpacks.operands[index].buffer]
        descriptor = <const Descriptor*>record
        if descriptor.nbytes > BUNDLED_UP_TO:
            next_flight(run)
            launch(&task.task, flight.peer, part, LARGE_PART_TAG, False)
        elif make_room(part, descriptor):
            write_part(part, 0, record + descriptor_size(descriptor), descriptor.nbytes)
        else:
            return False
        record += record_size(descriptor)
    return True


cdef bint unpack_bundles(ExchangeTask* task, Run* run) noexcept nogil:
    """In step order, which is the order that their large parts are sent in."""
    cdef Flight* flight
    while run.unpacked < run.flying:
        flight = &run.flights[run.unpacked]
        if flight.unpacks != NULL:
            if flight.transfer.operation.outcome != DONE:
                break
            if not unpack_bundle(task, run, flight):
                return False
        run.unpacked += 1
    return True


cdef bint take_part_step(ExchangeTask* task, Run* run, const Step* step) noexcept nogil:
    cdef Flight* flight = next_flight(run)
    if step.count == 1:
        launch(&task.task, step.peer, &task.parts[step.operands[0].buffer], STEP_TAG,
               step.kind == SEND_PARTS)
    elif step.kind == SEND_PARTS:
        return send_bundle(task, run, step)
    else:
        flight.carrier.takes = TAKES_ANYTHING
        flight.unpacks = step
        launch(&task.task, step.peer, &flight.carrier, STEP_TAG, False)
    return True


cdef bint advance_exchange(Task* base) noexcept nogil:
    cdef ExchangeTask* task = <ExchangeTask*>base
    cdef Run* run = <Run*>base.run
    cdef const Step* step
    cdef bint moved = False
    cdef int unpacked = run.unpacked
    while unpack_bundles(task, run):
        if not round_is_over(base):
            return moved or run.unpacked != unpacked
        moved = True
        if run.next_step == run.code.step_count:
            base.done = copy_own_parts(task)
            return True
        while True:
            step = &run.code.steps[run.next_step]
            run.next_step += 1
            if not take_part_step(task, run, step):
                fail(base.queue, NO_MEMORY, base.queue.rank)
                return True
            if step.ends_round:
                break
    fail(base.queue, NO_MEMORY, base.queue.rank)
    return True
