"""Parses the forms of an MPI buffer argument, such as ``[array, count, datatype]``.

Each parser fills the caller's struct and returns the owner, which the caller keeps for as long as
it uses the struct. Nothing is allocated for a plain array with a predefined datatype.
"""

cimport cython
cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE
from cpython.mem cimport PyMem_Malloc
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.object cimport Py_TYPE, PyTypeObject
from cpython.ref cimport PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from libc.stdint cimport int32_t, int64_t

from ucomm._util.arguments cimport natural
from ucomm.core.buffers.buffer cimport is_plain
from ucomm.core.datatype.view cimport BufferView
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.buffer cimport buffer
from ucomm.MPI._datatype.msgbuffer cimport (
    INLINE_BLOCKS, MessageOwner, MessageSpec, VectorBlock, blocks_of, clip_count, copy_packed,
    describe_at, describe_dense, describe_items, full_owner, open_exporter, pack_items, set_bounds,
    typemap_for, unpack_items)
from ucomm.MPI._datatype.typemap cimport TypeMap

import numpy as np

from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure
from ucomm.MPI._datatype import buffer as buffers
from ucomm.MPI._datatype import msgbuffer, predefined
from ucomm.MPI._datatype import typemap as typemaps

cnp.import_array()

cdef enum:
    BUILTIN_TYPES = 24

cdef object BOTTOM = buffers.BOTTOM
cdef object BYTE = typemaps.DatatypeBase._of(predefined.TYPEMAPS["BYTE"])
cdef PyTypeObject* DATATYPE = Py_TYPE(BYTE)  # the base class of Datatype
cdef PyObject* BY_NUMPY_TYPE[BUILTIN_TYPES]  # predefined typemaps, which are never freed

cdef struct Fields:  # of an argument, borrowed from it; None for what is left out
    PyObject* memory
    PyObject* count
    PyObject* displacement
    PyObject* datatype
    PyObject* typemap  # of that, if it is a Datatype; else NULL


cdef int fill_typemaps() except -1:
    for letter in msgbuffer.NUMBER_CODES:
        typemap = typemap_for(letter)
        BY_NUMPY_TYPE[<int>np.dtype(letter).num] = <PyObject*>typemap
    return 0


fill_typemaps()


cdef inline bint is_datatype(PyObject* obj) noexcept:
    """As ``isinstance``, which would be a call, and a search through all of the mixins."""
    cdef PyTypeObject* kind = obj.ob_type
    while kind != DATATYPE and kind != NULL:
        kind = kind.tp_base
    return kind != NULL


cdef inline int split(Fields* fields, spec, bint lists_are_pairs) except -1:
    """Split an argument. A tuple in the count's place is ``(count, displacement)``."""
    cdef PyObject* none = <PyObject*>None
    fields[0] = Fields(<PyObject*>spec, none, none, none, NULL)
    if not isinstance(spec, (list, tuple)):
        if spec is None or spec is BOTTOM:
            raise TypeError(f"the buffer is {spec!r}, which needs a count and a datatype with it")
        return 0
    cdef Py_ssize_t length = PySequence_Fast_GET_SIZE(spec)
    cdef PyObject** items = PySequence_Fast_ITEMS(spec)
    if not 2 <= length <= 4:
        raise ValueError(f"a buffer with its count and datatype is 2 to 4 items, not {length}")
    fields.memory = items[0]
    if is_datatype(items[length - 1]):
        fields.typemap = <PyObject*>(<Handle>items[length - 1])._state
    if length > 2 or fields.typemap != NULL or isinstance(<object>items[1], str):
        length -= 1
        fields.datatype = items[length]
    if length == 1:
        return 0
    fields.count = items[1]
    if length == 3:
        fields.displacement = items[2]
    elif isinstance(<object>items[1], tuple) or (
            lists_are_pairs and isinstance(<object>items[1], list)):
        length = PySequence_Fast_GET_SIZE(<object>items[1])
        if length != 2:
            raise ValueError(f"a count with its displacement is 2 items, not {length}")
        items = PySequence_Fast_ITEMS(<object>items[1])
        fields.count, fields.displacement = items[0], items[1]
    return 0


