cimport numpy as cnp
from libc.stdint cimport int64_t

from ucomm.collectives.base.displacements cimport Displacements
from ucomm.core.buffers.buffer cimport Buffer, array_of, as_buffer, is_plain, parse_buffer
from ucomm.core.buffers.serialize cimport as_payload, as_target
from ucomm.core.datatype.view cimport MAX_DESCRIBED_DIMS, OPAQUE, Part


cdef object parse_rows(Part* view, x, str call)
cdef Buffer parse_object_rows(Part* view, x, str call)
cdef object new_rows(Part* view, owner, int64_t rows)
cdef object describe_strided_rows(Part* rows, Buffer whole, int64_t start, int64_t stop)
cdef Displacements parse_counts(counts, int length, str call, str name)
cdef Displacements cut_rows(const Part* view, counts, int length, str call)
cdef int64_t rows_per_block(const Part* view, int count, str call) except -1
cdef int require_item_count(items, int count, str call, str name) except -1
cdef int compare_types(int kind, input, output) except -1
cdef bint is_same_rows(inner, whole, int64_t start, int64_t stop) except -1
cdef bint is_same_array(first, second) except -1
cdef bint may_overlap(list written, list read) except -1


cdef inline Buffer to_buffer(owner):
    """The ``Buffer`` of a parsed argument, for the rare cases that need one."""
    return as_buffer(owner) if is_plain(owner) else <Buffer>owner


cdef inline bint is_array(owner) noexcept:
    """Whether a parsed payload is an array, and not a pickle."""
    return is_plain(owner) or (<Buffer>owner).array is not None


cdef inline bint is_staged(owner) noexcept:
    """Whether the engine writes to a copy of an output, which finalizing then assigns to it."""
    return not is_plain(owner) and (<Buffer>owner).swapped is not None


cdef inline bint holds_objects(x) except -1:
    return type(x) is cnp.ndarray and (
        cnp.PyArray_TYPE(<cnp.ndarray>x) >= cnp.NPY_OBJECT and x.dtype.hasobject)


cdef inline object view_buffer(Part* view, Buffer buffer):
    cdef int peer = view.peer, position = view.position
    if buffer is not None:
        view[0] = buffer.part
        view.peer, view.position = peer, position
    return buffer


cdef inline object parse_payload(Part* view, x):
    """As ``parse_buffer``, for any object. What is no array of numbers is pickled."""
    owner = parse_buffer(view, x, None) if type(x) is cnp.ndarray else None
    if owner is not None and not view.descriptor.fingerprint:
        return owner
    return view_buffer(view, as_payload(x))


cdef inline object parse_target(Part* view, out, str name):
    """As ``parse_buffer``, for any ``out``. None if the payload must arrive before it is filled."""
    if type(out) is cnp.ndarray:
        return parse_buffer(view, out, name)
    return view_buffer(view, as_target(out, name))


cdef inline int require_same_type(
        int kind, const Part* input_view, input, const Part* output_view, output) except -1:
    if input_view.descriptor.dtype == output_view.descriptor.dtype != OPAQUE:
        return 0
    return compare_types(kind, input, output)


cdef inline bint have_same_shape(first, second, int from_axis) except -1:
    cdef cnp.ndarray one = array_of(first), other = array_of(second)
    cdef int axis
    if one.ndim != other.ndim:
        return False
    for axis in range(from_axis, one.ndim):
        if one.shape[axis] != other.shape[axis]:
            return False
    return True


cdef inline object describe_rows(
        Part* rows, const Part* whole, owner, int64_t start, int64_t stop):
    """Describe a run of rows, or with a negative ``stop`` one row without its axis.

    ``rows`` keeps its peer and position. Returns None, or an object to keep beside the owner.
    """
    if whole.layout != NULL or whole.descriptor.ndim > MAX_DESCRIBED_DIMS:
        return describe_strided_rows(rows, <Buffer>owner, start, stop)
    cdef int peer = rows.peer, position = rows.position
    cdef int64_t row_bytes = cnp.PyArray_ITEMSIZE(array_of(owner))
    cdef int axis
    for axis in range(1, whole.descriptor.ndim):
        row_bytes *= whole.descriptor.shape[axis]
    rows[0] = whole[0]
    rows.peer, rows.position = peer, position
    rows.data += start * row_bytes
    if stop < 0:
        rows.descriptor.ndim -= 1
        for axis in range(rows.descriptor.ndim):
            rows.descriptor.shape[axis] = whole.descriptor.shape[axis + 1]
        rows.descriptor.nbytes = row_bytes
    else:
        rows.descriptor.shape[0] = stop - start
        rows.descriptor.nbytes = (stop - start) * row_bytes
    return None
