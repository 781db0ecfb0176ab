"""The reducing calls: from arrays, containers and objects to the engine's collectives."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from ucomm._util.arguments cimport counts_argument, even_counts
from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLREDUCE, CONTAINER, EXSCAN, FUNCTION_OP, GATHER, REDUCE, REDUCE_SCATTER, SCAN,
    kind_name, sign_shape)
from ucomm.collectives.calls.flat cimport Flat, fuse_flat
from ucomm.collectives.calls.gather cimport gather_payloads
from ucomm.collectives.calls.results cimport Listing, guard, require_rows, require_total
from ucomm.collectives.tasks.composite cimport new_program
from ucomm.collectives.tasks.request cimport Collective, Reduction, new_reduction
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport (
    Buffer, as_buffer, as_output, device_buffers, overlap, require_disjoint, same_memory,
    same_shape, same_type, type_name)
from ucomm.core.buffers.serialize cimport as_target, fill, fuse, gate_of
from ucomm.core.datatype.reduction cimport BFLOAT16, FLOAT16, MEAN, SUM, op_suits
from ucomm.core.datatype.view cimport OPAQUE, Part
from ucomm.core.sys.interrupts cimport despite_interrupt
from ucomm.core.sys.system cimport mix

import functools
import itertools

import numpy as np

from ucomm.collectives.calls import pytree, object_reduce
from ucomm.collectives.calls.dict_keys import KeyNames
from ucomm.core.arrays import host_arrays, subclasses
from ucomm.core.buffers import containers as composites
from ucomm.core.datatype.reduction import OP_NAMES

cnp.import_array()

cdef dict OPS = {name: code for code, name in enumerate(OP_NAMES)}
cdef str DEFAULT_OP = "sum"
# Called with two payloads, these would take the second for a start value or an axis.
cdef tuple REDUCE_ONE_ARRAY = (sum, np.sum, np.prod, np.min, np.max, np.mean)


cdef inline int op_code(op, int kind) except -1:
    if op is DEFAULT_OP:
        return SUM
    if isinstance(op, str):
        if op not in OPS:
            raise ValueError(
                f"{kind_name(kind)}: there is no op {op!r}; use a function or one of "
                f"{', '.join(OP_NAMES)}")
        return OPS[op]
    if not callable(op):
        raise TypeError(f"{kind_name(kind)}: op must be a name or a function, not {op!r}")
    if op in REDUCE_ONE_ARRAY:
        raise TypeError(
            f"{kind_name(kind)}: the function {op.__name__} does not combine two payloads; "
            f"pass the op's name as a string, such as 'sum'")
    return FUNCTION_OP


cdef inline int contributors(Team team, int kind, int root) noexcept:
    """How many ranks' inputs make up this rank's result; 0 if it gets none."""
    if kind == SCAN or kind == EXSCAN:
        return team.queue.rank + (kind == SCAN)
    return team.queue.size if kind != REDUCE or team.queue.rank == root else 0


cdef inline Buffer as_operand(x):
    """None for what is reduced by its own operators."""
    cdef Buffer buffer = as_buffer(x)
    if buffer is not None and buffer.part.descriptor.dtype == OPAQUE and (
            subclasses.own_hooks(type(x))):
        return None
    return buffer


cdef inline Buffer as_both(x, out):
    """The input and output of a device array that is reduced in place; else None.

    Parsing one asks its library and the driver, which costs too much to be done twice.
    """
    if out is not x or type(x) is cnp.ndarray or type(x) not in host_arrays.LIBRARY_OF_TYPE or (
            subclasses.own_hooks(type(x)) or not host_arrays.is_on_device(x)):
        return None
    return as_output(x, "out")


cdef inline int require_suitable(int kind, int op, Buffer input) except -1:
    if input.part.descriptor.dtype == OPAQUE or not op_suits(op, input.part.descriptor.dtype):
        raise TypeError(
            f"{kind_name(kind)}: op {OP_NAMES[op]!r} does not suit an array of "
            f"{type_name(input)}; convert it to a dtype that it suits")
    return 0


cdef inline int require_same_type(int kind, Buffer input, Buffer output) except -1:
    if not same_type(input, output):
        raise TypeError(
            f"{kind_name(kind)}: x has dtype {type_name(input)}, but out has {type_name(output)}")
    return 0


cdef inline Buffer matching_output(int kind, Buffer input, out):
    if out is None:
        return input.new_like(input.array.ndim, <int64_t*>input.array.shape)
    cdef Buffer output = as_output(out, "out")
    require_same_type(kind, input, output)
    if not same_shape(input, output, 0):
        raise ValueError(
            f"{kind_name(kind)}: x has shape {np.shape(input.array)}, "
            f"but out has {np.shape(output.array)}")
    return output


cdef inline int require_same_or_apart(int kind, Buffer input, Buffer output) except -1:
    if overlap(input, output) and not same_memory(&input.part, input, output):
        raise ValueError(
            f"{kind_name(kind)}: x and out overlap in memory without being the same array")
    return 0


cdef Reduction array_reduction(
        Team team, int kind, int op, int root, Buffer input, Buffer output, int64_t itemsize,
        bint reproducible):
    cdef Reduction request = new_reduction(team, kind, root, input, output)
    cdef int dtype = input.part.descriptor.dtype
    request.state.op = request.task.signature.op = op
    request.state.dtype = request.task.signature.dtype = dtype
    request.state.itemsize = itemsize
    request.state.count = input.part.descriptor.nbytes // itemsize
    # The 16-bit floats may be rounded only once, and a prefix has its own divisor.
    request.ordered = reproducible or dtype == FLOAT16 or dtype == BFLOAT16 or (
        op == MEAN and (kind == SCAN or kind == EXSCAN))
    if input.array is not None:
        sign_shape(&request.task.signature, input.array.ndim, <int64_t*>input.array.shape)
    return request


cdef Collective reduction(Team team, int kind, x, op, int root, out, bint reproducible):
    cdef int code = op_code(op, kind)
    cdef bint gets_result = contributors(team, kind, root)
    cdef Buffer output = as_both(x, out) if gets_result and code != FUNCTION_OP else None
    cdef Buffer input = output if output is not None or code == FUNCTION_OP else as_operand(x)
    if input is None:
        if not gets_result:
            out = None
        if code != FUNCTION_OP and isinstance(x, composites.CONTAINERS) and (
                type(x) is dict or type(x) is list
                or not composites.is_one_value(type(x), OP_NAMES[code])):
            return flat_reduction(team, kind, x, code, root, out, reproducible) or (
                container_reduction(team, kind, x, code, root, out, reproducible))
        return object_reduction(team, kind, x, op, code, root, out)
    require_suitable(kind, code, input)
    if gets_result and output is None:
        output = matching_output(kind, input, out)
        if out is not None and out is not x:
            require_same_or_apart(kind, input, output)
    return array_reduction(
        team, kind, code, root, input, output, cnp.PyArray_ITEMSIZE(input.array), reproducible)


cdef Collective scattered_reduction(Team team, x, op, counts, out, bint reproducible):
    cdef int code = op_code(op, REDUCE_SCATTER)
    cdef Buffer input = require_rows(x, "reduce_scatter")
    cdef int size = team.queue.size
    cdef int rank = team.queue.rank
    cdef cnp.ndarray cuts = even_counts(input.array.shape[0], size) if counts is None else (
        counts_argument(counts, size, "reduce_scatter", "counts"))
    cdef int64_t* bounds = <int64_t*>cuts.data
    require_total(bounds[size], input, "reduce_scatter")
    cdef Buffer output = None if out is None else as_output(out, "out")
    if out is not None:
        require_own_rows_or_apart(input, output, bounds[rank], bounds[rank + 1])
    cdef uint64_t hashed = 0
    cdef int index
    for index in range(size + 1):
        hashed = mix(hashed, bounds[index] + 1)

    cdef Listing gathering
    if code == FUNCTION_OP:
        gathering = gather_for(team, REDUCE_SCATTER, x, code, -1)
        gathering.task.signature.detail = hashed
        gathering.settles_early = out is not None
        guard(gathering, output)
        gathering.convert = functools.partial(
            fold_rows, op, bounds[size], slice(bounds[rank], bounds[rank + 1]), out)
        return gathering

    require_suitable(REDUCE_SCATTER, code, input)
    if out is None:
        output = input.new_rows(bounds[rank + 1] - bounds[rank])
    require_same_type(REDUCE_SCATTER, input, output)
    cdef Reduction request = array_reduction(
        team, REDUCE_SCATTER, code, -1, input, output, cnp.PyArray_ITEMSIZE(input.array),
        reproducible)
    cdef int64_t row_items = request.state.count // max(1, bounds[size])
    for index in range(size + 1):
        bounds[index] *= row_items
    request.task.signature.detail = hashed
    request.cuts = cuts
    request.state.cuts = bounds
    return request


cdef inline int require_own_rows_or_apart(
        Buffer input, Buffer output, int64_t start, int64_t stop) except -1:
    cdef Part own
    if not same_shape(input, output, 1) or output.array.shape[0] != stop - start:
        shape = (stop - start, *np.shape(input.array)[1:])
        raise ValueError(
            f"reduce_scatter: this rank's part has shape {shape}, "
            f"but out has {np.shape(output.array)}")
    if overlap(input, output):
        input.describe_rows(&own, start, stop)
        if not same_memory(&own, input, output):
            raise ValueError("reduce_scatter: out overlaps x without being this rank's part")
    return 0


# Numbers, objects and function ops: the payloads are gathered, and folded where they are wanted.

cdef Listing gather_for(Team team, int kind, x, int code, int root):
    cdef Listing request = gather_payloads(
        team, kind, GATHER if kind == REDUCE else ALLGATHER, x, root)
    request.task.signature.op = code
    request.may_change_items = code == FUNCTION_OP
    return request


cdef int require_fillable(str call, x) except -1:
    if x is None or type(x) in (bool, int, float, complex):
        raise TypeError(
            f"{call}: x is {x!r}, which has no dtype and cannot fill out; pass an array as x")
    return 0


cdef Collective object_reduction(Team team, int kind, x, op, int code, int root, out):
    cdef str call = kind_name(kind)
    cdef Buffer input, output
    if code != FUNCTION_OP:
        object_reduce.check(call, op, x)
    if out is not None:
        if code != FUNCTION_OP:
            require_fillable(call, x)
        input, output = as_buffer(x), as_target(out, "out")
        if input is not None and output is not None:
            require_same_or_apart(kind, input, output)
    cdef Listing request = gather_for(team, kind, x, code, root)
    request.settles_early = out is not None
    guard(request, gate_of(out))
    request.convert = functools.partial(
        fold_payloads, call, op, contributors(team, kind, root), out)
    return request


cdef object fold_by_function(op, payloads):
    """The function may only queue its work, and on another stream than the result's reader has."""
    result = functools.reduce(op, payloads)
    cdef Buffer gate = gate_of(result)
    if gate is not None:
        device_buffers().wait_for(gate)
    return result