cdef inline bint open_array(MessageSpec* message, obj, bint writable) noexcept:
    """Take all of a contiguous NumPy array of native numbers. False for anything else."""
    cdef int64_t count = 1
    cdef int axis
    message.is_vector = message.has_block_types = False
    if not is_plain(obj):
        return False
    cdef int number = cnp.PyArray_TYPE(<cnp.ndarray>obj)
    if not (0 <= number < BUILTIN_TYPES and BY_NUMPY_TYPE[number] != NULL
            and cnp.PyArray_ISONESEGMENT(<cnp.ndarray>obj)
            and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>obj)
            and (not writable or cnp.PyArray_ISWRITEABLE(<cnp.ndarray>obj))):
        return False
    for axis in range((<cnp.ndarray>obj).ndim):
        count *= (<cnp.ndarray>obj).shape[axis]
    message.typemap, message.count = BY_NUMPY_TYPE[number], count
    set_bounds(message, (<cnp.ndarray>obj).data, count * (<TypeMap>message.typemap).size)
    return True


cdef inline object open_message(MessageSpec* message, const Fields* fields, bint writable):
    """Fill in the bounds of an argument's memory and its datatype, and return the owner.

    Without a datatype, that of the object's own items is taken. The count becomes the number of
    items in the buffer if that is at hand, and otherwise -1.
    """
    obj = <object>fields.memory
    cdef PyObject* typemap = fields.typemap
    if open_array(message, obj, writable):
        if typemap == message.typemap or fields.datatype == <PyObject*>None:
            return obj
    elif type(obj) is buffer and type((<buffer>obj).obj) is cnp.ndarray and not (
            writable and (<buffer>obj).view.readonly):
        set_bounds(message, (<buffer>obj).view.buf, (<buffer>obj).view.len)
        obj, message.typemap = (<buffer>obj).obj, <PyObject*>(<Handle>BYTE)._state
    else:
        datatype = <object>fields.datatype
        obj = open_exporter(message, obj, datatype is not None, writable)
        return look_up_datatype(message, obj, datatype)
    if typemap == NULL:
        return look_up_datatype(message, obj, <object>fields.datatype)
    message.typemap, message.count = typemap, -1
    return keep_typemap(obj, <TypeMap>typemap) if is_derived(typemap) else obj


cdef object look_up_datatype(MessageSpec* message, owner, datatype):
    """Set the datatype from a Datatype, a type code or None, and return the owner."""
    message.count = -1
    if datatype is None and message.typemap != NULL:
        return owner
    cdef TypeMap given = typemap_for(datatype)
    message.typemap = <PyObject*>given
    return keep_typemap(owner, given) if is_derived(message.typemap) else owner


cdef inline bint is_derived(PyObject* typemap) noexcept:
    return typemap != <PyObject*>None and <PyObject*>(<TypeMap>typemap).base != typemap


cdef MessageOwner keep_typemap(owner, TypeMap typemap):
    """Return an owner that also keeps a derived datatype, which the program may free."""
    cdef MessageOwner full = full_owner(owner)
    full.typemaps = typemap if full.typemaps is None else (full.typemaps, typemap)
    return full


cdef inline int64_t integer_of(value) except? -1:
    cdef int64_t number = natural(value)
    return number if number >= 0 else any_integer(value)


cdef int64_t any_integer(value) except? -1:
    return PyNumber_Index(value)


cdef inline int require_committed(PyObject* typemap) except -1:
    if typemap == <PyObject*>None or not (<TypeMap>typemap).committed:
        refuse_datatype(<TypeMap>typemap)
    return 0


