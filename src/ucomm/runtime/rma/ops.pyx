"""Accesses to a window: their arguments, their requests and their results."""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check, PyNumber_Index
from libc.stdint cimport int64_t

from ucomm._util.arguments cimport integer, rank_argument
from ucomm.core.buffers.buffer cimport (
    Buffer, as_buffer, as_output, device_error, dtype_text, find_bounds, overlap, same_memory,
    same_shape, same_type, type_fingerprint, type_name)
from ucomm.core.datatype.layout cimport Layout, strided_layout
from ucomm.core.datatype.reduction cimport BFLOAT16, BOOL, MEAN, UINT8, UINT64, op_suits
from ucomm.core.datatype.view cimport OPAQUE, copy_part
from ucomm.core.rma.origin cimport submit
from ucomm.core.rma.shm cimport access_directly
from ucomm.core.rma.state cimport (
    ACCESS, KEEP, MAX_ATOMIC_ITEM, REPLACE, UNLOCKED, Access, Site, Target)
from ucomm.core.transport.engine cimport (
    CANCELLED, DISAGREED, DONE, MISFIT, PENDING, Engine, lock, unlock_after_change)
from ucomm.core.worker.request cimport LENGTHY_BYTES, Request, failure
from ucomm.core.worker.worker cimport require_endpoint
from ucomm.runtime.rma.state cimport WindowState

import numbers

import numpy as np

from ucomm import errors
from ucomm.core.arrays import host_arrays
from ucomm.core.datatype.reduction import OP_NAMES

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    """
    #define UCOMM_IS_NUMBER(value) PyArray_IsScalar(value, Number)
    """
    bint is_numpy_number "UCOMM_IS_NUMBER"(object value)
    int set_item "PyArray_SETITEM"(cnp.ndarray array, char* item, object value) except -1

cdef dict OPS = {name: code for code, name in enumerate(OP_NAMES) if code != MEAN} | {
    "replace": REPLACE, "no_op": KEEP}
cdef int64_t PHANTOM = 1 << 40  # the address of an array that is only indexed, never read


cdef int op_argument(op, str call) except -1:
    code = OPS.get(op) if isinstance(op, str) else None
    if code is None:
        raise (ValueError if isinstance(op, str) else TypeError)(
            f"{call}: op is {op!r}, but must be one of {', '.join(OPS)}")
    return code


cdef object access_error(str call, int64_t outcome, int rank):
    if outcome == MISFIT:
        return ValueError(f"{call}: that is not within one array that rank {rank} has attached")
    if outcome == DISAGREED:
        return TypeError(f"{call}: the array that rank {rank} has attached has another dtype")
    if outcome == CANCELLED:
        return errors.ClosedError(f"{call}: the window has been freed")
    return failure(call, outcome, rank)


cdef class NoteRequest(Request):
    """Something that this rank asks of one rank of a window."""

    cdef int open(self, WindowState state, str call, int rank, int kind) except -1:
        self.worker = state.exposure.worker
        self.operation = &self.access.operation
        self.state = state
        self.call = call
        self.rank = rank
        self.access.kind = kind
        return 0

    cdef int send(self) except -1:
        cdef Site* site = &self.state.exposure.site
        cdef Engine* engine = site.engine
        require_endpoint(self.worker, site.targets[self.rank].peer)
        if self.lengthy:
            with nogil:
                lock(engine)
                submit(site, self.rank, &self.access)
                unlock_after_change(engine)
        else:
            lock(engine)
            submit(site, self.rank, &self.access)
            unlock_after_change(engine)
        return 0

    cdef object settle(self):
        self.state = None
        if self.operation.outcome != DONE:
            raise access_error(self.call, self.operation.outcome, self.rank)

    cdef str describe(self):
        return f"{self.call} on the window of rank {self.rank}"


@cython.final
cdef class AccessRequest(NoteRequest):
    cdef Buffer source
    cdef Buffer landing  # of the old items
    cdef Buffer out  # where they belong; the same, unless that overlaps the target
    cdef Layout layout
    cdef bint gives_item

    cdef object settle(self):
        cdef Buffer landing = self.landing, out = self.out
        self.source = self.landing = self.out = None
        NoteRequest.settle(self)
        if out is None:
            return None
        if landing is not out and not copy_part(&out.part, &landing.part):
            raise device_error(self.call)
        return out.result()[()] if self.gives_item else out.result()