def fold_payloads(call, op, count, out, payloads):
    if count == 0:
        return None
    if callable(op):
        result = fold_by_function(op, itertools.islice(payloads, count))
    else:
        result = object_reduce.fold(call, op, payloads[:count])
    return result if out is None else fill(out, result, call, True)


def fold_rows(op, total, rows, out, payloads):
    result = fold_by_function(op, payloads)
    if np.shape(result)[:1] != (total,):
        raise ValueError(
            f"reduce_scatter: x has {total} rows, but op returned shape {tuple(np.shape(result))}")
    return result[rows] if out is None else fill(out, result[rows], "reduce_scatter", True)


# Containers: all arrays of one dtype travel as one, through a layout over their addresses.

cdef object leaf_output(int kind, int code, leaf, Buffer input, target, bint has_target):
    """Check one leaf, and return the buffer or subclass that ``out`` gives for its result."""
    if input is not None:
        require_suitable(kind, code, input)
        if has_target and target is None:
            raise TypeError(f"{kind_name(kind)}: out has None where x has an array")
        return matching_output(kind, input, target) if has_target else None
    object_reduce.check(kind_name(kind), OP_NAMES[code], leaf)
    if not has_target or not (
            as_buffer(target) is not None or subclasses.is_filled_in_place(target)
            or isinstance(target, (list, tuple, dict))):
        return None
    require_fillable(kind_name(kind), leaf)
    buffer = as_target(target, "out")
    return target if buffer is None else buffer


