cimport cython
from libc.stdint cimport int64_t, uint64_t

from ucomm.collectives.base.queue cimport NOBODY, ExchangeTask, ReduceTask
from ucomm.collectives.cuda.route_agreement cimport RouteSummary
from ucomm.collectives.tasks.request cimport Collective
from ucomm.core.cuda.driver cimport Device
from ucomm.core.datatype.view cimport BufferView, ScratchBlock

cdef enum:
    MAX_STAGING_BYTES = 67108864  # the largest staging buffer; larger calls go in rounds


@cython.final
@cython.no_gc_clear
cdef class StagingBuffer:
    cdef Device device
    cdef ScratchBlock* block
    cdef void* event  # recorded at the end of the last use
    cdef void* last_stream  # on which that was
    cdef uint64_t capture  # the id of the graph capture that it belongs to, or 0
    cdef object __weakref__

    cdef int begin_use(self, void* stream) except -1
    cdef int end_use(self, void* stream) except -1


cdef StagingBuffer staging_buffer_for(
    StagingBuffer last, Device device, int64_t nbytes, void* stream, bint in_graph)


cdef enum:  # the indices of a reduction's operands
    INPUT
    OUTPUT

# A half-open range of byte offsets into an array's packed form.
cdef struct ByteRange:
    int64_t start
    int64_t stop

# One input or output array of a collective.
cdef struct Operand:
    BufferView* view
    bint is_output
    bint is_staged
    ByteRange extent  # the range that the current round works on
    char* staged  # the address of that range in the staging buffer


@cython.final
cdef class Operands:
    cdef Collective request
    cdef ReduceTask* reduction  # exactly one of this and `exchange` is set
    cdef ExchangeTask* exchange
    cdef Device device
    cdef void* stream
    cdef bint in_graph
    cdef Operand* items  # the blocks to send and receive, or a reduction's input and output
    cdef int count
    cdef int64_t staged_bytes  # the total size of the staged operands
    cdef int64_t chunk_bytes  # how much of a reduction's input each round covers
    cdef StagingBuffer staging

    cdef bint are_on_device(self) noexcept
    cdef int await_events(self) except -1
    cdef void forget_events(self) noexcept
    cdef void add_to_summary(self, RouteSummary* summary) noexcept
    cdef void stage(self, int index) noexcept
    cdef void stage_nothing(self) noexcept
    cdef int64_t rounds(self) noexcept
    cdef int64_t staging_bytes(self) noexcept
    cdef void select_round(self, int64_t round, int64_t rounds) noexcept
    cdef int copy_staged(self, bint outputs) except -1
    cdef ByteRange result_range(self, int rank) noexcept
    cdef int contributors(self, int rank) noexcept
    cdef str kernel_name(self)


cdef Operands operands_of(Collective request, Device device, void* stream, bint in_graph)
cdef ByteRange share_of(int64_t nbytes, int64_t round, int64_t rounds) noexcept


cdef inline int64_t length(ByteRange extent) noexcept:
    return extent.stop - extent.start


cdef inline ByteRange intersect(ByteRange first, ByteRange second) noexcept:
    """Return the intersection of two ranges."""
    cdef int64_t start = max(first.start, second.start)
    return ByteRange(start, max(start, min(first.stop, second.stop)))


cdef inline bint has_data(Operands operands, int index) noexcept:
    cdef const BufferView* view = operands.items[index].view
    return view.descriptor.nbytes > 0 and (operands.exchange == NULL or view.peer != NOBODY)


cdef inline char* address_of(const Operand* operand) noexcept:
    """Return the address of this round's range, for an operand that is contiguous or staged."""
    return operand.staged if operand.is_staged else operand.view.data + operand.extent.start
