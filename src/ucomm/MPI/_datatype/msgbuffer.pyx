"""Finds the memory of an MPI buffer argument, and describes its items for the engine.

The description is one-dimensional. Its dtype is that of the datatype's elements, or uint8 if they
differ, so that sender and receiver need only agree on bytes and on the kind of number.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS, PyBUF_FORMAT, PyBUF_WRITABLE, PyBuffer_Release, PyObject_CheckBuffer,
    PyObject_GetBuffer)
from cpython.mem cimport PyMem_Free
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

from ucomm.core.buffers.buffer cimport (
    Buffer, as_buffer, cuda_backend, device_error, is_plain, numpy_type_of, parse_buffer,
    require_intact)
from ucomm.core.datatype cimport reduction
from ucomm.core.datatype.layout cimport Layout
from ucomm.core.datatype.view cimport (
    AS_OBJECT, BufferView, Descriptor, copy_data, describe_bytes, first_byte)
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.buffer cimport (
    Export, buffer, exporter_of, is_device_address, is_exporter, read_export, require_usable)
from ucomm.MPI._datatype.typemap cimport TypeMap

import array as stdlib_array
import os

import numpy as np

from ucomm.core.arrays.version_counters import increment_version
from ucomm.core.datatype import layout as layouts
from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure
from ucomm.MPI._datatype import buffer as buffers
from ucomm.MPI._datatype import predefined
from ucomm.MPI._datatype import typemap as typemaps
from ucomm.MPI._datatype.buffer import DeviceBytes, cuda_driver
from ucomm.runtime import region

cnp.import_array()

cdef enum:
    DEVICE_LOOPS = 8  # what one kernel is asked to walk

NUMBER_CODES = "?bBhHiIlLqQefdgFDG"  # NumPy's, for the dtypes that have a predefined datatype

cdef object DatatypeBase = typemaps.DatatypeBase
cdef object BufferRegion = region.BufferRegion
cdef object BOTTOM = buffers.BOTTOM
cdef TypeMap BYTES = predefined.TYPEMAPS["BYTE"]
cdef int[32] FAMILIES  # dtypes that may stand for each other share one; 0 goes with all
cdef bint checks_types = os.environ.get("UCOMM_MPI_TYPE_CHECK", "1") != "0"


# Datatypes

cdef int fill_families() except -1:
    for code in range(reduction.CLONGDOUBLE + 1):
        dtype = cnp.PyArray_DescrFromType(numpy_type_of(code))
        width = dtype.itemsize // (1 + (dtype.kind == "c"))
        FAMILIES[code] = 0 if width == 1 else width + 100 * (dtype.kind in "fc")
    return 0


fill_families()


cdef bint types_clash(int expected, const Descriptor* arrived) noexcept:
    """Whether numbers would be taken for another kind. Bytes and mixed types suit anything."""
    if (expected == arrived.dtype or arrived.form == AS_OBJECT or arrived.nbytes == 0
            or arrived.dtype > reduction.CLONGDOUBLE or not checks_types):
        return False
    return FAMILIES[expected] and FAMILIES[arrived.dtype] and (
        FAMILIES[expected] != FAMILIES[arrived.dtype])


cdef TypeMap typemap_for(datatype):
    """Return the state of a Datatype or of a type code such as "d". None for DATATYPE_NULL."""
    if PyObject_TypeCheck(datatype, <PyTypeObject*>DatatypeBase):
        return <TypeMap>(<Handle>datatype)._state
    if datatype not in predefined.CODES:
        raise KeyError(f"there is no MPI datatype for {datatype!r}; pass one with the buffer")
    return predefined.CODES[datatype]


# Finding the memory

@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class MessageOwner:
    """Keeps alive what a ``MessageSpec`` points to, where that is more than a plain array."""

    def __dealloc__(self):
        if self.has_view:
            PyBuffer_Release(&self.view)
        PyMem_Free(self.blocks)
        self.export = None  # here a pending exception is safe from a deleter written in Python


cdef MessageOwner full_owner(owner):
    """Return the owner as a ``MessageOwner``, making one for a plain array."""
    if not is_plain(owner):
        return <MessageOwner>owner
    cdef MessageOwner full = MessageOwner.__new__(MessageOwner)
    full.obj = owner
    return full


cdef inline object memory_of(owner):
    return owner if is_plain(owner) else (<MessageOwner>owner).obj


cdef MessageOwner open_exporter(MessageSpec* message, obj, bint typed, bint writable):
    """Find the memory of anything but a plain array, and unless ``typed`` its items' datatype."""
    cdef MessageOwner owner = MessageOwner.__new__(MessageOwner)
    owner.obj, owner.writable = obj, writable
    natural = find_memory(message, owner, obj, typed)
    message.typemap = NULL if natural is None else <PyObject*>natural
    if writable:
        count_write(owner)
    return owner


