"""The reductions: turns arrays, containers and objects into the engine's tasks.

An array is reduced by a kernel. A container's arrays are reduced as one for each dtype. Numbers,
objects and whatever a function combines are gathered, and reduced by each rank that wants them.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from ucomm.collectives.base.displacements cimport (
    Displacements, even_displacements, hash_of, total_of)
from ucomm.collectives.base.signature cimport (
    ALLGATHER, CONTAINER, FUNCTION_OP, GATHER, REDUCE, REDUCE_SCATTER, kind_name)
from ucomm.collectives.calls.array_args cimport (
    cut_rows, have_same_shape, is_same_array, is_same_rows, may_overlap, new_rows, parse_rows,
    require_same_type, to_buffer, view_buffer)
from ucomm.collectives.calls.gather cimport gather_payloads
from ucomm.collectives.calls.peers cimport operand_count
from ucomm.collectives.calls.pytree cimport Snapshot, flatten
from ucomm.collectives.calls.results cimport Listing, wait_for_device
from ucomm.collectives.tasks.composite cimport new_program
from ucomm.collectives.tasks.request cimport CollArgs, Collective, Reduction, init_reduction
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport (
    Buffer, array_of, as_buffer, device_buffers, is_plain, new_like, overlap, parse_buffer,
    parts_overlap, require_disjoint, result_of, type_name)
from ucomm.core.buffers.serialize cimport as_target, fill, fuse, gate_of
from ucomm.core.datatype.reduction cimport op_suits
from ucomm.core.datatype.view cimport OPAQUE, same_descriptor
from ucomm.core.sys.interrupts cimport despite_interrupt
from ucomm.core.sys.system cimport mix

import functools
import itertools

import numpy as np

from ucomm.collectives.calls import object_reduce
from ucomm.core.arrays import host_arrays, subclasses
from ucomm.core.buffers import containers
from ucomm.core.datatype import reduction

cnp.import_array()

cdef tuple OP_NAMES = reduction.OP_NAMES
# Called with two payloads, these would take the second for a start value or an axis.
cdef tuple REDUCE_ONE_ARRAY = (sum, np.sum, np.prod, np.min, np.max, np.mean)


cdef inline int op_code(op, int kind) except -1:
    cdef int code
    for code in range(len(OP_NAMES)):
        if op is OP_NAMES[code]:  # as a literal is, since it is interned
            return code
    if isinstance(op, str):
        if op not in OP_NAMES:
            raise ValueError(
                f"{kind_name(kind)}: there is no op {op!r}; use a function or one of "
                f"{', '.join(OP_NAMES)}")
        return OP_NAMES.index(op)
    if not callable(op):
        raise TypeError(f"{kind_name(kind)}: op must be a name or a function, not {op!r}")
    if op in REDUCE_ONE_ARRAY:
        raise TypeError(
            f"{kind_name(kind)}: the function {op.__name__} does not combine two payloads; "
            f"pass the op's name as a string, such as 'sum'")
    return FUNCTION_OP


cdef inline int set_call(CollArgs* args, int kind, op, int root, bint reproducible) except -1:
    args.kind, args.op, args.root = kind, op_code(op, kind), root
    args.reproducible, args.returns_output = reproducible, True
    return 0


# Arrays

cdef inline bint is_in_place_on_device(x, out) except -1:
    """Whether ``x`` is to be parsed only once, as the output. A device array is costly to parse."""
    return out is x and type(x) is not cnp.ndarray and type(x) in host_arrays.LIBRARY_OF_TYPE and (
        not subclasses.own_hooks(type(x)) and host_arrays.is_on_device(x))


cdef inline object parse_input(CollArgs* args, x, bint is_output):
    """Parse an operand and return its owner; None if it is reduced by its own operators."""
    owner = parse_buffer(&args.input, x, "out" if is_output else None)
    if owner is None or (args.input.descriptor.dtype == OPAQUE and subclasses.own_hooks(type(x))):
        return None
    accept_input(args, owner)
    return owner


cdef inline int accept_input(CollArgs* args, owner) except -1:
    """Check that a kernel can reduce the parsed input, and note the size of its items."""
    if not op_suits(args.op, args.input.descriptor.dtype):
        raise TypeError(
            f"{kind_name(args.kind)}: op {OP_NAMES[args.op]!r} does not suit an array of "
            f"{type_name(to_buffer(owner))}; convert it to a dtype that it suits")
    args.itemsize = cnp.PyArray_ITEMSIZE(array_of(owner))
    return 0


cdef inline object parse_output(CollArgs* args, input, out, bint is_input):
    """Parse an ``out`` that must be like the input, or allocate one. Returns its owner."""
    if out is None:
        return new_like(&args.output, &args.input, input)
    if is_input:
        args.output = args.input
        return input
    output = parse_buffer(&args.output, out, "out")
    if args.input.descriptor.fingerprint or not same_descriptor(
            &args.input.descriptor, &args.output.descriptor):
        require_same_type(args.kind, &args.input, input, &args.output, output)
        if not have_same_shape(input, output, 0):
            raise ValueError(
                f"{kind_name(args.kind)}: x has shape {np.shape(array_of(input))}, "
                f"but out has {np.shape(array_of(output))}")
    return output


cdef int require_same_array(int kind, input, output) except -1:
    if not is_same_array(input, output):
        raise ValueError(
            f"{kind_name(kind)}: x and out overlap in memory without being the same array")
    return 0


cdef Collective init_reduce(Team team, int kind, x, op, int root, out, bint reproducible):
    """Return the task of ``allreduce``, ``reduce``, ``scan`` or ``exscan``."""
    cdef CollArgs args
    cdef bint gets_result = operand_count(team, kind, root)
    set_call(&args, kind, op, root, reproducible)
    if not gets_result:
        out = None
    cdef bint parse_once = is_in_place_on_device(x, out)
    input = None if args.op == FUNCTION_OP else parse_input(&args, x, parse_once)
    if input is None:
        if args.op != FUNCTION_OP and isinstance(x, (list, tuple, dict)) and (
                type(x) is dict or type(x) is list
                or not containers.is_one_value(type(x), OP_NAMES[args.op])):
            return reduce_container(team, &args, x, out)
        return reduce_objects(team, &args, x, op, out)
    output = parse_output(&args, input, out, parse_once) if gets_result else None
    if out is not None and out is not x and parts_overlap(&args.input, input, &args.output, output):
        require_same_array(kind, input, output)
    return init_reduction(team, &args, input, output, None)


cdef Collective init_reduce_scatter(Team team, x, op, counts, out, bint reproducible):
    """Return the task of ``reduce_scatter``."""
    cdef CollArgs args
    cdef int size = team.queue.size
    set_call(&args, REDUCE_SCATTER, op, -1, reproducible)
    input = parse_rows(&args.input, x, "reduce_scatter")
    cdef Displacements displacements = (
        even_displacements(args.input.descriptor.shape[0], size) if counts is None
        else cut_rows(&args.input, counts, size, "reduce_scatter"))
    cdef int64_t start = displacements.values[team.queue.rank]
    cdef int64_t stop = displacements.values[team.queue.rank + 1]
    output = None if out is None else parse_own_rows(&args, input, out, start, stop)
    cdef Listing request
    if args.op == FUNCTION_OP:
        request = gather_operands(team, &args, x)
        request.task.signature.detail = hash_of(displacements)
        request.settles_early = out is not None
        wait_for_device(request, to_buffer(output))
        request.convert = functools.partial(
            reduce_rows, op, total_of(displacements), slice(start, stop), out)
        return request
    accept_input(&args, input)
    if out is None:
        output = new_rows(&args.output, input, stop - start)
    require_same_type(REDUCE_SCATTER, &args.input, input, &args.output, output)
    return init_reduction(team, &args, input, output, displacements)


cdef inline object parse_own_rows(CollArgs* args, input, out, int64_t start, int64_t stop):
    """Parse the ``out`` of ``reduce_scatter``, which may be this rank's rows of the input."""
    output = parse_buffer(&args.output, out, "out")
    if not have_same_shape(input, output, 1) or args.output.descriptor.shape[0] != stop - start:
        shape = (stop - start, *np.shape(array_of(input))[1:])
        raise ValueError(
            f"reduce_scatter: this rank's part has shape {shape}, "
            f"but out has {np.shape(array_of(output))}")
    if parts_overlap(&args.input, input, &args.output, output) and not is_same_rows(
            output, input, start, stop):
        raise ValueError("reduce_scatter: out overlaps x without being this rank's part")
    return output


