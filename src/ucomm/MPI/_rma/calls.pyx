"""The calls of MPI.Win that must be quick: its accesses, and those for passive targets.

They check MPI's arguments, and describe them for the code that both APIs share. To the engine the
window's memory is bytes, which an access may take as items of any type.
"""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.ref cimport PyObject
from libc.math cimport fabs
from libc.stdint cimport int64_t

from ucomm._util.arguments cimport natural
from ucomm.collectives.base.free_list cimport FreeList, take_from
from ucomm.core.buffers.buffer cimport device_error
from ucomm.core.datatype.layout cimport Layout
from ucomm.core.datatype.reduction cimport op_suits
from ucomm.core.datatype.view cimport OPAQUE, BufferView, describe_bytes
from ucomm.core.rma.protocol cimport ANY_TYPE
from ucomm.core.rma.state cimport (
    EXCLUSIVE, KEEP, REPLACE, SHARED, SWAP_IF, UNLOCKED, RmaArgs, Target, read_any)
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.system cimport full_fence
from ucomm.core.transport.engine cimport DOES_NOT_FIT, DONE
from ucomm.core.worker.request cimport NEVER, before_returning
from ucomm.MPI._base.comm_state cimport PROC_NULL
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport MessageSpec, copy_packed, packed_copy, product_overflows
from ucomm.MPI._datatype.msgspec cimport parse_whole
from ucomm.MPI._datatype.typemap cimport OpState, TypeMap, typemap_of
from ucomm.MPI._p2p.requests cimport pending
from ucomm.MPI._rma.state cimport WinState, state_of
from ucomm.runtime.rma.sync cimport acquire, flush, release
from ucomm.runtime.rma.window cimport (
    RmaRequest, complete_at_once, has_epoch, init_args, new_request_pool)

import numpy as np

from ucomm.core.datatype import layout as layouts
from ucomm.errors import Error
from ucomm.MPI._base import constants
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._base.errors import failure
from ucomm.MPI._coll import ops

cdef object REPLACING = ops.REPLACE._state
cdef object KEEPING = ops.NO_OP._state
cdef int LOCK_EXCLUSIVE = constants.LOCK_EXCLUSIVE, LOCK_SHARED = constants.LOCK_SHARED

cdef enum:  # how a call differs from Put or Accumulate
    FETCHES = 1  # it reads the target's items
    SINGLE = 2  # it takes one item
    WITH_REQUEST = 4

cdef extern from *:
    const int64_t ADDRESS_LIMIT "((int64_t)1 << 62)"

cdef struct TargetSpec:  # the target's items, as the call names them
    int64_t displacement
    int64_t count
    PyObject* typemap  # borrowed from an argument


# Accesses

cdef inline object put_or_get(Handle win, str call, int flags, origin, int rank, target):
    cdef WinState state
    cdef RmaArgs args
    cdef MessageSpec message
    cdef TargetSpec items
    owner = layout = None
    try:
        state = state_of(win, call)
        if begin(&args, state, call, rank, KEEP if flags & FETCHES else REPLACE, False, flags):
            owner = parse_whole(&args.result if flags & FETCHES else &args.source, &message, origin,
                                flags & FETCHES)
            parse_target(&items, call, target, &message)
            layout = find_target(&args, state, call, &items)
            fit_blocks(&args, call, "origin")
        if not complete(&args, state, flags):
            return post_request(&args, win, state, call, flags, owner, None, layout)
    except Error as error:
        raise report(win, error) from None


cdef object update(Handle win, str call, int flags, origin, result, int rank, target, op):
    """Carry out an Accumulate, a Get_accumulate or a Fetch_and_op."""
    cdef WinState state
    cdef OpState action
    cdef RmaArgs args
    cdef MessageSpec given, taken
    cdef MessageSpec* model = &given
    cdef TargetSpec items
    source = output = layout = None
    try:
        state = state_of(win, call)
        action = state_of_op(op, call)
        if begin(&args, state, call, rank, op_code(action), True, flags):
            if origin is None and args.op == KEEP and args.fetches:
                model = &taken
            else:
                source = parse_whole(&args.source, &given, origin, False)
            if args.fetches:
                output = parse_whole(&args.result, &taken, result, True)
                if flags & SINGLE:
                    require_single(call, model, &taken)
                if args.op == KEEP and model.count == 0:
                    model = &taken
            parse_target(&items, call, target, model)
            layout = find_target(&args, state, call, &items)
            fit_blocks(&args, call, "result")
        if args.nbytes:
            describe_type(&args, call, items.typemap)
            if args.op != KEEP:
                require_same_type(call, items.typemap, given.typemap)
            if args.fetches:
                require_same_type(call, items.typemap, taken.typemap)
            if args.op < REPLACE and not op_suits(args.op, (<TypeMap>items.typemap).dtype):
                update_pairs(&args, state, call, action, <TypeMap>items.typemap, layout)
        if not complete(&args, state, flags):
            return post_request(&args, win, state, call, flags, source, output, layout)
    except Error as error:
        raise report(win, error) from None


