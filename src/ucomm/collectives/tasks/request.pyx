"""The two kinds of task that the engine runs: reductions, and exchanges that only move data.

An API initialises a task from a call's arguments, and ``start`` then plans it and queues it.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from ucomm.collectives.base.free_list cimport FreeList, new_free_list, take_from
from ucomm.collectives.base.pending cimport free_exec_states
from ucomm.collectives.base.queue cimport (
    CollQueue, ExchangeTask, ReduceTask, Task, enqueue, fail, own_source, probe_peers)
from ucomm.collectives.base.signature cimport (
    BARRIER, BCAST, EXSCAN, NEIGHBOR_ALLTOALL, SCAN, SETUP, set_algorithm, sign_shape,
    signature_text)
from ucomm.collectives.sched.executor cimport advance_move_schedule, advance_reduce_schedule
from ucomm.collectives.shm.move cimport advance_exchange
from ucomm.collectives.shm.protocol cimport ShmTeam, conclude
from ucomm.collectives.tasks.diagnostics cimport is_awaited, missing_ranks, revocation_error
from ucomm.collectives.tasks.team cimport Algorithm, Team, choose, record_call
from ucomm.core.buffers.buffer cimport (
    Buffer, claim_recv_buffer, is_plain, require_intact, result_of)
from ucomm.core.datatype.reduction cimport BFLOAT16, FLOAT16, MEAN
from ucomm.core.datatype.view cimport (
    MAX_DESCRIBED_DIMS, BufferView, Descriptor, MemInfo, allocate, download_view, fits,
    release_view, take_over)
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.list cimport ListNode
from ucomm.core.sys.system cimport load_acquire, mix, store_release
from ucomm.core.transport.engine cimport (
    DEVICE_FAILED, DONE, NO_MEMORY, Engine, is_ready, lock, unlock, unlock_after_change)
from ucomm.core.transport.protocol cimport EAGER_LIMIT
from ucomm.core.worker.request cimport NOGIL_BYTES, Request, record_destination

from ucomm._util.format import name_ranks


# Displacements: where the blocks start, in an array that is cut into one block for each rank.

@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Displacements:
    """The running totals of the blocks' counts, from 0. The blocks have no gaps between them."""


cdef Displacements new_displacements(int count):
    """Return the displacements of ``count`` empty blocks, for the caller to fill in."""
    cdef Displacements displacements = Displacements.__new__(Displacements)
    displacements.blocks = count
    displacements.values = displacements.few_values
    if count >= INLINE_DISPLACEMENTS:
        displacements.storage = bytearray((count + 1) * sizeof(int64_t))
        displacements.values = <int64_t*><char*>displacements.storage
    return displacements


cdef Displacements even_displacements(int64_t total, int count):
    """Cut ``total`` items as ``numpy.array_split`` does: the first blocks take the remainder."""
    cdef Displacements displacements = new_displacements(count)
    cdef int64_t share = total // count
    cdef int64_t remainder = total % count
    cdef int index
    for index in range(count):
        displacements.values[index + 1] = displacements.values[index] + share + (index < remainder)
    return displacements


cdef Displacements scaled(Displacements displacements, int64_t factor):
    """Return the same displacements in a unit that is ``factor`` times smaller."""
    if factor == 1:
        return displacements
    cdef Displacements result = new_displacements(displacements.blocks)
    cdef int index
    for index in range(1, displacements.blocks + 1):
        result.values[index] = displacements.values[index] * factor
    return result


cdef uint32_t hash_of(Displacements displacements) noexcept:
    """Return a hash for a signature, so that ranks whose counts differ find out."""
    cdef uint64_t hashed = 0
    cdef int index
    for index in range(displacements.blocks + 1):
        hashed = mix(hashed, displacements.values[index] + 1)
    return <uint32_t>hashed


cdef list counts_of(Displacements displacements):
    cdef int index
    return [count_at(displacements, index) for index in range(displacements.blocks)]


# Waiting for the work that is queued on device arrays. Each function here stands in for the task's
# ``advance`` until the arrays are ready, and then hands over to the algorithm, in ``proceed``.

cdef inline void add_device_sync(Task* task, bint (*sync)(Task*) noexcept nogil) noexcept:
    task.proceed = task.advance
    task.advance = sync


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
            base.queue.awaited = rank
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


