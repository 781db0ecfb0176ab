"""Checks the arguments of ``Window``'s accesses, describes them, and makes their results.

Each call waits until its ``deadline``, or returns a request if that is ``NONBLOCKING``.
"""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check, PyNumber_Index
from libc.stdint cimport int64_t

from ucomm._util.arguments cimport integer, natural, rank_argument
from ucomm.collectives.base.free_list cimport FreeList, take_from
from ucomm.collectives.calls.array_args cimport itemsize_of
from ucomm.core.buffers.buffer cimport (
    Buffer, array_of, as_buffer, buffer_of, device_error, dtype_text, find_bounds, is_plain,
    new_like, overlap, parse_buffer, result_of, same_memory, same_shape, same_type,
    type_fingerprint, type_name)
from ucomm.core.datatype.layout cimport Layout, strided_layout
from ucomm.core.datatype.reduction cimport (
    BFLOAT16, BOOL, FLOAT64, INT64, MEAN, SUM, UINT64, UINT8, op_suits)
from ucomm.core.datatype.view cimport OPAQUE, BufferView, copy_data
from ucomm.core.rma.state cimport KEEP, MAX_ATOMIC_ITEM, REPLACE, SWAP_IF, RmaArgs, Target
from ucomm.core.rma.window cimport is_one_copy
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.transport.engine cimport DOES_NOT_FIT
from ucomm.core.worker.request cimport NEVER
from ucomm.runtime.rma.window cimport (
    RmaRequest, WindowState, access_error, complete_at_once, has_epoch, init_args, new_request_pool)

import numbers

import numpy as np

from ucomm.core.arrays import host_arrays
from ucomm.core.datatype.reduction import OP_NAMES

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    """
    #define UCOMM_IS_NUMBER(value) PyArray_IsScalar(value, Number)
    """
    bint is_numpy_number "UCOMM_IS_NUMBER"(object value)
    int set_item "PyArray_SETITEM"(cnp.ndarray array, char* item, object value) except -1
    object scalar_of "PyArray_Scalar"(void* item, cnp.dtype dtype, object base)

cdef dict OPS = {name: code for code, name in enumerate(OP_NAMES) if code != MEAN} | {
    "replace": REPLACE, "no_op": KEEP}
cdef str DEFAULT_OP = "sum"
cdef int64_t PHANTOM = 1 << 40  # the address of an array that is only indexed, never read


# The calls

cdef object put(WindowState state, x, rank, offset, double deadline):
    cdef RmaArgs args
    begin(&args, state, "put", rank, REPLACE, False, False)
    source = parse_operand(&args.source, state, args.rank, x, "put")
    return post_arrays(&args, state, "put", source, None, offset, deadline)


cdef object get(WindowState state, out, rank, offset, double deadline):
    cdef RmaArgs args
    begin(&args, state, "get", rank, KEEP, False, True)
    output = parse_buffer(&args.result, out, "get: out")
    return post_arrays(&args, state, "get", None, output, offset, deadline)


cdef object accumulate(WindowState state, x, rank, offset, op, double deadline):
    cdef RmaArgs args
    begin(&args, state, "accumulate", rank, op_argument(op, "accumulate"), True, False)
    source = parse_operand(&args.source, state, args.rank, x, "accumulate")
    return post_arrays(&args, state, "accumulate", source, None, offset, deadline)


cdef object get_accumulate(WindowState state, x, rank, offset, op, out, double deadline):
    cdef RmaArgs args
    begin(&args, state, "get_accumulate", rank, op_argument(op, "get_accumulate"), True, True)
    source = parse_operand(&args.source, state, args.rank, x, "get_accumulate")
    if out is None:
        output = new_like(&args.result, &args.source, source)
    else:
        output = parse_buffer(&args.result, out, "get_accumulate: out")
        require_alike(buffer_of(&args.source, source), buffer_of(&args.result, output))
    return post_arrays(&args, state, "get_accumulate", source, output, offset, deadline)


cdef object fetch_and_op(WindowState state, value, rank, offset, op, double deadline):
    cdef RmaArgs args
    begin(&args, state, "fetch_and_op", rank, op_argument(op, "fetch_and_op"), True, True)
    return post_item(&args, state, "fetch_and_op", value, value, offset, deadline)


