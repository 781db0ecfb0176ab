cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.tasks.request cimport Exchange
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.datatype.view cimport BufferView


cdef enum:  # the algorithms
    BY_GATHERING
    BY_SHARES
    BY_TREE

# Makes an operand from an incoming block, which keeps its data.
ctypedef object (*OperandLoader)(BufferView* block, destination)


@cython.final
cdef class OperandGather(Exchange):
    cdef object combine
    cdef OperandLoader load_copy
    cdef int64_t number  # the bytes of this rank's operand, if `send_number` has taken it
    cdef list operands  # the first ones, while it is being finalized


cdef int choose_generic(Team team, int kind, bint may_regroup, int64_t divisible_bytes) noexcept
cdef OperandGather new_operand_gather(combine, OperandLoader load_copy)
cdef bint send_number(OperandGather request, x) noexcept
cdef object reduce_by_tree(Team team, value, op, pass_on)
cdef object scan_by_doubling(Team team, int kind, value, op, pass_on)
