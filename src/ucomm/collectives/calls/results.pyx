"""Turns an exchange's incoming blocks into a result: one payload, a list, or one array's rows.

A block that fits the memory given for it is received there. Any other arrives in new memory, so the
collective itself always finishes, and a mismatch is this rank's error alone.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset

from ucomm.collectives.base.free_list cimport new_free_list
from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport kind_name
from ucomm.collectives.calls.array_args cimport (
    describe_rows, have_same_rows, is_same_rows, is_staged, new_rows, parse_counts, parse_target,
    require_item_count, require_same_type, to_buffer)
from ucomm.collectives.tasks.request cimport (
    Displacements, Exchange, count_at, counts_of, has_new_memory, incoming, new_displacements,
    release_blocks, total_of)
from ucomm.core.buffers.buffer cimport (
    Buffer, array_of, descriptor_text, device_error, device_libraries, is_plain, parse_buffer,
    result_of)
from ucomm.core.buffers.serialize cimport (
    does_not_fit, fill, private_copy_if_overlapping, rows_of, stream_dependency_of, take_for_host,
    take_payload, take_to_fill)
from ucomm.core.datatype.view cimport (
    AS_BYTES, AS_OBJECT, BufferView, Descriptor, copy_data, fits, release_view)
from ucomm.core.sys cimport always_inline  # no-cython-lint

import numpy as np

from ucomm.errors import ShapeMismatchError

cnp.import_array()


cdef class ArrayExchange(Exchange):
    """An exchange whose blocks may be rows of one source array and of one target array."""

    cdef int finished(self) except -1:
        if is_plain(self.target) and not has_new_memory(self):
            self.finalizes_early = False  # the target is filled already
        return Exchange.finished(self)


cdef int wait_for_device(Exchange request, Buffer outputs) except -1:
    """Start only when these device arrays are ready, since finalizing may write them."""
    if outputs is not None and outputs.device_buffer is not None:
        request.keep(outputs)
        request.state.stream_dependency = &outputs.view
    return 0


cdef str call_from(Exchange request, const BufferView* block):
    return f"{kind_name(request.task.signature.kind)}, part from rank {block.peer}"


# One payload

cdef object received(Exchange request, BufferView* block, out, target):
    """Return the result of one incoming block. ``out`` is None, or what it must fill exactly."""
    if not block.owns_data:
        return result_of(target)
    if out is None:
        return take_payload(block, request.destination)
    cdef str call = call_from(request, block)
    if target is None or block.descriptor.form == AS_OBJECT:
        return fill(out, take_to_fill(block, request.destination, out), call, True)
    cdef Buffer buffer = to_buffer(target)
    error = does_not_fit(call, &block.descriptor, &buffer.view.descriptor)
    if not block.descriptor.fingerprint:
        error.payload = take_for_host(block, request.destination)
    raise error


@cython.final
cdef class OneResult(ArrayExchange):
    """An exchange in which at most one block comes in, which is the result."""

    cdef bint reads_blocks(self) except -1:
        return self.out is not None and has_new_memory(self)

    cdef object finalize(self):
        self.raise_failure()
        if self.state.receives == 0:
            return self.out
        return received(self, incoming(self, 0), self.out, self.target)


one_results = new_free_list(OneResult, release_blocks)


# A list

cdef int receive_into_list(ListResult request, out, str name) except -1:
    """Have each incoming block fill its item of ``out``."""
    cdef list filled_later = None
    cdef int index
    require_item_count(out, request.state.receives, request.task.signature.kind, name)
    request.outs = request.targets = list(out)  # one list, while each item is its own owner
    request.finalizes_early = True
    for index in range(request.state.receives):
        item = request.outs[index]
        if item is not None:
            target = parse_target(incoming(request, index), item, name)
            if target is not item:
                if request.targets is request.outs:
                    request.targets = request.outs[:]
                request.targets[index] = target
            if target is None:
                filled_later = filled_later or []
                filled_later.append(item)
    if filled_later is not None:
        wait_for_device(request, stream_dependency_of(filled_later))
    return 0


cdef Buffer apart_from_outs(ListResult request, Buffer pickled):
    """Copy a pickle if a block may be received into one of its arrays, which it reads in place."""
    cdef Buffer target
    for owner in request.targets:
        target = to_buffer(owner)
        if target is not None and not target.view.descriptor.fingerprint:
            pickled = private_copy_if_overlapping(pickled, target)
    return pickled


cdef object received_view(Exchange request, BufferView* block, owner):
    """As ``received``, for a view of ``alltoallw``. None, at either end, is a view without data."""
    if not block.owns_data and owner is not None:
        return result_of(owner)
    cdef Buffer view = to_buffer(owner)
    if not (block.descriptor.nbytes or view is not None and view.view.descriptor.nbytes):
        return None if view is None else view.result()
    if view is None:
        raise ShapeMismatchError(
            f"{call_from(request, block)}: the data is {descriptor_text(&block.descriptor)}, but "
            "the view for it is None")
    if block.descriptor.form == AS_BYTES and not block.descriptor.nbytes:
        raise ShapeMismatchError(
            f"{call_from(request, block)}: nothing was sent, but the view for it is "
            f"{descriptor_text(&view.view.descriptor)}")
    return received(request, block, view.source, view)


@cython.final
cdef class ListResult(ArrayExchange):
    """An exchange whose result is a list of the incoming blocks, or ``convert`` of that list."""

    cdef bint reads_blocks(self) except -1:
        cdef int index
        for index in range(0 if self.outs is None else self.state.receives):
            if self.outs[index] is not None and incoming(self, index).owns_data and (
                    incoming(self, index).descriptor.nbytes):
                return True
        return self.convert is not None

    cdef object finalize(self):
        cdef BufferView* block
        cdef int index
        self.raise_failure()
        if not gets_result(self):
            return None
        cdef list items = self.items or []
        self.items = items
        for index in range(len(items), self.state.receives):
            block = incoming(self, index)
            if block.peer == NOBODY:
                items.append(None if self.outs is None else self.outs[index])
            elif self.outs is None:
                items.append(take_payload(block, self.destination))
            elif self.none_is_empty:
                items.append(received_view(self, block, self.targets[index]))
            else:
                items.append(received(self, block, self.outs[index], self.targets[index]))
        result = items if self.convert is None else self.convert(items)
        self.items = None
        return result


list_results = new_free_list(ListResult, release_blocks)


cdef int expect_objects(ListResult request, Buffer array, recv_counts, out) except -1:
    """As ``expect_rows``, for an array of objects."""
    cdef int kind = request.task.signature.kind
    cdef str call = kind_name(kind)
    if out is not None:
        raise TypeError(f"{call}: an array of {array.array.dtype} takes no out; use the result")
    expected = None if recv_counts is None else counts_of(
        parse_counts(recv_counts, request.state.receives, kind, "recv_counts"))

    def join(pieces):
        for index, piece in enumerate(pieces):
            if piece is None:
                pieces[index] = array.new_rows(expected[index] if expected else 0).array
        counts = list(map(len, pieces))
        if expected is not None and counts != expected:
            raise ShapeMismatchError(
                f"{call}: recv_counts is {expected}, but {counts} rows arrived")
        return np.concatenate([array.array[:0], *pieces]), counts

    request.convert = join
    return 0


# The rows of one array

cdef int parse_rows_output(ConcatResult request, out) except -1:
    """Make ``out`` the target. Its rows must be like those of the source."""
    cdef int kind = request.task.signature.kind
    request.target = parse_buffer(&request.target_view, out, "out")
    require_same_type(
        kind, &request.source_view, request.source, &request.target_view, request.target)
    if not have_same_rows(
            &request.source_view, request.source, &request.target_view, request.target):
        raise ValueError(
            f"{kind_name(kind)}: x has shape {np.shape(array_of(request.source))} and out "
            f"{np.shape(array_of(request.target))}; they must agree after axis 0")
    request.finalizes_early = is_staged(request.target)
    return wait_for_target(request)


cdef int zero_missing_blocks(ConcatResult request) except -1:
    """Zero the rows, in a new array, of the blocks that nobody sends."""
    cdef BufferView* block
    cdef int index
    for index in range(request.state.receives):
        block = incoming(request, index)
        if block.peer == NOBODY and block.mem_info == NULL:
            memset(block.data, 0, block.descriptor.nbytes)
        elif block.peer == NOBODY:
            (<Buffer>request.target).device_buffer.clear(
                <size_t>block.data, block.descriptor.nbytes)
    return 0


cdef int expect_rows(ConcatResult request, recv_counts, out) except -1:
    """Set up the receiving side of a call that returns ``(array, recv_counts)``."""
    cdef int kind = request.task.signature.kind
    if out is not None:
        parse_rows_output(request, out)
    if recv_counts is None:
        request.finalizes_early = out is not None
        return 0
    cdef Displacements displacements = parse_counts(
        recv_counts, request.state.receives, kind, "recv_counts")
    if not lay_out_rows(request, displacements):
        raise ValueError(
            f"{kind_name(kind)}: recv_counts add up to {total_of(displacements)}, but out has "
            f"only {request.target_view.descriptor.shape[0]} rows")
    return zero_missing_blocks(request) if out is None else 0


cdef bint lay_out_rows(ConcatResult request, Displacements displacements) except -1:
    """Give each incoming block its rows of the target, or of a new one. False if it is short."""
    cdef const int64_t* starts = displacements.values
    cdef int index
    if request.target is None:
        request.target = new_rows(&request.target_view, request.source, total_of(displacements))
    elif request.target_view.descriptor.shape[0] < total_of(displacements):
        return False
    for index in range(request.state.receives):
        receive_rows(request, index, starts[index], starts[index + 1])
    request.displacements, request.laid_out = displacements, True
    return True


cdef int require_own_rows(ArrayExchange request, x, int64_t start, int64_t stop) except -1:
    """Check that an ``x`` that overlaps the target is exactly the rows it is gathered into."""
    if request.neighbors is None and is_same_rows(x, request.target, start, stop):
        return 0
    raise ValueError(
        f"{kind_name(request.task.signature.kind)}: x overlaps out without being this rank's part")


cdef inline int64_t rows_in(const Descriptor* descriptor) noexcept:
    return descriptor.shape[0] if descriptor.ndim else 0


@cython.final
cdef class ConcatResult(ArrayExchange):
    """An exchange whose result is the incoming blocks, concatenated along axis 0."""

    cdef int lay_out(self, const Descriptor* arriving) except -1:
        cdef Displacements displacements = new_displacements(self.state.receives)
        cdef int index
        for index in range(self.state.receives):
            displacements.values[index + 1] = (
                displacements.values[index] + rows_in(&arriving[index]))
        if gets_result(self) and not (self.laid_out or self.in_place):
            lay_out_rows(self, displacements)
        return 0

    cdef bint reads_blocks(self) except -1:
        if not gets_result(self):
            return False
        return not self.laid_out or has_new_memory(self) or (
            self.returns_counts and self.target_view.mem_info != NULL  # its prefix may be a copy
            and total_of(self.displacements) < self.target_view.descriptor.shape[0]
            and not device_libraries().can_be_sliced((<Buffer>self.target).source))

    cdef object finalize(self):
        cdef int index
        self.raise_failure()
        if not gets_result(self):
            return None
        if not self.laid_out:
            concatenate(self)
        for index in range(self.state.receives):
            if not incoming(self, index).owns_data:
                continue
            if not self.guessed:
                raise wrong_row_count(self, index)
            self.keep(self.target)  # which holds the blocks that did fit
            self.target = None
            concatenate(self)
        if not self.returns_counts:
            return result_of(self.target)
        cdef int64_t rows = total_of(self.displacements)
        if rows < self.target_view.descriptor.shape[0]:
            return rows_of(to_buffer(self.target), rows), counts_of(self.displacements)
        return result_of(self.target), counts_of(self.displacements)


concat_results = new_free_list(ConcatResult, release_blocks)


cdef int concatenate(ConcatResult request) except -1:
    """Copy blocks that arrived before their sizes were known into the target."""
    cdef int count = request.state.receives
    cdef BufferView rows
    cdef BufferView* block
    cdef int index
    request.displacements = new_displacements(count)
    cdef int64_t* starts = request.displacements.values
    for index in range(count):
        starts[index + 1] = starts[index] + rows_in(&incoming(request, index).descriptor)
    cdef int64_t capacity = request.target_view.descriptor.shape[0]
    cdef bint too_short = request.target is not None and capacity < starts[count]
    if request.target is None or too_short:
        request.target = new_rows(&request.target_view, request.source, starts[count])
    elif request.in_place:
        index = request.team.queue.rank
        require_own_rows(request, request.source, starts[index], starts[index + 1])
    for index in range(count):
        block = incoming(request, index)
        if block.descriptor.ndim:
            _layout = describe_rows(
                &rows, &request.target_view, request.target, starts[index], starts[index + 1])
            if not fits(&rows, &block.descriptor):
                raise does_not_fit(call_from(request, block), &block.descriptor, &rows.descriptor)
            if not copy_data(&rows, block):
                raise device_error(call_from(request, block))
            release_view(block)
    if too_short:
        error = ShapeMismatchError(
            f"{kind_name(request.task.signature.kind)}: {starts[count]} rows arrived, but out has "
            f"only {capacity}")
        error.payload = result_of(request.target)
        raise error
    return 0


cdef object wrong_row_count(ConcatResult request, int index):
    """Return the error for a block that did not fit the rows given for it."""
    cdef BufferView* block = incoming(request, index)
    if request.returns_counts:
        given = f"recv_counts[{index}] is {count_at(request.displacements, index)}"
    else:
        share = request.target_view.descriptor.shape[0] // request.state.receives
        given = f"its share of out is {share}"
    return ShapeMismatchError(
        f"{call_from(request, block)}: {block.descriptor.shape[0]} rows arrived, but {given}")
