"""What becomes of an exchange's incoming parts: one payload, a list, or the rows of one array.

A part that fits the memory given for it lands there. Any other arrives in new memory, so the
collective itself always finishes, and the misfit is this rank's error alone.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset

from ucomm._util.arguments cimport counts_argument
from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport ANY_ROWS, Signature, kind_name, sign_shape
from ucomm.collectives.tasks.request cimport Exchange, incoming, outgoing
from ucomm.core.buffers.buffer cimport (
    Buffer, as_buffer, as_output, descriptor_text, device_buffers, device_error, same_memory,
    same_shape, same_type, type_name)
from ucomm.core.buffers.serialize cimport (
    apart_from, as_target, copy_payload, fill, gate_of, misfit, rows_of, take_for_host,
    take_payload, take_to_fill)
from ucomm.core.datatype.view cimport (
    AS_BYTES, AS_NUMPY, AS_OBJECT, OPAQUE, Descriptor, Part, copy_part, fits, release_part)
from ucomm.core.sys.interrupts cimport is_interrupt

import numpy as np

from ucomm.core.arrays import host_arrays
from ucomm.errors import ClosedError, ShapeMismatchError

cnp.import_array()


cdef Buffer require_rows(x, str call):
    cdef Buffer array = as_buffer(x)
    if array is None:
        kind = f"an array of {x.dtype}" if type(x) is cnp.ndarray else f"a {type(x).__name__}"
        raise TypeError(f"{call} cuts an array of plain data along axis 0, but got {kind}")
    return with_axes(array, call)


cdef Buffer object_rows(x, str call):
    """An array of objects, to be measured and cut. Only pickles of its rows may travel."""
    cdef Buffer array = Buffer.__new__(Buffer)
    array.array = x
    array.describe(AS_NUMPY, OPAQUE)
    return with_axes(array, call)


cdef inline Buffer with_axes(Buffer array, str call):
    if array.array.ndim == 0:
        raise ValueError(f"{call} cuts an array along axis 0, but this one has no axes")
    return array


cdef int require_total(int64_t total, Buffer array, str call) except -1:
    if total != array.array.shape[0]:
        raise ValueError(
            f"{call}: the counts add up to {total}, but x has {array.array.shape[0]} rows")
    return 0


cdef int require_part_count(parts, int count, str call, str name) except -1:
    if not isinstance(parts, (list, tuple)):
        raise TypeError(f"{call}: {name} must be a list, not a {type(parts).__name__}")
    if len(parts) != count:
        raise ValueError(f"{call}: {name} must have {count} items, but has {len(parts)}")
    return 0


cdef int64_t rows_per_part(Buffer array, int count, str call) except -1:
    cdef int64_t rows = array.array.shape[0]
    if rows % count if count else rows:
        raise ValueError(
            f"{call}: {rows} rows cannot be cut into {count} equal parts; {call}v takes counts")
    return rows // count if count else 0


cdef int offer(Exchange request, int index, Buffer payload) except -1:
    """Fill in an outgoing part. It keeps its peer, and the caller keeps the payload."""
    cdef Part* part = outgoing(request, index)
    cdef int peer = part.peer
    part[0] = payload.part
    part.peer = peer
    if payload.resident is not None:
        request.destination = payload.resident.destination()
    return 0


cdef int offer_rows(Exchange request, int index, int64_t start, int64_t stop) except -1:
    """The same for rows of the request's source."""
    cdef Part* part = outgoing(request, index)
    cdef int peer = part.peer
    request.keep(request.source.describe_rows(part, start, stop))
    part.peer = peer
    if request.source.resident is not None:
        request.destination = request.source.resident.destination()
    return 0


cdef int guard(Exchange request, Buffer gate) except -1:
    """Start only when the device arrays are ready that ``settle`` may write."""
    if gate is not None and gate.resident is not None:
        request.keep(gate)
        request.state.gate = &gate.part
    return 0


cdef int sign_rows(Exchange request, Buffer array) except -1:
    """Have the ranks agree on the type and shape of a row."""
    cdef Signature* signature = &request.task.signature
    signature.dtype = array.part.descriptor.dtype
    signature.detail = array.part.descriptor.fingerprint
    sign_shape(signature, array.array.ndim, <int64_t*>array.array.shape)
    signature.count = ANY_ROWS
    return 0


