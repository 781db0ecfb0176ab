cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from libc.stdint cimport int64_t

from ucomm.collectives.tasks.request cimport Displacements, Exchange, copy_view
from ucomm.core.buffers.buffer cimport Buffer, as_buffer, is_plain, parse_buffer
from ucomm.core.buffers.serialize cimport as_payload, as_target
from ucomm.core.datatype.view cimport MAX_DESCRIBED_DIMS, OPAQUE, BufferView


cdef int refuse_rows(x, owner, int kind) except -1
cdef Buffer parse_object_rows(BufferView* view, x, int kind)
cdef object new_rows(BufferView* view, owner, int64_t rows)
cdef object describe_rows(BufferView* rows, const BufferView* whole, owner, int64_t start,
                          int64_t stop)
cdef Displacements parse_counts(counts, int length, int kind, str name)
cdef Displacements cut_rows(const BufferView* view, counts, int length, int kind)
cdef int refuse_unequal_blocks(int64_t rows, int count, int kind) except -1
cdef int require_item_count(items, int count, int kind, str name) except -1
cdef int compare_types(int kind, input, output) except -1
cdef bint is_same_rows(inner, whole, int64_t start, int64_t stop) except -1
cdef bint is_same_array(first, second) except -1
cdef int require_same_array(int kind, input, output) except -1
cdef bint may_overlap(list written, list read) except -1


cdef inline object parse_rows(BufferView* view, x, int kind):
    """Parse an input that the call cuts or joins along axis 0."""
    owner = parse_buffer(view, x, None)
    if owner is None or view.descriptor.ndim == 0:
        refuse_rows(x, owner, kind)
    return owner


cdef inline int64_t rows_per_block(const BufferView* view, int count, int kind) except -1:
    cdef int64_t rows = view.descriptor.shape[0]
    if rows % count if count else rows:
        refuse_unequal_blocks(rows, count, kind)
    return rows // count if count else 0


cdef inline Buffer to_buffer(owner):
    """The ``Buffer`` of a parsed argument, for the rare cases that need one."""
    return as_buffer(owner) if is_plain(owner) else <Buffer>owner


cdef inline bint is_array(owner) noexcept:
    """Whether a parsed payload is an array, and not a pickle."""
    return is_plain(owner) or (<Buffer>owner).array is not None


cdef inline bint is_staged(owner) noexcept:
    """Whether the engine writes to a copy of an output, which finalizing then assigns to it."""
    return not is_plain(owner) and (<Buffer>owner).original is not None


cdef inline bint holds_objects(x) except -1:
    return type(x) is cnp.ndarray and (
        cnp.PyArray_TYPE(<cnp.ndarray>x) >= cnp.NPY_OBJECT and x.dtype.hasobject)


cdef inline bint are_host_arrays(items) noexcept:
    """Whether it is a list or tuple of NumPy arrays."""
    if type(items) is not list and type(items) is not tuple:
        return False
    cdef PyObject** item = PySequence_Fast_ITEMS(items)
    cdef Py_ssize_t index
    for index in range(PySequence_Fast_GET_SIZE(items)):
        if not is_plain(<object>item[index]):
            return False
    return True


cdef inline object view_buffer(BufferView* view, Buffer buffer):
    """Copy a buffer's description into a view, and return the buffer as its owner."""
    if buffer is not None:
        copy_view(view, &buffer.view)
    return buffer


cdef inline object parse_payload(BufferView* view, x):
    """As ``parse_buffer``, for any object. What is no array of numbers is pickled."""
    owner = parse_buffer(view, x, None) if type(x) is cnp.ndarray else None
    if owner is not None and not view.descriptor.fingerprint:
        return owner
    return view_buffer(view, as_payload(x))


cdef inline object parse_target(BufferView* view, out, str name):
    """As ``parse_buffer``, for any ``out``. None if the payload must arrive before it is filled."""
    if type(out) is cnp.ndarray:
        return parse_buffer(view, out, name)
    return view_buffer(view, as_target(out, name))


cdef inline int require_same_type(int kind, const BufferView* input_view, input,
                                  const BufferView* output_view, output) except -1:
    if input_view.descriptor.dtype == output_view.descriptor.dtype != OPAQUE:
        return 0
    return compare_types(kind, input, output)


cdef inline const int64_t* shape_of(const BufferView* view, owner) noexcept:
    """An array's whole shape, of which its view may have only the first axes."""
    if view.descriptor.ndim <= MAX_DESCRIBED_DIMS:
        return view.descriptor.shape
    return <const int64_t*>cnp.PyArray_DIMS((<Buffer>owner).array)


cdef inline int64_t itemsize_of(owner) noexcept:
    if is_plain(owner):
        return cnp.PyArray_ITEMSIZE(<cnp.ndarray>owner)
    return cnp.PyArray_ITEMSIZE((<Buffer>owner).array)


cdef inline bint have_same_rows(const BufferView* first_view, first, const BufferView* second_view,
                                second, int skipped=0) noexcept:
    """Whether two shapes agree after axis 0; or, skipping that of the second, in all the rest."""
    cdef const int64_t* one = shape_of(first_view, first)
    cdef const int64_t* other = shape_of(second_view, second) + skipped
    cdef int axis
    if first_view.descriptor.ndim + skipped != second_view.descriptor.ndim:
        return False
    for axis in range(1 - skipped, first_view.descriptor.ndim):
        if one[axis] != other[axis]:
            return False
    return True


cdef inline bint is_dense(const BufferView* view) noexcept:
    """Whether ``describe_dense_rows`` can cut it."""
    return view.layout == NULL and view.descriptor.ndim <= MAX_DESCRIBED_DIMS


cdef inline void describe_dense_rows(
        BufferView* rows, const BufferView* whole, owner, int64_t start, int64_t stop) noexcept:
    cdef int64_t row_bytes = itemsize_of(owner)
    cdef int axis
    for axis in range(1, whole.descriptor.ndim):
        row_bytes *= whole.descriptor.shape[axis]
    copy_view(rows, whole)
    rows.data = whole.data + start * row_bytes
    if stop < 0:
        rows.descriptor.ndim = whole.descriptor.ndim - 1
        for axis in range(1, whole.descriptor.ndim):
            rows.descriptor.shape[axis - 1] = whole.descriptor.shape[axis]
        rows.descriptor.nbytes = row_bytes
    else:
        rows.descriptor.shape[0] = stop - start
        rows.descriptor.nbytes = (stop - start) * row_bytes


cdef inline int set_rows(Exchange request, BufferView* block, const BufferView* whole, owner,
                         int64_t start, int64_t stop) except -1:
    """Make rows of an array, as in ``describe_rows``, the memory of one of a request's blocks."""
    if not is_dense(whole):
        return request.keep(describe_rows(block, whole, owner, start, stop))
    describe_dense_rows(block, whole, owner, start, stop)
    return 0
