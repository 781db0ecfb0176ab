"""A window's accesses. To the engine its memory is bytes, of which any type is made."""

cimport cython
from cpython.number cimport PyIndex_Check, PyNumber_Index
from libc.stdint cimport int64_t

from ucomm.core.buffers.buffer cimport require_intact
from ucomm.core.datatype.view cimport OPAQUE, Part, describe_bytes, is_plain_run
from ucomm.core.rma.shm cimport access_directly
from ucomm.core.rma.state cimport ACCESS, KEEP, REPLACE, SWAP_IF, Access, Target
from ucomm.core.rma.target cimport ANY_TYPE
from ucomm.core.transport.engine cimport DONE, MISFIT, PENDING
from ucomm.core.worker.request cimport LENGTHY_BYTES, NEVER
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport Span
from ucomm.MPI._datatype.msgspec cimport parse_blocks
from ucomm.MPI._datatype.typemap cimport OpState, TypeMap, typemap_of
from ucomm.MPI._rma.direct_access cimport copy_run, has_epoch
from ucomm.MPI._rma.state cimport WinState
from ucomm.runtime.rma.ops cimport NoteRequest

import numpy as np

from ucomm.core.datatype import layout as layouts
from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure
from ucomm.MPI._coll import ops

cdef object REPLACING = ops.REPLACE._state
cdef object KEEPING = ops.NO_OP._state


@cython.final
cdef class Accessing(NoteRequest):
    cdef object settle(self):
        try:
            if self.operation.outcome == MISFIT:
                raise failure(
                    constants.ERR_RMA_RANGE,
                    f"{self.call}: that is not within a buffer that rank {self.rank} has attached")
            NoteRequest.settle(self)
            require_intact(&self.landing)
        finally:
            self.landing.residence = NULL
            self.kept = None


# The arguments of an access

cdef Accessing new_access(WinState state, str call, int rank):
    cdef Accessing request = Accessing.__new__(Accessing)
    if rank == PROC_NULL:
        request.open(state.inner, call, state.rank, ACCESS)
        return request
    if not has_epoch(state, state.target(rank, call)):
        raise failure(
            constants.ERR_RMA_SYNC,
            f"{call}: no epoch is open on rank {rank}; call Fence, Lock or Start first")
    request.open(state.inner, call, rank, ACCESS)
    request.access.fingerprint = ANY_TYPE
    request.access.dtype = OPAQUE
    request.access.itemsize = 1
    return request


cdef Span take(Accessing request, Part* part, spec, bint writable):
    cdef Span span = parse_blocks(spec, writable, 1)
    request.kept = request.kept, span, span.describe(part, 0, span.count, span.typemap)
    return span


cdef int aim(Accessing request, WinState state, target, Span model) except -1:
    """Find the target's bytes. What ``target`` leaves out is as in ``model``."""
    count, request.typemap = model.count, model.typemap
    if isinstance(target, (list, tuple)):
        if len(target) > 3:
            raise ValueError(f"{request.call}: the target has {len(target)} items, not up to 3")
        if len(target) > 1:
            count = PyNumber_Index(target[1])
        if len(target) > 2:
            request.typemap = typemap_of(target[2], request.call)
        target = target[0] if target else 0
    elif target is not None and not PyIndex_Check(target):
        raise ValueError(
            f"{request.call}: the target is a displacement or (displacement, count, datatype), "
            f"not {target!r}")
    if count < 0:
        raise failure(constants.ERR_COUNT, f"{request.call}: the target's count is negative")
    if not request.typemap.committed:
        raise failure(
            constants.ERR_TYPE,
            f"{request.call}: the target's datatype has been freed, or still needs Commit()")
    start = (0 if target is None else PyNumber_Index(target)) * state.units[request.rank]
    nbytes = count * request.typemap.size
    low, high = start, start + nbytes
    room = (1 << 62) if state.inner.dynamic else (
        state.inner.exposure.site.targets[request.rank].nbytes)
    if nbytes == 0:
        return 0
    if not request.typemap.dense and nbytes <= 1 << 62:
        request.layout = layouts.contiguous(count, request.typemap.layout)
        request.access.layout = request.layout.node
        low, high = [start + bound for bound in request.layout.true_bounds]
    if low < 0 or high > room:
        raise failure(
            constants.ERR_RMA_RANGE,
            f"{request.call}: bytes {low} to {high} lie outside rank {request.rank}'s window"
            + ("" if state.inner.dynamic else f" of {room}; displacements count its disp_unit"))
    request.access.start, request.access.low, request.access.high = start, low, high
    request.access.nbytes = nbytes
    return 0