cdef Buffer rows_output(Exchange request, out):
    """Parse an ``out`` that takes rows like those of the request's source."""
    cdef Buffer target = as_output(out, "out")
    if not same_type(request.source, target):
        raise TypeError(
            f"{kind_name(request.task.signature.kind)}: x has dtype {type_name(request.source)}, "
            f"but out has {type_name(target)}")
    if not same_shape(request.source, target, 1):
        raise ValueError(
            f"{kind_name(request.task.signature.kind)}: x has shape "
            f"{np.shape(request.source.array)} and out {np.shape(target.array)}; they must agree "
            "after axis 0")
    request.settles_early = target.swapped is not None
    guard(request, target)
    return target


cdef int clear(Exchange request, int index) except -1:
    """Zero the place, in a new array, of a part that nobody sends."""
    cdef Part* part = incoming(request, index)
    if part.residence == NULL:
        memset(part.data, 0, part.descriptor.nbytes)
    else:
        request.target.resident.clear(<size_t>part.data, part.descriptor.nbytes)
    return 0


cdef int expect_rows(Rows request, recv_counts, out) except -1:
    """Set up the receiving side of a call that returns ``(array, recv_counts)``."""
    cdef str call = kind_name(request.task.signature.kind)
    cdef int count = request.state.receives
    cdef int index
    if out is not None:
        request.target = rows_output(request, out)
    if recv_counts is None:
        request.settles_early = out is not None
        return 0
    request.cuts = counts_argument(recv_counts, count, call, "recv_counts")
    cdef int64_t* cuts = <int64_t*>request.cuts.data
    if out is None:
        request.target = request.source.new_rows(cuts[count])
    elif request.target.array.shape[0] < cuts[count]:
        raise ValueError(
            f"{call}: recv_counts add up to {cuts[count]}, but out has only "
            f"{request.target.array.shape[0]} rows")
    for index in range(count):
        aim_at_rows(request, index, cuts[index], cuts[index + 1])
        if out is None and incoming(request, index).peer == NOBODY:
            clear(request, index)
    request.laid_out = True
    return 0


cdef int expect_objects(Listing request, Buffer array, recv_counts, out) except -1:
    """The same for an array of objects."""
    cdef str call = kind_name(request.task.signature.kind)
    if out is not None:
        raise TypeError(f"{call}: an array of {array.array.dtype} takes no out; use the result")
    expected = None if recv_counts is None else np.diff(
        counts_argument(recv_counts, request.state.receives, call, "recv_counts")).tolist()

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


cdef int require_own_rows(Exchange request, Buffer x, int64_t start, int64_t stop) except -1:
    """An ``x`` that overlaps the target must be exactly the rows that it is gathered into."""
    cdef Part rows
    if request.pattern is None:
        request.target.describe_rows(&rows, start, stop)
        if same_memory(&rows, request.target, x):
            return 0
    raise ValueError(
        f"{kind_name(request.task.signature.kind)}: x overlaps out without being this rank's part")


cdef int aim(Exchange request, int index, Buffer target) except -1:
    """Have an incoming part land in the buffer. It keeps its peer and position."""
    cdef Part* part = incoming(request, index)
    cdef int peer = part.peer
    cdef int position = part.position
    part[0] = target.part
    address(part, peer, position)
    return 0


cdef int aim_at_rows(Exchange request, int index, int64_t start, int64_t stop) except -1:
    """The same for rows of the request's target, as in ``Buffer.describe_rows``."""
    cdef Part* part = incoming(request, index)
    cdef int peer = part.peer
    cdef int position = part.position
    request.keep(request.target.describe_rows(part, start, stop))
    address(part, peer, position)
    return 0


cdef str call_from(Exchange request, const Part* part):
    return f"{kind_name(request.task.signature.kind)}, part from rank {part.peer}"


