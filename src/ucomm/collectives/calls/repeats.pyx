"""Runs a collective again without parsing, checking or planning it again.

Programs call collectives in loops, and for small arrays the set-up costs more than the exchange.
So a call on plain NumPy arrays leaves its request behind, with a snapshot of its state from just
before it ran. A later call that differs only in the arrays' addresses restores the snapshot.
Lists of views must lie where they did, since their overlaps are not checked again.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ucomm.collectives.base.queue cimport ExchangeTask, ReduceTask
from ucomm.collectives.base.signature cimport ALLTOALLW, BARRIER, BCAST, NEIGHBOR_ALLTOALLW
from ucomm.collectives.calls.results cimport Listing, Single
from ucomm.collectives.tasks.composite cimport is_ready, start
from ucomm.collectives.tasks.request cimport Collective, Exchange, Reduction
from ucomm.core.buffers.buffer cimport Buffer, as_buffer, describe_plain
from ucomm.core.buffers.stream_scope cimport take_scope
from ucomm.core.datatype.layout cimport Layout
from ucomm.core.datatype.view cimport Descriptor, Part, same_descriptor
from ucomm.core.p2p.progress cimport spin_briefly
from ucomm.core.sys.system cimport mix
from ucomm.core.transport.engine cimport DONE, PENDING, is_pending
from ucomm.core.worker.request cimport UNSETTLED, before_returning

cnp.import_array()

cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject* obj)

cdef enum:  # what `out` is
    ABSENT
    SAME
    SEPARATE
    VIEWS  # and so is `x`; then `op` is their key

cdef enum:
    VIEW_WORDS = 4  # in a key, beside the shape and the strides


cdef bytes views_key(send_views, recv_views):
    """All that matters about two lists of NumPy arrays, behind a hash. None for anything else."""
    cdef Py_ssize_t words = 2
    cdef int axis
    if type(send_views) is not list or type(recv_views) is not list:
        return None
    cdef list views = <list>send_views + <list>recv_views
    for view in views:
        if view is not None and (
                type(view) is not cnp.ndarray or not cnp.PyArray_ISNUMBER(<cnp.ndarray>view)
                or not cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>view)):
            return None
        words += 1 if view is None else VIEW_WORDS + 2 * (<cnp.ndarray>view).ndim
    cdef bytes key = PyBytes_FromStringAndSize(NULL, 8 * words)
    cdef int64_t* first = <int64_t*>PyBytes_AS_STRING(key)
    cdef int64_t* word = first + 2
    cdef cnp.ndarray array
    first[0], first[1] = 0, len(<list>send_views)
    for array in views:
        word[0] = -1 if array is None else array.ndim
        if array is None:
            word += 1
            continue
        word[1], word[2] = cnp.PyArray_TYPE(array), cnp.PyArray_ISWRITEABLE(array)
        word[3] = <int64_t>array.data
        first[0] = mix(first[0], word[3]) >> 8
        word += VIEW_WORDS
        for axis in range(array.ndim):
            word[0], word[1] = array.shape[axis], array.strides[axis]
            word += 2
    return key


cdef inline bint read_arguments(Arguments* arguments, int kind, x, out, op) noexcept:
    """False unless they are plain arrays that are the same or apart, or views with a key."""
    if kind == BARRIER or (
            type(x) is list and type(op) is bytes and kind in (ALLTOALLW, NEIGHBOR_ALLTOALLW)):
        arguments.x.descriptor = Descriptor(0, 0, 0, 0, 0, 0, [0, 0, 0, 0, 0])
        arguments.x.data = arguments.out.data = NULL
        arguments.relation = SAME if kind == BARRIER else VIEWS
        if kind != BARRIER:
            arguments.x.descriptor.nbytes = (<int64_t*>PyBytes_AS_STRING(op))[0]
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
    def __dealloc__(self):
        PyMem_Free(self.snapshot)

    cdef int give_back(self) except -1:
        """A nonblocking call has been settled, and its caller has no more use for the request."""
        cdef list home = self.home
        self.home = None
        if home is not None and has_landed(self):
            bind(self, None, None)
            self.request.result = None
            home[place_of(self.kind, &self.arguments)] = self
        return 0


cdef inline bint is_same(remembered, given) except -1:
    """Lists of counts are compared by what they hold now, keys by value, the rest by identity."""
    cdef Py_ssize_t index
    if remembered is given or type(remembered) is not type(given):
        return remembered is given
    if type(given) is bytes:
        return <bytes>remembered == <bytes>given
    if type(given) is not list or len(<list>remembered) != len(<list>given):
        return False
    for index in range(len(<list>given)):
        old, new = (<list>remembered)[index], (<list>given)[index]
        if old is not new and not (old == new if type(old) is int is type(new) else (
                type(new) is list and is_same(old, new))):
            return False
    return True


cdef object frozen_option(option):
    """A root may be anything with ``__index__``, such as a tensor that is changed in place."""
    if option is None or option is ... or type(option) in (int, bool, bytes, list) or (
            isinstance(option, cnp.integer)):
        return frozen(option)
    return object()


cdef object frozen(value):
    """A copy for ``is_same``. What could change in place becomes something that nothing equals."""
    if type(value) is not list:
        return value
    return [
        frozen(item) if item is None or type(item) in (int, bool, list) else object()
        for item in value]


cdef inline bint matches(Call call, int kind, const Arguments* arguments, op, option) except -1:
    return (
        call.kind == kind and call.choices is call.request.team.choices
        and Py_REFCNT(<PyObject*>call.request) == 1
        and is_same(call.op, op) and is_same(call.option, option)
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
    memcpy(exchange.parts, parts, exchange.capacity * sizeof(Part))
    for index in range(exchange.sends + exchange.receives):
        exchange.parts[index].data = <char*>(<size_t>parts[index].data + (
            <size_t>x - <size_t>call.arguments.x.data if index < exchange.sends
            else <size_t>out - <size_t>call.arguments.out.data))


cdef inline bint has_landed(Call call) noexcept:
    """Whether all went as planned, so that there is nothing for ``settle`` to look into."""
    cdef const Part* planned = <Part*>(call.snapshot + sizeof(ExchangeTask))
    cdef const Part* part
    cdef int index
    if is_pending(call.request.operation) or call.request.operation.outcome != DONE:
        return False
    if call.exchange != NULL:
        for index in range(call.exchange.sends, call.exchange.capacity):
            part = &call.exchange.parts[index]
            if part.owns_data or part.descriptor.dtype != planned[index].descriptor.dtype:
                return False
        if call.kind == BCAST and call.exchange.receives:  # MPI's root may have sent too little
            index = call.exchange.sends
            return call.exchange.parts[index].descriptor.nbytes == planned[index].descriptor.nbytes
    return True


cdef int bind(Call call, x, out) except -1:
    """Give the request the arrays, which it needs to wait long or to fail; None takes them away."""
    cdef Listing listing
    if call.arguments.relation == VIEWS:
        listing = <Listing>call.request
        listing.kept, listing.outs = [x, call.layouts], out
        listing.targets = None if out is None else [as_buffer(view) for view in out]
        return 0
    point_at(call.input, x)
    point_at(call.output, out)
    if type(call.request) is Single:
        (<Single>call.request).out = out
    return 0


cdef inline void point_at(Buffer buffer, array) noexcept:
    if buffer is not None:
        buffer.array = <cnp.ndarray>array
        buffer.source = array
        buffer.part.data = NULL if array is None else (<cnp.ndarray>array).data


cdef list layouts_of_views(Listing request):
    """None if a view goes from a copy."""
    cdef list layouts = []
    cdef Buffer buffer
    for buffer in (request.kept or []) + request.targets:
        if buffer is not None and buffer.source is not buffer.array:
            return None
        layouts.append(None if buffer is None else buffer.layout)
    return layouts


cdef Call remember(Collective request, const Arguments* arguments, x, out, op, option):
    """None if the request, which is planned, uses memory beside its arguments."""
    cdef Call call = Call.__new__(Call)
    cdef size_t state_bytes = sizeof(ReduceTask)
    cdef size_t part_bytes = 0
    cdef Exchange exchange
    if request.task.proceed != NULL:
        return None
    if type(request) is Reduction:
        call.input, call.output = (<Reduction>request).input, (<Reduction>request).output
    else:
        exchange = <Exchange>request
        if arguments.relation == VIEWS:
            call.layouts = layouts_of_views(<Listing>request)
            if call.layouts is None:
                return None
        elif (out is None and exchange.state.receives) or not all([
                type(kept) is Layout for kept in exchange.kept or ()]):
            return None
        call.input, call.output, call.exchange = exchange.source, exchange.target, &exchange.state
        state_bytes, part_bytes = sizeof(ExchangeTask), exchange.state.capacity * sizeof(Part)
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
    call.op, call.option, call.choices = frozen(op), frozen_option(option), request.team.choices
    return call


cdef inline Call find(list calls, Arguments* arguments, int kind, x, out, op, option):
    """Take the call out of the table: while it runs, and for good if it fails."""
    if not read_arguments(arguments, kind, x, out, op):
        return None
    cdef Py_ssize_t place = place_of(kind, arguments)
    cdef Call call = <Call>calls[place]
    if call is None or not (matches(call, kind, arguments, op, option) and is_ready(call.request)):
        return None
    calls[place] = None
    return call


cdef inline void resubmit(Call call, const Arguments* arguments) noexcept:
    restore(call, arguments.x.data, arguments.out.data)
    call.request.algorithm.calls += 1
    call.request.submit(NULL)


@cython.final
cdef class Repeats:
    """One communicator's recent calls."""

    def __init__(self):
        self.calls = [None] * REMEMBERED_CALLS

    cdef object run_again(self, int kind, x, out, op, option, double deadline):
        """Returns this object if the call is not a repeat."""
        cdef Arguments arguments
        cdef Call call = find(self.calls, &arguments, kind, x, out, op, option)
        if call is None:
            return self
        cdef Collective request = call.request
        if arguments.relation == VIEWS:
            x, out = (<list>x)[:], (<list>out)[:]  # other threads may change the lists
        elif arguments.relation == ABSENT and call.output is not None:
            out = cnp.PyArray_EMPTY(
                call.output.part.descriptor.ndim, <cnp.npy_intp*>call.output.part.descriptor.shape,
                cnp.PyArray_TYPE(<cnp.ndarray>x), 0)
            arguments.out.data = (<cnp.ndarray>out).data
        resubmit(call, &arguments)
        if is_pending(request.operation) and not request.lengthy:
            spin_briefly(request.worker.engine, &request.operation.outcome, PENDING)
        if has_landed(call):
            before_returning(request.worker)
        else:
            bind(call, x, out)
            request.finish(deadline)
            if not has_landed(call):
                return request.run(deadline)
            bind(call, None, None)
        self.calls[place_of(kind, &arguments)] = call
        if call.counts is not None:
            return out, call.counts[:]
        return None if call.output is None and call.exchange == NULL else out

    cdef object run_first(self, Collective request, x, out, op, option, double deadline):
        cdef Arguments arguments
        cdef int kind = request.task.signature.kind
        if not (is_ready(request) and read_arguments(&arguments, kind, x, out, op)):
            return start(request).run(deadline)
        if request.worker.engine.current_device != NULL:
            take_scope()  # host arrays have no use for it
        request.plan()
        cdef Call call = remember(request, &arguments, x, out, op, option)
        request.submit(NULL)
        if call is None:
            return request.run(deadline)
        request.finish(deadline)
        landed = has_landed(call)
        result = request.run(deadline)
        if type(result) is tuple and result[0] is out:
            call.counts = result[1][:]
        if landed and (result is out or call.counts is not None or call.exchange == NULL
                       or arguments.relation == VIEWS):
            bind(call, None, None)
            self.calls[place_of(kind, &arguments)] = call
        return result

    # For nonblocking calls that write to `out`, and whose caller says when it is done with them

    cdef Call start_again(self, int kind, x, out, op, option):
        """None if the call is not a repeat."""
        cdef Arguments arguments
        cdef Call call = find(self.calls, &arguments, kind, x, out, op, option)
        if call is not None:
            bind(call, x, out)
            call.request.settlement, call.request.blocking = UNSETTLED, False
            call.home = self.calls
            resubmit(call, &arguments)
        return call

    cdef Call start_first(self, Collective request, x, out, op, option):
        """Start a request that is ready. None if it cannot be repeated."""
        cdef Arguments arguments
        cdef Call call = None
        request.plan()
        if read_arguments(&arguments, request.task.signature.kind, x, out, op):
            call = remember(request, &arguments, x, out, op, option)
        if call is not None:
            call.home = self.calls
        request.submit(NULL)
        return call