# All tasks

cdef list tasks_of(Team team):
    """The team's unfinished collectives, in order."""
    cdef CollQueue* queue = &team.queue
    cdef ListNode* link
    cdef list requests = []
    lock(queue.engine)
    try:
        link = queue.tasks.next
        while link != &queue.tasks:
            requests.append(<object>(<Task*>link).request)  # cannot start a garbage collection
            link = link.next
    finally:
        unlock(queue.engine)
    return requests


cdef inline void enqueue_locked(Task* task, Task* before) noexcept nogil:
    cdef Engine* engine = task.queue.engine
    lock(engine)
    enqueue(task, before)
    unlock_after_change(engine)


cdef class Collective(Request):
    """A collective call, or one step of one."""

    cdef bint has_device_data(self) except -1:
        return False

    cdef int plan(self) except -1:
        """Choose the algorithm, and get the task ready to be submitted."""
        return 0

    cdef void submit(self, Task* before) noexcept:
        cdef Task* task = self.task
        if before == NULL and task.signature.kind != SETUP:
            record_call(self.team)
        if self.releases_gil:
            with nogil:
                enqueue_locked(task, before)
        else:
            enqueue_locked(task, before)

    cdef int raise_failure(self) except -1:
        if self.operation.outcome == DONE:
            return 0
        retain_if_leaked(self)
        raise revocation_error(
            self.team, &self.task.signature, self.task.signature.sequence,
            None if self.is_step else self, self.described)

    cdef int finished(self) except -1:
        retain_if_leaked(self)
        return Request.finished(self)

    cdef int given_up(self) except -1:
        if self.interrupted:
            self.team.given_up = <void*>self
        elif self.team.given_up == <void*>self:
            self.team.given_up = NULL
        return 0

    cdef int on_blocked(self) except -1:
        lock(self.worker.engine)
        probe_peers(&self.team.queue, is_awaited)
        unlock_after_change(self.worker.engine)
        return 0

    cdef list wait_for_edges(self):
        return [{"queue": str(self.team.queue.context), "team": self.team.peer_indexes}]

    cdef str describe(self):
        text = signature_text(&self.task.signature)
        ranks = missing_ranks(self.team) if self.task.place.next != NULL else []
        return f"{text}, waiting for {name_ranks(ranks)}" if ranks else text


cdef inline void retain_if_leaked(Collective request) noexcept:
    """Keep a revoked collective's memory for as long as UCX, which cannot cancel, may use it."""
    cdef Task* task = request.task
    if task.leaked:
        lock(request.worker.engine)
        if task.leaked and not task.retained:
            task.retained = True
            Py_INCREF(request)
        unlock(request.worker.engine)


cdef inline void record_choice(Collective request) noexcept:
    request.algorithm.calls += request.task.signature.kind != SETUP
    set_algorithm(&request.task.signature, request.algorithm.number)


cdef int plan_steps(Collective request, Algorithm algorithm) except -1:
    cdef Task* task = request.task
    if request.family == NEIGHBOR_ALLTOALL:
        key = packed_peers(<ExchangeTask*>task)
    else:
        key = max(0, task.signature.root)
    request.schedule = request.team.schedule(algorithm, key)
    task.steps = &request.schedule.code
    return 0


# Reductions

cdef void release_scratch(request) noexcept:
    release_view(&(<Reduction>request).state.input)
    if (<Reduction>request).state.task.run != NULL:
        free_exec_states(&(<Reduction>request).state.task)


@cython.final
cdef class Reduction(Collective):
    """A task on ranges of one array: a reduction, the barrier, or a large broadcast."""

    def __dealloc__(self):
        release_scratch(self)

    cdef bint has_device_data(self) except -1:
        return self.state.input.mem_info != NULL or self.state.output.mem_info != NULL

    cdef int plan(self) except -1:
        cdef int64_t nbytes = self.state.count * self.state.itemsize
        self.releases_gil = nbytes > NOGIL_BYTES
        if self.algorithm is None:
            self.algorithm = choose(
                self.team, self.family, nbytes, self.ordered and not self.may_widen)
        if self.algorithm.by_schedule:
            self.state.widens = self.may_widen and not self.algorithm.keeps_order
            plan_steps(self, self.algorithm)
            self.task.advance = advance_reduce_schedule
        else:
            self.task.advance = self.algorithm.reduce_in_memory
        if nbytes > EAGER_LIMIT or self.has_device_data():
            plan_for_devices(self, nbytes)
        record_choice(self)
        return 0

    cdef object finalize(self):
        if self.state.fell_back:
            self.algorithm.calls -= 1
            self.fallback.calls += 1
        self.raise_failure()
        require_intact(&self.state.output)
        return result_of(self.output) if self.returns_output else self.value


