"""The reductions: turns arrays, containers and objects into the engine's tasks.

An array is reduced by a kernel. A container's arrays are reduced as one for each dtype. Numbers,
objects and whatever a function combines are gathered, and reduced by each rank that wants them.
On more than a few ranks, an allreduce of floats and ints goes through a kernel instead.
"""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.math cimport signbit
from libc.stdint cimport int64_t, uint64_t

from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLREDUCE, ANY_PAYLOAD, CONTAINER, FUNCTION_OP, REDUCE, REDUCE_SCATTER, SCAN,
    Signature, kind_name)
from ucomm.collectives.calls.array_args cimport (
    cut_rows, have_same_rows, is_same_array, is_same_rows, itemsize_of, may_overlap, new_rows,
    parse_payload, parse_rows, require_same_array, require_same_type, to_buffer, view_buffer)
from ucomm.collectives.calls.exchanges cimport gather_payloads
from ucomm.collectives.calls.generic_reduce cimport (
    BY_TREE, OperandGather, OperandLoader, choose_generic, new_operand_gather, send_number)
from ucomm.collectives.calls.peers cimport open_exchange, operand_count
from ucomm.collectives.calls.pytree cimport TreeDef, as_container, flatten
from ucomm.collectives.calls.results cimport wait_for_device
from ucomm.collectives.tasks.composite cimport new_composite
from ucomm.collectives.tasks.request cimport (
    CollArgs, Collective, Displacements, Reduction, even_displacements, follow_device, hash_of,
    init_reduction, outgoing, total_of)
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport (
    Buffer, array_of, as_buffer, buffer_of, cuda_backend, is_plain, new_like, overlap, parse_buffer,
    require_disjoint, result_of, type_name, views_overlap)
from ucomm.core.buffers.serialize cimport (
    as_target, copy_payload, fill, filled_buffers, fuse, stream_dependency_of)
from ucomm.core.datatype.reduction cimport BAND, MAX, MEAN, MIN, SUM, op_suits
from ucomm.core.datatype.view cimport OPAQUE, same_descriptor
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.interrupts cimport despite_interrupt
from ucomm.core.sys.system cimport mix

import functools

import numpy as np

from ucomm.collectives.calls import object_reduce
from ucomm.core.arrays import host_arrays, subclasses
from ucomm.core.datatype import reduction

cnp.import_array()

cdef tuple OP_NAMES = reduction.OP_NAMES
cdef int DTYPE_COUNT = len(reduction.DTYPE_NAMES)
# Called with two payloads, these would take the second for a start value or an axis.
cdef tuple REDUCE_ONE_ARRAY = (sum, np.sum, np.prod, np.min, np.max, np.mean)


cdef inline int op_code(op, int kind) except -1:
    cdef int code
    for code in range(PyTuple_GET_SIZE(OP_NAMES)):
        if <PyObject*>op == PyTuple_GET_ITEM(OP_NAMES, code):  # as a literal is, being interned
            return code
    return parse_op(op, kind)


cdef int parse_op(op, int kind) except -1:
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

cdef bint is_device_array(x) except -1:
    return type(x) in host_arrays.LIBRARY_OF_TYPE and not subclasses.own_hooks(type(x)) and (
        host_arrays.is_on_device(x))


cdef inline bint is_in_place_on_device(x, out) except -1:
    """Whether ``x`` is to be parsed only once, as the output. A device array is costly to parse."""
    return out is x and type(x) is not cnp.ndarray and is_device_array(x)


cdef inline object parse_input(CollArgs* args, x, bint is_output):
    """Parse an operand and return its owner; None if it is gathered and reduced as an object."""
    return for_kernel(args, x, parse_buffer(&args.input, x, "out" if is_output else None))


cdef inline object for_kernel(CollArgs* args, x, owner):
    """Return the owner of a parsed operand if a kernel reduces it, and None for an object."""
    if owner is None:
        return None
    if not op_suits(args.op, args.input.descriptor.dtype):
        if args.input.descriptor.dtype == OPAQUE and (
                subclasses.own_hooks(type(x)) or array_of(owner).dtype.kind == "m"):
            return None
        raise unsuitable_op(args, owner)
    args.itemsize = itemsize_of(owner)
    return owner