cdef object compare_and_swap(WindowState state, expected, value, rank, offset, double deadline):
    cdef RmaArgs args
    begin(&args, state, "compare_and_swap", rank, SWAP_IF, True, True)
    return post_item(&args, state, "compare_and_swap", value, expected, offset, deadline)


# Posting

@cython.final
cdef class WindowAccess(RmaRequest):
    """The request of an access, whose result is its output or the old item."""

    cdef Buffer staging  # takes the old items, if the output overlaps the target
    cdef bint gives_item  # then `output` is an array of its dtype

    cdef object finalize(self):
        output, staging = self.output, self.staging
        self.staging = None
        RmaRequest.finalize(self)
        if self.gives_item:
            return old_item(&self.access.args, <cnp.ndarray>output)
        return None if output is None else finish_output(output, staging, self.call)


cdef FreeList free_requests = new_request_pool(WindowAccess)


cdef inline object post_arrays(
        RmaArgs* args, WindowState state, str call, source, output, offset, double deadline):
    """Post an access on arrays. ``source`` and ``output`` are their owners, or None."""
    if source is None:
        describe_type(args, &args.result, output)
        layout = find_target(args, state, call, offset, output)
    else:
        describe_type(args, &args.source, source)
        layout = find_target(args, state, call, offset, source)
    if not (state.rma.direct and is_one_copy(args)):
        return post_apart(args, state, call, source, layout, output, deadline)
    return post(args, state, call, source, layout, output, None, deadline)


cdef object post_apart(
        RmaArgs* args, WindowState state, str call, source, layout, output, double deadline):
    """Post an access, with copies in place of the arrays that overlap its target."""
    cdef Buffer staging = None
    if source is not None and may_overlap_target(args, state, &args.source, source):
        source = buffer_of(&args.source, source).copy()
        args.source = (<Buffer>source).view
    if output is not None and may_overlap_target(args, state, &args.result, output):
        output = buffer_of(&args.result, output)
        staging = new_like(&args.result, &args.result, output)
    return post(args, state, call, source, layout, output, staging, deadline)


cdef inline object post(RmaArgs* args, WindowState state, str call, source, layout, output,
                        Buffer staging, double deadline):
    if complete(args, state, deadline):
        return None if output is None else finish_output(output, staging, call)
    return post_request(args, state, call, source, layout, output, staging, False, deadline)


cdef inline object post_item(
        RmaArgs* args, WindowState state, str call, value, expected, offset, double deadline):
    """Post an operation on one item, whose old value is the result."""
    cdef Target* target = &state.rma.targets[args.rank]
    cdef cnp.ndarray item
    source = None
    if target.dtype != OPAQUE and not state.dynamic and is_number(value) and is_number(expected):
        item = item_of(state, args.rank)
        convert(<char*>args.operands, item, target.dtype, args.rank, value, call)
        if args.op == SWAP_IF:
            convert(<char*>args.operands + target.itemsize, item, target.dtype, args.rank, expected,
                    call)
        args.source.data, args.result.data = <char*>args.operands, <char*>args.old
        args.source.layout = args.result.layout = NULL
        args.dtype, args.fingerprint = target.dtype, 0
        args.nbytes = args.itemsize = target.itemsize
        owner = item
    else:
        source = parse_buffer(&args.source, stacked_items(
            state, args.rank, (value, expected) if args.op == SWAP_IF else (value,), call), None)
        item = np.empty((), array_of(source).descr)
        owner = parse_buffer(&args.result, item, None)
        describe_type(args, &args.result, owner)
    layout = find_target(args, state, call, offset, owner)
    if complete(args, state, deadline):
        return old_item(args, item)
    return post_request(args, state, call, source, layout, item, None, True, deadline)


cdef inline bint complete(RmaArgs* args, WindowState state, double deadline) except -1:
    """Carry out an access that needs no message. Returns whether the call needs no request."""
    if deadline != NONBLOCKING:
        return complete_at_once(state, args, deadline)
    complete_at_once(state, args, NEVER)
    return False