cdef bint renew(owner) except -1:
    """Prepare a parsed argument for another use, as by a persistent request.

    Returns whether its items must be described again, which device memory needs in order to wait
    for the work that has been queued on it since.
    """
    cdef MessageSpec unused
    if is_plain(owner):
        return False
    cdef MessageOwner full = <MessageOwner>owner
    if full.device is not None:
        find_memory(&unused, full, full.obj, True)
    if full.writable:
        count_write(full)
    return full.device is not None or full.is_absolute


cdef int count_write(MessageOwner owner) except -1:
    """Increment the version counter of the PyTorch tensor whose memory it is, if there is one."""
    if type(owner.obj) is buffer:
        increment_version(exporter_of(<buffer>owner.obj))
    elif not owner.has_view:  # tensors lack the buffer protocol
        increment_version(owner.obj)
    return 0


cdef object find_memory(MessageSpec* message, MessageOwner owner, obj, bint typed):
    if obj is None or obj is BOTTOM:
        set_bounds(message, NULL, 0)
        owner.is_absolute = cuda_driver() is not None
        return None
    if type(obj) is buffer and (<buffer>obj).on_device:
        return open_device_bytes(message, owner, <buffer>obj)
    if PyObject_CheckBuffer(obj) and not isinstance(obj, BufferRegion):
        try:
            return open_view(message, owner, obj, typed)
        except (BufferError, TypeError, ValueError):
            if isinstance(obj, cnp.ndarray):
                require_usable(obj, obj, owner.writable)
            if isinstance(obj, cnp.ndarray) or not is_exporter(obj):
                raise
    if not is_exporter(obj):
        raise TypeError(
            f"a buffer must be an array, bytes or the like, not {type(obj).__name__}; the "
            "lower-case calls send any object")
    return open_export(message, owner, obj)


cdef object open_view(MessageSpec* message, MessageOwner owner, obj, bint typed):
    """Find the memory by Python's buffer protocol."""
    PyObject_GetBuffer(obj, &owner.view, (
        PyBUF_ANY_CONTIGUOUS | owner.writable * PyBUF_WRITABLE | (not typed) * PyBUF_FORMAT))
    owner.has_view = True
    set_bounds(message, owner.view.buf, owner.view.len)
    if type(obj) is buffer and (<buffer>obj).obj is None:  # it was made from an address
        owner.is_absolute = cuda_driver() is not None
    if typed:
        return None
    code = "B" if owner.view.format == NULL else owner.view.format.decode()
    if code[0] in "!<>" and code[0] != np.dtype(int).str[0]:
        raise BufferError(
            f"this {type(obj).__name__} has the format {code!r}, whose byte order is not native; "
            "convert it, or name a datatype to send its bytes as they are")
    return BYTES if code == "B" else typemap_for(code.lstrip("@<>"))


cdef object open_device_bytes(MessageSpec* message, MessageOwner owner, buffer memory):
    if owner.writable and memory.view.readonly:
        raise BufferError("this MPI.buffer is read-only, but the call would write to it")
    open_export(message, owner, memory.obj)
    set_bounds(message, memory.view.buf, memory.view.len)
    return BYTES


