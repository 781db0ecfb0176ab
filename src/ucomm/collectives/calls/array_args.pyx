"""Parses and checks the array arguments of collectives, and cuts them into blocks of rows.

A parsed argument is a buffer view, in a C struct, and its *owner*: the object that keeps the memory
alive. As in ``parse_buffer``, that is the array itself if it is plain, and otherwise a ``Buffer``.
"""

cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport INT64_MAX, int64_t

from ucomm._util.arguments cimport integer, natural
from ucomm.collectives.base.signature cimport kind_name
from ucomm.collectives.tasks.request cimport Displacements, new_displacements, total_of
from ucomm.core.buffers.buffer cimport (
    Buffer, callers_memory, find_bounds, is_plain, same_memory, same_type, type_name)
from ucomm.core.datatype.view cimport AS_NUMPY, OPAQUE, BufferView
from ucomm.core.sys cimport always_inline  # no-cython-lint

cnp.import_array()

cdef enum:
    FEW_BOUNDS = 32

cdef struct Bounds:
    char* low
    char* high


# Rows

cdef int refuse_rows(x, owner, int kind) except -1:
    if owner is not None:
        raise ValueError(f"{kind_name(kind)} cuts an array along axis 0, but this one has no axes")
    what = f"an array of {x.dtype}" if type(x) is cnp.ndarray else f"a {type(x).__name__}"
    raise TypeError(f"{kind_name(kind)} cuts an array of plain data along axis 0, but got {what}")


cdef Buffer parse_object_rows(BufferView* view, x, int kind):
    """As ``parse_rows``, for an array of objects, which can be cut but travels as pickles."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.array = x
    buffer.describe(AS_NUMPY, OPAQUE)
    view[0] = buffer.view
    if view.descriptor.ndim == 0:
        refuse_rows(x, buffer, kind)
    return buffer


cdef object new_rows(BufferView* view, owner, int64_t rows):
    """Allocate an array with rows like the owner's, describe it, and return its owner."""
    return view_buffer(view, to_buffer(owner).new_rows(rows))


cdef object describe_rows(BufferView* rows, const BufferView* whole, owner, int64_t start,
                          int64_t stop):
    """Describe a run of rows, or with a negative ``stop`` one row without its axis.

    ``rows`` keeps its peer and position. Returns None, or an object to keep beside the owner.
    """
    if is_dense(whole):
        describe_dense_rows(rows, whole, owner, start, stop)
        return None
    return view_buffer(rows, (<Buffer>owner).cut((start, ...) if stop < 0 else slice(start, stop)))


# Counts

cdef Displacements parse_counts(counts, int length, int kind, str name):
    """Parse a sequence of ``length`` numbers of rows."""
    cdef list listed
    if type(counts) is list:
        listed = counts
    else:
        try:
            listed = list(counts.tolist() if hasattr(counts, "tolist") else counts)
        except TypeError:
            raise TypeError(
                f"{kind_name(kind)}: {name} must be a sequence of integers, not {counts!r}"
            ) from None
    if len(listed) != length:
        raise ValueError(
            f"{kind_name(kind)}: {name} must have {length} entries, but has {len(listed)}")
    cdef Displacements displacements = new_displacements(length)
    cdef int64_t* values = displacements.values
    cdef int64_t count
    cdef int index
    for index in range(length):
        count = natural(listed[index])
        if count < 0:
            listed = listed[:] if listed is counts else listed  # __index__ might change it
            count = integer(listed[index], kind_name(kind), name)
        if not 0 <= count <= INT64_MAX - values[index]:
            raise ValueError(
                f"{kind_name(kind)}: {name}[{index}] is {count}, which is no number of rows")
        values[index + 1] = values[index] + count
    return displacements


cdef Displacements cut_rows(const BufferView* view, counts, int length, int kind):
    """Parse the ``counts`` that cut all of an array's rows into ``length`` blocks."""
    cdef Displacements displacements = parse_counts(counts, length, kind, "counts")
    if total_of(displacements) != view.descriptor.shape[0]:
        raise ValueError(
            f"{kind_name(kind)}: the counts add up to {total_of(displacements)}, but x has "
            f"{view.descriptor.shape[0]} rows")
    return displacements


cdef int refuse_unequal_blocks(int64_t rows, int count, int kind) except -1:
    raise ValueError(
        f"{kind_name(kind)}: {rows} rows cannot be cut into {count} equal parts; "
        f"{kind_name(kind)}v takes counts")