cdef object post_request(RmaArgs* args, WindowState state, str call, source, layout, output,
                         Buffer staging, bint gives_item, double deadline):
    cdef WindowAccess request = <WindowAccess>take_from(free_requests)
    request.source, request.layout, request.output = source, layout, output
    request.staging, request.gives_item, request.finalizes_early = staging, gives_item, args.fetches
    request.start(state, call, args)
    return request.release_to_caller() if deadline == NONBLOCKING else request.run(deadline)


cdef inline object old_item(RmaArgs* args, cnp.ndarray item):
    return scalar_of(args.result.data, item.descr, item)


cdef inline object finish_output(output, Buffer staging, str call):
    if staging is not None and not copy_data(&(<Buffer>output).view, &staging.view):
        raise device_error(call)
    return result_of(output)


# Arguments

cdef inline int op_argument(op, str call) except -1:
    if op is DEFAULT_OP:
        return SUM
    code = OPS.get(op) if isinstance(op, str) else None
    if code is None:
        raise (ValueError if isinstance(op, str) else TypeError)(
            f"{call}: op is {op!r}, but must be one of {', '.join(OPS)}")
    return code


cdef inline int begin(RmaArgs* args, WindowState state, str call, rank, int op, bint atomic,
                      bint fetches) except -1:
    """Check that an epoch is open on the rank, and begin to describe the access."""
    cdef int64_t number = natural(rank)
    if not 0 <= number < state.rma.size:
        number = rank_argument(rank, state.rma.size, call, "rank")
    if not has_epoch(state.rma, number):
        return refuse_without_epoch(call, number)
    init_args(args, number, op, atomic, fetches)
    return 0


cdef int refuse_without_epoch(str call, int rank) except -1:
    raise ValueError(
        f"{call}: no epoch is open on rank {rank}; call fence() first, or use "
        f"`with window.lock({rank}):`")


cdef inline object parse_operand(BufferView* view, WindowState state, int rank, x, str call):
    """Describe an array, or a number as an array of one item, and return its owner."""
    owner = parse_buffer(view, x, None)
    if owner is None:
        return parse_buffer(view, number_as_array(state, rank, x, call), None)
    return owner


cdef int require_alike(Buffer source, Buffer output) except -1:
    if not (same_type(source, output) and same_shape(source, output, 0)):
        raise (ValueError if same_type(source, output) else TypeError)(
            f"get_accumulate: x is {type_name(source)} of shape {np.shape(source.array)}, but out "
            f"is {type_name(output)} of shape {np.shape(output.array)}")
    if overlap(source, output) and not same_memory(&source.view, source, output):
        raise ValueError("get_accumulate: x and out overlap in memory without being the same")
    return 0


cdef inline int describe_type(RmaArgs* args, const BufferView* view, owner) except -1:
    args.nbytes, args.dtype = view.descriptor.nbytes, view.descriptor.dtype
    args.fingerprint = 0 if is_plain(owner) else type_fingerprint(<Buffer>owner)
    args.itemsize = itemsize_of(owner)
    return 0


# Numbers

cdef inline bint is_number(value) noexcept:
    return type(value) is int or type(value) is float or is_numpy_number(value)


cdef inline cnp.ndarray item_of(WindowState state, int rank):
    """Return a 0-d array of the dtype of a rank's window, by which NumPy converts numbers."""
    if state.item_models[rank] is None:
        info = state.infos[rank]
        state.item_models[rank] = np.empty(
            (), host_arrays.numpy_bfloat16() if info.code == BFLOAT16 else info.dtype)
    return <cnp.ndarray>state.item_models[rank]


cdef bint fits_integer(value, int dtype, int bits) except -1:
    """Whether an integer is within the dtype's range. NumPy 1 would wrap it around."""
    cdef int overflow
    cdef int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow)
    if overflow:
        return dtype == UINT64 and overflow > 0 and value.bit_length() == 64
    if dtype >= UINT8:
        return number >= 0 and (bits == 64 or number >> bits == 0)
    return -1 <= number >> (bits - 1) <= 0