cdef inline bint is_integer_mean(const CollArgs* args, x) except -1:
    """Whether the parsed ``x`` is a library's array of integers or booleans, and the op a mean."""
    return args.op == MEAN and op_suits(BAND, args.input.descriptor.dtype) and (
        hasattr(x, "dtype") and hasattr(x, "__floordiv__"))


cdef object unsuitable_op(const CollArgs* args, owner):
    return TypeError(
        f"{kind_name(args.kind)}: op {OP_NAMES[args.op]!r} does not suit an array of "
        f"{type_name(to_buffer(owner))}; convert it to a dtype that it suits")


cdef inline object parse_output(CollArgs* args, input, out, bint is_input):
    """Parse an ``out`` that must be like the input, or allocate one. Returns its owner."""
    if out is None:
        return new_like(&args.output, &args.input, input)
    if is_input or (out is input and is_plain(out) and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>out)):
        args.output = args.input
        return input
    output = parse_buffer(&args.output, out, "out")
    if args.input.descriptor.fingerprint or not same_descriptor(
            &args.input.descriptor, &args.output.descriptor):
        require_alike(args, input, output)
    return output


cdef int require_alike(const CollArgs* args, input, output) except -1:
    require_same_type(args.kind, &args.input, input, &args.output, output)
    shape, out_shape = np.shape(array_of(input)), np.shape(array_of(output))
    if shape != out_shape:
        raise ValueError(f"{kind_name(args.kind)}: x has shape {shape}, but out has {out_shape}")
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
        if args.op != FUNCTION_OP and as_container(x, OP_NAMES[args.op]) is not None:
            return reduce_container(team, &args, x, out)
        return reduce_objects(team, &args, x, op, out)
    output = parse_output(&args, input, out, parse_once) if gets_result else None
    if out is not None and out is not x and views_overlap(&args.input, input, &args.output, output):
        require_same_array(kind, input, output)
    return init_reduction(team, &args, input, output, None)


cdef Collective init_reduce_scatter(Team team, x, op, counts, out, bint reproducible):
    cdef CollArgs args
    cdef int size = team.queue.size
    set_call(&args, REDUCE_SCATTER, op, -1, reproducible)
    input = parse_rows(&args.input, x, REDUCE_SCATTER)
    cdef Displacements displacements = (
        even_displacements(args.input.descriptor.shape[0], size) if counts is None
        else cut_rows(&args.input, counts, size, REDUCE_SCATTER))
    cdef int64_t start = displacements.values[team.queue.rank]
    cdef int64_t stop = displacements.values[team.queue.rank + 1]
    output = None if out is None else parse_own_rows(&args, input, out, start, stop)
    cdef OperandGather request
    if args.op == FUNCTION_OP:
        request = gather_operands(team, &args, x, functools.partial(
            reduce_rows, op, total_of(displacements), slice(start, stop), out))
        request.task.signature.detail = hash_of(displacements)
        request.finalizes_early = out is not None
        wait_for_device(request, to_buffer(output))
        return request
    if not op_suits(args.op, args.input.descriptor.dtype):
        raise unsuitable_op(&args, input)
    args.itemsize = itemsize_of(input)
    if out is None:
        output = new_rows(&args.output, input, stop - start)
    require_same_type(REDUCE_SCATTER, &args.input, input, &args.output, output)
    return init_reduction(team, &args, input, output, displacements)


cdef inline object parse_own_rows(CollArgs* args, input, out, int64_t start, int64_t stop):
    """Parse the ``out`` of ``reduce_scatter``, which may be this rank's rows of the input."""
    output = parse_buffer(&args.output, out, "out")
    if not have_same_rows(&args.input, input, &args.output, output) or (
            args.output.descriptor.shape[0] != stop - start):
        shape = (stop - start, *np.shape(array_of(input))[1:])
        raise ValueError(
            f"reduce_scatter: this rank's part has shape {shape}, "
            f"but out has {np.shape(array_of(output))}")
    if views_overlap(&args.input, input, &args.output, output) and not is_same_rows(
            output, input, start, stop):
        raise ValueError("reduce_scatter: out overlaps x without being this rank's part")
    return output