# Numbers

cdef bint is_number(value) noexcept:
    return type(value) is int or type(value) is float or is_numpy_number(value)


cdef cnp.ndarray cell_for(WindowState state, int rank):
    cell = state.cells[rank]
    if cell is None:
        spec = state.specs[rank]
        cell = np.empty((), host_arrays.numpy_bfloat16() if spec.code == BFLOAT16 else spec.dtype)
        state.cells[rank] = cell
    return <cnp.ndarray>cell


cdef bint fits_integer(value, int dtype, int bits) except -1:
    """NumPy 1 would wrap it around."""
    cdef int overflow
    cdef int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow)
    if overflow:
        return dtype == UINT64 and overflow > 0 and value.bit_length() == 64
    if dtype >= UINT8:
        return number >= 0 and (bits == 64 or number >> bits == 0)
    return -1 <= number >> (bits - 1) <= 0


cdef int convert(char* item, cnp.ndarray cell, int dtype, int rank, value, str call) except -1:
    """Write a number as an item of the rank's window. Only floating-point ones are rounded."""
    cdef bint suits = True
    if dtype == BOOL:
        suits = isinstance(value, (int, np.integer, np.bool_)) and value in (0, 1)
    elif dtype <= UINT64:
        suits = type(value) is int or isinstance(value, np.bool_) or PyIndex_Check(value)
        if suits and type(value) is not int:
            value = int(value) if isinstance(value, np.bool_) else PyNumber_Index(value)
    elif type(value) is not float and type(value) is not int or dtype == OPAQUE:
        suits = getattr(value, "dtype", None) == cell.dtype or dtype != OPAQUE and isinstance(
            value, numbers.Complex if cell.dtype.kind == "c" else numbers.Real)
    if not suits:
        raise TypeError(f"{call}: {value!r} is no item for rank {rank}'s window of {cell.dtype}")
    try:
        if not BOOL < dtype <= UINT64 or fits_integer(value, dtype, 8 * cnp.PyArray_ITEMSIZE(cell)):
            return set_item(cell, item, value)
    except OverflowError:
        pass
    raise ValueError(f"{call}: {value!r} does not fit rank {rank}'s window of {cell.dtype}")


cdef Buffer operand(WindowState state, int rank, x, str call):
    """An array as it is, or a number as an array of one item."""
    cdef Buffer buffer = as_buffer(x)
    cdef cnp.ndarray array
    if buffer is not None:
        return buffer
    if not isinstance(x, (numbers.Number, np.generic)):
        raise TypeError(f"{call}: expected an array or a number, not a {type(x).__name__}")
    if not state.dynamic:
        array = np.zeros_like(cell_for(state, rank))
        convert(array.data, array, state.exposure.site.targets[rank].dtype, rank, x, call)
        return as_buffer(array)
    if not isinstance(x, np.generic):
        raise TypeError(
            f"{call}: a dynamic window cannot tell the dtype of {x!r}; pass a NumPy scalar, such "
            f"as numpy.int64(1)")
    return as_buffer(np.asarray(x))


# The target's items

cdef AccessRequest new_access(WindowState state, str call, rank, int op, bint atomic):
    cdef AccessRequest request = AccessRequest.__new__(AccessRequest)
    request.open(state, call, rank_argument(rank, state.exposure.site.size, call, "rank"), ACCESS)
    cdef Target* target = &state.exposure.site.targets[request.rank]
    if not (state.fenced or target.lock_mode != UNLOCKED or target.started):
        raise ValueError(
            f"{call}: no epoch is open on rank {request.rank}; call fence() first, or use "
            f"`with window.lock({request.rank}):`")
    request.access.op = op
    request.access.atomic = atomic
    return request