cdef object received(Exchange request, Part* part, out, Buffer target):
    """The result of one incoming part. ``out`` is None, or what it must fill exactly."""
    if not part.owns_data:
        return target.result()
    if out is None:
        return take_payload(part, request.destination)
    cdef str call = call_from(request, part)
    if target is None or part.descriptor.form == AS_OBJECT:
        return fill(out, take_to_fill(part, request.destination, out), call, True)
    error = misfit(call, &part.descriptor, &target.part.descriptor)
    if not part.descriptor.fingerprint:
        error.payload = take_for_host(part, request.destination)
    raise error


cdef object received_view(Exchange request, Part* part, Buffer view):
    """None, at either end, stands for any view without data."""
    if not (part.descriptor.nbytes or view is not None and view.part.descriptor.nbytes):
        return None if view is None else view.result()
    if view is None:
        raise ShapeMismatchError(
            f"{call_from(request, part)}: the data is {descriptor_text(&part.descriptor)}, but "
            "the view for it is None")
    if part.descriptor.form == AS_BYTES and not part.descriptor.nbytes:
        raise ShapeMismatchError(
            f"{call_from(request, part)}: nothing was sent, but the view for it is "
            f"{descriptor_text(&view.part.descriptor)}")
    return received(request, part, view.source, view)


@cython.final
cdef class Single(Exchange):
    """At most one part comes in."""

    cdef bint reads_parts(self) except -1:
        return self.out is not None and Exchange.reads_parts(self)

    cdef object settle(self):
        self.raise_failure()
        if self.state.receives == 0:
            return self.out
        return received(self, incoming(self, 0), self.out, self.target)


cdef int aim_list(Listing request, out, str name) except -1:
    """Have each incoming part fill its item of ``out``."""
    cdef Buffer target
    cdef list late = []
    cdef int index
    require_part_count(out, request.state.receives, kind_name(request.task.signature.kind), name)
    request.outs = list(out)
    request.targets = []
    request.settles_early = True
    for index in range(request.state.receives):
        item = request.outs[index]
        target = None if item is None else as_target(item, name)
        request.targets.append(target)
        if target is not None:
            aim(request, index, target)
        elif item is not None:
            late.append(item)
    return guard(request, gate_of(late))


cdef Buffer apart_from_outs(Listing request, Buffer pickled):
    """A pickle reads its arrays where they lie, so it is copied if a part may land in one."""
    cdef Buffer target
    for target in request.targets:
        if target is not None and not target.part.descriptor.fingerprint:
            pickled = apart_from(pickled, target)
    return pickled


@cython.final
cdef class Listing(Exchange):
    """A list with an item per incoming part, or what ``convert`` makes of that list."""

    cdef bint reads_parts(self) except -1:
        cdef int index
        for index in range(0 if self.outs is None else self.state.receives):
            if self.outs[index] is not None and incoming(self, index).owns_data and (
                    incoming(self, index).descriptor.nbytes):
                return True
        return self.convert is not None

    cdef object settle(self):
        cdef list items = self.items or []
        cdef Part* part
        cdef int index
        self.raise_failure()
        if self.may_change_items:
            return convert_copies(self) if self.state.receives else None
        self.items = items
        for index in range(len(items), self.state.receives):
            part = incoming(self, index)
            if self.outs is None:
                items.append(None if part.peer == NOBODY else take_payload(part, self.destination))
            elif part.peer == NOBODY:
                items.append(self.outs[index])
            elif self.none_is_empty:
                items.append(received_view(self, part, self.targets[index]))
            else:
                items.append(received(self, part, self.outs[index], self.targets[index]))
        if self.state.receives == 0 and self.task.signature.root >= 0:
            return None
        result = items if self.convert is None else converted(self, items)
        self.items = None
        return result


cdef inline object converted(Listing request, items):
    if request.source is None or request.source.resident is None:
        return request.convert(items)
    return device_buffers().call_on_device(request.source, request.convert, items)


def _copies(Listing request):
    cdef int index
    for index in range(request.state.receives):
        yield copy_payload(incoming(request, index), request.destination)


cdef object convert_copies(Listing request):
    """So after an interrupt the conversion can start again from the parts as they came."""
    cdef bint is_finished = True
    cdef int index
    try:
        return converted(request, _copies(request))
    except BaseException as error:
        is_finished = not is_interrupt(error)
        if not is_finished and any([
                incoming(request, index).residence != NULL
                for index in range(request.state.receives)]):
            request.error = ClosedError(
                f"{kind_name(request.task.signature.kind)}: op was interrupted, and may have "
                "changed its operands on the device")
        raise
    finally:
        for index in range(request.state.receives if is_finished else 0):
            release_part(incoming(request, index))


