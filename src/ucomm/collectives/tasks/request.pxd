cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport ExchangeTask, ReduceTask, Task
from ucomm.collectives.base.signature cimport ANY_PAYLOAD, NO_OP
from ucomm.collectives.sched.compiled cimport CompiledSchedule
from ucomm.collectives.tasks.team cimport Algorithm, Team
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport Descriptor, Part
from ucomm.core.worker.request cimport Request


cdef class Collective(Request):
    cdef Team team
    cdef Task* task
    cdef int family
    cdef Algorithm algorithm  # None until it is chosen
    cdef CompiledSchedule schedule
    cdef bint is_step  # of a program
    cdef bint is_program

    cdef bint has_device_data(self) except -1
    cdef int plan(self) except -1
    cdef void submit(self, Task* before) noexcept
    cdef int raise_failure(self) except -1


@cython.final
cdef class Reduction(Collective):
    cdef ReduceTask state
    cdef Buffer input
    cdef Buffer output
    cdef object cuts
    cdef bint ordered
    cdef Algorithm detour


cdef class Exchange(Collective):
    cdef ExchangeTask state
    cdef int64_t part_bytes  # where all ranks know it
    cdef bint fits_directory
    cdef Buffer source
    cdef Buffer target
    cdef list kept
    cdef object pattern
    cdef const int* order  # where each incoming part lies among the others, unless in turn

    cdef int open(self, Team team, int kind, int family, int sends, int receives,
                  int root) except -1
    cdef int keep(self, owner) except -1
    cdef int lay_out(self, const Descriptor* arriving) except -1
    cdef bint reads_parts(self) except -1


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


cdef inline Part* outgoing(Exchange exchange, int index) noexcept:
    return &exchange.state.parts[index]


cdef inline Part* incoming(Exchange exchange, int index) noexcept:
    return &exchange.state.parts[
        exchange.state.sends + (index if exchange.order == NULL else exchange.order[index])]


cdef Reduction new_reduction(Team team, int kind, int root, Buffer input, Buffer output)
cdef list tasks_of(Team team)