# Numbers, objects, and functions as ops

cdef OperandGather gather_operands(Team team, const CollArgs* args, x, combine):
    """Return a task that sends all of ``x`` to each rank that gets a result."""
    cdef OperandLoader load_copy = NULL
    if args.op == FUNCTION_OP:
        load_copy = copy_payload
    cdef OperandGather request = new_operand_gather(combine, load_copy)
    open_exchange(request, team, REDUCE if args.kind == REDUCE else ALLGATHER, args.root, None)
    request.task.signature.kind, request.task.signature.op = args.kind, args.op
    if args.op == FUNCTION_OP or not send_number(request, x):
        request.source = parse_payload(outgoing(request, 0), x)
        follow_device(request, outgoing(request, 0))
    return request


cdef int require_fillable(str call, x) except -1:
    if x is None or type(x) in (bool, int, float, complex):
        raise TypeError(
            f"{call}: x is {x!r}, which has no dtype and cannot fill out; pass an array as x")
    return 0


cdef inline bint is_number(x) noexcept:
    return type(x) is float or type(x) is int


cdef inline bint is_arithmetic(int op) noexcept:
    return op in (SUM, MEAN, MIN, MAX)


cdef Collective reduce_objects(Team team, const CollArgs* args, x, op, out):
    cdef str call = kind_name(args.kind)
    cdef Buffer input, output
    if args.op != FUNCTION_OP and not (is_arithmetic(args.op) and is_number(x)):
        object_reduce.check(call, op, x)
    if out is not None:
        if args.op != FUNCTION_OP:
            require_fillable(call, x)
        input, output = as_buffer(x), as_target(out, "out")
        if input is not None and output is not None and overlap(input, output):
            require_same_array(args.kind, input, output)
        if output is None:
            require_disjoint(filled_buffers(out, "out"), [], call)
    cdef OperandGather request = gather_operands(
        team, args, x, functools.partial(reduce_payloads, call, op, out))
    request.finalizes_early = out is not None
    wait_for_device(request, stream_dependency_of(out))
    if is_arithmetic(args.op) and args.kind == ALLREDUCE and (
            choose_generic(team, ALLREDUCE, True, -1) == BY_TREE):
        return new_composite(team, ALLREDUCE, -1, tally_first(
            init_tally(team, args[0], x if out is None else None), args.op, request))
    return request


cdef struct Tally:  # a rank's number, and a mark in the field for its type
    double value
    double floats
    double ints
    double others


cdef Reduction init_tally(Team team, CollArgs args, x):
    """Return the kernel's reduction of the ranks' numbers, which also finds out their types."""
    cdef cnp.npy_intp length = sizeof(Tally) // sizeof(double)
    cdef cnp.ndarray array = cnp.PyArray_ZEROS(1, &length, cnp.NPY_DOUBLE, 0)
    cdef Tally* tally = <Tally*>array.data
    cdef int op = args.op
    cdef double mark = -1 if op == MIN else 1  # which survives the op
    if type(x) is float and (x or not signbit(x)):  # min and max take either of two zeros
        tally.value, tally.floats = x, mark
    elif type(x) is int and abs(x) <= (<int64_t>1 << 53) // team.queue.size:  # sums stay exact
        tally.value, tally.ints = x, mark
    else:
        tally.others = mark
    args.op, args.reproducible = SUM if op == MEAN else op, True
    parse_input(&args, array, False)
    args.output = args.input
    cdef Reduction step = init_reduction(team, &args, array, array, None)
    cdef Signature* signature = &step.task.signature  # of an object, so that no array matches it
    signature.op, signature.dtype, signature.ndim, signature.count = op, ANY_PAYLOAD, 0, 0
    return step


def tally_first(Reduction step, int op, OperandGather gather):
    """Reduce by a kernel, and then by gathering unless Python's operators would give the same."""
    cdef cnp.ndarray array = (yield step)
    cdef const Tally* tally = <Tally*>array.data
    if tally.others or (tally.floats and tally.ints and op in (MIN, MAX)):
        return (yield gather)
    if op == MEAN:
        return tally.value / step.team.queue.size
    if tally.floats:
        return tally.value
    return <int64_t>tally.value


