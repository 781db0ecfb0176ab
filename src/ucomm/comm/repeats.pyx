"""Runs a blocking collective again without parsing, checking or planning it again.

Programs call collectives in loops, and for small arrays the set-up costs more than the exchange.
So a call on plain NumPy arrays leaves its request behind, with a snapshot of its state from just
before it ran. A later call that differs only in the arrays' addresses restores the snapshot.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcpy

from ucomm.collectives.collective cimport Collective, Exchange, Reduction
from ucomm.collectives.program cimport is_ready, start
from ucomm.collectives.queue cimport ExchangeTask, ReduceTask
from ucomm.collectives.signature cimport BARRIER
from ucomm.comm.results cimport Single
from ucomm.core.buffer cimport Buffer, describe_plain
from ucomm.core.engine cimport DONE, PENDING, is_pending
from ucomm.core.part cimport Descriptor, Part, same_descriptor
from ucomm.core.progress cimport spin_briefly
from ucomm.core.request cimport before_returning

cnp.import_array()

cdef enum:  # what `out` is
    ABSENT
    SAME
    SEPARATE

cdef struct Arguments:
    Part x
    Part out
    int relation


cdef inline bint read_arguments(Arguments* arguments, int kind, x, out) noexcept:
    """False unless they are plain arrays that are the same or apart."""
    if kind == BARRIER:
        arguments.x.descriptor = Descriptor(0, 0, 0, 0, 0, 0, [0, 0, 0, 0, 0])
        arguments.x.data = arguments.out.data = NULL
        arguments.relation = SAME
        return True
    if not describe_plain(&arguments.x, x, out is x):
        return False
    arguments.relation = ABSENT if out is None else SAME if out is x else SEPARATE
    arguments.out.data = arguments.x.data
    return arguments.relation != SEPARATE or (describe_plain(&arguments.out, out, True) and (
        arguments.x.data + arguments.x.descriptor.nbytes <= arguments.out.data
        or arguments.out.data + arguments.out.descriptor.nbytes <= arguments.x.data))


cdef inline Py_ssize_t place_of(int kind, const Arguments* arguments) noexcept:
    return <size_t>(
        (kind + 16 * arguments.x.descriptor.nbytes) * <size_t>0x9e3779b97f4a7c15 >> 40
    ) % REMEMBERED_CALLS


@cython.final
cdef class Call:
    cdef Collective request  # it holds none of the caller's arrays between calls
    cdef Buffer input
    cdef Buffer output
    cdef int kind
    cdef object op
    cdef object option  # the root, `reproducible`, or a list of such and counts
    cdef list counts  # if the result comes with them
    cdef Arguments arguments
    cdef ExchangeTask* exchange  # NULL for a reduction
    cdef char* snapshot

    def __dealloc__(self):
        PyMem_Free(self.snapshot)


cdef inline bint is_same(remembered, given) except -1:
    """Lists of counts are compared by what they hold now, and anything else by identity."""
    if type(given) is not list:
        return remembered is given
    if type(remembered) is not list or len(<list>remembered) != len(<list>given):
        return False
    cdef Py_ssize_t index
    for index in range(len(<list>given)):
        old, new = (<list>remembered)[index], (<list>given)[index]
        if old is not new and not (old == new if type(old) is int is type(new) else (
                type(new) is list and is_same(old, new))):
            return False
    return True


cdef object frozen(value):
    """A copy for ``is_same``. What could change in place becomes something that nothing equals."""
    if type(value) is not list:
        return value
    return [
        frozen(item) if item is None or type(item) in (int, bool, list) else object()
        for item in value]


cdef inline bint matches(Call call, int kind, const Arguments* arguments, op, option) except -1:
    return (
        call.kind == kind and is_same(call.op, op) and is_same(call.option, option)
        and call.arguments.relation == arguments.relation
        and same_descriptor(&call.arguments.x.descriptor, &arguments.x.descriptor)
        and (arguments.relation != SEPARATE
             or same_descriptor(&call.arguments.out.descriptor, &arguments.out.descriptor)))


cdef inline void restore(Call call, char* x, char* out) noexcept:
    cdef ReduceTask* reduction = <ReduceTask*>call.request.task
    cdef ExchangeTask* exchange = call.exchange
    cdef const Part* parts = <Part*>(call.snapshot + sizeof(ExchangeTask))
    cdef int index
    if exchange == NULL:
        reduction[0] = (<ReduceTask*>call.snapshot)[0]
        reduction.input.data = x
        reduction.output.data = out
        return
    exchange[0] = (<ExchangeTask*>call.snapshot)[0]
    for index in range(exchange.capacity):
        exchange.parts[index] = parts[index]
        exchange.parts[index].data = <char*>(<size_t>parts[index].data + (
            <size_t>x - <size_t>call.arguments.x.data if index < exchange.sends
            else <size_t>out - <size_t>call.arguments.out.data))


cdef inline bint has_landed(Call call) noexcept:
    cdef int index
    if is_pending(call.request.operation) or call.request.operation.outcome != DONE:
        return False
    if call.exchange != NULL:
        for index in range(call.exchange.sends, call.exchange.capacity):
            if call.exchange.parts[index].owns_data:
                return False
    return True


cdef void bind(Call call, x, out) noexcept:
    """Give the request the arrays, which it needs to wait long or to fail; None takes them away."""
    point_at(call.input, x)
    point_at(call.output, out)
    if type(call.request) is Single:
        (<Single>call.request).out = out


cdef inline void point_at(Buffer buffer, array) noexcept:
    if buffer is not None:
        buffer.array = <cnp.ndarray>array
        buffer.source = array
        buffer.part.data = NULL if array is None else (<cnp.ndarray>array).data


cdef Call remember(Collective request, const Arguments* arguments, x, out):
    """None if the request, which is planned, uses memory beside the two arrays."""
    cdef Call call = Call.__new__(Call)
    cdef size_t state_bytes = sizeof(ReduceTask)
    cdef size_t part_bytes = 0
    if request.task.steps != NULL:
        return None
    if type(request) is Reduction:
        call.input, call.output = (<Reduction>request).input, (<Reduction>request).output
    elif (out is None and (<Exchange>request).state.receives) or (
            (<Exchange>request).kept is not None):
        return None
    else:
        call.input, call.output = (<Exchange>request).source, (<Exchange>request).target
        call.exchange = &(<Exchange>request).state
        state_bytes = sizeof(ExchangeTask)
        part_bytes = call.exchange.capacity * sizeof(Part)
    if (call.input is not None and call.input.array is not x) or (
            out is not None and call.output is not None and call.output.array is not out):
        return None
    call.snapshot = <char*>PyMem_Malloc(state_bytes + part_bytes)
    if call.snapshot == NULL:
        return None
    memcpy(call.snapshot, request.task, state_bytes)
    if part_bytes:
        memcpy(call.snapshot + state_bytes, call.exchange.parts, part_bytes)
    call.request = request
    call.kind = request.task.signature.kind
    call.arguments = arguments[0]
    return call


@cython.final
cdef class Repeats:
    """One communicator's recent calls."""

    def __init__(self):
        self.calls = [None] * REMEMBERED_CALLS

    cdef object run_again(self, int kind, x, out, op, option, double deadline):
        """Returns this object if the call is not a repeat."""
        cdef Arguments arguments
        if not read_arguments(&arguments, kind, x, out):
            return self
        cdef Py_ssize_t place = place_of(kind, &arguments)
        cdef Call call = <Call>self.calls[place]
        if call is None or not matches(call, kind, &arguments, op, option):
            return self
        cdef Collective request = call.request
        if not is_ready(request):
            return self
        if arguments.relation == ABSENT and call.output is not None:
            out = cnp.PyArray_EMPTY(
                call.output.part.descriptor.ndim, <cnp.npy_intp*>call.output.part.descriptor.shape,
                cnp.PyArray_TYPE(<cnp.ndarray>x), 0)
            arguments.out.data = (<cnp.ndarray>out).data

        self.calls[place] = None  # while it runs, and for good if it fails
        restore(call, arguments.x.data, arguments.out.data)
        request.algorithm.calls += 1
        request.submit(NULL)
        if is_pending(request.operation) and not request.lengthy:
            spin_briefly(request.worker.engine, &request.operation.outcome, PENDING)
        if has_landed(call):
            before_returning(request.worker)
        else:
            bind(call, x, out)
            request.finish(deadline)
            if not has_landed(call):
                return request.settle()
            bind(call, None, None)
        self.calls[place] = call
        if call.counts is not None:
            return out, call.counts[:]
        return None if call.output is None and call.exchange == NULL else out

    cdef object run_first(self, Collective request, x, out, op, option, double deadline):
        cdef Arguments arguments
        cdef int kind = request.task.signature.kind
        if not (is_ready(request) and read_arguments(&arguments, kind, x, out)):
            return start(request).run(deadline)
        request.plan()
        cdef Call call = remember(request, &arguments, x, out)
        request.submit(NULL)
        if call is None:
            return request.run(deadline)
        request.finish(deadline)
        landed = has_landed(call)
        result = request.settle()
        if type(result) is tuple and result[0] is out:
            call.counts = result[1][:]
        if landed and (result is out or call.counts is not None or call.exchange == NULL):
            call.op, call.option = frozen(op), frozen(option)
            bind(call, None, None)
            self.calls[place_of(kind, &arguments)] = call
        return result
