"""The many forms of a buffer argument, such as ``[array, count, datatype]``."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Malloc
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.ref cimport PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from libc.stdint cimport int64_t

from ucomm.MPI.handles cimport Handle
from ucomm.MPI.plain cimport fields_of, item_count, plain_array
from ucomm.MPI.spans cimport Span, opened, typemap_for
from ucomm.MPI.typemap cimport TypeMap

from ucomm.MPI import constants, datatypes, markers
from ucomm.MPI.errors import failure

cnp.import_array()

cdef object BOTTOM = markers.BOTTOM
cdef TypeMap BYTES = datatypes.BYTE._state


cdef inline int require_committed(TypeMap typemap) except -1:
    if typemap is None:
        raise failure(constants.ERR_TYPE, "the buffer's datatype is DATATYPE_NULL")
    if not typemap.committed:
        raise failure(
            constants.ERR_TYPE, "the buffer's datatype has been freed, or still needs Commit()")
    return 0


cdef inline int require_buffer(spec) except -1:
    if spec is None or spec is BOTTOM:
        raise TypeError(f"the buffer is {spec!r}, which needs a count and a datatype with it")
    return 0


cdef int64_t extent_of(Span span) except -1:
    if span.typemap is None or span.typemap.extent <= 0:
        what = "is null" if span.typemap is None else f"has the extent {span.typemap.extent}"
        raise ValueError(f"items cannot be counted in a buffer whose datatype {what}")
    return span.typemap.extent


cdef int64_t items_in(Span span) except -1:
    cdef int64_t nbytes = span.high - span.base
    if nbytes and nbytes % extent_of(span):
        raise ValueError(
            f"the buffer's {nbytes} bytes are no whole number of items of {span.typemap.extent} "
            "bytes; check the datatype, or pass a count")
    return nbytes and nbytes // span.typemap.extent


cpdef Span parse(spec, bint writable):
    """Parse a buffer argument that describes one run of items."""
    return parse_blocks(spec, writable, 1)


cdef Span parse_blocks(spec, bint writable, int blocks):
    """The same for equally long runs; the count is that of one."""
    cdef PyObject* array = plain_array(spec, 1) if blocks == 1 else NULL
    cdef Span span
    if array != NULL and (not writable or cnp.PyArray_ISWRITEABLE(<cnp.ndarray>array)):
        span = opened(<object>array, None, writable)
        span.count = item_count(<cnp.ndarray>array)
        if type(spec) is not cnp.ndarray:  # a user's operation sees the datatype that was given
            span.typemap = (<Handle>PySequence_Fast_ITEMS(spec)[
                PySequence_Fast_GET_SIZE(spec) - 1])._state
        return span
    count = displacement = datatype = None
    if isinstance(spec, (list, tuple)):
        spec, count, displacement, datatype = fields_of(spec, True)
    else:
        require_buffer(spec)
    span = opened(spec, datatype, writable)
    if displacement is not None and PyNumber_Index(displacement):
        if not 0 < displacement * extent_of(span) <= span.high - span.low:
            raise ValueError(
                f"the displacement {displacement} is outside the buffer's "
                f"{(span.high - span.low) // span.typemap.extent} items")
        span.base += <int64_t>displacement * span.typemap.extent
    if count is not None:
        span.count = PyNumber_Index(count)
        if span.count < 0 or (span.count and spec is None):
            raise ValueError(f"the count cannot be {count}{' without a buffer' * (count > 0)}")
    else:
        span.count = items_in(span)
        if blocks > 1 and span.count % blocks:
            raise ValueError(
                f"the buffer's {span.count} items cannot be cut into {blocks} equal blocks")
        span.count //= max(1, blocks)
    require_committed(span.typemap)
    return span


cdef int make_table(Span span, int blocks) except -1:
    span.blocks = blocks
    span.counts = <int64_t*>PyMem_Malloc(2 * blocks * sizeof(int64_t) + 1)
    if span.counts == NULL:
        raise MemoryError()
    return 0


cdef int read_integers(int64_t* target, values, int blocks, str name) except -1:
    cdef int index
    if len(values) != blocks:
        raise ValueError(f"the call needs {blocks} {name}, but got {len(values)}")
    cdef list listed = values if type(values) is list else (
        values.tolist() if type(values) is cnp.ndarray else list(values))
    for index in range(min(blocks, len(listed))):
        target[index] = PyNumber_Index(listed[index])
        if target[index] < 0 and name == "counts":
            raise failure(constants.ERR_COUNT, f"the counts include {target[index]}")
    return 0


cdef inline bint is_one_number(value) except -1:
    return PyIndex_Check(value) and not (
        isinstance(value, cnp.ndarray) and cnp.PyArray_NDIM(value))


cdef Span parse_vector(spec, bint writable, int blocks):
    """Parse the argument of a v-collective: a count and a displacement for each block."""
    counts = displacements = datatype = None
    if isinstance(spec, (list, tuple)):
        spec, counts, displacements, datatype = fields_of(spec, False)
    else:
        require_buffer(spec)
    cdef Span span = opened(spec, datatype, writable)
    make_table(span, blocks)
    cdef int64_t* offsets = span.counts + blocks
    cdef int64_t total = items_in(span) if counts is None else 0
    cdef int index
    if counts is None:
        for index in range(blocks):
            span.counts[index] = total // blocks + (index < total % blocks)
    else:
        read_integers(
            span.counts, [counts] * blocks if is_one_number(counts) else counts, blocks, "counts")
    if displacements is None:
        for index in range(blocks):
            offsets[index] = index and offsets[index - 1] + span.counts[index - 1]
    elif is_one_number(displacements):
        for index in range(blocks):
            offsets[index] = index * <int64_t>PyNumber_Index(displacements)
    else:
        read_integers(offsets, displacements, blocks, "displacements")
    require_committed(span.typemap)
    for index in range(blocks):
        offsets[index] *= span.typemap.extent
    return span


cdef Span parse_typed_vector(spec, bint writable, int blocks):
    """Parse that of a w-collective, whose blocks have a datatype each and lie bytes apart."""
    if not isinstance(spec, (list, tuple)):
        raise TypeError(f"the buffer needs its datatypes with it, but is a {type(spec).__name__}")
    if len(spec) == 2:
        obj, counts, displacements, types = spec[0], None, None, spec[1]
    else:
        obj, counts, displacements, types = fields_of(spec, True)
    if counts is None and displacements is None and obj is not BOTTOM:
        counts, displacements = [1] * blocks, [0] * blocks
    elif counts is None or displacements is None:
        raise ValueError("the buffer needs both counts and displacements")
    cdef Span span = opened(obj, datatypes.BYTE, writable)
    make_table(span, blocks)
    read_integers(span.counts, counts, blocks, "counts")
    read_integers(span.counts + blocks, displacements, blocks, "displacements")
    if len(types) != blocks:
        raise ValueError(f"the call needs {blocks} datatypes, but got {len(types)}")
    span.typemaps = [typemap_for(datatype) for datatype in types]
    for index in range(blocks):
        if span.counts[index]:
            require_committed(span.typemaps[index])
        else:
            span.typemaps[index] = BYTES
    return span