cdef object apply_function(op, payloads):
    """Reduce by a user's function, and wait for any GPU work that it has only queued."""
    result = functools.reduce(op, payloads)
    cdef Buffer on_device = stream_dependency_of(result)
    if on_device is not None:
        cuda_backend().wait_for(on_device)
    return result


cdef object reduce_numbers(int op, list values):
    """As ``object_reduce.reduce``, whose checks floats and ints need not pass. None for others."""
    cdef Py_ssize_t index
    for value in values:
        if not (is_number(value) and is_arithmetic(op)):
            return None
    total = values[0]
    for index in range(1, len(values)):
        value = values[index]
        if op == SUM or op == MEAN:
            total = total + value
        elif value != value or (value < total if op == MIN else value > total):
            total = value
    return total / len(values) if op == MEAN else total


def reduce_payloads(call, op, out, payloads):
    if callable(op):
        result = apply_function(op, payloads)
    elif (result := reduce_numbers(op_code(op, ALLREDUCE), payloads)) is None:
        result = object_reduce.reduce(call, op, payloads)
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


cdef enum:  # in place of a leaf's dtype
    HOST_MEAN = 252  # of integers. No kernel has it, so the arrays of a dtype are gathered as one
    DEVICE_MEAN = 253  # the same, but each array is gathered alone, and stays on its device
    TIED = 254  # an earlier leaf is the same array