cdef inline int convert(
        char* item, cnp.ndarray model, int dtype, int rank, value, str call) except -1:
    """Write a number as an item of the rank's window. Only floating-point ones are rounded."""
    cdef int64_t number = natural(value)
    if number >= 0 and (dtype == INT64 or dtype == UINT64):
        (<int64_t*>item)[0] = number
    elif dtype == FLOAT64 and type(value) is float:
        (<double*>item)[0] = value
    else:
        convert_by_numpy(item, model, dtype, rank, value, call)
    return 0


cdef int convert_by_numpy(
        char* item, cnp.ndarray model, int dtype, int rank, value, str call) except -1:
    cdef bint suits = True
    if dtype == BOOL:
        suits = isinstance(value, (int, np.integer, np.bool_)) and value in (0, 1)
    elif dtype <= UINT64:
        suits = type(value) is int or isinstance(value, np.bool_) or PyIndex_Check(value)
        if suits and type(value) is not int:
            value = int(value) if isinstance(value, np.bool_) else PyNumber_Index(value)
    elif type(value) is not float and type(value) is not int or dtype == OPAQUE:
        suits = getattr(value, "dtype", None) == model.dtype or dtype != OPAQUE and isinstance(
            value, numbers.Complex if model.dtype.kind == "c" else numbers.Real)
    if not suits:
        raise TypeError(f"{call}: {value!r} is no item for rank {rank}'s window of {model.dtype}")
    try:
        if not BOOL < dtype <= UINT64 or fits_integer(
                value, dtype, 8 * cnp.PyArray_ITEMSIZE(model)):
            return set_item(model, item, value)
    except OverflowError:
        pass
    raise ValueError(f"{call}: {value!r} does not fit rank {rank}'s window of {model.dtype}")


cdef object number_as_array(WindowState state, int rank, x, str call):
    cdef cnp.ndarray array
    if not isinstance(x, (numbers.Number, np.generic)):
        raise TypeError(f"{call}: expected an array or a number, not a {type(x).__name__}")
    if not state.dynamic:
        array = np.zeros_like(item_of(state, rank))
        convert(array.data, array, state.rma.targets[rank].dtype, rank, x, call)
        return array
    if not isinstance(x, np.generic):
        raise TypeError(
            f"{call}: a dynamic window cannot tell the dtype of {x!r}; pass a NumPy scalar, such "
            f"as numpy.int64(1)")
    return np.asarray(x)


cdef cnp.ndarray stacked_items(WindowState state, int rank, tuple values, str call):
    """Copy single items, from wherever they lie, into one new array."""
    cdef Buffer value, item
    cdef BufferView view
    cdef list items = []
    for given in values:
        value = buffer_of(&view, parse_operand(&view, state, rank, given, call))
        if cnp.PyArray_SIZE(value.array) != 1:
            raise ValueError(f"{call} takes one item, not an array of {np.shape(value.array)}")
        item = as_buffer(np.empty((), host_arrays.numpy_bfloat16() if (
            value.view.descriptor.dtype == BFLOAT16) else value.array.dtype))
        if items and item.array.dtype != items[0].dtype:
            raise TypeError(f"{call}: the items have dtypes {items[0].dtype} and {type_name(item)}")
        if not copy_data(&item.view, &value.view):
            raise device_error(call)
        items.append(item.array)
    return np.stack(items)


# The target's items

cdef inline Layout find_target(RmaArgs* args, WindowState state, str call, offset, owner):
    """Check the type, and find the target's bytes. Returns their layout, or None for one run."""
    cdef Target* target = &state.rma.targets[args.rank]
    if (args.dtype != target.dtype or args.fingerprint != target.fingerprint
            or args.op < REPLACE and not op_suits(args.op, args.dtype)
            or args.itemsize > MAX_ATOMIC_ITEM):
        check_type(args, state, call, owner)
    cdef int64_t first = natural(offset)
    if first < 0:
        if type(offset) is tuple or type(offset) is slice or offset is ...:
            return find_indexed(args, state, call, offset if type(offset) is tuple else (offset,),
                                (<object>array_of(owner)).shape)
        first = integer(offset, call, "offset, unless it is an index of slices,")
    if state.dynamic:
        if not 0 <= first < <int64_t>1 << 62:
            refuse_offset(args, state, call, first)
    elif 0 <= first <= target.count and first * target.itemsize + args.nbytes <= target.nbytes:
        first *= target.itemsize
    else:
        refuse_offset(args, state, call, first)
    args.start = args.low = first
    args.high = first + args.nbytes
    return None


