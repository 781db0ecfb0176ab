"""The two kinds of collective that the engine runs: reductions and exchanges of parts."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cpython.ref cimport Py_INCREF
from libc.stdint cimport INT64_MAX
from libc.string cimport memset

from ucomm.collectives.base.pending cimport free_run
from ucomm.collectives.base.queue cimport Queue, Task, ask_peers, enqueue
from ucomm.collectives.base.signature cimport BCAST, NEIGHBOR_ALLTOALL, SETUP, signature_text
from ucomm.collectives.sched.move_executor cimport advance_part_steps
from ucomm.collectives.sched.reduce_executor cimport advance_span_steps
from ucomm.collectives.shm.move cimport advance_exchange
from ucomm.collectives.shm.reduce cimport advance_direct, advance_sliced
from ucomm.collectives.tasks.debug_state cimport missing_ranks
from ucomm.collectives.tasks.device_sync cimport (
    await_operands, await_parts, keep_own_parts_on_device, vote_on_route)
from ucomm.collectives.tasks.errors cimport revocation_error
from ucomm.collectives.tasks.refusals cimport note_call
from ucomm.collectives.tasks.team cimport BY_SCHEDULE, BY_SHM_SLICES, Algorithm, Team, choose
from ucomm.core.buffers.buffer cimport Buffer, require_intact
from ucomm.core.datatype.view cimport Descriptor, Part, Residence, release_part
from ucomm.core.sys.list cimport Link
from ucomm.core.transport.engine cimport DONE, lock, unlock, unlock_after_change
from ucomm.core.transport.protocol cimport EAGER_LIMIT
from ucomm.core.worker.request cimport LENGTHY_BYTES, Request, note_destination

from ucomm._util.format import name_ranks


cdef list tasks_of(Team team):
    """The team's unfinished collectives, in order."""
    cdef Queue* queue = &team.queue
    cdef Link* link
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


cdef class Collective(Request):
    """A collective call, or one step of one."""

    cdef bint has_device_data(self) except -1:
        return False

    cdef int plan(self) except -1:
        """Choose the algorithm, and get ready to be submitted."""
        return 0

    cdef void submit(self, Task* before) noexcept:
        if before == NULL and self.task.signature.kind != SETUP:
            note_call(self.team)
        if self.lengthy:
            with nogil:
                lock(self.task.queue.engine)
                enqueue(self.task, before)
                unlock_after_change(self.task.queue.engine)
        else:
            lock(self.task.queue.engine)
            enqueue(self.task, before)
            unlock_after_change(self.task.queue.engine)

    cdef int raise_failure(self) except -1:
        if self.operation.outcome == DONE:
            return 0
        retain_if_leaked(self)
        raise revocation_error(
            self.team, &self.task.signature, self.task.signature.sequence,
            None if self.is_step else self)

    cdef int finished(self) except -1:
        retain_if_leaked(self)
        return Request.finished(self)

    cdef int given_up(self) except -1:
        if self.interrupted:
            self.team.given_up = <void*>self
        elif self.team.given_up == <void*>self:
            self.team.given_up = NULL
        return 0

    cdef int stalled(self) except -1:
        lock(self.worker.engine)
        ask_peers(&self.team.queue)
        unlock_after_change(self.worker.engine)
        return 0

    cdef list obstacles(self):
        return [{"queue": str(self.team.queue.context), "team": self.team.slots}]

    cdef str describe(self):
        text = signature_text(&self.task.signature)
        ranks = missing_ranks(self.team) if self.task.place.next != NULL else []
        return f"{text}, waiting for {name_ranks(ranks)}" if ranks else text


cdef inline void retain_if_leaked(Collective request) noexcept:
    """UCX cannot cancel a transfer, so a revoked collective's memory stays for good."""
    if request.task.leaked:
        request.task.leaked = False
        Py_INCREF(request)


cdef inline void record_choice(Collective request) noexcept:
    request.algorithm.calls += request.task.signature.kind != SETUP
    request.task.signature.op |= request.algorithm.number << 4


cdef Reduction new_reduction(Team team, int kind, int root, Buffer input, Buffer output):
    """Either buffer may be None. The caller fills in the op, the dtype and the count."""
    cdef Reduction request = Reduction.__new__(Reduction)
    bind(request, &request.state.task, team, kind, root)
    request.state.itemsize = 1
    if input is not None:
        request.input = input
        request.state.input = input.part
        request.state.has_input = True
    if output is not None:
        request.output = output
        request.state.output = output.part
        request.state.has_output = True
        request.settles_early = output.swapped is not None
    return request