@cython.final
@cython.internal
cdef class ContainerReduction:
    """The parsed leaves of a container, and the steps that reduce them.

    All arrays of one dtype travel as one, through a layout over their addresses.
    """

    cdef Team team
    cdef CollArgs args  # whose views are those of the leaf at hand
    cdef int operands
    cdef TreeDef given, wanted  # x, and the container of the results
    cdef list inputs  # each leaf's owner; None if it is no array for a kernel
    cdef list outputs  # each result's owner; or for another leaf what it fills, or None
    cdef bytearray dtypes  # each leaf's: a kernel's, OPAQUE, HOST_MEAN or DEVICE_MEAN
    cdef dict integers  # by index, the Buffer of each leaf of the last two kinds
    cdef list alone  # the indices of the OPAQUE and DEVICE_MEAN leaves, in the ranks' common order
    cdef list packs  # for each dtype among the HOST_MEAN leaves, their indices
    cdef dict ties  # for each array that is in x and out more than once, one of its indices
    cdef bint are_plain  # all outputs are, so the result needs no work

    cdef int parse(self, bint has_out) except -1:
        cdef list leaves = self.given.leaves, targets = self.wanted.leaves
        cdef Py_ssize_t index, count = len(leaves)
        cdef bint parse_once
        cdef list written = [None] * count
        cdef list read = [None] * count
        cdef list filled = []  # the indices of outputs that hold arrays, but are no buffers
        self.inputs, self.outputs = [None] * count, [None] * count
        self.dtypes, self.are_plain = bytearray(count), True
        cdef unsigned char* dtypes = self.dtypes
        try:
            for index in range(count):
                leaf, target = leaves[index], targets[index] if has_out else None
                parse_once = is_in_place_on_device(leaf, target)
                input = parse_buffer(&self.args.input, leaf, "out" if parse_once else None)
                if input is not None and is_integer_mean(&self.args, leaf):
                    dtypes[index] = self.add_integers(index, buffer_of(&self.args.input, input))
                    input = None
                else:
                    dtypes[index], input = OPAQUE, for_kernel(&self.args, leaf, input)
                if input is None:
                    output = self.outputs[index] = self.parse_object(leaf, target, dtypes[index])
                    if type(output) is Buffer:
                        written[index] = output
                    elif output is not None:
                        filled.append(index)
                    continue
                self.inputs[index], dtypes[index] = input, self.args.input.descriptor.dtype
                if has_out and target is None:
                    raise TypeError(
                        f"{kind_name(self.args.kind)}: out has None where x has an array")
                if not self.operands:
                    continue
                output = parse_output(&self.args, input, target, parse_once)
                self.outputs[index] = written[index] = output
                self.are_plain &= is_plain(output)
                if has_out and output is not input and not self.is_in_place(input, output):
                    read[index] = input
        except (TypeError, ValueError, BufferError) as error:
            error.args = (f"{error} (at {self.given.paths()[index]})",)
            raise
        cdef bint is_suspect = has_out and may_overlap(written, read)
        if is_suspect:
            self.find_ties(written, read)
        if filled or (is_suspect and (not self.ties or may_overlap(written, read))):
            named, paths = self.named("out", written), self.given.paths()
            for index in filled:
                named += filled_buffers(self.outputs[index], f"out{paths[index]}")
            require_disjoint(named, self.named("x", read), kind_name(self.args.kind))
        return 0

    cdef int add_integers(self, Py_ssize_t index, Buffer buffer) except -1:
        """Note an integer array whose mean is wanted, and return its kind."""
        if self.integers is None:
            self.integers = {}
        self.integers[index] = buffer
        return HOST_MEAN if buffer.device_buffer is None else DEVICE_MEAN

    cdef int find_ties(self, list written, list read) except -1:
        """Find the leaves that repeat another in both x and out, and take them off the lists."""
        cdef dict first_at = {}
        leaves, self.ties = self.given.leaves, {}
        for index, output in enumerate(written):
            if output is None or cnp.PyArray_SIZE(array_of(output)) == 0:
                continue
            first = first_at.setdefault(<size_t>array_of(output).data, index)
            if first == index or not is_same_array(written[first], output) or (
                    self.dtypes[first] != self.dtypes[index]) or not is_same_array(
                    as_buffer(leaves[first]), as_buffer(leaves[index])):
                continue
            written[index] = read[index] = None
            self.ties[first] = self.ties[index] = first
        return 0

    cdef object parse_object(self, leaf, target, int dtype):
        """Check a leaf that is no array, and return the buffer or object that its result fills."""
        cdef str call = kind_name(self.args.kind)
        if dtype == OPAQUE:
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

    cdef list steps(self, list order, uint64_t hashed):
        """Return a reduction for each dtype, and then a gather of the other leaves.

        ``order`` lists the leaves' indices as all ranks do; None if they have that order already.
        """
        cdef list inputs = self.inputs, outputs = self.outputs
        cdef bytearray dtypes = self.dtypes
        cdef Buffer buffer
        cdef Py_ssize_t index
        if order is not None:
            inputs, outputs = [inputs[each] for each in order], [outputs[each] for each in order]
            dtypes = bytearray([dtypes[each] for each in order])
        if self.ties:
            inputs, outputs, dtypes = list(inputs), list(outputs), bytearray(dtypes)
            hashed = self.untie(order or range(len(inputs)), inputs, outputs, dtypes, hashed)
        cdef const unsigned char* codes = dtypes
        cdef bint has_objects = False
        cdef uint64_t present = 0  # a bit for each dtype
        for index in range(len(inputs)):
            hashed = mix(hashed, codes[index])
            if codes[index] == OPAQUE:
                has_objects = True
            elif codes[index] in (HOST_MEAN, DEVICE_MEAN):
                has_objects = True
                buffer = self.integers[index if order is None else order[index]]
                hashed = hash_shape(mix(hashed, buffer.view.descriptor.dtype), buffer.array)
            elif codes[index] != TIED:
                present |= <uint64_t>1 << codes[index]
                hashed = hash_shape(hashed, array_of(inputs[index]))
        cdef list steps = []
        cdef int dtype
        for dtype in range(DTYPE_COUNT):
            if present >> dtype & 1:
                steps.append(self.reduce_arrays(
                    of_dtype(inputs, codes, dtype), of_dtype(outputs, codes, dtype), dtype))
        if not steps or has_objects:
            steps.append(self.gather_objects(order))
        for step in steps:
            sign_container(step, hashed)
        return steps

    cdef uint64_t untie(self, order, list inputs, list outputs, bytearray dtypes,
                        uint64_t hashed) except? 0:
        """Have each tied array reduced only at its first place, and add the ties to the hash.

        A rank without a result has no ``out``, and so knows of no tie. In such calls the later
        places stay, and reduce a copy.
        """
        cdef dict places = {}
        for place, index in enumerate(order):
            if index not in self.ties or inputs[place] is None or (
                    first := places.setdefault(self.ties[index], place)) == place:
                continue
            if self.args.kind in (ALLREDUCE, SCAN):
                dtypes[place], hashed = TIED, mix(hashed, first)
            else:
                inputs[place] = outputs[place] = to_buffer(inputs[place]).copy()
        return hashed

    def outline(self):
        """Describe the tree's parts by their paths, for the message of a mismatch."""
        paths = self.given.paths()
        texts = {f"x{path}": text for path, text in self.given.describe_nodes().items()}
        for index, leaf in enumerate(self.given.leaves):
            buffer = None if self.dtypes[index] == OPAQUE else as_buffer(leaf)
            text = (
                f"a {type_name(buffer)} array of shape {np.shape(buffer.array)}"
                if buffer is not None else "None" if leaf is None else "a number or object")
            if self.dtypes[index] == DEVICE_MEAN:
                text += " on a device"
            if self.ties and self.ties.get(index, index) != index:
                text += f" that is filled together with x{paths[self.ties[index]]}"
            texts[f"x{paths[index]}"] = text
        return texts

    cdef Reduction reduce_arrays(self, list inputs, list outputs, int dtype):
        cdef CollArgs* args = &self.args
        input = view_buffer(&args.input, fuse(inputs))
        output = None
        if self.operands:
            output = view_buffer(&args.output, (
                input if self.are_plain and are_identical(inputs, outputs) else fuse(outputs)))
        args.input.descriptor.dtype, args.itemsize = dtype, itemsize_of(inputs[0])
        args.returns_output = False
        return init_reduction(self.team, args, input, output, None)

    cdef OperandGather gather_objects(self, list order):
        """Return the gather of a list: the leaves that travel ``alone``, and then the ``packs``."""
        cdef dict by_dtype = {}
        indices = [each for each in order or range(len(self.inputs)) if self.inputs[each] is None]
        self.alone = []
        for index in indices:
            if self.dtypes[index] == HOST_MEAN:
                dtype = (<Buffer>self.integers[index]).view.descriptor.dtype
                by_dtype.setdefault(dtype, []).append(index)
            else:
                self.alone.append(index)
        self.packs = list(by_dtype.values())
        payload = [self.given.leaves[index] for index in self.alone] + [
            np.concatenate([array_of(self.integers[index]) for index in pack], axis=None)
            for pack in self.packs]
        cdef OperandGather step = gather_operands(self.team, &self.args, payload, list)
        outputs = [self.outputs[index] for index in indices]
        buffers = [output for output in outputs if type(output) is Buffer]
        if any([isinstance(output, (list, tuple, dict)) for output in outputs]):
            wait_for_device(
                step, stream_dependency_of([self.wanted.leaves[index] for index in indices]))
        elif buffers:
            wait_for_device(step, fuse(buffers))
        return step

    cdef object result(self, gathered):
        if not self.operands:
            return None
        cdef list leaves = [
            result_of(output) if type(output) is Buffer else output for output in self.outputs]
        if gathered is not None:
            for position, index in enumerate(self.alone):
                leaves[index] = self.reduce_leaf(
                    index, leaves[index], [theirs[position] for theirs in gathered])
            for position, pack in enumerate(self.packs, len(self.alone)):
                self.unpack_means(pack, [theirs[position] for theirs in gathered], leaves)
        return self.wanted.rebuild(leaves)

    cdef str call_of(self, Py_ssize_t index):
        return f"{kind_name(self.args.kind)} of x{self.given.paths()[index]}"

    cdef bint keeps_dtype(self, Py_ssize_t index) except -1:
        target = self.outputs[index]
        return type(target) is Buffer and op_suits(BAND, (<Buffer>target).view.descriptor.dtype)

    cdef object reduce_leaf(self, Py_ssize_t index, out, list operands):
        cdef str call = self.call_of(index)
        if self.dtypes[index] == DEVICE_MEAN:
            result = object_reduce.mean_of_integers(operands, self.keeps_dtype(index))
        elif self.given.labels and index in self.given.labels and self.args.op not in (MIN, MAX):
            result = object_reduce.common_label(call, operands)
        else:
            return reduce_payloads(call, OP_NAMES[self.args.op], out, operands)
        return result if out is None else fill(out, result, call, True)

    cdef int unpack_means(self, list pack, list operands, list leaves) except -1:
        """Take the mean of the ranks' packs, and give each of the ``leaves`` in it its part."""
        cdef dict means = {}
        cdef Py_ssize_t start = 0, stop
        cdef Buffer buffer
        for index in pack:
            buffer, keeps_dtype = self.integers[index], self.keeps_dtype(index)
            if keeps_dtype not in means:
                means[keeps_dtype] = object_reduce.mean_of_integers(operands, keeps_dtype)
            stop = start + cnp.PyArray_SIZE(buffer.array)
            mean = means[keeps_dtype][start:stop].reshape((<object>buffer.array).shape)
            start = stop
            leaves[index] = (
                host_arrays.present(mean.copy(), buffer.view.descriptor.form, False, False)
                if leaves[index] is None else fill(leaves[index], mean, self.call_of(index), True))
        return 0