cdef object compare_and_swap(Handle win, origin, compare, result, int rank, displacement):
    cdef str call = "Compare_and_swap"
    cdef WinState state
    cdef RmaArgs args
    cdef MessageSpec taken
    cdef TargetSpec items
    output = layout = None
    try:
        state = state_of(win, call)
        if begin(&args, state, call, rank, SWAP_IF, True, FETCHES):
            output = parse_whole(&args.result, &taken, result, True)
            if (<TypeMap>taken.typemap).base is not <TypeMap>taken.typemap and (
                    (<TypeMap>taken.typemap).elements != 1):
                raise failure(constants.ERR_TYPE, f"{call}: the datatype must be predefined")
            read_operand(&args, 0, call, origin, &taken)
            read_operand(&args, 1, call, compare, &taken)
            args.source.data, args.source.layout = <char*>args.operands, NULL
            parse_target(&items, call, displacement, &taken)
            layout = find_target(&args, state, call, &items)
            describe_type(&args, call, taken.typemap)
        if not complete(&args, state, 0):
            post_request(&args, win, state, call, 0, None, output, layout)
    except Error as error:
        raise report(win, error) from None


# Posting

@cython.final
@cython.internal
cdef class WinAccess(RmaRequest):
    """The request of an access, which gives an address outside the window MPI's error class."""

    cdef object finalize(self):
        if self.operation.outcome != DOES_NOT_FIT:
            return RmaRequest.finalize(self)
        self.source = self.output = None
        raise failure(
            constants.ERR_RMA_RANGE,
            f"{self.call}: that is not within a buffer that rank {self.access.args.rank} has "
            "attached")


cdef FreeList free_requests = new_request_pool(WinAccess)


cdef inline bint complete(RmaArgs* args, WinState state, int flags) except -1:
    """Carry out an access that needs no message. Returns whether the call needs no request."""
    return complete_at_once(state.inner, args, NEVER) and not flags & WITH_REQUEST


cdef object post_request(
        RmaArgs* args, Handle win, WinState state, str call, int flags, source, output, layout):
    """Start the request. If the program gets none, the next flush waits for any answer."""
    cdef WinAccess request = <WinAccess>take_from(free_requests)
    request.source, request.output, request.layout = source, output, layout
    request.start(state.inner, call, args)
    if flags & WITH_REQUEST:
        return pending(request.release_to_caller(), win)
    if request.access.confirms and request.operation.outcome != DONE:
        state.remember(request.release_to_caller())
    else:
        request.run(NEVER)


# Arguments

cdef inline bint begin(RmaArgs* args, WinState state, str call, int rank, int op, bint atomic,
                       int flags) except -1:
    """Check that an epoch is open on the rank, and begin to describe the access.

    Returns False for PROC_NULL, which makes it an empty access to the caller's own rank.
    """
    init_args(args, state.rank if rank == PROC_NULL else rank, op, atomic, flags & FETCHES)
    args.dtype, args.fingerprint, args.itemsize, args.nbytes = OPAQUE, ANY_TYPE, 1, 0
    if rank == PROC_NULL:
        return False
    if not 0 <= rank < state.rma.size:
        state.refuse_rank(rank, call)
    if not has_epoch(state.rma, rank):
        refuse_without_epoch(call, rank)
    return True


cdef int refuse_without_epoch(str call, int rank) except -1:
    raise failure(
        constants.ERR_RMA_SYNC,
        f"{call}: no epoch is open on rank {rank}; call Fence, Lock or Start first")


cdef inline OpState state_of_op(op, str call):
    cdef object state = (<Handle>op)._state if isinstance(op, Handle) else None
    if type(state) is not OpState:
        state = ops.Op._state_of(op, call)
    if not (<OpState>state).name:
        raise failure(constants.ERR_OP, f"{call}: a window takes only predefined operations")
    return <OpState>state


cdef inline int op_code(OpState action) noexcept:
    """Return the engine's op, which is negative for MINLOC and MAXLOC."""
    return REPLACE if action is REPLACING else KEEP if action is KEEPING else action.code