cdef int require_item_count(items, int count, int kind, str name) except -1:
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"{kind_name(kind)}: {name} must be a list, not a {type(items).__name__}")
    if len(items) != count:
        raise ValueError(f"{kind_name(kind)}: {name} must have {count} items, but has {len(items)}")
    return 0


# Comparing arrays

cdef int compare_types(int kind, input, output) except -1:
    cdef Buffer x = to_buffer(input), out = to_buffer(output)
    if not same_type(x, out):
        raise TypeError(
            f"{kind_name(kind)}: x has dtype {type_name(x)}, but out has {type_name(out)}")
    return 0


cdef bint is_same_rows(inner, whole, int64_t start, int64_t stop) except -1:
    """Whether ``inner`` is, item for item, the rows of ``whole`` that ``describe_rows`` gives."""
    cdef Buffer buffer = to_buffer(whole)
    cdef BufferView rows
    _layout = describe_rows(&rows, &buffer.view, buffer, start, stop)
    return same_memory(&rows, buffer, to_buffer(inner))


cdef bint is_same_array(first, second) except -1:
    if first is second:
        return True
    cdef Buffer buffer = to_buffer(first)
    return same_memory(&buffer.view, buffer, to_buffer(second))


cdef int require_same_array(int kind, input, output) except -1:
    if not is_same_array(input, output):
        raise ValueError(
            f"{kind_name(kind)}: x and out overlap in memory without being the same array")
    return 0


cdef inline int64_t bytes_of(cnp.ndarray array) noexcept:
    """As ``PyArray_NBYTES``, which is a call into NumPy."""
    cdef int64_t nbytes = cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in range(array.ndim):
        nbytes *= array.shape[axis]
    return nbytes


cdef inline bint find_owner_bounds(Bounds* bounds, owner) except -1:
    """False if the owner is None or has no data. A pickle's arrays may lie anywhere."""
    if owner is None:
        return False
    if is_plain(owner):
        bounds.low = (<cnp.ndarray>owner).data
        bounds.high = bounds.low + bytes_of(<cnp.ndarray>owner)
        return bounds.low != bounds.high
    if (<Buffer>owner).array is None:
        bounds.low, bounds.high = NULL, <char*><size_t>-1
    else:
        find_bounds(callers_memory(<Buffer>owner), &bounds.low, &bounds.high)
    return (<Buffer>owner).view.descriptor.nbytes != 0


cdef void sort_bounds(Bounds* bounds, Py_ssize_t count) noexcept:
    """Sort by the low address. Shellsort, since ``qsort`` makes a call for every comparison."""
    cdef Py_ssize_t index, place, gap = 1
    cdef Bounds moved
    while gap < count // 4:
        gap = 3 * gap + 1
    while gap:
        for index in range(gap, count):
            moved, place = bounds[index], index
            while place >= gap and bounds[place - gap].low > moved.low:
                bounds[place] = bounds[place - gap]
                place -= gap
            bounds[place] = moved
        gap //= 3


cdef bint may_overlap(list written, list read) except -1:
    """Whether the bounds of a written array meet those of any other. The lists hold owners.

    If so, ``require_disjoint`` gives the exact answer, at a far greater cost.
    """
    cdef Bounds[FEW_BOUNDS] few_bounds
    if len(written) <= FEW_BOUNDS:
        return bounds_meet(few_bounds, written, read)
    cdef Bounds* bounds = <Bounds*>PyMem_Malloc(len(written) * sizeof(Bounds))
    if bounds == NULL:
        raise MemoryError()
    try:
        return bounds_meet(bounds, written, read)
    finally:
        PyMem_Free(bounds)


cdef bint bounds_meet(Bounds* bounds, list written, list read) except -1:
    cdef Py_ssize_t index, first, stop, count = 0
    cdef bint is_sorted = True
    cdef Bounds other
    for owner in written:
        if find_owner_bounds(&bounds[count], owner):
            is_sorted &= count == 0 or bounds[count - 1].high <= bounds[count].low
            count += 1
    if not is_sorted:
        sort_bounds(bounds, count)
        for index in range(1, count):
            if bounds[index - 1].high > bounds[index].low:
                return True
    for owner in read:
        if not find_owner_bounds(&other, owner):
            continue
        first, stop = 0, count
        while first < stop:  # find the first that ends after the other begins
            index = (first + stop) >> 1
            if bounds[index].high <= other.low:
                first = index + 1
            else:
                stop = index
        if first < count and bounds[first].low < other.high:
            return True
    return False