cdef int check_type(AccessRequest request, Buffer data) except -1:
    cdef Access* access = &request.access
    cdef Target* target = &request.state.exposure.site.targets[request.rank]
    access.dtype, access.fingerprint = data.part.descriptor.dtype, type_fingerprint(data)
    access.itemsize = cnp.PyArray_ITEMSIZE(data.array)
    if not request.state.dynamic and target.nbytes and (
            access.dtype != target.dtype or access.fingerprint != target.fingerprint):
        theirs = request.state.specs[request.rank].dtype if target.dtype == OPAQUE else (
            dtype_text(target.dtype))
        raise TypeError(
            f"{request.call}: the array has dtype {type_name(data)}, but rank {request.rank}'s "
            f"window has {theirs}")
    if access.op < REPLACE and not op_suits(access.op, access.dtype):
        raise TypeError(
            f"{request.call}: op {OP_NAMES[access.op]!r} does not suit {type_name(data)}")
    if access.atomic and access.itemsize > MAX_ATOMIC_ITEM:
        raise TypeError(
            f"{request.call}: an item of an atomic operation can have {<int>MAX_ATOMIC_ITEM} "
            f"bytes, not {access.itemsize}")
    return 0


cdef int place_run(AccessRequest request, offset) except -1:
    cdef Access* access = &request.access
    cdef Target* target = &request.state.exposure.site.targets[request.rank]
    cdef int64_t first = integer(offset, request.call, "offset, unless it is an index of slices,")
    cdef int64_t count = access.nbytes // max(access.itemsize, 1)
    cdef int64_t size = target.nbytes // max(target.itemsize, 1)
    if request.state.dynamic and not 0 <= first < <int64_t>1 << 62:
        raise access_error(request.call, MISFIT, request.rank)
    if not request.state.dynamic and not 0 <= first <= size - count:
        raise ValueError(
            f"{request.call}: {count} items at offset {first} lie outside rank {request.rank}'s "
            f"window of {size}")
    access.start = access.low = first if request.state.dynamic else first * target.itemsize
    access.high = access.low + access.nbytes
    return 0


cdef int place_index(AccessRequest request, tuple index, tuple shape) except -1:
    cdef Access* access = &request.access
    cdef char* low
    cdef char* high
    call = request.call
    if request.state.dynamic:
        raise TypeError(f"{call}: the offset in a dynamic window is an address, not {index!r}")
    cdef cnp.ndarray dims = np.array(request.state.specs[request.rank].shape, np.intp)
    for item in index:
        if not (item is ... or item is None or isinstance(item, slice)):
            integer(item, call, "each part of the index, unless it is a slice,")
    index = tuple([PyNumber_Index(item) if PyIndex_Check(item) else item for item in index])
    phantom = cnp.PyArray_New(
        cnp.ndarray, len(dims), <cnp.npy_intp*>dims.data, cnp.NPY_VOID, NULL, <void*>PHANTOM,
        max(access.itemsize, 1), 0, <object>NULL)
    try:
        phantom = phantom[index if ... in index else (*index, ...)]
    except IndexError as error:
        raise ValueError(f"{call}: in rank {request.rank}'s window, {error}") from None
    if phantom.shape != shape:
        raise ValueError(
            f"{call}: the array has shape {shape}, but the index selects {phantom.shape} of rank "
            f"{request.rank}'s window")
    cdef cnp.ndarray items = phantom
    find_bounds(items, &low, &high)
    access.start = <int64_t>items.data - PHANTOM
    access.low, access.high = <int64_t>low - PHANTOM, <int64_t>high - PHANTOM
    if not cnp.PyArray_IS_C_CONTIGUOUS(items):
        request.layout = strided_layout(
            items.ndim, <const int64_t*>items.shape, <const int64_t*>items.strides, access.itemsize)
        access.layout = request.layout.node
    return 0


cdef bint may_overlap_target(AccessRequest request, Buffer data) except -1:
    cdef WindowState state = request.state
    cdef char* base = state.exposure.site.targets[request.rank].data
    cdef char* low
    cdef char* high
    if base != NULL:
        find_bounds(data.array, &low, &high)
        return low < base + request.access.high and base + request.access.low < high
    if state.views is not None and state.views[request.rank] is not None:
        return overlap(data, as_buffer(state.views[request.rank]))
    return request.rank == state.exposure.site.rank and (state.dynamic or overlap(data, state.own))