cdef int refuse_datatype(TypeMap typemap) except -1:
    flaw = "is DATATYPE_NULL" if typemap is None else "has been freed, or still needs Commit()"
    raise failure(constants.ERR_TYPE, f"the buffer's datatype {flaw}")


cdef int64_t extent_of(TypeMap typemap) except -1:
    if typemap is None or typemap.extent <= 0:
        what = "is null" if typemap is None else f"has the extent {typemap.extent}"
        raise ValueError(f"items cannot be counted in a buffer whose datatype {what}")
    return typemap.extent


cdef int64_t items_in(const MessageSpec* message) except -1:
    cdef int64_t nbytes = message.high - message.base
    if nbytes == 0:
        return 0
    cdef int64_t extent = extent_of(<TypeMap>message.typemap)
    if nbytes % extent:
        raise ValueError(
            f"the buffer's {nbytes} bytes are no whole number of items of {extent} bytes; check "
            "the datatype, or pass a count")
    return nbytes // extent


# One count

cdef object parse_send(BufferView* view, spec):
    """Describe the buffer of a send in ``view``, and return its owner."""
    cdef MessageSpec message
    return describe_whole(view, &message, spec, False, False)


cdef object parse_receive(BufferView* view, spec):
    """Describe the buffer of a receive in ``view``, and return its owner."""
    cdef MessageSpec message
    return describe_whole(view, &message, spec, True, True)


cdef object parse_whole(BufferView* view, MessageSpec* message, spec, bint writable):
    """Parse an argument of one block, describe all of it in ``view``, and return its owner."""
    return describe_whole(view, message, spec, writable, False)


cdef inline object describe_whole(
        BufferView* view, MessageSpec* message, spec, bint writable, bint clips):
    if open_array(message, spec, writable):
        describe_dense(view, message.base, message.count, message.typemap)
        return spec
    return describe_fields(view, message, spec, writable, clips)


cdef object describe_fields(BufferView* view, MessageSpec* message, spec, bint writable,
                            bint clips):
    owner = read_fields(message, spec, writable, 1)
    if clips:
        clip_count(message, owner)
    kept = describe_at(view, message, owner, 0, message.count, message.typemap)
    return owner if kept is None else (owner, kept)


cdef object parse_message(MessageSpec* message, spec, bint writable, int blocks):
    """Parse an argument of equally long blocks, and return its owner. The count is of one block."""
    if not open_array(message, spec, writable):
        return read_fields(message, spec, writable, blocks)
    if blocks > 1:
        cut_into_blocks(message, blocks)
    return spec


cdef inline object read_fields(MessageSpec* message, spec, bint writable, int blocks):
    """Parse any form of an argument with one count."""
    cdef Fields fields
    split(&fields, spec, True)
    count, displacement = <object>fields.count, <object>fields.displacement
    owner = open_message(message, &fields, writable)
    if displacement is not None:
        displace(message, PyNumber_Index(displacement))
    if count is not None:
        message.count = integer_of(count)
        if message.count < 0 or (message.count and fields.memory == <PyObject*>None):
            refuse_count(message.count)
    else:
        if message.count < 0:
            message.count = items_in(message)
        if blocks > 1:
            cut_into_blocks(message, blocks)
    require_committed(message.typemap)
    return owner


cdef int refuse_count(int64_t count) except -1:
    raise ValueError(f"the count cannot be {count}{' without a buffer' * (count > 0)}")


cdef int cut_into_blocks(MessageSpec* message, int blocks) except -1:
    if message.count % blocks:
        raise ValueError(
            f"the buffer's {message.count} items cannot be cut into {blocks} equal blocks")
    message.count //= blocks
    return 0


cdef int displace(MessageSpec* message, displacement) except -1:
    if not displacement:
        return 0
    cdef int64_t extent = extent_of(<TypeMap>message.typemap)
    if not 0 < displacement * extent <= message.high - message.low:
        raise ValueError(
            f"the displacement {displacement} is outside the buffer's "
            f"{(message.high - message.low) // extent} items")
    message.base += <int64_t>displacement * extent
    message.count = -1
    return 0