cdef int require_room(Accessing request, int64_t room, str whose) except -1:
    if request.access.nbytes > room:
        raise failure(
            constants.ERR_TRUNCATE,
            f"{request.call}: {request.access.nbytes} bytes do not fit the {whose}'s {room}")
    return 0


cdef int send_source(Accessing request) except -1:
    """Like a receive, the target may name more items than come."""
    cdef int64_t room = request.access.nbytes
    request.access.nbytes = request.source.descriptor.nbytes
    request.access.source = &request.source
    return require_room(request, room, "target")


cdef int fetch(Accessing request, str whose) except -1:
    request.access.result = &request.landing
    request.access.fetches = True
    return require_room(request, request.landing.descriptor.nbytes, whose)


cdef OpState state_of_op(op, str call):
    cdef object state = (<Handle>op)._state if isinstance(op, Handle) else None
    if type(state) is not OpState:
        state = ops.Op._state_of(op, call)
    if not (<OpState>state).name:
        raise failure(constants.ERR_OP, f"{call}: a window takes only predefined operations")
    return <OpState>state


cdef int make_atomic(Accessing request, Span origin, Span result) except -1:
    cdef TypeMap typemap = request.typemap
    cdef Span span
    request.access.atomic = True
    if request.access.nbytes == 0:
        return 0
    if typemap.base is None and typemap.dtype < 0:
        raise failure(
            constants.ERR_TYPE, f"{request.call}: the target's datatype mixes predefined types")
    request.access.itemsize = (
        typemap.size // typemap.elements if typemap.base is None else typemap.base.size)
    request.access.dtype = OPAQUE if typemap.dtype < 0 else typemap.dtype
    for span in origin, result:
        if span is not None and (span.typemap.dtype != typemap.dtype or (
                typemap.dtype < 0 and span.typemap.base is not typemap.base)):
            theirs, ours = [(each.base or each).name or "a mixture" for each in (
                typemap, span.typemap)]
            raise failure(
                constants.ERR_TYPE,
                f"{request.call}: the target's items are of {theirs}, but a buffer's of {ours}")
    return 0


# Carrying it out

cdef Accessing launch(Accessing request, WinState state):
    cdef Access* access = &request.access
    cdef Target* target = &state.inner.exposure.site.targets[request.rank]
    cdef Part* own = access.result if access.fetches else access.source
    access.confirms = access.fetches or state.inner.dynamic  # only its target knows the bounds
    request.lengthy = access.nbytes > LENGTHY_BYTES
    if target.peer.absence != PENDING or access.nbytes == 0:
        access.operation.outcome = target.peer.absence or DONE
    elif not state.inner.exposure.site.direct:
        request.send()
    elif access.atomic or access.layout != NULL or not is_plain_run(own):
        access_directly(state.inner.exposure, request.rank, access, NEVER)
    else:
        copy_run(target.data + access.start, own.data, access.nbytes, not access.fetches)
        access.operation.outcome = DONE
    return request


cdef Accessing start_copying(WinState state, str call, origin, int rank, target, bint writes):
    cdef Accessing request = new_access(state, call, rank)
    if rank != PROC_NULL:
        request.access.op = REPLACE if writes else KEEP
        aim(request, state, target, take(
            request, &request.source if writes else &request.landing, origin, not writes))
        send_source(request) if writes else fetch(request, "origin")
    return launch(request, state)


cdef Accessing start_updating(
        WinState state, str call, origin, result, bint fetches, int rank, target, op, bint single):
    cdef Accessing request = new_access(state, call, rank)
    cdef OpState action = state_of_op(op, call)
    cdef Span given = None, taken = None
    if rank == PROC_NULL:
        return launch(request, state)
    if origin is not None or action is not KEEPING or not fetches:
        given = take(request, &request.source, origin, False)
    if fetches:
        taken = take(request, &request.landing, result, True)
    if single:
        require_single(call, taken if given is None else given, taken)
    aim(request, state, target, taken if given is None or (
        action is KEEPING and fetches and given.count == 0) else given)
    if action is not KEEPING:
        send_source(request)
    if fetches:
        fetch(request, "result")
    make_atomic(request, None if action is KEEPING else given, taken)
    if action is KEEPING or action is REPLACING:
        request.access.op = KEEP if action is KEEPING else REPLACE
    elif action.engine_folds(request.typemap):
        request.access.op = action.code
    elif request.access.nbytes:
        ops.require_suitable(action, request.typemap)
        update_pairs(request, state, action, given, taken)
        request.access.nbytes = 0
    return launch(request, state)


cdef int require_single(str call, Span span, Span result) except -1:
    if span.count != 1 or result.count != 1:
        raise ValueError(f"{call} takes one item, but got {span.count} and {result.count}")
    if span.typemap is not result.typemap:
        raise ValueError(f"{call}: the buffers have different datatypes")
    return 0


cdef Accessing start_swap(Accessing request, WinState state, bytearray operands):
    """``operands`` holds the new item, and then the one that must be there."""
    request.kept = request.kept, operands
    describe_bytes(&request.source, operands, len(operands))
    request.access.source = &request.source
    request.access.op = SWAP_IF
    fetch(request, "result")
    return launch(request, state)


cdef Accessing start_comparing(WinState state, origin, compare, result, int rank, displacement):
    cdef Accessing request = new_access(state, "Compare_and_swap", rank)
    cdef Span span
    if rank == PROC_NULL:
        return launch(request, state)
    cdef Span taken = take(request, &request.landing, result, True)
    operands = bytearray()
    for spec in origin, compare:
        span = parse_blocks(spec, False, 1)
        require_single(request.call, span, taken)
        operands += span.pack().data
    if taken.typemap.base is not taken.typemap and taken.typemap.elements != 1:
        raise failure(constants.ERR_TYPE, "Compare_and_swap: the datatype must be predefined")
    aim(request, state, int(displacement), taken)
    make_atomic(request, None, None)
    return start_swap(request, state, operands)


cdef int update_pairs(
        Accessing whole, WinState state, OpState action, Span given, Span taken) except -1:
    """The engine has no MINLOC or MAXLOC, so each pair is swapped in until that succeeds."""
    cdef TypeMap pair = whole.typemap.base
    cdef Accessing request
    cdef Access* access
    offered = given.pack().reshape(-1, pair.size)
    old = bytearray()
    for index, item in enumerate(offered):
        offset = index * pair.size
        start = whole.access.start + (offset if whole.layout is None else (
            whole.layout.run_at(offset)[0]))
        expected, found = None, bytearray(item)
        while expected != found:
            expected, found = found, bytearray(pair.size)
            best = ops.fold_packed(action, pair, 1, [np.array(expected), item])
            request = new_access(state, whole.call, whole.rank)
            request.layout, request.kept, access = pair.layout, (found,), &request.access
            access.layout, access.atomic = pair.layout.node, True
            access.start = access.low = start
            access.high = start + pair.layout.true_bounds[1]
            access.nbytes = access.itemsize = pair.size
            describe_bytes(&request.landing, <bytearray>found, pair.size)
            start_swap(request, state, bytearray(best) + expected).run(NEVER)
        old += found
    if taken is not None:
        taken.unpack(np.array(old))
    return 0


cdef int conclude(Accessing request, WinState state) except -1:
    """End a call that returns no request. An answer is left for the next flush to wait for."""
    if request.access.confirms and request.access.operation.outcome != DONE:
        state.remember(request.release_to_caller())
    else:
        request.run(NEVER)
    return 0