cdef int64_t clamped(number) except? -1:
    """Convert an integer. One that is beyond 64 bits becomes one that no window holds."""
    cdef int overflow
    cdef int64_t value = PyLong_AsLongLongAndOverflow(PyNumber_Index(number), &overflow)
    return overflow * ADDRESS_LIMIT if overflow else value


cdef inline int parse_target(
        TargetSpec* items, str call, target, const MessageSpec* model) except -1:
    """Parse ``displacement`` or ``(displacement, count, datatype)``. The rest is the model's."""
    items[0] = TargetSpec(0 if target is None else natural(target), model.count, model.typemap)
    if items.displacement < 0:
        items.displacement = 0
        parse_target_fields(items, call, target)
    return 0


cdef int parse_target_fields(TargetSpec* items, str call, target) except -1:
    if not isinstance(target, (list, tuple)):
        if not PyIndex_Check(target):
            raise ValueError(
                f"{call}: the target is a displacement or (displacement, count, datatype), "
                f"not {target!r}")
        target = (target,)
    cdef tuple fields = tuple(target)
    if len(fields) > 3:
        raise ValueError(f"{call}: the target has {len(fields)} items, not up to 3")
    if len(fields) > 0 and fields[0] is not None:
        items.displacement = clamped(fields[0])
    if len(fields) > 1:
        items.count = clamped(fields[1])
    if items.count < 0:
        raise failure(constants.ERR_COUNT, f"{call}: the target's count is negative")
    if len(fields) < 3:
        return 0
    cdef TypeMap typemap = typemap_of(fields[2], call)
    if not typemap.committed:
        raise failure(
            constants.ERR_TYPE,
            f"{call}: the target's datatype has been freed, or still needs Commit()")
    items.typemap = <PyObject*>typemap
    return 0


cdef inline Layout find_target(RmaArgs* args, WinState state, str call, const TargetSpec* items):
    """Find the target's bytes. Returns their layout, or None if they are one run."""
    cdef Target* target = &state.rma.targets[args.rank]
    if (product_overflows(items.count, (<TypeMap>items.typemap).size, &args.nbytes)
            or args.nbytes >= ADDRESS_LIMIT):
        refuse_range(args, state, call, items)
    if args.nbytes == 0:
        return None
    if (product_overflows(items.displacement, target.disp_unit, &args.start)
            or not -ADDRESS_LIMIT < args.start < ADDRESS_LIMIT):
        refuse_range(args, state, call, items)
    args.low, args.high = args.start, args.start + args.nbytes
    cdef Layout layout = None if (<TypeMap>items.typemap).dense else (
        find_layout(args, state, call, items))
    if args.low < 0 or args.high > (ADDRESS_LIMIT if state.inner.dynamic else target.nbytes):
        refuse_range(args, state, call, items)
    return layout


cdef Layout find_layout(RmaArgs* args, WinState state, str call, const TargetSpec* items):
    """Set the layout and the bounds of items that have gaps."""
    cdef TypeMap typemap = <TypeMap>items.typemap
    if <double>items.count * fabs(typemap.extent) >= ADDRESS_LIMIT:
        refuse_range(args, state, call, items)
    cdef Layout layout = typemap.layout if items.count == 1 else (
        layouts.contiguous(items.count, typemap.layout))
    cdef int64_t last = (items.count - 1) * typemap.extent
    args.low = args.start + typemap.true_low + min(last, 0)
    args.high = args.start + typemap.true_high + max(last, 0)
    args.layout = layout.node
    return layout


cdef int refuse_range(
        const RmaArgs* args, WinState state, str call, const TargetSpec* items) except -1:
    cdef TypeMap typemap = <TypeMap>items.typemap
    start = items.displacement * state.units[args.rank]  # in Python's integers, which cannot wrap
    last = (<object>items.count - 1) * typemap.extent
    low, high = start + typemap.true_low + min(last, 0), start + typemap.true_high + max(last, 0)
    raise failure(
        constants.ERR_RMA_RANGE,
        f"{call}: bytes {low} to {high} lie outside rank {args.rank}'s window" + (
            "" if state.inner.dynamic else
            f" of {state.rma.targets[args.rank].nbytes}; displacements count its "
            "disp_unit"))


cdef inline int fit_blocks(RmaArgs* args, str call, str result_name) except -1:
    """Check that the data fits where it goes. As in a receive, there may be room for more."""
    if args.op != KEEP:
        if args.source.descriptor.nbytes > args.nbytes:
            refuse_size(call, args.source.descriptor.nbytes, "target", args.nbytes)
        args.nbytes = args.source.descriptor.nbytes
    if args.fetches and args.nbytes > args.result.descriptor.nbytes:
        refuse_size(call, args.nbytes, result_name, args.result.descriptor.nbytes)
    return 0


