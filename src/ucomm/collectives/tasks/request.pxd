cimport cython
from libc.stdint cimport INT64_MAX, int64_t, uint32_t

from ucomm.collectives.base.queue cimport ExchangeTask, ReduceTask, Task
from ucomm.collectives.base.signature cimport ANY_PAYLOAD, NO_OP
from ucomm.collectives.sched.executor cimport CompiledSchedule
from ucomm.collectives.tasks.team cimport Algorithm, Team
from ucomm.core.datatype.view cimport BufferView, Descriptor
from ucomm.core.worker.request cimport Request


cdef enum:
    INLINE_DISPLACEMENTS = 17
    INLINE_BLOCKS = 4


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Displacements:
    cdef int blocks
    cdef int64_t* values  # where each block starts, and then the total
    cdef bytearray storage  # None if the values fit in `few_values`
    cdef int64_t[INLINE_DISPLACEMENTS] few_values


cdef Displacements new_displacements(int count)
cdef Displacements even_displacements(int64_t total, int count)
cdef uint32_t hash_of(Displacements displacements) noexcept
cdef list counts_of(Displacements displacements)


cdef inline int64_t total_of(Displacements displacements) noexcept:
    return displacements.values[displacements.blocks]


cdef inline int64_t count_at(Displacements displacements, int index) noexcept:
    return displacements.values[index + 1] - displacements.values[index]


# The arguments of a reduction, as either API passes them to `init_reduction`.
cdef struct CollArgs:
    int kind
    int op
    int root  # -1 if the call has none
    bint reproducible  # combine the operands in rank order
    bint returns_output  # as the request's result
    int64_t itemsize
    BufferView input
    BufferView output  # unused on a rank that gets no result


cdef class Collective(Request):
    cdef Team team
    cdef Task* task
    cdef int family
    cdef Algorithm algorithm  # None until it is chosen
    cdef CompiledSchedule schedule
    cdef bint is_step  # of a composite
    cdef bint is_composite
    cdef object described  # what has the `outline` of its container, for a mismatch; or None

    cdef bint has_device_data(self) except -1
    cdef int plan(self) except -1
    cdef void submit(self, Task* before) noexcept
    cdef int raise_failure(self) except -1


@cython.final
cdef class Reduction(Collective):
    cdef ReduceTask state
    cdef object input  # the owners of the two buffers
    cdef object output
    cdef bint returns_output
    cdef object value  # its result otherwise
    cdef bint ordered
    cdef bint may_widen  # its 16-bit floats to float32, and then it need not keep rank order
    cdef Displacements displacements
    cdef Algorithm fallback  # for when some rank's data is on a device


cdef class Exchange(Collective):
    cdef ExchangeTask state
    cdef int64_t block_bytes  # where all ranks know it
    cdef bint fits_directory
    cdef bint fills_host_array  # all blocks end up in NumPy arrays; set before `open_table`
    cdef object source  # the owners of the buffers that the blocks are cut from; or None
    cdef object target
    cdef list kept  # whatever else the blocks need
    cdef object neighbors
    cdef const int* order  # where each incoming block lies among the others, unless in turn
    cdef BufferView[INLINE_BLOCKS] few_blocks  # the table, if it is that short
    cdef int64_t[2 * INLINE_BLOCKS] few_offsets

    cdef int keep(self, owner) except -1
    cdef int lay_out(self, const Descriptor* arriving) except -1
    cdef bint reads_blocks(self) except -1


cdef inline void bind(Collective request, Task* task, Team team, int kind, int root) noexcept:
    request.team = team
    request.worker = team.worker
    request.task = task
    request.operation = &task.operation
    request.family = kind
    task.queue = &team.queue
    task.request = <void*>request
    task.signature.kind = kind
    task.signature.root = root
    task.signature.op = NO_OP
    task.signature.dtype = ANY_PAYLOAD


cdef int grow_table(Exchange request, int capacity) except -1
cdef int record_device(Exchange request) except -1
cdef int set_destination(Exchange request, const BufferView* view) except -1
cdef int keep_own_blocks_on_device(ExchangeTask* task, destination) except -1


cdef inline int open_table(
        Exchange request, Team team, int kind, int family, int sends, int receives,
        int root) except -1:
    """Give a new request its table of blocks, which start out without peers or memory."""
    bind(request, &request.state.task, team, kind, root)
    request.family = family
    request.block_bytes = INT64_MAX
    request.fits_directory = True
    request.state.views, request.state.offsets = request.few_blocks, request.few_offsets
    if sends + receives > INLINE_BLOCKS:
        grow_table(request, sends + receives)
    request.state.sends = sends
    request.state.receives = receives
    request.state.capacity = sends + receives
    return record_device(request) if receives and team.queue.engine.current_device != NULL else 0


cdef inline BufferView* outgoing(Exchange exchange, int index) noexcept:
    return &exchange.state.views[index]


cdef inline BufferView* incoming(Exchange exchange, int index) noexcept:
    return &exchange.state.views[
        exchange.state.sends + (index if exchange.order == NULL else exchange.order[index])]


cdef inline bint has_new_memory(Exchange exchange) noexcept:
    """Whether any incoming block has arrived in new memory, and not in what was given for it."""
    cdef int index
    for index in range(exchange.state.sends, exchange.state.sends + exchange.state.receives):
        if exchange.state.views[index].owns_data:
            return True
    return False


cdef inline int follow_device(Exchange request, const BufferView* view) except -1:
    """If the view is on a device, have new arrays allocated on that one."""
    return 0 if view.mem_info == NULL else set_destination(request, view)


cdef inline void copy_view(BufferView* block, const BufferView* view) noexcept:
    """Give a block its memory. It keeps its peer and position."""
    cdef int peer = block.peer, position = block.position
    block[0] = view[0]
    block.peer, block.position = peer, position


cdef inline int set_outgoing(Exchange request, int index, const BufferView* view) except -1:
    """Give an outgoing block its data. The caller keeps the view's owner alive."""
    copy_view(outgoing(request, index), view)
    return follow_device(request, view)


cdef Reduction new_reduction(Team team, int kind, int root)
cdef Reduction init_barrier(Team team, int kind)
cdef Reduction init_reduction(
    Team team, const CollArgs* args, input, output, Displacements displacements)
cdef void release_blocks(request) noexcept
cdef list tasks_of(Team team)
