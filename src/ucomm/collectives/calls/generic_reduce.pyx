"""Reductions that no kernel can do: of Python objects, and by a user's function.

Every algorithm here keeps the operands in rank order. The API supplies their packing and the op.

* *Gathering*: each rank that wants a result receives all the operands and reduces them from the
  left. It takes one step, and suits any op, but a rank holds n operands.
* *Shares*, for operands that can be cut: each rank gathers and reduces one share of them, and the
  shares of the result are then gathered. A rank holds the bytes of about one operand.
* *Tree*, for an op that may be regrouped, as MPI's may: log n steps, with two operands at a time.
"""

cimport cython
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t

from ucomm.collectives.base.signature cimport ALLREDUCE, EXSCAN, REDUCE_SCATTER, SCAN, kind_name
from ucomm.collectives.calls.peers cimport operand_count
from ucomm.collectives.tasks.request cimport Exchange, incoming, outgoing
from ucomm.collectives.tasks.team cimport Team, count_refusal
from ucomm.core.buffers.buffer cimport Buffer, cuda_backend
from ucomm.core.buffers.serialize cimport take_payload
from ucomm.core.datatype.view cimport BufferView, describe_bytes, release_view
from ucomm.core.sys.interrupts cimport is_interrupt

from ucomm.errors import ClosedError

cdef enum:  # the limits of gathering
    GATHERING_RANKS = 4
    GATHERED_BYTES = 65536  # of all ranks' operands

cdef enum:  # forms that only an operand has
    AS_FLOAT = 253
    AS_INT = 254


cdef int choose_generic(Team team, int kind, bint may_regroup, int64_t divisible_bytes) noexcept:
    """Pick the algorithm. ``divisible_bytes`` is an operand's size if it can be cut, else -1."""
    cdef int size = team.queue.size
    if divisible_bytes >= 0 and (kind == REDUCE_SCATTER or (
            kind == ALLREDUCE and size > 2 and size * divisible_bytes > GATHERED_BYTES)):
        return BY_SHARES
    return BY_TREE if may_regroup and size > GATHERING_RANKS else BY_GATHERING


# Gathering

cdef OperandGather new_operand_gather(combine, OperandLoader load_copy):
    """Return a task whose result is ``combine(operands)``, for the caller to open and fill.

    If ``combine`` may change its operands, it gets an iterator of copies that ``load_copy`` makes,
    so that it can start again after an interrupt. If that is NULL, it gets a list of the payloads.
    """
    cdef OperandGather request = OperandGather.__new__(OperandGather)
    request.combine, request.load_copy = combine, load_copy
    return request


cdef bint send_number(OperandGather request, x) noexcept:
    """Send a float, or an int of 64 bits, as its bytes. False if ``x`` needs a pickle."""
    cdef int overflow = type(x) is not float
    if type(x) is float:
        (<double*>&request.number)[0] = PyFloat_AS_DOUBLE(x)
    elif type(x) is int:
        request.number = PyLong_AsLongLongAndOverflow(x, &overflow)
    if not overflow:
        describe_bytes(outgoing(request, 0), <char*>&request.number, sizeof(int64_t))
        outgoing(request, 0).descriptor.form = AS_FLOAT if type(x) is float else AS_INT
    return not overflow


cdef inline object take_operand(OperandGather request, BufferView* block):
    if block.descriptor.form == AS_FLOAT:
        return (<double*>block.data)[0]
    if block.descriptor.form == AS_INT:
        return (<int64_t*>block.data)[0]
    return take_payload(block, request.destination)


@cython.final
cdef class OperandGather(Exchange):
    """An exchange that reduces the operands it receives. A rank that needs none gets None."""

    cdef bint reads_blocks(self) except -1:
        return True

    cdef object finalize(self):
        cdef int count = self.state.receives
        cdef int index
        self.raise_failure()
        if self.neighbors is None:
            count = operand_count(self.team, self.task.signature.kind, self.task.signature.root)
        if count == 0:
            result = None
        elif self.load_copy != NULL:
            result = combine_copies(self, count)
        else:
            self.operands = self.operands or []
            for index in range(len(self.operands), count):
                self.operands.append(take_operand(self, incoming(self, index)))
            result, self.operands = call_combine(self, self.operands), None
        release_operands(self)
        return result


cdef object call_combine(OperandGather request, operands):
    """Call it with the device of this rank's own operand current, if that is on one."""
    if type(request.source) is not Buffer or (<Buffer>request.source).device_buffer is None:
        return request.combine(operands)
    return cuda_backend().call_on_device(request.source, request.combine, operands)


def _copies(OperandGather request, int count):
    cdef int index
    for index in range(count):
        yield request.load_copy(incoming(request, index), request.destination)


cdef object combine_copies(OperandGather request, int count):
    cdef int index
    try:
        return call_combine(request, _copies(request, count))
    except BaseException as error:
        if not is_interrupt(error):
            release_operands(request)
        elif any([incoming(request, index).mem_info != NULL for index in range(count)]):
            request.error = ClosedError(
                f"{kind_name(request.task.signature.kind)}: op was interrupted, and may have "
                "changed its operands on the device")
        raise


cdef void release_operands(OperandGather request) noexcept:
    cdef int index
    for index in range(request.state.receives):
        release_view(incoming(request, index))


# Trees. These block, and `pass_on(value, dest, source)` runs one step: it sends the value, and
# returns a list of what has arrived. A rank that is out of range stands for nobody.

cdef object reduce_by_tree(Team team, value, op, pass_on):
    """Reduce up a binomial tree. What this returns on rank 0 is the result."""
    cdef int rank = team.queue.rank, step = 1
    try:
        while step < team.queue.size:
            for other in pass_on(
                    value, rank - step if rank % (2 * step) == step else -1,
                    rank + step if rank % (2 * step) == 0 else -1):
                value = op(value, other)
            step *= 2
    except BaseException as error:
        skip_remaining_steps(team, error)
        raise
    return value


cdef object scan_by_doubling(Team team, int kind, value, op, pass_on):
    """Return this rank's result of a SCAN or EXSCAN, by recursive doubling."""
    cdef int rank = team.queue.rank, step = 1
    try:
        while step < team.queue.size:
            for earlier in pass_on(value, rank + step, rank - step):
                value = op(earlier, value)
            step *= 2
    except BaseException as error:
        if kind == EXSCAN or 2 * step < team.queue.size:
            skip_remaining_steps(team, error)
        raise
    return value if kind == SCAN else (pass_on(value, rank + 1, rank - 1) or [None])[0]


cdef int skip_remaining_steps(Team team, error) except -1:
    """Keep the next call from passing for the rest of this one, and a step for the whole call."""
    count_refusal(team)
    if is_interrupt(error):
        vars(error).pop("request", None)
    return 0