@cython.final
cdef class Reduction(Collective):
    """Works on spans of one array: the reductions, the barrier, and a large broadcast."""

    def __dealloc__(self):
        release_part(&self.state.input)
        free_run(&self.state.task)

    cdef bint has_device_data(self) except -1:
        return self.state.input.residence != NULL or self.state.output.residence != NULL

    cdef int plan(self) except -1:
        cdef int64_t nbytes = self.state.count * self.state.itemsize
        self.lengthy = nbytes > LENGTHY_BYTES
        if self.algorithm is None:
            self.algorithm = choose(self.team, self.family, nbytes, self.ordered)
        if self.algorithm.runner == BY_SCHEDULE:
            plan_steps(self, self.algorithm, max(0, self.task.signature.root))
            self.task.advance = advance_span_steps
        elif self.algorithm.runner == BY_SHM_SLICES:
            self.task.advance = advance_sliced
        else:
            self.task.advance = advance_direct
        if self.team.votes and nbytes > EAGER_LIMIT and self.algorithm.runner != BY_SCHEDULE:
            self.detour = self.team.named(self.family, "pairwise")  # folds in the same order
            plan_steps(self, self.detour, max(0, self.task.signature.root))
            add_prelude(self.task, vote_on_route)
        elif self.has_device_data():
            add_prelude(self.task, await_operands)
        if self.state.input.residence != NULL and nbytes > EAGER_LIMIT and self.family != BCAST:
            plan_kernel(self)
        record_choice(self)
        return 0

    cdef object settle(self):
        if self.state.detoured:
            self.algorithm.calls -= 1
            self.detour.calls += 1
        self.raise_failure()
        require_intact(&self.state.output)
        return None if self.output is None or self.output.array is None else self.output.result()


cdef inline int plan_steps(Collective request, Algorithm algorithm, key) except -1:
    request.schedule = request.team.schedule(algorithm, key)
    request.task.steps = &request.schedule.code
    return 0


cdef inline void add_prelude(Task* task, bint (*prelude)(Task*) noexcept nogil) noexcept:
    task.proceed = task.advance
    task.advance = prelude


cdef int plan_kernel(Reduction request) except -1:
    """Fold on the input's device, unless UCX or the kernel could not reach all the data."""
    cdef Residence* home = request.state.input.residence
    cdef Part* output = &request.state.output
    if not request.worker.engine.moves_device_memory or home.mixed or not (
            output.layout == NULL if output.residence == NULL
            else output.residence.device == home.device and not output.residence.mixed):
        return 0
    request.state.kernel = <void*><size_t>request.input.resident.fold_kernel(
        request.state.op, request.state.dtype, request.schedule.code.most_operands)
    return 0


cdef class Exchange(Collective):
    """Moves parts between ranks. Subclasses turn the incoming ones into a result."""

    def __dealloc__(self):
        cdef int index
        for index in range(self.state.sends, self.state.capacity):
            release_part(&self.state.parts[index])
        PyMem_Free(self.state.parts)
        free_run(&self.state.task)

    cdef int open(self, Team team, int kind, int family, int sends, int receives,
                  int root) except -1:
        """Make room for the parts. Incoming ones start out taking anything."""
        cdef size_t part_bytes = (sends + receives) * sizeof(Part)
        bind(self, &self.state.task, team, kind, root)
        self.family = family
        self.part_bytes = INT64_MAX
        self.fits_directory = True
        self.state.parts = <Part*>PyMem_Malloc(part_bytes + 8 * (sends + 2 * receives))
        if self.state.parts == NULL:
            raise MemoryError()
        memset(self.state.parts, 0, part_bytes)
        self.state.offsets = <int64_t*>(self.state.parts + sends + receives)
        self.state.sends = sends
        self.state.receives = receives
        self.state.capacity = sends + receives
        return note_destination(self)

    cdef int keep(self, owner) except -1:
        if owner is not None:
            if self.kept is None:
                self.kept = []
            self.kept.append(owner)
        return 0

    cdef int lay_out(self, const Descriptor* arriving) except -1:
        """Aim the incoming parts, if their sizes were all that was missing. They come in order."""
        return 0

    cdef bint reads_parts(self) except -1:
        """Whether ``settle`` will touch the data, now that each incoming part has its memory."""
        return any([incoming(self, index).owns_data for index in range(self.state.receives)])

    cdef bint has_device_data(self) except -1:
        cdef int index
        for index in range(self.state.capacity):
            if self.state.parts[index].residence != NULL:
                return True
        return False

    cdef int plan(self) except -1:
        cdef int64_t nbytes = 0
        cdef bint has_device_parts = self.state.gate != NULL
        cdef int index
        for index in range(self.state.capacity):
            nbytes += self.state.parts[index].descriptor.nbytes
            has_device_parts |= self.state.parts[index].residence != NULL
        self.lengthy = nbytes > LENGTHY_BYTES
        if not self.fits_directory:
            self.algorithm = self.team.named(self.family, "direct")
        elif self.algorithm is None:
            self.algorithm = choose(self.team, self.family, self.part_bytes, False)
        if self.algorithm.runner == BY_SCHEDULE:
            plan_schedule(self)
        else:
            self.task.advance = advance_exchange
        if has_device_parts:
            keep_own_parts_on_device(&self.state, self.destination)
            add_prelude(self.task, await_parts)
        record_choice(self)
        return 0


cdef int plan_schedule(Exchange exchange) except -1:
    cdef ExchangeTask* state = &exchange.state
    cdef Part* parts
    cdef int index
    if exchange.family == NEIGHBOR_ALLTOALL:
        peers = tuple([state.parts[index].peer for index in range(state.capacity)])
        key = peers[:state.sends], peers[state.sends:]
    else:
        key = max(0, state.task.signature.root)
    plan_steps(exchange, exchange.algorithm, key)
    cdef int needed = exchange.schedule.code.parts
    if needed > state.capacity:
        parts = <Part*>PyMem_Realloc(state.parts, needed * sizeof(Part))
        if parts == NULL:
            raise MemoryError()
        memset(parts + state.capacity, 0, (needed - state.capacity) * sizeof(Part))
        state.parts = parts
        state.capacity = needed
    state.task.advance = advance_part_steps
    return 0