cdef int refuse_size(str call, int64_t nbytes, str whose, int64_t capacity) except -1:
    raise failure(constants.ERR_TRUNCATE,
                  f"{call}: {nbytes} bytes do not fit the {whose}'s {capacity}")


# Atomic operations

cdef inline int describe_type(RmaArgs* args, str call, PyObject* typemap) except -1:
    cdef int dtype = (<TypeMap>typemap).dtype
    if (<TypeMap>typemap).base is not None:
        args.itemsize = (<TypeMap>typemap).base.size
    elif dtype >= 0:
        args.itemsize = (<TypeMap>typemap).size // (<TypeMap>typemap).elements
    else:
        raise failure(constants.ERR_TYPE, f"{call}: the target's datatype mixes predefined types")
    args.dtype = OPAQUE if dtype < 0 else dtype
    return 0


cdef inline int require_same_type(str call, PyObject* target, PyObject* own) except -1:
    return 0 if own == target else require_same_elements(call, <TypeMap>target, <TypeMap>own)


cdef int require_same_elements(str call, TypeMap target, TypeMap own) except -1:
    if own.dtype != target.dtype or (target.dtype < 0 and own.base is not target.base):
        raise failure(
            constants.ERR_TYPE,
            f"{call}: the target's items are of {(target.base or target).name or 'a mixture'}, "
            f"but a buffer's of {(own.base or own).name or 'a mixture'}")
    return 0


cdef inline int require_single(
        str call, const MessageSpec* given, const MessageSpec* taken) except -1:
    if given.count != 1 or taken.count != 1:
        raise ValueError(f"{call} takes one item, but got {given.count} and {taken.count}")
    if given.typemap != taken.typemap:
        raise ValueError(f"{call}: the buffers have different datatypes")
    return 0


cdef inline int read_operand(
        RmaArgs* args, int index, str call, spec, const MessageSpec* taken) except -1:
    """Copy the item of an argument of Compare_and_swap to its place among the operands."""
    cdef MessageSpec given
    cdef BufferView view
    _owner = parse_whole(&view, &given, spec, False)
    require_single(call, &given, taken)
    cdef int64_t size = view.descriptor.nbytes
    if not read_any(<char*>args.operands + index * size, &view, 0, size):
        raise device_error("reading a device array")
    return 0


cdef int update_pairs(RmaArgs* whole, WinState state, str call, OpState action, TypeMap typemap,
                      Layout layout) except -1:
    """Carry out MINLOC or MAXLOC, which the engine lacks, and leave the access empty.

    Each pair is combined here, and swapped in until no other rank has changed it meanwhile.
    """
    ops.require_suitable(action, typemap)
    cdef TypeMap pair = typemap.base
    cdef BufferView packed
    old = bytearray()
    for index, item in enumerate(packed_copy(&whole.source).reshape(-1, pair.size)):
        offset = index * pair.size
        start = whole.start + (offset if layout is None else layout.run_at(offset)[0])
        expected, found = None, bytearray(item)
        while expected != found:
            expected = found
            best = ops.reduce_packed(action, pair, 1, [np.array(expected), item])
            found = swap_pair(state, call, whole.rank, start, pair, bytearray(best) + expected)
        old += found
    if whole.fetches:
        describe_bytes(&packed, <bytearray>old, len(old))
        copy_packed(&whole.result, &packed)
    whole.nbytes = 0
    return 0


cdef bytearray swap_pair(
        WinState state, str call, int rank, int64_t start, TypeMap pair, bytearray operands):
    """Compare and swap one pair, and return what was there. The new one is first in ``operands``.
    """
    cdef WinAccess request = <WinAccess>take_from(free_requests)
    cdef bytearray found = bytearray(pair.size)
    cdef RmaArgs args
    begin(&args, state, call, rank, SWAP_IF, True, FETCHES)
    args.layout = pair.layout.node
    args.start = args.low = start
    args.high = start + pair.true_high
    args.nbytes = args.itemsize = pair.size
    describe_bytes(&args.source, operands, len(operands))
    describe_bytes(&args.result, found, pair.size)
    complete_at_once(state.inner, &args, NEVER)
    request.source, request.output, request.layout = operands, found, pair.layout
    request.start(state.inner, call, &args)
    request.run(NEVER)
    return found


# The methods