cdef FreeList reductions = new_free_list(Reduction, release_scratch)


cdef Reduction new_reduction(Team team, int kind, int root):
    """Return a task without buffers, which counts in bytes."""
    cdef Reduction request = <Reduction>take_from(reductions)
    bind(request, &request.state.task, team, kind, root)
    request.state.itemsize = 1
    return request


cdef Reduction init_barrier(Team team, int kind):
    """Return a barrier's task. ``kind`` is the call that its signature names."""
    cdef Reduction request = new_reduction(team, kind, -1)
    request.family = BARRIER
    return request


cdef Reduction init_reduction(
        Team team, const CollArgs* args, input, output, Displacements displacements):
    """Return the task of a reduction that a kernel can do.

    ``input`` and ``output`` own the buffers; ``output`` is None on a rank that gets no result.
    ``displacements`` is a reduce-scatter's, in any unit that divides the input evenly.
    """
    cdef Reduction request = new_reduction(team, args.kind, args.root)
    cdef ReduceTask* task = &request.state
    cdef const Descriptor* array = &args.input.descriptor
    task.op = task.task.signature.op = args.op
    task.dtype = task.task.signature.dtype = array.dtype
    task.itemsize, task.count = args.itemsize, array.nbytes // args.itemsize
    sign_shape(&task.task.signature, min(<int>array.ndim, <int>MAX_DESCRIBED_DIMS), array.shape)
    task.task.signature.ndim = array.ndim
    task.task.signature.shape ^= array.fingerprint  # of any further axes
    request.ordered = args.reproducible or (
        args.op == MEAN and (args.kind == SCAN or args.kind == EXSCAN))  # each has its own divisor
    if array.dtype == FLOAT16 or array.dtype == BFLOAT16:  # which may be rounded only once
        request.may_widen = team.widens_halves and not request.ordered
        request.ordered = True
    request.input, task.input, task.has_input = input, args.input, True
    if output is not None:
        request.output, task.output, task.has_output = output, args.output, True
        if args.returns_output:
            request.returns_output = True
            request.finalizes_early = not is_plain(output) and (<Buffer>output).original is not None
    if displacements is not None:
        request.displacements = scaled(displacements, task.count // max(1, total_of(displacements)))
        task.displacements = request.displacements.values
        task.task.signature.detail = hash_of(request.displacements if task.count else displacements)
    return request


cdef int plan_for_devices(Reduction request, int64_t nbytes) except -1:
    cdef bint is_large = nbytes > EAGER_LIMIT
    if is_large and request.team.compares_memory_types and not request.algorithm.by_schedule:
        request.fallback = request.team.named(request.family, "pairwise")  # in rank order too
        plan_steps(request, request.fallback)
        add_device_sync(request.task, agree_on_memory_type)
    elif request.has_device_data():
        add_device_sync(request.task, await_operands)
    if is_large and request.state.input.mem_info != NULL and request.family != BCAST and (
            not request.state.widens):
        plan_kernel(request)
    return 0


cdef int plan_kernel(Reduction request) except -1:
    """Reduce on the input's device, unless UCX or the kernel could not reach all the data."""
    cdef MemInfo* home = request.state.input.mem_info
    cdef BufferView* output = &request.state.output
    if not request.worker.engine.moves_device_memory or home.mixed or not (
            output.layout == NULL if output.mem_info == NULL
            else output.mem_info.device == home.device and not output.mem_info.mixed):
        return 0
    request.state.kernel = <void*><size_t>(<object>home.owner).reduce_kernel(
        request.state.op, request.state.dtype, request.schedule.code.most_operands)
    return 0


# Exchanges

cdef void release_blocks(request) noexcept:
    """Free an exchange's table of blocks, and the memory that the engine has allocated for them."""
    cdef ExchangeTask* task = &(<Exchange>request).state
    cdef BufferView* block = task.views + task.sends
    cdef BufferView* end = task.views + task.capacity
    while block < end:
        release_view(block)
        block += 1
    if task.views != (<Exchange>request).few_blocks:
        PyMem_Free(task.views)
    if task.task.run != NULL:
        free_exec_states(&task.task)


cdef int grow_table(Exchange request, int capacity) except -1:
    """Move an exchange's blocks to a longer table, with two offsets for each block."""
    cdef ExchangeTask* task = &request.state
    cdef BufferView* table = <BufferView*>PyMem_Malloc(
        capacity * (sizeof(BufferView) + 2 * sizeof(int64_t)))
    if table == NULL:
        raise MemoryError()
    memcpy(table, task.views, task.capacity * sizeof(BufferView))
    memset(table + task.capacity, 0, (capacity - task.capacity) * sizeof(BufferView))
    if task.views != request.few_blocks:
        PyMem_Free(task.views)
    task.views, task.offsets, task.capacity = table, <int64_t*>(table + capacity), capacity
    return 0


cdef int set_destination(Exchange request, const BufferView* view) except -1:
    request.destination = (<object>view.mem_info.owner).destination()
    return 0


cdef int record_device(Exchange request) except -1:
    """Record the device for the arrays that will arrive, and their streams if need be.

    Those are costly to look up, and matter only for a device array that is a result.
    """
    cdef int ordinal
    if not request.fills_host_array:
        return record_destination(request)
    if request.worker.engine.current_device(&ordinal) == 0:
        request.destination = ordinal, {}
    return 0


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


cdef class Exchange(Collective):
    """A task that moves blocks between ranks. Subclasses turn the incoming ones into a result.

    Each block is a buffer view with a peer. ``open_exchange`` lists the peers, and the API then
    gives each block its memory. An incoming block that gets none is received into new memory.
    """

    def __dealloc__(self):
        release_blocks(self)

    cdef int keep(self, owner) except -1:
        if owner is not None:
            if self.kept is None:
                self.kept = []
            self.kept.append(owner)
        return 0

    cdef int lay_out(self, const Descriptor* arriving) except -1:
        """Give the incoming blocks their memory, now that their sizes are known."""
        return 0

    cdef bint reads_blocks(self) except -1:
        """Whether finalizing will touch the data, now that each incoming block has its memory."""
        return has_new_memory(self)

    cdef object finalize(self):
        self.raise_failure()

    cdef bint has_device_data(self) except -1:
        cdef int index
        for index in range(self.state.capacity):
            if self.state.views[index].mem_info != NULL:
                return True
        return False

    cdef int plan(self) except -1:
        cdef int64_t nbytes = 0
        cdef size_t has_device_views = <size_t>self.state.stream_dependency
        cdef const BufferView* block = self.state.views
        cdef const BufferView* end = block + self.state.capacity
        while block != end:
            nbytes += block.descriptor.nbytes
            has_device_views |= <size_t>block.mem_info
            block += 1
        self.releases_gil = nbytes > NOGIL_BYTES
        if not self.fits_directory:
            self.algorithm = self.team.named(self.family, "direct")
        elif self.algorithm is None:
            self.algorithm = choose(self.team, self.family, self.block_bytes, False)
        if self.algorithm.by_schedule:
            plan_steps(self, self.algorithm)
            if self.schedule.code.views > self.state.capacity:
                grow_table(self, self.schedule.code.views)
            self.task.advance = advance_move_schedule
        else:
            self.task.advance = advance_exchange
        if has_device_views:
            keep_own_blocks_on_device(&self.state, self.destination)
            add_device_sync(self.task, await_blocks)
        record_choice(self)
        return 0


cdef bytes packed_peers(const ExchangeTask* task):
    """The key of a neighbourhood's schedule: the outdegree and each block's peer, as C ints."""
    cdef bytes key = PyBytes_FromStringAndSize(NULL, (1 + task.capacity) * sizeof(int))
    cdef int* values = <int*><char*>key
    cdef int index
    values[0] = task.sends
    for index in range(task.capacity):
        values[1 + index] = task.views[index].peer
    return key