@cython.final
cdef class Rows(Exchange):
    """The incoming parts, one after another along axis 0 of the target."""

    cdef int lay_out(self, const Descriptor* arriving) except -1:
        cdef int count = self.state.receives
        cdef int index
        if self.laid_out or self.in_place or (count == 0 and self.task.signature.root >= 0):
            return 0
        cuts = np.cumsum([0] + [
            arriving[index].shape[0] if arriving[index].ndim else 0 for index in range(count)])
        if self.target is None:
            self.target = self.source.new_rows(cuts[count])
        elif self.target.array.shape[0] < cuts[count]:
            return 0
        for index in range(count):
            aim_at_rows(self, index, cuts[index], cuts[index + 1])
        self.cuts, self.laid_out = cuts, True
        return 0

    cdef bint reads_parts(self) except -1:
        if self.state.receives == 0 and self.task.signature.root >= 0:
            return False
        return not self.laid_out or Exchange.reads_parts(self) or (
            self.returns_counts and self.target.resident is not None  # whose prefix may be a copy
            and self.cuts[self.state.receives] < self.target.array.shape[0]
            and not host_arrays.device_libraries().can_be_sliced(self.target.source))

    cdef object settle(self):
        cdef int index
        self.raise_failure()
        if self.state.receives == 0 and self.task.signature.root >= 0:
            return None
        if not self.laid_out:
            concatenate(self)
        for index in range(self.state.receives):
            if not incoming(self, index).owns_data:
                continue
            if not self.guessed:
                raise misplaced(self, index)
            self.keep(self.target)  # which holds the parts that did fit
            self.target = None
            concatenate(self)
        if not self.returns_counts:
            return self.target.result()
        cdef int64_t* cuts = <int64_t*>self.cuts.data
        return rows_of(self.target, cuts[self.state.receives]), [
            cuts[index + 1] - cuts[index] for index in range(self.state.receives)]


cdef int concatenate(Rows request) except -1:
    """The parts arrived before their sizes were known; move them into the target."""
    cdef int count = request.state.receives
    cdef Part rows
    cdef Part* part
    cdef int index
    request.cuts = np.zeros(count + 1, np.int64)
    cdef int64_t* cuts = <int64_t*>request.cuts.data
    for index in range(count):
        part = incoming(request, index)
        cuts[index + 1] = cuts[index] + (part.descriptor.shape[0] if part.descriptor.ndim else 0)
    cdef Buffer out = request.target
    cdef bint too_short = out is not None and out.array.shape[0] < cuts[count]
    if out is None or too_short:
        request.target = request.source.new_rows(cuts[count])
    elif request.in_place:
        index = request.team.queue.rank
        require_own_rows(request, request.source, cuts[index], cuts[index + 1])
    for index in range(count):
        part = incoming(request, index)
        if part.descriptor.ndim:
            _layout = request.target.describe_rows(&rows, cuts[index], cuts[index + 1])
            if not fits(&rows, &part.descriptor):
                raise misfit(call_from(request, part), &part.descriptor, &rows.descriptor)
            if not copy_part(&rows, part):
                raise device_error(call_from(request, part))
            release_part(part)
    if too_short:
        error = ShapeMismatchError(
            f"{kind_name(request.task.signature.kind)}: {cuts[count]} rows arrived, but out has "
            f"only {out.array.shape[0]}")
        error.payload = request.target.result()
        raise error
    return 0


cdef object misplaced(Rows request, int index):
    """The error for a part that did not fit the rows given for it."""
    cdef Part* part = incoming(request, index)
    cdef int64_t rows = request.target.array.shape[0] // request.state.receives
    if request.returns_counts:
        rows = request.cuts[index + 1] - request.cuts[index]
    given = f"recv_counts[{index}] is" if request.returns_counts else "its share of out is"
    return ShapeMismatchError(
        f"{call_from(request, part)}: {part.descriptor.shape[0]} rows arrived, but {given} {rows}")