cdef int synchronize(Handle win, str call, int rank, int lock_mode, bint unlocks) except -1:
    """Lock, unlock or flush one rank."""
    cdef WinState state
    try:
        state = state_of(win, call)
        if rank == PROC_NULL:
            return 0
        if not 0 <= rank < state.rma.size:
            state.refuse_rank(rank, call)
        if lock_mode != UNLOCKED:
            return acquire(state.inner, rank, lock_mode, NEVER)
        if unlocks:
            release(state.inner, rank, NEVER)
        else:
            flush(state.inner, call, rank, NEVER)
        return state.raise_failures()
    except Error as error:
        raise report(win, error) from None
    except ValueError as error:
        raise report(win, failure(constants.ERR_RMA_SYNC, str(error))) from None


cdef class WinOps(Handle):
    """The base class of Win, with its compiled methods.

    A ``target`` is a displacement, or ``(displacement, count, datatype)``.
    """

    def Put(self, origin, int target_rank, target=None):
        """Write to a rank's window."""
        put_or_get(self, "Put", 0, origin, target_rank, target)

    def Get(self, origin, int target_rank, target=None):
        """Read from a rank's window. The data is there after a flush, or when the epoch ends."""
        put_or_get(self, "Get", FETCHES, origin, target_rank, target)

    def Accumulate(self, origin, int target_rank, target=None, op=ops.SUM):
        """Combine items into a rank's window, each atomically."""
        update(self, "Accumulate", 0, origin, None, target_rank, target, op)

    def Get_accumulate(self, origin, result, int target_rank, target=None, op=ops.SUM):
        """Like ``Accumulate``, and read the items that were there before into ``result``."""
        update(self, "Get_accumulate", FETCHES, origin, result, target_rank, target, op)

    def Fetch_and_op(self, origin, result, int target_rank, target_disp=0, op=ops.SUM):
        """``Get_accumulate`` for one item."""
        update(self, "Fetch_and_op", FETCHES | SINGLE, origin, result, target_rank,
               int(target_disp), op)

    def Compare_and_swap(self, origin, compare, result, int target_rank, target_disp=0):
        """Write one item if it equals ``compare``, and read what it was into ``result``."""
        compare_and_swap(self, origin, compare, result, target_rank, int(target_disp))

    def Rput(self, origin, int target_rank, target=None):
        """``Put``, with a request that finishes when ``origin`` may be reused."""
        return put_or_get(self, "Rput", WITH_REQUEST, origin, target_rank, target)

    def Rget(self, origin, int target_rank, target=None):
        """``Get``, with a request that finishes when the data is there."""
        return put_or_get(self, "Rget", FETCHES | WITH_REQUEST, origin, target_rank, target)

    def Raccumulate(self, origin, int target_rank, target=None, op=ops.SUM):
        """``Accumulate``, with a request that finishes when ``origin`` may be reused."""
        return update(self, "Raccumulate", WITH_REQUEST, origin, None, target_rank, target, op)

    def Rget_accumulate(self, origin, result, int target_rank, target=None, op=ops.SUM):
        """``Get_accumulate``, with a request that finishes when ``result`` is there."""
        return update(self, "Rget_accumulate", FETCHES | WITH_REQUEST, origin, result, target_rank,
                      target, op)

    def Lock(self, int rank, int lock_type=constants.LOCK_EXCLUSIVE, int assertion=0):
        """Wait for the lock on a rank's window. LOCK_SHARED keeps out only exclusive ones."""
        if lock_type != LOCK_EXCLUSIVE and lock_type != LOCK_SHARED:
            raise report(self, failure(
                constants.ERR_LOCKTYPE, f"Lock: {lock_type} is not LOCK_EXCLUSIVE or LOCK_SHARED"))
        synchronize(self, "Lock", rank, SHARED if lock_type == LOCK_SHARED else EXCLUSIVE, False)

    def Unlock(self, int rank):
        """Complete the accesses to a rank, and give up the lock on it."""
        synchronize(self, "Unlock", rank, UNLOCKED, True)

    def Flush(self, int rank):
        """Wait until this rank's accesses to a rank are complete there."""
        synchronize(self, "Flush", rank, UNLOCKED, False)

    def Flush_local(self, int rank):
        """Wait until the buffers of this rank's accesses to a rank may be used."""
        synchronize(self, "Flush_local", rank, UNLOCKED, False)

    def Sync(self):
        """Order this rank's own loads and stores with the other ranks'."""
        cdef WinState state = state_of(self, "Sync")
        state.inner.await_device()
        full_fence()
        state.inner.memory.increment_versions()
        before_returning(state.inner.memory.worker)