cdef object open_export(MessageSpec* message, MessageOwner owner, obj):
    """Find the memory by DLPack or the CUDA array interface."""
    cdef Export export = read_export(obj, owner.writable)
    cdef cnp.ndarray view = export.view
    owner.export, owner.device = export, export.device
    set_bounds(message, view.data, cnp.PyArray_NBYTES(view))
    if export.is_bfloat16:
        return predefined.TYPEMAPS["BFLOAT16_T"]
    is_number = view.dtype.isnative and view.dtype.char in NUMBER_CODES
    return typemap_for(view.dtype.char) if is_number else BYTES


# Describing items

cdef object finish_description(
        BufferView* view, const MessageSpec* message, owner, int64_t count, TypeMap typemap):
    """Add what ``describe_at`` leaves out: a layout, a check of the bounds, a device."""
    cdef Layout layout = None
    if <double>count * typemap.size > 4e18:
        raise failure(constants.ERR_COUNT, f"{count} items are more than any memory holds")
    if view.descriptor.nbytes == 0:
        return None
    if not typemap.dense:
        layout = typemap.layout if count == 1 else layouts.contiguous(count, typemap.layout)
        view.layout = layout.node
    cdef int64_t last = (count - 1) * typemap.extent
    cdef char* low = view.data + typemap.true_low + min(last, 0)
    cdef char* high = view.data + typemap.true_high + max(last, 0)
    if low < message.low or high > message.high:
        require_allocated(message, owner, low, high, count, typemap)
    if is_plain(owner) or (
            (<MessageOwner>owner).device is None and not (<MessageOwner>owner).is_absolute):
        return layout
    return place_on_device((<MessageOwner>owner).device, view, layout)