# Numbers, objects, and functions as ops

cdef Listing gather_operands(Team team, const CollArgs* args, x):
    cdef Listing request = gather_payloads(
        team, args.kind, GATHER if args.kind == REDUCE else ALLGATHER, x, args.root)
    request.task.signature.op = args.op
    request.may_change_items = args.op == FUNCTION_OP
    return request


cdef int require_fillable(str call, x) except -1:
    if x is None or type(x) in (bool, int, float, complex):
        raise TypeError(
            f"{call}: x is {x!r}, which has no dtype and cannot fill out; pass an array as x")
    return 0


cdef Collective reduce_objects(Team team, const CollArgs* args, x, op, out):
    cdef str call = kind_name(args.kind)
    cdef Buffer input, output
    if args.op != FUNCTION_OP:
        object_reduce.check(call, op, x)
    if out is not None:
        if args.op != FUNCTION_OP:
            require_fillable(call, x)
        input, output = as_buffer(x), as_target(out, "out")
        if input is not None and output is not None and overlap(input, output):
            require_same_array(args.kind, input, output)
    cdef Listing request = gather_operands(team, args, x)
    request.settles_early = out is not None
    wait_for_device(request, gate_of(out))
    request.convert = functools.partial(
        reduce_payloads, call, op, operand_count(team, args.kind, args.root), out)
    return request


