"""Buffer arguments, such as ``[array, count, datatype]``: from their many forms to parts.

A part of MPI's is one-dimensional. Its dtype is that of its elements, or uint8 if they differ.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS, PyBUF_FORMAT, PyBUF_WRITABLE, PyBuffer_Release, PyObject_CheckBuffer,
    PyObject_GetBuffer)
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.ref cimport PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from libc.stdint cimport int64_t

from ucomm.comm.arguments cimport natural as natural_number
from ucomm.core cimport reduction
from ucomm.core.buffer cimport (
    Buffer, as_buffer, device_buffers, device_error, numpy_type_of, require_intact)
from ucomm.core.layout cimport Layout
from ucomm.core.part cimport (
    AS_NUMPY, AS_OBJECT, TAKES_BYTES, Descriptor, Part, copy_part, describe_bytes, first_byte)
from ucomm.MPI.handles cimport Handle
from ucomm.MPI.memory cimport buffer
from ucomm.MPI.typemap cimport TypeMap

import array as stdlib_array
import os

import numpy as np

from ucomm.core import arrays, layout as layouts, region
from ucomm.MPI import constants, datatypes, exporters, markers
from ucomm.MPI.errors import failure

cnp.import_array()

cdef enum:
    BUILTIN_TYPES = 24
    DEVICE_LOOPS = 8  # what one kernel is asked to walk

cdef object Datatype = datatypes.Datatype
cdef object BufferRegion = region.BufferRegion
cdef object BOTTOM = markers.BOTTOM
cdef TypeMap BYTES = datatypes.BYTE._state
cdef PyObject* BY_NUMPY_TYPE[BUILTIN_TYPES]  # predefined typemaps, which are never freed
cdef int[32] ITEM_BYTES
cdef int[32] FAMILIES  # dtypes that may stand for each other share one; 0 goes with all
cdef bint checks_types = os.environ.get("UCOMM_MPI_TYPE_CHECK", "1") != "0"


cdef int fill_tables() except -1:
    for letter in list("?bBhHiIlLqQefdgFDG"):
        datatype = datatypes._typedict[letter]
        BY_NUMPY_TYPE[<int>np.dtype(letter).num] = <PyObject*>(<Handle>datatype)._state
    for code in range(reduction.CLONGDOUBLE + 1):
        dtype = cnp.PyArray_DescrFromType(numpy_type_of(code))
        ITEM_BYTES[code] = dtype.itemsize
        width = dtype.itemsize // (1 + (dtype.kind == "c"))
        FAMILIES[code] = 0 if width == 1 else width + 100 * (dtype.kind in "fc")
    return 0


fill_tables()


cdef bint types_clash(int expected, const Descriptor* arrived) noexcept:
    """Whether numbers would be taken for another kind. Bytes and mixed types suit anything."""
    if (expected == arrived.dtype or arrived.form == AS_OBJECT or arrived.nbytes == 0
            or arrived.dtype > reduction.CLONGDOUBLE or not checks_types):
        return False
    return FAMILIES[expected] and FAMILIES[arrived.dtype] and (
        FAMILIES[expected] != FAMILIES[arrived.dtype])


cdef inline void describe_run(Part* part, char* data, int64_t nbytes, int dtype) noexcept:
    dtype = reduction.UINT8 if dtype < 0 else dtype
    describe_elements(part, data, nbytes, nbytes // ITEM_BYTES[dtype], dtype)


cdef inline void describe_elements(
        Part* part, char* data, int64_t nbytes, int64_t count, int dtype) noexcept:
    describe_bytes(part, data, nbytes)
    part.takes = TAKES_BYTES
    part.descriptor.form = AS_NUMPY
    part.descriptor.dtype = dtype
    part.descriptor.ndim = 1
    part.descriptor.shape[0] = count


# The commonest case: all of a NumPy array, as what it is

cdef inline PyObject* natural_type_of(PyObject* obj) noexcept:
    """NULL for anything but a contiguous NumPy array of numbers in native byte order."""
    if <PyObject*>obj.ob_type != <PyObject*>cnp.ndarray:
        return NULL
    cdef int number = cnp.PyArray_TYPE(<cnp.ndarray>obj)
    if not (0 <= number < BUILTIN_TYPES and cnp.PyArray_ISONESEGMENT(<cnp.ndarray>obj)
            and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>obj)):
        return NULL
    return BY_NUMPY_TYPE[number]


cdef inline TypeMap natural_type(obj):
    cdef PyObject* typemap = natural_type_of(<PyObject*>obj)
    return None if typemap == NULL else <TypeMap>typemap


cdef inline int64_t item_count(cnp.ndarray array) noexcept:
    cdef int64_t count = 1
    cdef int axis
    for axis in range(array.ndim):
        count *= array.shape[axis]
    return count


cdef PyObject* whole_array(obj, datatype) noexcept:
    """The array, if ``obj`` is one or all of its bytes, and the datatype is its own; else NULL."""
    cdef bint is_bytes = type(obj) is buffer
    cdef PyObject* array = <PyObject*>(<buffer>obj).obj if is_bytes else <PyObject*>obj
    cdef PyObject* natural = natural_type_of(array)
    if natural == NULL or type(datatype) is not Datatype or (is_bytes and (
            (<buffer>obj).view.readonly
            or (<buffer>obj).view.len != item_count(<cnp.ndarray>array) * (<TypeMap>natural).size)):
        return NULL
    cdef PyObject* given = <PyObject*>(<Handle>datatype)._state
    if given != natural and not (
            given != <PyObject*>None and (<TypeMap>given).dense and (<TypeMap>given).committed
            and (<TypeMap>given).dtype == (<TypeMap>natural).dtype
            and (<TypeMap>given).size == (<TypeMap>natural).size):
        return NULL
    return array


cdef PyObject* plain_array(spec, int blocks) noexcept:
    """The array, borrowed, if the argument says no more than that would alone; else NULL."""
    if type(spec) is not list and type(spec) is not tuple:
        return NULL if natural_type_of(<PyObject*>spec) == NULL else <PyObject*>spec
    cdef Py_ssize_t length = PySequence_Fast_GET_SIZE(spec)
    cdef PyObject** items = PySequence_Fast_ITEMS(spec)
    if not 2 <= length <= 3:
        return NULL
    cdef PyObject* array = whole_array(<object>items[0], <object>items[length - 1])
    if array == NULL or length == 2:
        return array
    cdef int64_t count = natural_number(<object>items[1])
    cdef int64_t total = item_count(<cnp.ndarray>array)
    return array if 0 <= count <= total and count * blocks == total else NULL


cdef PyObject* plain_vector(spec, list table) except? NULL:
    """The same for a v-collective. Its lists of counts and displacements are added to the table."""
    if (type(spec) is not list and type(spec) is not tuple) or not (
            3 <= PySequence_Fast_GET_SIZE(spec) <= 4):
        return NULL
    obj, counts, displacements, datatype = fields_of(spec, False)
    if type(counts) is not list or (type(displacements) is not list and displacements is not None):
        return NULL
    table.append(counts)
    table.append(displacements)
    return whole_array(obj, datatype)


cdef bint describe_flat(Part* part, spec, bint writable) noexcept:
    """Describe what ``plain_array`` accepts, without a Span. False for anything else."""
    cdef PyObject* array = plain_array(spec, 1)
    if array == NULL or (writable and not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>array)):
        return False
    cdef PyObject* typemap = BY_NUMPY_TYPE[cnp.PyArray_TYPE(<cnp.ndarray>array)]
    cdef int64_t count = item_count(<cnp.ndarray>array)
    describe_elements(
        part, (<cnp.ndarray>array).data, count * (<TypeMap>typemap).size, count,
        (<TypeMap>typemap).dtype)
    return True


# Any buffer

@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Span:
    """A parsed buffer argument: ``count`` items of ``typemap`` in the memory of ``owner``."""

    def __dealloc__(self):
        if self.has_view:
            PyBuffer_Release(&self.view)
        PyMem_Free(self.counts)
        self.kept = None  # here a pending exception is safe from a deleter written in Python

    @property
    def address(self):
        return <size_t>self.base

    @property
    def on_device(self):
        return self.device is not None

    def pack(self):
        """Return the items' bytes, one after another, as a new array."""
        cdef Buffer items = self.items(0, self.count)
        return packed_copy(&items.part)

    def unpack(self, packed):
        """Fill the first items from such bytes."""
        cdef Buffer source = as_buffer(packed)
        cdef Buffer items = self.items(0, self.count)
        source.part.descriptor.nbytes = min(
            source.part.descriptor.nbytes, items.part.descriptor.nbytes)
        copy_packed(&items.part, &source.part)

    cdef object open(self, obj, bint typed):
        """Find the object's memory. Unless ``typed``, return the datatype of its items."""
        cdef TypeMap natural = natural_type(obj)
        self.owner = obj
        if natural is not None and (cnp.PyArray_ISWRITEABLE(<cnp.ndarray>obj) or not self.writable):
            self.low = (<cnp.ndarray>obj).data
            self.high = self.low + item_count(<cnp.ndarray>obj) * natural.size
            return natural
        if obj is None or obj is BOTTOM:
            self.is_absolute = exporters.has_driver()
            return None
        if type(obj) is buffer and (<buffer>obj).on_device:
            return open_stretch(self, <buffer>obj)
        if PyObject_CheckBuffer(obj) and not isinstance(obj, BufferRegion):
            try:
                return open_view(self, obj, typed)
            except (BufferError, TypeError, ValueError):
                if isinstance(obj, cnp.ndarray):
                    exporters.require_usable(obj, obj, self.writable)
                if isinstance(obj, cnp.ndarray) or not exporters.is_exporter(obj):
                    raise
        if not exporters.is_exporter(obj):
            raise TypeError(
                f"a buffer must be an array, bytes or the like, not {type(obj).__name__}; the "
                "lower-case calls send any object")
        return open_export(self, obj)

    cdef int renew(self) except -1:
        """Before a further use: wait for what has been queued on a device array since."""
        if self.device is not None:
            self.open(self.owner, True)
        return 0

    cdef object describe(self, Part* part, int64_t offset, int64_t count, TypeMap typemap):
        """Describe items from a byte offset on. Returns what the part needs beside the span."""
        cdef Layout layout = None
        if <double>count * typemap.size > 4e18:
            raise failure(constants.ERR_COUNT, f"{count} items are more than any memory holds")
        describe_run(part, self.base + offset, count * typemap.size, typemap.dtype)
        if part.descriptor.nbytes == 0:
            return None
        cdef char* low = part.data
        cdef char* high = low + part.descriptor.nbytes
        if not typemap.dense:
            layout = typemap.layout if count == 1 else layouts.contiguous(count, typemap.layout)
            part.layout = layout.node
            if layout.node != NULL:
                start, stop = layout.true_bounds
                low, high = part.data + <int64_t>start, part.data + <int64_t>stop
        if low < self.low or high > self.high:
            require_allocated(self, low, high, count, typemap)
        if self.device is None and not self.is_absolute:
            return layout
        return place_on_device(self, part, layout)

    cdef object describe_block(self, Part* part, int index):
        if self.counts == NULL:
            return self.describe(
                part, index * self.count * self.typemap.extent, self.count, self.typemap)
        return self.describe(
            part, self.counts[self.blocks + index], self.counts[index],
            self.typemap if self.typemaps is None else <TypeMap>self.typemaps[index])

    cdef Buffer items(self, int64_t first, int64_t count):
        cdef Buffer items = Buffer.__new__(Buffer)
        kept = self.describe(&items.part, first * self.typemap.extent, count, self.typemap)
        items.source = self if kept is None else (self, kept)
        if items.part.residence != NULL:
            items.resident = <object>items.part.residence.owner
        return items

    cdef int clip(self) except -1:
        """A receive may name more items than its buffer has, as long as they do not come."""
        if self.typemap.dense and self.typemap.size and (
                self.count > (self.high - self.base) // self.typemap.size):
            bounds = allocation_of(self.owner)
            if bounds is not None:
                self.count = min(self.count, (bounds[1] - self.address) // self.typemap.size)
        return 0


cdef object open_view(Span span, obj, bint typed):
    PyObject_GetBuffer(obj, &span.view, (
        PyBUF_ANY_CONTIGUOUS | span.writable * PyBUF_WRITABLE | (not typed) * PyBUF_FORMAT))
    span.has_view = True
    span.low = <char*>span.view.buf
    span.high = span.low + span.view.len
    if type(obj) is buffer and (<buffer>obj).obj is None:  # it was made from an address
        span.is_absolute = exporters.has_driver()
    if typed:
        return None
    code = "B" if span.view.format == NULL else span.view.format.decode()
    if code[0] in "!<>" and code[0] != np.dtype(int).str[0]:
        raise BufferError(
            f"this {type(obj).__name__} has the format {code!r}, whose byte order is not native; "
            "convert it, or name a datatype to send its bytes as they are")
    return BYTES if code == "B" else typemap_of(code.lstrip("@<>"))


cdef object open_stretch(Span span, buffer stretch):
    if span.writable and stretch.view.readonly:
        raise BufferError("this MPI.buffer is read-only, but the call would write to it")
    open_export(span, stretch.obj)
    span.low = <char*>stretch.view.buf
    span.high = span.low + stretch.view.len
    return BYTES


cdef object open_export(Span span, obj):
    cdef Buffer parsed = None
    cdef cnp.ndarray view
    if isinstance(obj, (BufferRegion, *arrays.tensor_types())):
        parsed = as_buffer(obj)  # which knows these libraries' streams
    if parsed is not None:
        view, is_bfloat16 = parsed.array, parsed.part.descriptor.dtype == reduction.BFLOAT16
        exporters.require_usable(view, obj, span.writable)
        if span.writable and arrays.form_of(obj) == arrays.Form.JAX:
            raise BufferError("a JAX array is read-only, but the call would write to it")
        span.kept, span.claims_device = parsed, parsed.resident is not None
    else:
        span.kept = exported = exporters.export(obj, span.writable)
        view, is_bfloat16 = exported.view, exported.is_bfloat16
        span.claims_device = exported.claims_device
        if span.claims_device and exporters.is_device_address(<size_t>view.data):
            parsed = as_buffer(exporters.DeviceBytes(
                <size_t>view.data, cnp.PyArray_NBYTES(view), exported.stream, exported))
    span.device = None if parsed is None or parsed.resident is None else parsed
    span.low = view.data
    span.high = span.low + cnp.PyArray_NBYTES(view)
    if is_bfloat16:
        return typemap_of(datatypes.BFLOAT16_T)
    return natural_type(view) or BYTES


cdef object allocation_of(obj):
    """The bounds of the memory that the object is a view of; None where they are not known."""
    while isinstance(obj, cnp.ndarray) and obj.base is not None:
        obj = obj.base
    if type(obj) in (bytes, bytearray, stdlib_array.array):
        obj = np.frombuffer(obj, np.uint8)
    elif not (isinstance(obj, cnp.ndarray) and obj.flags.owndata):
        return None
    return <size_t>(<cnp.ndarray>obj).data, <size_t>(<cnp.ndarray>obj).data + obj.nbytes


cdef bint has_addresses(TypeMap typemap) except -1:
    """Whether it was built with distances in bytes, which may lead from one array to another."""
    return typemap.recipe is not None and (
        (typemap.recipe.combiner != "RESIZED" and bool(typemap.recipe.contents()[1]))
        or any([has_addresses(member) for member in typemap.recipe.typemaps]))


cdef int require_allocated(
        Span span, char* low, char* high, int64_t count, TypeMap typemap) except -1:
    """MPI sees only a buffer's address, so programs reach past a view, or to other arrays."""
    bounds = allocation_of(span.owner)
    if span.owner is None or span.owner is BOTTOM:
        if 0 <= <int64_t>low < 4096:
            raise failure(
                constants.ERR_BUFFER,
                f"the buffer is {span.owner!r}, but its datatype holds no absolute addresses")
    elif span.device is not None and not has_addresses(typemap):
        as_buffer(exporters.DeviceBytes(<size_t>low, high - low, None, None))  # the driver knows
    elif bounds is not None and (<size_t>low < bounds[0] or <size_t>high > bounds[1]) and not (
            has_addresses(typemap)
            or span.typemaps is not None and not bounds[0] <= <size_t>low <= bounds[1]):
        raise failure(
            constants.ERR_BUFFER,
            f"{count} items of {typemap.name or 'the datatype'} take bytes {low - span.low} to "
            f"{high - span.low} of a buffer of {span.high - span.low}; check the count and the "
            "displacement")
    return 0


cdef object place_on_device(Span span, Part* part, Layout layout):
    """A kernel walks a regular layout. An irregular one, or one of addresses, goes run by run."""
    cdef Buffer piece
    cdef int64_t done = 0
    loops, blocks = (0, 0) if part.layout == NULL else layout.structure
    if span.device is not None and blocks == 0 and loops <= DEVICE_LOOPS:
        part.residence = span.device.part.residence
        part.descriptor.flags = span.device.part.descriptor.flags
        return layout, span.device
    pieces = []
    while done < part.descriptor.nbytes:
        start, length = (0, part.descriptor.nbytes) if layout is None else layout.run_at(done)
        address = <size_t>(part.data + <int64_t>start)
        done += length
        if span.device is None and not exporters.is_device_address(address):
            if not pieces and not any_on_device(part, layout):
                return layout
            piece = Buffer.__new__(Buffer)
        elif span.device is None:
            piece = as_buffer(exporters.DeviceBytes(address, length, 1, None))
        else:
            piece = Buffer.__new__(Buffer)
            piece.resident = span.device.resident
        if piece.array is None:
            describe_run(&piece.part, <char*><size_t>address, length, -1)
            if span.device is not None:
                piece.part.residence = span.device.part.residence
                piece.part.descriptor.flags = span.device.part.descriptor.flags
        pieces.append(piece)
    piece = pieces[0] if len(pieces) == 1 else device_buffers().fuse(pieces)
    part.data = first_byte(part)  # which tells it from other parts made of pieces
    part.layout = NULL
    part.residence = piece.part.residence
    part.descriptor.flags = piece.part.descriptor.flags
    return piece


cdef bint any_on_device(const Part* part, Layout layout) except -1:
    """Looks at both ends: a datatype's arrays are in one kind of memory, as in MPI libraries."""
    return layout is not None and exporters.is_device_address(
        <size_t>(part.data + <int64_t>layout.run_at(part.descriptor.nbytes - 1)[0]))


cdef object packed_copy(const Part* part):
    cdef cnp.ndarray packed = np.empty(part.descriptor.nbytes, np.uint8)
    cdef Part target
    describe_bytes(&target, packed.data, part.descriptor.nbytes)
    copy_packed(&target, part)
    return packed


cdef int copy_packed(Part* target, const Part* source) except -1:
    cdef bint copied = True
    if source.descriptor.nbytes:
        with nogil:
            copied = copy_part(target, source)
    if not copied:
        raise device_error("copying a device array")
    return require_intact(target)


# The forms

cdef TypeMap typemap_of(datatype):
    """None for DATATYPE_NULL."""
    if type(datatype) is not Datatype and not isinstance(datatype, Datatype):
        if datatype not in datatypes._typedict:
            raise KeyError(f"there is no MPI datatype for {datatype!r}; pass one with the buffer")
        datatype = datatypes._typedict[datatype]
    return <TypeMap>(<Handle>datatype)._state


cdef inline int require_committed(TypeMap typemap) except -1:
    if typemap is None:
        raise failure(constants.ERR_TYPE, "the buffer's datatype is DATATYPE_NULL")
    if not typemap.committed:
        raise failure(
            constants.ERR_TYPE, "the buffer's datatype has been freed, or still needs Commit()")
    return 0


cdef Span opened(obj, datatype, bint writable):
    cdef Span span = Span.__new__(Span)
    span.writable = writable
    natural = span.open(obj, datatype is not None)
    span.base = span.low
    span.typemap = <TypeMap>natural if datatype is None and natural is not None else (
        typemap_of(datatype))
    return span


cdef tuple fields_of(spec, bint lists_are_pairs):
    """``(buffer, count, displacement, datatype)``, with None for what is left out."""
    count = displacement = datatype = None
    if len(spec) == 4:
        return tuple(spec)
    if len(spec) == 3:
        obj, count, datatype = spec
    elif len(spec) != 2:
        raise ValueError(f"a buffer with its count and datatype is 2 to 4 items, not {len(spec)}")
    elif type(spec[1]) is Datatype or isinstance(spec[1], (Datatype, str)):
        obj, datatype = spec
    else:
        obj, count = spec
    if isinstance(count, tuple) or (lists_are_pairs and isinstance(count, list)):
        count, displacement = count
    return obj, count, displacement, datatype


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
    span.typemaps = [typemap_of(datatype) for datatype in types]
    for index in range(blocks):
        if span.counts[index]:
            require_committed(span.typemaps[index])
        else:
            span.typemaps[index] = BYTES
    return span