cdef inline uint64_t hash_shape(uint64_t hashed, cnp.ndarray array) noexcept:
    cdef int axis
    hashed = mix(hashed, array.ndim)
    for axis in range(array.ndim):
        hashed = mix(hashed, array.shape[axis] + 1)
    return hashed


cdef list of_dtype(list leaves, const unsigned char* dtypes, int dtype):
    cdef Py_ssize_t index, count = len(leaves)
    for index in range(count):
        if dtypes[index] != dtype:
            return [leaves[index] for index in range(count) if dtypes[index] == dtype]
    return leaves


cdef bint are_identical(list first, list second) noexcept:
    cdef Py_ssize_t index
    for index in range(len(first)):
        if first[index] is not second[index]:
            return False
    return True


cdef Collective reduce_container(Team team, const CollArgs* args, x, out):
    cdef str call = kind_name(args.kind)
    cdef ContainerReduction container = ContainerReduction.__new__(ContainerReduction)
    cdef TreeDef given = flatten(call, OP_NAMES[args.op], x, out is not None, None)
    container.team, container.args = team, args[0]
    container.operands = operand_count(team, args.kind, args.root)
    container.given = container.wanted = given
    if out is not None and out is not x:
        container.wanted = flatten(call, OP_NAMES[args.op], out, True, given)
    container.parse(out is not None)
    cdef Collective request = init_container(container, out)
    request.described = container
    return request