cdef object apply_function(op, payloads):
    """Reduce by a user's function, and wait for any GPU work that it has only queued."""
    result = functools.reduce(op, payloads)
    cdef Buffer on_device = gate_of(result)
    if on_device is not None:
        device_buffers().wait_for(on_device)
    return result


def reduce_payloads(call, op, count, out, payloads):
    if count == 0:
        return None
    if callable(op):
        result = apply_function(op, itertools.islice(payloads, count))
    else:
        result = object_reduce.reduce(call, op, payloads[:count])
    return result if out is None else fill(out, result, call, True)


def reduce_rows(op, total, rows, out, payloads):
    result = apply_function(op, payloads)
    if np.shape(result)[:1] != (total,):
        raise ValueError(
            f"reduce_scatter: x has {total} rows, but op returned shape {tuple(np.shape(result))}")
    return result[rows] if out is None else fill(out, result[rows], "reduce_scatter", True)


# Containers

cdef void sign_container(Collective step, uint64_t hashed) noexcept:
    step.task.signature.ndim = CONTAINER
    step.task.signature.detail = hashed
    if type(step) is Reduction:
        step.task.signature.count = (<Reduction>step).state.count


@cython.final
@cython.internal
cdef class ContainerReduction:
    """The parsed leaves of a container, and the steps that reduce them.

    All arrays of one dtype travel as one, through a layout over their addresses.
    """

    cdef Team team
    cdef CollArgs args  # whose views are those of the leaf at hand
    cdef int operands
    cdef Snapshot given, wanted  # x, and the container of the results
    cdef list inputs  # each leaf's owner; None if it is no array for a kernel
    cdef list outputs  # each result's owner; or for another leaf what it fills, or None
    cdef list dtypes  # each array's
    cdef bint are_plain  # all outputs are, so the result needs no work

    cdef int parse(self, bint has_out) except -1:
        cdef list written = []
        cdef list read = []
        cdef Py_ssize_t index
        self.inputs, self.outputs, self.dtypes, self.are_plain = [], [], [], True
        for index in range(len(self.given.leaves)):
            try:
                self.parse_leaf(
                    self.given.leaves[index], self.wanted.leaves[index] if has_out else None,
                    has_out)
            except (TypeError, ValueError, BufferError) as error:
                error.args = (f"{error} (at {self.given.paths()[index]})",)
                raise
            if has_out:
                input, output = self.inputs[index], self.outputs[index]
                is_written = input is not None or type(output) is Buffer
                written.append(output if is_written else None)
                read.append(None if input is None or self.is_in_place(input, output) else input)
        if has_out and may_overlap(written, read):
            require_disjoint(
                self.named("out", written), self.named("x", read), kind_name(self.args.kind))
        return 0

    cdef int parse_leaf(self, leaf, target, bint has_out) except -1:
        cdef bint parse_once = is_in_place_on_device(leaf, target)
        input = parse_input(&self.args, leaf, parse_once)
        output = None
        if input is None:
            output = self.parse_object(leaf, target)
        elif has_out and target is None:
            raise TypeError(f"{kind_name(self.args.kind)}: out has None where x has an array")
        elif self.operands:
            output = parse_output(&self.args, input, target, parse_once)
            self.are_plain &= is_plain(output)
        self.inputs.append(input)
        self.outputs.append(output)
        self.dtypes.append(OPAQUE if input is None else self.args.input.descriptor.dtype)
        return 0

    cdef object parse_object(self, leaf, target):
        """Check a leaf that is no array, and return the buffer or object that its result fills."""
        cdef str call = kind_name(self.args.kind)
        object_reduce.check(call, OP_NAMES[self.args.op], leaf)
        if target is None or not (
                as_buffer(target) is not None or subclasses.is_filled_in_place(target)
                or isinstance(target, (list, tuple, dict))):
            return None
        require_fillable(call, leaf)
        buffer = as_target(target, "out")
        return target if buffer is None else buffer

    cdef bint is_in_place(self, input, output) except -1:
        if is_plain(input) and is_plain(output):
            return self.args.input.data == self.args.output.data
        return is_same_array(input, output)

    cdef list named(self, str name, list owners):
        return [
            (f"{name}{path}", to_buffer(owner)) for path, owner in zip(self.given.paths(), owners)
            if owner is not None]

    cdef list steps(self, order, uint64_t hashed):
        """Return a reduction for each dtype, and then a gather of the other leaves."""
        cdef dict by_dtype = {}
        cdef list steps = []
        cdef list group = None
        cdef cnp.ndarray array
        cdef Py_ssize_t index
        cdef int axis
        dtype = None
        for index in order:
            if self.dtypes[index] is not dtype:
                dtype = self.dtypes[index]
                group = by_dtype.setdefault(dtype, [])
            group.append(index)
            hashed = mix(hashed, <int>dtype)
            if self.inputs[index] is not None:
                array = array_of(self.inputs[index])
                hashed = mix(hashed, array.ndim)
                for axis in range(array.ndim):
                    hashed = mix(hashed, array.shape[axis] + 1)
        others = by_dtype.pop(OPAQUE, [])
        for dtype, group in by_dtype.items():
            steps.append(self.reduce_arrays(group, dtype))
        if others or not steps:
            steps.append(self.gather_objects(others))
        for step in steps:
            sign_container(step, hashed)
        return steps

    cdef Reduction reduce_arrays(self, list indices, int dtype):
        cdef CollArgs* args = &self.args
        cdef Py_ssize_t index
        input = view_buffer(&args.input, fuse([self.inputs[index] for index in indices]))
        output = None if not self.operands else view_buffer(
            &args.output, fuse([self.outputs[index] for index in indices]))
        args.input.descriptor.dtype, args.returns_output = dtype, False
        args.itemsize = cnp.PyArray_ITEMSIZE(array_of(self.inputs[indices[0]]))
        return init_reduction(self.team, args, input, output, None)

    cdef Listing gather_objects(self, list indices):
        cdef Listing step = gather_operands(
            self.team, &self.args, [self.given.leaves[index] for index in indices])
        outputs = [self.outputs[index] for index in indices]
        buffers = [output for output in outputs if type(output) is Buffer]
        if any([isinstance(output, (list, tuple, dict)) for output in outputs]):
            wait_for_device(step, gate_of([self.wanted.leaves[index] for index in indices]))
        elif buffers:
            wait_for_device(step, fuse(buffers))
        return step

    cdef object result(self, order, gathered):
        if not self.operands:
            return None
        cdef list leaves = [
            result_of(output) if type(output) is Buffer else output for output in self.outputs]
        if gathered is not None:
            call, paths = kind_name(self.args.kind), self.given.paths()
            objects = [index for index in order if self.inputs[index] is None]
            for position, index in enumerate(objects):
                leaves[index] = reduce_payloads(
                    f"{call} of x{paths[index]}", OP_NAMES[self.args.op], self.operands,
                    leaves[index], [theirs[position] for theirs in gathered])
        return self.wanted.rebuild(leaves)