cdef Collective flat_reduction(Team team, int kind, x, int code, int root, out, bint reproducible):
    """None unless ``flat`` can do it."""
    cdef Flat flat
    cdef Buffer input, output
    buffers = fuse_flat(&flat, x, out) if kind == ALLREDUCE else None
    if buffers is None or not op_suits(code, (<Buffer>buffers[0]).part.descriptor.dtype):
        return None
    input, output = buffers
    cdef Reduction request = array_reduction(
        team, kind, code, root, input, output, flat.itemsize, reproducible)
    sign_container(request, flat.hashed)
    return request


cdef void sign_container(Collective step, uint64_t hashed) noexcept:
    step.task.signature.ndim = CONTAINER
    step.task.signature.detail = hashed
    if type(step) is Reduction:
        step.task.signature.count = (<Reduction>step).state.count


@cython.final
@cython.internal
cdef class Leaves:
    """A container's reduction, with its leaves parsed."""

    cdef Team team
    cdef int kind, code, root
    cdef bint reproducible
    cdef object given, wanted  # the snapshots of x and out
    cdef list inputs  # for each leaf, a Buffer; None if it is no plain array
    cdef list outputs  # what `leaf_output` gives, or a new Buffer

    cdef int parse(self, bint has_out) except -1:
        cdef bint gets_result = contributors(self.team, self.kind, self.root)
        cdef list written = []
        cdef list read = []
        cdef Buffer input
        self.inputs, self.outputs = [], []
        for path, leaf, target in zip(self.given.paths, self.given.leaves, self.wanted.leaves):
            try:
                output = input = as_both(leaf, target) if has_out else None
                if input is None:
                    input = as_operand(leaf)
                    output = leaf_output(self.kind, self.code, leaf, input, target, has_out)
                else:
                    require_suitable(self.kind, self.code, input)
            except (TypeError, ValueError, BufferError) as error:
                error.args = (f"{error} (at {path})",)
                raise
            if type(output) is Buffer:
                written.append((f"out{path}", output))
                if input is not None and not same_memory(&input.part, input, output):
                    read.append((f"x{path}", input))
            if input is not None and gets_result and not has_out:
                output = matching_output(self.kind, input, None)
            self.inputs.append(input)
            self.outputs.append(output)
        return require_disjoint(written, read, kind_name(self.kind))

    cdef list steps(self, order, uint64_t hashed):
        """A reduction for each dtype, and then a gather of the other leaves."""
        cdef bint gets_result = contributors(self.team, self.kind, self.root)
        cdef dict by_dtype = {}
        cdef list others = []
        cdef list steps = []
        cdef Buffer input
        cdef int axis
        for index in order:
            input = self.inputs[index]
            if input is None:
                others.append(self.given.leaves[index])
                hashed = mix(hashed, OPAQUE)
                continue
            hashed = mix(hashed, input.part.descriptor.dtype | input.array.ndim << 8)
            for axis in range(input.array.ndim):
                hashed = mix(hashed, input.array.shape[axis] + 1)
            by_dtype.setdefault(input.part.descriptor.dtype, []).append(index)
        for group in by_dtype.values():
            input = self.inputs[group[0]]
            steps.append(array_reduction(
                self.team, self.kind, self.code, self.root,
                fuse([self.inputs[index] for index in group]),
                fuse([self.outputs[index] for index in group]) if gets_result else None,
                cnp.PyArray_ITEMSIZE(input.array), self.reproducible))
        if others or not steps:
            steps.append(gather_for(self.team, self.kind, others, self.code, self.root))
            late = [output for input, output in zip(self.inputs, self.outputs)
                    if input is None and type(output) is Buffer]
            gate = fuse(late) if late else None
            if any([isinstance(output, (list, tuple, dict)) for output in self.outputs]):
                gate = gate_of([
                    target for input, target in zip(self.inputs, self.wanted.leaves)
                    if input is None])
            guard(steps[len(steps) - 1], gate)
        for step in steps:
            sign_container(step, hashed)
        return steps

    cdef object result(self, order, gathered):
        cdef int count = contributors(self.team, self.kind, self.root)
        if count == 0:
            return None
        leaves = [
            (<Buffer>output).result() if type(output) is Buffer else output
            for output in self.outputs]
        for place, index in enumerate([index for index in order if self.inputs[index] is None]):
            leaves[index] = fold_payloads(
                f"{kind_name(self.kind)} of x{self.given.paths[index]}", OP_NAMES[self.code], count,
                leaves[index], [others[place] for others in gathered])
        return self.wanted.rebuild(leaves)


