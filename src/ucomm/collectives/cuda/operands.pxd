cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport NOBODY, ExchangeTask, ReduceTask
from ucomm.collectives.cuda.route_agreement cimport Tally
from ucomm.collectives.tasks.request cimport Collective
from ucomm.core.cuda.arena cimport Arena
from ucomm.core.cuda.driver cimport Device
from ucomm.core.datatype.view cimport Part


cdef enum:  # a reduction's operands
    INPUT
    OUTPUT

cdef struct Stretch:  # of a part's packed bytes
    int64_t start
    int64_t stop

cdef struct Operand:
    Part* part
    bint is_output
    bint is_staged
    Stretch stretch  # what the current round works on
    char* staged  # where that lies in the arena


@cython.final
cdef class Operands:
    cdef Collective request
    cdef ReduceTask* reduction  # one of these two is NULL
    cdef ExchangeTask* exchange
    cdef Device device
    cdef void* stream
    cdef bint in_graph
    cdef Operand* items  # an exchange's parts, or a reduction's input and output
    cdef int count
    cdef int64_t staged_bytes
    cdef int64_t window_bytes  # of a reduction's input, in each round
    cdef Arena arena

    cdef bint are_on_device(self) noexcept
    cdef int await_events(self) except -1
    cdef void forget_events(self) noexcept
    cdef void count_in(self, Tally* tally) noexcept
    cdef void stage(self, int index) noexcept
    cdef void stage_nothing(self) noexcept
    cdef int64_t rounds(self) noexcept
    cdef int64_t arena_bytes(self) noexcept
    cdef void cut(self, int64_t round, int64_t rounds) noexcept
    cdef int copy_staged(self, bint outputs) except -1
    cdef Stretch wanted_by(self, int rank) noexcept
    cdef int contributors(self, int rank) noexcept
    cdef str kernel_name(self)


cdef Operands operands_of(Collective request, Device device, void* stream, bint in_graph)
cdef Stretch share_of(int64_t nbytes, int64_t round, int64_t rounds) noexcept


cdef inline int64_t length(Stretch stretch) noexcept:
    return stretch.stop - stretch.start


cdef inline Stretch common(Stretch first, Stretch second) noexcept:
    cdef int64_t start = max(first.start, second.start)
    return Stretch(start, max(start, min(first.stop, second.stop)))


cdef inline bint has_data(Operands operands, int index) noexcept:
    cdef const Part* part = operands.items[index].part
    return part.descriptor.nbytes > 0 and (operands.exchange == NULL or part.peer != NOBODY)


cdef inline char* address_of(const Operand* operand) noexcept:
    """Of the current round's stretch, for an operand that is one run or is staged."""
    return operand.staged if operand.is_staged else operand.part.data + operand.stretch.start