cdef Collective init_container(ContainerReduction container, out):
    cdef Team team = container.team
    cdef const CollArgs* args = &container.args
    cdef TreeDef given = container.given
    cdef Collective comparison
    if given.key_names is not None and given.key_names.objects:
        comparison = gather_payloads(team, args.kind, ALLGATHER, given.key_names.pickled(), -1)
        comparison.task.signature.op = args.op
        sign_container(comparison, 0)
        return new_composite(team, args.kind, args.root, compare_keys_first(container, comparison))
    cdef list steps = container.steps(None, given.checksum)
    if len(steps) > 1 or type(steps[0]) is not Reduction or not container.are_plain or (
            container.wanted.has_fields):  # whose constructors may read the arrays
        return new_composite(team, args.kind, args.root, run_steps(container, steps))
    # One step fills arrays that exist already, so its result can be made now.
    (<Reduction>steps[0]).value = container.result(None) if out is None else out
    return steps[0]


def run_steps(ContainerReduction container, list steps):
    for step in steps:
        gathered = yield step
    return despite_interrupt(lambda: container.result(gathered))


def compare_keys_first(ContainerReduction container, comparison):
    despite_interrupt(functools.partial(container.given.key_names.agree, (yield comparison)))
    order, checksum = despite_interrupt(lambda: container.given.agreed_order())
    steps = despite_interrupt(lambda: container.steps(order, checksum))
    return (yield from run_steps(container, steps))