@cython.final
cdef class Items:
    """A parsed buffer argument as an object: ``count`` items of ``typemap``."""

    cdef MessageSpec message
    cdef object owner

    def __cinit__(self, spec, bint writable):
        self.owner = parse_message(&self.message, spec, writable, 1)

    @property
    def count(self):
        return self.message.count

    @property
    def typemap(self):
        return <TypeMap>self.message.typemap

    @property
    def buffer_bytes(self):
        return self.message.high - self.message.low

    def pack(self):
        """Return the items' bytes, one after another, as a new array."""
        return pack_items(&self.message, self.owner)

    def unpack(self, packed):
        """Fill the first items from such bytes."""
        unpack_items(&self.message, self.owner, packed)

    def select(self, int64_t offset, int64_t count):
        """Stand for ``count`` items from a byte offset in the buffer on."""
        self.message.base, self.message.count = self.message.low + offset, count

    def copy_from(self, Items source not None):
        """Fill the items from others of as many bytes."""
        cdef BufferView written, read
        _kept = (describe_items(&written, &self.message, self.owner, 0, self.message.count),
                 describe_items(&read, &source.message, source.owner, 0, source.message.count))
        copy_packed(&written, &read)


# A count for each block

cdef inline object make_vector(MessageSpec* message, owner, int blocks):
    """Make room for the list of blocks, and return the owner, which may be a new one."""
    message.is_vector, message.count, message.many_blocks = True, 0, NULL
    if blocks <= INLINE_BLOCKS:
        return owner
    cdef MessageOwner full = full_owner(owner)
    full.blocks = message.many_blocks = <VectorBlock*>PyMem_Malloc(blocks * sizeof(VectorBlock))
    if full.blocks == NULL:
        raise MemoryError()
    return full


cdef inline object sequence_of(values, int blocks, str name):
    """Check that there is a value for each block, and return them in a form that ``[]`` reads."""
    cdef bint is_listed = type(values) is list or type(values) is tuple
    if (PySequence_Fast_GET_SIZE(values) if is_listed else len(values)) != blocks:
        refuse_length(values, blocks, name)
    return values if is_listed or type(values) is cnp.ndarray else list(values)


cdef int refuse_length(values, int blocks, str name) except -1:
    raise ValueError(f"the call needs {blocks} {name}, but got {len(values)}")


@cython.boundscheck(True)
cdef inline int64_t integer_at(values, Py_ssize_t index) except? -1:
    cdef char* item
    cdef int64_t number
    if type(values) is list and index < PyList_GET_SIZE(values):
        number = natural(<object>PyList_GET_ITEM(values, index))
        if number >= 0:
            return number
    elif type(values) is cnp.ndarray and cnp.PyArray_NDIM(<cnp.ndarray>values) == 1 and (
            cnp.PyArray_ISBEHAVED_RO(<cnp.ndarray>values)):
        item = <char*>cnp.PyArray_GETPTR1(<cnp.ndarray>values, index)
        if cnp.PyArray_TYPE(<cnp.ndarray>values) == cnp.NPY_INT64:
            return (<int64_t*>item)[0]
        if cnp.PyArray_TYPE(<cnp.ndarray>values) == cnp.NPY_INT32:
            return (<int32_t*>item)[0]
    return integer_of(values[index])


cdef inline int64_t checked_count(int64_t count) except -1:
    if count < 0:
        raise failure(constants.ERR_COUNT, f"the counts include {count}")
    return count


cdef inline int read_counts(VectorBlock* table, counts, int blocks) except -1:
    cdef int index
    counts = sequence_of(counts, blocks, "counts")
    for index in range(blocks):
        table[index].count = checked_count(integer_at(counts, index))
    return 0