cdef int check_type(const RmaArgs* args, WindowState state, str call, owner) except -1:
    """Refuse a dtype that does not suit the target or the op. Dynamic targets check their own."""
    cdef Target* target = &state.rma.targets[args.rank]
    if not state.dynamic and target.nbytes and (
            args.dtype != target.dtype or args.fingerprint != target.fingerprint):
        theirs = state.infos[args.rank].dtype if target.dtype == OPAQUE else (
            dtype_text(target.dtype))
        raise TypeError(
            f"{call}: the array has dtype {name_of_type(args, owner)}, but rank {args.rank}'s "
            f"window has {theirs}")
    if args.op < REPLACE and not op_suits(args.op, args.dtype):
        raise TypeError(
            f"{call}: op {OP_NAMES[args.op]!r} does not suit {name_of_type(args, owner)}")
    if args.atomic and args.itemsize > MAX_ATOMIC_ITEM:
        raise TypeError(
            f"{call}: an item of an atomic operation can have {<int>MAX_ATOMIC_ITEM} bytes, not "
            f"{args.itemsize}")
    return 0


cdef str name_of_type(const RmaArgs* args, owner):
    return dtype_text(args.dtype) if is_plain(owner) else type_name(<Buffer>owner)


cdef int refuse_offset(const RmaArgs* args, WindowState state, str call, int64_t first) except -1:
    if state.dynamic:
        raise access_error(call, DOES_NOT_FIT, args.rank)
    raise ValueError(
        f"{call}: {args.nbytes // max(args.itemsize, 1)} items at offset {first} lie outside rank "
        f"{args.rank}'s window of {state.rma.targets[args.rank].count}")


cdef Layout find_indexed(RmaArgs* args, WindowState state, str call, tuple index, tuple shape):
    """Find the bytes that a NumPy index selects, which must have the array's shape."""
    cdef Layout layout = None
    cdef char* low
    cdef char* high
    if state.dynamic:
        raise TypeError(f"{call}: the offset in a dynamic window is an address, not {index!r}")
    cdef cnp.ndarray dims = np.array(state.infos[args.rank].shape, np.intp)
    for item in index:
        if not (item is ... or item is None or isinstance(item, slice)):
            integer(item, call, "each part of the index, unless it is a slice,")
    index = tuple([PyNumber_Index(item) if PyIndex_Check(item) else item for item in index])
    phantom = cnp.PyArray_New(
        cnp.ndarray, len(dims), <cnp.npy_intp*>dims.data, cnp.NPY_VOID, NULL, <void*>PHANTOM,
        max(args.itemsize, 1), 0, <object>NULL)
    try:
        phantom = phantom[index if ... in index else (*index, ...)]
    except IndexError as error:
        raise ValueError(f"{call}: in rank {args.rank}'s window, {error}") from None
    if phantom.shape != shape:
        raise ValueError(
            f"{call}: the array has shape {shape}, but the index selects {phantom.shape} of rank "
            f"{args.rank}'s window")
    cdef cnp.ndarray items = phantom
    find_bounds(items, &low, &high)
    args.start = <int64_t>items.data - PHANTOM
    args.low, args.high = <int64_t>low - PHANTOM, <int64_t>high - PHANTOM
    if not cnp.PyArray_IS_C_CONTIGUOUS(items):
        layout = strided_layout(
            items.ndim, <const int64_t*>items.shape, <const int64_t*>items.strides, args.itemsize)
        args.layout = layout.node
    return layout


cdef bint may_overlap_target(
        const RmaArgs* args, WindowState state, const BufferView* view, owner) except -1:
    cdef char* base = state.rma.targets[args.rank].data
    cdef char* low
    cdef char* high
    if args.nbytes == 0:
        return False
    if base != NULL:
        find_bounds(array_of(owner), &low, &high)
        return low < base + args.high and base + args.low < high
    if state.views is not None and state.views[args.rank] is not None:
        return overlap(buffer_of(view, owner), as_buffer(state.views[args.rank]))
    return args.rank == state.rma.rank and (
        state.dynamic or overlap(buffer_of(view, owner), state.own))
