"""A buffer argument's memory, in whatever object it lies, and the parts that describe its items."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS, PyBUF_FORMAT, PyBUF_WRITABLE, PyBuffer_Release, PyObject_CheckBuffer,
    PyObject_GetBuffer)
from cpython.mem cimport PyMem_Free
from libc.stdint cimport int64_t

from ucomm.core cimport reduction
from ucomm.core.buffer cimport Buffer, as_buffer, device_buffers, device_error, require_intact
from ucomm.core.layout cimport Layout
from ucomm.core.part cimport Part, copy_part, describe_bytes, first_byte
from ucomm.MPI.handles cimport Handle
from ucomm.MPI.memory cimport buffer
from ucomm.MPI.plain cimport describe_run, item_count, natural_type
from ucomm.MPI.typemap cimport TypeMap

import array as stdlib_array

import numpy as np

from ucomm.core import arrays, layout as layouts, region
from ucomm.core.subclasses import plain_view
from ucomm.MPI import constants, datatypes, exporters, markers
from ucomm.MPI.errors import failure

cnp.import_array()

cdef enum:
    DEVICE_LOOPS = 8  # what one kernel is asked to walk

cdef object Datatype = datatypes.Datatype
cdef object BufferRegion = region.BufferRegion
cdef object BOTTOM = markers.BOTTOM
cdef TypeMap BYTES = datatypes.BYTE._state


cdef TypeMap typemap_for(datatype):
    """None for DATATYPE_NULL."""
    if type(datatype) is not Datatype and not isinstance(datatype, Datatype):
        if datatype not in datatypes._typedict:
            raise KeyError(f"there is no MPI datatype for {datatype!r}; pass one with the buffer")
        datatype = datatypes._typedict[datatype]
    return <TypeMap>(<Handle>datatype)._state


cdef Span opened(obj, datatype, bint writable):
    cdef Span span = Span.__new__(Span)
    span.writable = writable
    natural = span.open(obj, datatype is not None)
    span.base = span.low
    span.typemap = <TypeMap>natural if datatype is None and natural is not None else (
        typemap_for(datatype))
    return span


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
            self.overreaches = True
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
    return BYTES if code == "B" else typemap_for(code.lstrip("@<>"))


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
        parsed = as_buffer(plain_view(obj))  # which knows these libraries' streams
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
        return typemap_for(datatypes.BFLOAT16_T)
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