cdef int clip_count(MessageSpec* message, owner) except -1:
    """Lower a receive's count to what its allocation holds. MPI allows one that is too large."""
    cdef int64_t size = (<TypeMap>message.typemap).size
    if (<TypeMap>message.typemap).dense and (
            <double>message.count * size > message.high - message.base):
        bounds = allocation_of(memory_of(owner))
        if bounds is not None:
            message.count = min(message.count, (bounds[1] - <size_t>message.base) // size)
    return 0


cdef object allocation_of(obj):
    """Return the bounds of the memory that the object is a view of; None if they are not known."""
    while isinstance(obj, cnp.ndarray) and obj.base is not None:
        obj = obj.base
    if type(obj) in (bytes, bytearray, stdlib_array.array):
        obj = np.frombuffer(obj, np.uint8)
    elif not (isinstance(obj, cnp.ndarray) and obj.flags.owndata):
        return None
    return <size_t>(<cnp.ndarray>obj).data, <size_t>(<cnp.ndarray>obj).data + obj.nbytes


cdef bint has_addresses(TypeMap typemap) except -1:
    """Whether it was built with distances in bytes, which may lead from one array to another."""
    return typemap.contents is not None and (
        (typemap.contents.combiner != "RESIZED" and bool(typemap.contents.flatten()[1]))
        or any([has_addresses(member) for member in typemap.contents.typemaps]))


cdef int require_allocated(const MessageSpec* message, owner, char* low, char* high,
                           int64_t count, TypeMap typemap) except -1:
    """Refuse items that lie outside their buffer, unless the memory there may be the program's.

    MPI sees only a buffer's address, so programs reach past a view, or to other arrays.
    """
    obj = memory_of(owner)
    bounds = allocation_of(obj)
    if obj is None or obj is BOTTOM:
        if 0 <= <int64_t>low < 4096:
            raise failure(
                constants.ERR_BUFFER,
                f"the buffer is {obj!r}, but its datatype holds no absolute addresses")
    elif full_owner(owner).device is not None and not has_addresses(typemap):
        as_buffer(DeviceBytes(<size_t>low, high - low, None, None))  # the driver knows
    elif bounds is not None and (<size_t>low < bounds[0] or <size_t>high > bounds[1]) and not (
            has_addresses(typemap)
            or message.has_block_types and not bounds[0] <= <size_t>low <= bounds[1]):
        raise failure(
            constants.ERR_BUFFER,
            f"{count} items of {typemap.name or 'the datatype'} take bytes {low - message.low} to "
            f"{high - message.low} of a buffer of {message.high - message.low}; check the count "
            "and the displacement")
    return 0


cdef object place_on_device(Buffer device, BufferView* view, Layout layout):
    """Give a view its device memory, if it has any, and return what must be kept for that.

    A kernel walks a regular layout. An irregular one, or one of addresses, goes run by run.
    """
    cdef Buffer piece
    cdef int64_t done = 0
    loops, blocks = (0, 0) if view.layout == NULL else layout.structure
    if device is not None and blocks == 0 and loops <= DEVICE_LOOPS:
        view.mem_info = device.view.mem_info
        view.descriptor.flags = device.view.descriptor.flags
        return layout, device
    pieces = []
    while done < view.descriptor.nbytes:
        start, length = (0, view.descriptor.nbytes) if layout is None else layout.run_at(done)
        address = <size_t>(view.data + <int64_t>start)
        done += length
        if device is None and is_device_address(address):
            piece = as_buffer(DeviceBytes(address, length, 1, None))
        elif device is None and not pieces and not any_on_device(view, layout):
            return layout
        else:
            piece = Buffer.__new__(Buffer)
            describe_run(&piece.view, <char*><size_t>address, length, length, reduction.UINT8)
            if device is not None:
                piece.device_buffer = device.device_buffer
                piece.view.mem_info = device.view.mem_info
                piece.view.descriptor.flags = device.view.descriptor.flags
        pieces.append(piece)
    piece = pieces[0] if len(pieces) == 1 else cuda_backend().fuse(pieces)
    view.data = first_byte(view)  # which tells it from other views made of pieces
    view.layout = NULL
    view.mem_info = piece.view.mem_info
    view.descriptor.flags = piece.view.descriptor.flags
    return piece


cdef bint any_on_device(const BufferView* view, Layout layout) except -1:
    """Whether the last byte is on a device. As in MPI libraries, only both ends are looked at."""
    return layout is not None and is_device_address(
        <size_t>(view.data + <int64_t>layout.run_at(view.descriptor.nbytes - 1)[0]))


# Packing

cdef object pack_items(MessageSpec* message, owner):
    """Return the bytes of an argument's items, one after another, as a new array."""
    cdef BufferView items
    _kept = describe_items(&items, message, owner, 0, message.count)
    return packed_copy(&items)


cdef int unpack_items(MessageSpec* message, owner, packed) except -1:
    """Fill an argument's first items from such bytes."""
    cdef BufferView source, items
    _kept = parse_buffer(&source, packed, None), describe_items(
        &items, message, owner, 0, message.count)
    source.descriptor.nbytes = min(source.descriptor.nbytes, items.descriptor.nbytes)
    return copy_packed(&items, &source)


cdef object packed_copy(const BufferView* view):
    cdef cnp.ndarray packed = np.empty(view.descriptor.nbytes, np.uint8)
    cdef BufferView target
    describe_bytes(&target, packed.data, view.descriptor.nbytes)
    copy_packed(&target, view)
    return packed


cdef object copy_to_host(BufferView* view):
    """Point a view at a packed copy of its items in host memory, and return the copy."""
    cdef cnp.ndarray copy = packed_copy(view)
    view.data, view.layout, view.mem_info, view.descriptor.flags = copy.data, NULL, NULL, 0
    return copy


cdef int copy_packed(BufferView* target, const BufferView* source) except -1:
    cdef bint copied = True
    if source.descriptor.nbytes:
        with nogil:
            copied = copy_data(target, source)
    if not copied:
        raise device_error("copying a device array")
    return require_intact(target)