cdef Collective reduce_container(Team team, const CollArgs* args, x, out):
    cdef str call = kind_name(args.kind)
    cdef ContainerReduction container = ContainerReduction.__new__(ContainerReduction)
    cdef Snapshot given = flatten(call, OP_NAMES[args.op], x, out is not None, None)
    container.team, container.args = team, args[0]
    container.operands = operand_count(team, args.kind, args.root)
    container.given = container.wanted = given
    if out is not None and out is not x:
        container.wanted = flatten(call, OP_NAMES[args.op], out, True, given)
    container.parse(out is not None)
    cdef Collective comparison
    if given.key_names is not None and given.key_names.objects:
        comparison = gather_payloads(team, args.kind, ALLGATHER, given.key_names.pickled(), -1)
        comparison.task.signature.op = args.op
        sign_container(comparison, 0)
        return new_program(team, args.kind, args.root, compare_keys_first(container, comparison))
    order = range(len(given.leaves))
    cdef list steps = container.steps(order, given.checksum)
    if len(steps) > 1 or type(steps[0]) is not Reduction or not container.are_plain:
        return new_program(team, args.kind, args.root, run_steps(container, order, steps))
    # One step fills arrays that exist already, so its result can be made now.
    (<Reduction>steps[0]).value = container.result(order, None)
    return steps[0]


def run_steps(ContainerReduction container, order, list steps):
    for step in steps:
        gathered = yield step
    return despite_interrupt(lambda: container.result(order, gathered))


def compare_keys_first(ContainerReduction container, comparison):
    despite_interrupt(functools.partial(container.given.key_names.agree, (yield comparison)))
    order, checksum = despite_interrupt(lambda: container.given.agreed_order())
    steps = despite_interrupt(lambda: container.steps(order, checksum))
    return (yield from run_steps(container, order, steps))