cdef inline int read_displacements(VectorBlock* table, displacements, int blocks) except -1:
    cdef int index
    displacements = sequence_of(displacements, blocks, "displacements")
    for index in range(blocks):
        table[index].offset = integer_at(displacements, index)
    return 0


cdef inline bint is_one_number(value) except -1:
    return type(value) is not list and PyIndex_Check(value) and not (
        isinstance(value, cnp.ndarray) and cnp.PyArray_NDIM(<cnp.ndarray>value))


cdef object parse_message_v(MessageSpec* message, spec, bint writable, int blocks):
    """Parse the argument of a v-collective, which has a count and a displacement for each block."""
    cdef Fields fields
    split(&fields, spec, False)
    counts, displacements = <object>fields.count, <object>fields.displacement
    owner = make_vector(message, open_message(message, &fields, writable), blocks)
    cdef VectorBlock* table = blocks_of(message)
    cdef int64_t total
    cdef int index
    if counts is None:
        total = items_in(message)
        for index in range(blocks):
            table[index].count = total // blocks + (index < total % blocks)
    elif is_one_number(counts):
        for index in range(blocks):
            table[index].count = checked_count(integer_of(counts))
    else:
        read_counts(table, counts, blocks)
    if displacements is None:
        for index in range(blocks):
            table[index].offset = index and table[index - 1].offset + table[index - 1].count
    elif is_one_number(displacements):
        for index in range(blocks):
            table[index].offset = index * integer_of(displacements)
    else:
        read_displacements(table, displacements, blocks)
    require_committed(message.typemap)
    for index in range(blocks):
        table[index].offset *= (<TypeMap>message.typemap).extent
        table[index].typemap = message.typemap
    return owner


@cython.boundscheck(True)
cdef object parse_message_w(MessageSpec* message, spec, bint writable, int blocks):
    """Parse the argument of a w-collective: a datatype for each block, displacements in bytes."""
    cdef Fields fields
    if not isinstance(spec, (list, tuple)):
        raise TypeError(f"the buffer needs its datatypes with it, but is a {type(spec).__name__}")
    if PySequence_Fast_GET_SIZE(spec) == 2:
        memory, counts, displacements, types = spec[0], None, None, spec[1]
    else:
        split(&fields, spec, True)
        memory, counts = <object>fields.memory, <object>fields.count
        displacements, types = <object>fields.displacement, <object>fields.datatype
    if counts is None and displacements is None and memory is not BOTTOM:
        counts, displacements = [1] * blocks, [0] * blocks
    elif counts is None or displacements is None:
        raise ValueError("the buffer needs both counts and displacements")
    fields.memory, fields.datatype = <PyObject*>memory, <PyObject*>BYTE
    fields.typemap = <PyObject*>(<Handle>BYTE)._state
    owner = make_vector(message, open_message(message, &fields, writable), blocks)
    message.has_block_types = True
    read_counts(blocks_of(message), counts, blocks)
    read_displacements(blocks_of(message), displacements, blocks)
    return read_datatypes(message, owner, sequence_of(types, blocks, "datatypes"), blocks)


@cython.boundscheck(True)
cdef inline object read_datatypes(MessageSpec* message, owner, types, int blocks):
    """Give each block its typemap, and return the owner, which keeps the derived ones."""
    cdef VectorBlock* table = blocks_of(message)
    cdef PyObject* kept = NULL
    cdef TypeMap typemap
    cdef int index
    for index in range(blocks):
        datatype = types[index]
        typemap = <TypeMap>(<Handle>datatype)._state if is_datatype(<PyObject*>datatype) else (
            typemap_for(datatype))
        if table[index].count == 0:  # then any datatype will do, even a null one
            typemap = <TypeMap>message.typemap
        require_committed(<PyObject*>typemap)
        table[index].typemap = <PyObject*>typemap
        if is_derived(<PyObject*>typemap) and <PyObject*>typemap != kept:
            owner, kept = keep_typemap(owner, typemap), <PyObject*>typemap
    return owner