cdef Collective container_reduction(
        Team team, int kind, x, int code, int root, out, bint reproducible):
    cdef str call = kind_name(kind)
    cdef Leaves leaves = Leaves.__new__(Leaves)
    cdef Collective comparison
    leaves.team, leaves.kind, leaves.code, leaves.root = team, kind, code, root
    leaves.reproducible = reproducible
    names = KeyNames(call)
    leaves.given = leaves.wanted = pytree.Snapshot(
        call, OP_NAMES[code], x, out is not None, names)
    if out is not None and out is not x:
        leaves.wanted = pytree.Snapshot(
            call, OP_NAMES[code], out, True, names, leaves.given)
        if leaves.wanted.outline != leaves.given.outline:
            raise ValueError(f"{call}: out must have the same keys and lengths as x")
    leaves.parse(out is not None)
    if not names.objects:
        order = range(len(leaves.inputs))
        return new_program(team, kind, root, reduce_leaves(
            leaves, order, leaves.steps(order, leaves.given.checksum)))
    comparison = gather_payloads(team, kind, ALLGATHER, names.pickled(), -1)
    comparison.task.signature.op = code
    sign_container(comparison, 0)
    return new_program(team, kind, root, compare_keys_first(leaves, names, comparison))


def reduce_leaves(Leaves leaves, order, list steps):
    for step in steps:
        gathered = yield step
    return despite_interrupt(lambda: leaves.result(order, gathered))


def compare_keys_first(Leaves leaves, names, comparison):
    despite_interrupt(functools.partial(names.agree, (yield comparison)))
    order, checksum = despite_interrupt(leaves.given.agreed_order)
    steps = despite_interrupt(lambda: leaves.steps(order, checksum))
    return (yield from reduce_leaves(leaves, order, steps))