cdef Request launch(AccessRequest request, Buffer model, offset, double deadline):
    """``model`` has the dtype and shape of the items. The request has its source and its out."""
    cdef Access* access = &request.access
    cdef WindowState state = request.state
    cdef Target* target = &state.exposure.site.targets[request.rank]
    access.nbytes = model.part.descriptor.nbytes
    check_type(request, model)
    if type(offset) is tuple or type(offset) is slice or offset is ...:
        place_index(
            request, offset if type(offset) is tuple else (offset,), (<object>model.array).shape)
    else:
        place_run(request, offset)
    request.landing = request.out
    if target.peer.absence != PENDING or access.nbytes == 0:
        access.operation.outcome = target.peer.absence or DONE
        return request
    if request.source is not None:
        if may_overlap_target(request, request.source):
            request.source = request.source.copy()
        access.source = &request.source.part
    if request.out is not None:
        if may_overlap_target(request, request.out):
            request.landing = model.new_like(model.array.ndim, <const int64_t*>model.array.shape)
        access.result = &request.landing.part
        access.fetches = request.settles_early = True
    access.confirms = access.fetches or state.dynamic  # only its target knows the bounds
    request.lengthy = access.nbytes > LENGTHY_BYTES
    if state.exposure.site.direct:
        access_directly(state.exposure, request.rank, access, deadline)
    else:
        request.send()
    return request


cdef Request start_putting(
        WindowState state, str call, x, rank, offset, int op, bint atomic, double deadline):
    cdef AccessRequest request = new_access(state, call, rank, op, atomic)
    request.source = operand(state, request.rank, x, call)
    return launch(request, request.source, offset, deadline)


cdef Request start_getting(WindowState state, out, rank, offset, double deadline):
    cdef AccessRequest request = new_access(state, "get", rank, KEEP, False)
    request.out = as_output(out, "get: out")
    return launch(request, request.out, offset, deadline)


cdef Request start_exchanging(WindowState state, x, rank, offset, int op, out, double deadline):
    cdef AccessRequest request = new_access(state, "get_accumulate", rank, op, True)
    cdef Buffer source = operand(state, request.rank, x, "get_accumulate")
    request.source = source
    if out is None:
        request.out = source.new_like(source.array.ndim, <const int64_t*>source.array.shape)
        return launch(request, source, offset, deadline)
    request.out = as_output(out, "get_accumulate: out")
    if not (same_type(source, request.out) and same_shape(source, request.out, 0)):
        raise (ValueError if same_type(source, request.out) else TypeError)(
            f"get_accumulate: x is {type_name(source)} of shape {np.shape(source.array)}, but out "
            f"is {type_name(request.out)} of shape {np.shape(request.out.array)}")
    if overlap(source, request.out) and not same_memory(&source.part, source, request.out):
        raise ValueError("get_accumulate: x and out overlap in memory without being the same")
    return launch(request, source, offset, deadline)


cdef cnp.ndarray converted_numbers(WindowState state, int rank, tuple values, str call):
    cdef cnp.ndarray cell = cell_for(state, rank)
    cdef cnp.ndarray items = np.zeros(len(values), cell.descr)
    cdef int index
    for index in range(len(values)):
        convert(items.data + index * cnp.PyArray_ITEMSIZE(cell), cell,
                state.exposure.site.targets[rank].dtype, rank, values[index], call)
    return items


cdef cnp.ndarray stacked_items(WindowState state, int rank, tuple values, str call):
    cdef Buffer value, item
    cdef list items = []
    for given in values:
        value = operand(state, rank, given, call)
        if cnp.PyArray_SIZE(value.array) != 1:
            raise ValueError(f"{call} takes one item, not an array of {np.shape(value.array)}")
        item = as_buffer(np.empty((), host_arrays.numpy_bfloat16() if (
            value.part.descriptor.dtype == BFLOAT16) else value.array.dtype))
        if items and item.array.dtype != items[0].dtype:
            raise TypeError(f"{call}: the items have dtypes {items[0].dtype} and {type_name(item)}")
        if not copy_part(&item.part, &value.part):
            raise device_error(call)
        items.append(item.array)
    return np.stack(items)


cdef Request start_fetching(
        WindowState state, str call, tuple values, rank, offset, int op, double deadline):
    """An operation on one item, whose old value is the result."""
    cdef AccessRequest request = new_access(state, call, rank, op, True)
    cdef cnp.ndarray items
    if not state.dynamic and is_number(values[0]) and is_number(values[len(values) - 1]):
        items = converted_numbers(state, request.rank, values, call)
    else:
        items = stacked_items(state, request.rank, values, call)
    request.source = as_buffer(items)
    request.out = as_buffer(np.empty((), items.descr))
    request.gives_item = True
    return launch(request, request.out, offset, deadline)
