"""Turns any Python object into the bytes of a message, and received bytes back into an object.

An array that its descriptor describes completely is sent as its bare items. Anything else is
pickled with protocol 5. If the pickle has out-of-band buffers, the payload is a table of lengths,
followed by the pickle and each buffer, all aligned. A layout reads those from where they lie, so
no array is copied.

A device array's length is stored complemented, and no padding follows it. One such array makes
the whole payload device data. Without one, the payload is wrapped in a few opcodes that make it a
valid pickle itself, since an MPI program may receive it as bytes and call ``pickle.loads``.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from posix.mman cimport MADV_DONTNEED, madvise
from posix.unistd cimport _SC_PAGESIZE, sysconf

from ucomm.core.buffers.buffer cimport (
    Buffer, array_of, as_buffer, as_output, callers_memory, cuda_backend, descriptor_text,
    device_error, device_libraries, is_plain, numpy_type_of, present_array, present_on_device,
    require_intact, same_shape, same_type, type_name, uses_devices)
from ucomm.core.datatype.layout cimport block_layout, strided_layout
from ucomm.core.datatype.reduction cimport BFLOAT16, CLONGDOUBLE, ITEMSIZES
from ucomm.core.datatype.view cimport (
    AS_BYTES, AS_NUMPY, AS_OBJECT, AS_TORCH, MAX_DESCRIBED_DIMS, ON_DEVICE, BufferView, Descriptor,
    allocate, copy_data, deallocate, describe_bytes, release_view)
from ucomm.core.sys.interrupts cimport is_interrupt

import array as stdlib_array
import pickle
import struct
from collections import Counter

import numpy as np

from ucomm.core.arrays import host_arrays, subclasses
from ucomm.core.buffers import containers
from ucomm.errors import ShapeMismatchError, TransportError, TypeMismatchError

cnp.import_array()

cdef enum:
    ALIGNMENT = 64
    MAX_NESTING = 500  # of the containers in `out`
    # the most to check for plain data; beyond that, cloudpickle's set-up is minor
    PLAIN_ITEMS = 200
    COPIED_BELOW = 1024  # a received array this small is quicker to copy than to give an owner

cdef char[ALIGNMENT] PADDING
# The 50 bytes that start a payload with out-of-band buffers. With FINAL_OPCODES, they make
# `pickle.loads` call `unpickle_pieces` on it.
cdef bytes CALL_OPCODES = b"\x80\x05cucomm.core.buffers.serialize\nunpickle_pieces\nN0"
cdef bytes FINAL_OPCODES = pickle.TUPLE2 + pickle.REDUCE + pickle.STOP
cdef object pickling = None
cdef object dumps = pickle.dumps, loads = pickle.loads
cdef tuple PLAIN_TYPES = (np.ndarray, bytes, bytearray, np.memmap, stdlib_array.array)


cdef inline int64_t padding_after(int64_t offset) noexcept:
    return -offset & (ALIGNMENT - 1)


# Sending

cdef Buffer as_payload(obj):
    """Return the buffer to send for any object: its own memory if possible, or else a pickle."""
    cdef Buffer buffer = as_buffer(obj)
    if buffer is None:
        return as_pickle(obj)
    if type(obj) is cnp.ndarray and not buffer.view.descriptor.fingerprint:
        return buffer
    if buffer.device_buffer is not None:
        return as_pickle(buffer) if buffer.view.descriptor.fingerprint else buffer
    if type(obj) not in PLAIN_TYPES and isinstance(obj, PLAIN_TYPES):
        return as_pickle(obj)  # which keeps the subclass
    if not buffer.view.descriptor.fingerprint:
        return buffer
    if buffer.view.descriptor.form == AS_NUMPY or type(obj) is memoryview:
        obj = callers_memory(buffer)
    return as_pickle(obj)


def reduce_tensor(tensor):
    """Return the ``__reduce__`` value for a library's tensor, or for a device buffer."""
    cdef Buffer buffer = tensor if type(tensor) is Buffer else as_buffer(tensor)
    if buffer is None:
        is_torch = host_arrays.form_of(tensor) == AS_TORCH
        return host_arrays.reduce_unknown_dtype(tensor) if is_torch else NotImplemented
    if buffer.device_buffer is not None:
        return cuda_backend().reduce(buffer, pickling.out_of_band(buffer))
    cdef Descriptor* descriptor = &buffer.view.descriptor
    return host_arrays.present, (buffer.array, descriptor.form, descriptor.dtype == BFLOAT16, False)


cdef Buffer private_copy_if_overlapping(Buffer payload, Buffer target):
    """Return a pickle that can be sent while ``target`` is written: a copy, if the two overlap."""
    if payload.device_buffer is not None:
        return cuda_backend().pickle_apart_from(payload, target)
    if payload.layout is None or not any([
            np.may_share_memory(piece, callers_memory(target)) for piece in payload.source]):
        return payload
    cdef Buffer copy = Buffer.__new__(Buffer)
    gather_pieces(copy, [piece.copy() for piece in payload.source[1:]])
    copy.view.descriptor.form = AS_OBJECT
    copy.view.descriptor.dtype = payload.view.descriptor.dtype
    return copy


cdef bint is_plain_data(obj, int* budget) except -1:
    """Whether an object is made of a few builtin values, which ``pickle`` alone can handle."""
    cdef type kind = type(obj)
    budget[0] -= 1
    if obj is None or kind is str or kind is float or kind is int or kind is bool or (
            kind is complex):
        return True
    if not (kind is dict or kind is list or kind is tuple) or len(obj) > budget[0]:
        return False
    if kind is dict:
        for key, item in (<dict>obj).items():
            if not (is_plain_data(key, budget) and is_plain_data(item, budget)):
                return False
        return True
    for item in obj:
        if not is_plain_data(item, budget):
            return False
    return True


cdef Buffer as_pickle(obj):
    """Pickle an object, and return the buffer to send."""
    global pickling
    cdef bytes text
    cdef list buffers = None
    cdef int budget = PLAIN_ITEMS
    if is_plain_data(obj, &budget):
        text = dumps(obj, 5)
    else:
        if pickling is None:
            from ucomm.core.buffers import pickling  # cloudpickle is slow to import
        try:
            text, buffers = pickling.dumps(obj, reduce_tensor, Buffer)
        except BaseException as error:
            if is_interrupt(error):
                error.request = None  # nothing has been sent
            raise
    cdef Buffer payload = Buffer.__new__(Buffer)
    payload.source = text
    describe_bytes(&payload.view, text, len(text))
    payload.view.descriptor.form = AS_OBJECT
    if buffers and Buffer in map(type, buffers):
        return cuda_backend().gather_pieces([np.frombuffer(text, np.uint8), *buffers])
    if buffers:
        gather_pieces(payload, [np.frombuffer(text, np.uint8), *buffers])
    return payload


cdef int gather_pieces(Buffer payload, list pieces) except -1:
    """Make ``payload`` the concatenation of a pickle's pieces, with their table and padding.

    The number of pieces becomes the descriptor's one dimension.
    """
    cdef Py_ssize_t count = len(pieces)
    cdef cnp.ndarray piece
    cdef list sizes = [cnp.PyArray_NBYTES(piece) for piece in pieces]
    cdef int64_t nbytes = sum([size + padding_after(size) for size in [8 * count, *sizes]])
    opening = struct.pack(
        f"<50sciBQ{count}q", CALL_OPCODES, pickle.BININT, count, pickle.BYTEARRAY8[0], nbytes,
        *sizes)
    pieces = [np.frombuffer(opening, np.uint8), *pieces]
    cdef Py_ssize_t blocks = 2 * len(pieces) + 1
    cdef bytes table = PyBytes_FromStringAndSize(NULL, 2 * blocks * sizeof(int64_t))
    cdef int64_t* addresses = <int64_t*><char*>table
    cdef int64_t* lengths = addresses + blocks
    cdef list children = [None] * blocks
    cdef Py_ssize_t block
    for block in range(0, blocks - 1, 2):
        piece = pieces[block // 2]
        addresses[block] = <int64_t>piece.data
        lengths[block] = cnp.PyArray_NBYTES(piece)
        if not cnp.PyArray_IS_C_CONTIGUOUS(piece):
            children[block] = strided_layout(
                piece.ndim, <const int64_t*>piece.shape, <const int64_t*>piece.strides,
                cnp.PyArray_ITEMSIZE(piece))
        addresses[block + 1] = <int64_t>&PADDING[0]
        lengths[block + 1] = padding_after(lengths[block])
    addresses[blocks - 1] = <int64_t><char*>FINAL_OPCODES
    lengths[blocks - 1] = len(FINAL_OPCODES)
    payload.source = pieces
    payload.layout = block_layout(blocks, addresses, lengths, children)
    payload.view.data = NULL
    payload.view.layout = payload.layout.node
    payload.view.descriptor.nbytes = payload.layout.nbytes
    payload.view.descriptor.ndim = 1
    payload.view.descriptor.shape[0] = count
    return 0


cdef Buffer fuse(list owners):
    """Return one buffer that concatenates arrays of one dtype, without copying them."""
    cdef Py_ssize_t count = len(owners)
    cdef bytes table = PyBytes_FromStringAndSize(NULL, 2 * count * sizeof(int64_t))
    cdef int64_t* addresses = <int64_t*><char*>table
    cdef int64_t* lengths = addresses + count
    cdef Buffer fused = Buffer.__new__(Buffer)
    cdef list children = None
    cdef cnp.ndarray array
    cdef Py_ssize_t index
    for index in range(count):
        owner = owners[index]
        array = array_of(owner)
        addresses[index], lengths[index] = <int64_t>array.data, cnp.PyArray_NBYTES(array)
        if is_plain(owner):
            continue
        if (<Buffer>owner).device_buffer is not None:
            return cuda_backend().fuse(
                [as_buffer(each) if is_plain(each) else each for each in owners])
        children = children or [None] * count
        children[index] = (<Buffer>owner).layout
    fused.source = owners
    fused.layout = block_layout(count, addresses, lengths, children)
    fused.view.layout = fused.layout.node
    fused.view.descriptor.nbytes = fused.layout.nbytes
    return fused


# The pieces of a received pickle: its out-of-band buffers, of which each keeps only its own memory
#
# The pieces arrive in one allocation, which a single surviving array would otherwise keep whole.
# Small pieces are copied out of it. Large ones stay in place, and when one is dropped its pages go
# back to the system, unless all of them are dropped together.

cdef enum:
    PIECE_COPIED_BELOW = 16384
    COPIED_SHARE = 16  # larger pieces are copied too, up to this fraction of the whole
    # malloc reuses a smaller allocation, so releasing its pages would be waste
    REUSED_BELOW = 33554432

cdef size_t PAGE = sysconf(_SC_PAGESIZE)

# The allocation that has last lost a piece, and the ranges of its dropped pieces. Their pages are
# released only once it is clear that the rest is not being dropped too.
cdef size_t latest = 0
cdef list dropped = []


cdef void release_pages(size_t start, size_t length) noexcept:
    """Give the whole pages in a range back to the system."""
    cdef size_t first = (start + PAGE - 1) // PAGE * PAGE
    cdef size_t end = (start + length) // PAGE * PAGE
    if first < end:
        madvise(<void*>first, end - first, MADV_DONTNEED)


@cython.final
@cython.internal
@cython.no_gc
cdef class ReceivedMemory:
    """Owns the received allocation, for as long as any piece lies in it."""

    cdef cnp.ndarray memory

    def __dealloc__(self):
        if latest == <size_t><void*>self:
            del dropped[:]


@cython.final
@cython.internal
@cython.no_gc
cdef class PieceOwner:
    """The base object of an array that lies in the allocation. It releases that array's pages."""

    cdef ReceivedMemory whole
    cdef size_t start, length

    def __dealloc__(self):
        global latest
        if cnp.PyArray_NBYTES(self.whole.memory) >= REUSED_BELOW:
            release_pages(self.start, self.length)
            return
        if latest != <size_t><void*>self.whole:
            while dropped:
                release_pages(dropped.pop(), dropped.pop())
            latest = <size_t><void*>self.whole
        dropped.append(self.length)  # as integers, whose making starts no garbage collection
        dropped.append(self.start)


cdef cnp.ndarray view_piece(ReceivedMemory whole, char* data, cnp.npy_intp length):
    cdef PieceOwner owner = PieceOwner.__new__(PieceOwner)
    owner.whole, owner.start, owner.length = whole, <size_t>data, length
    cdef cnp.ndarray piece = cnp.PyArray_SimpleNewFromData(1, &length, cnp.NPY_UINT8, data)
    cnp.set_array_base(piece, owner)
    return piece


cdef cnp.ndarray copy_piece(const char* data, cnp.npy_intp length):
    cdef cnp.ndarray piece = cnp.PyArray_EMPTY(1, &length, cnp.NPY_UINT8, 0)
    memcpy(piece.data, data, length)
    return piece


cdef list split(cnp.ndarray memory, int64_t count):
    """Return the ``count`` pieces in ``memory``, which starts with their table of lengths.

    The pieces take the memory over, so nothing else may use it.
    """
    cdef ReceivedMemory whole = ReceivedMemory.__new__(ReceivedMemory)
    cdef int64_t total = cnp.PyArray_NBYTES(memory)
    cdef int64_t allowance = total // COPIED_SHARE
    cdef int64_t offset = 8 * count
    cdef int64_t index, length
    cdef list pieces = []
    whole.memory = memory
    if not 0 < count <= total // 8:
        raise ValueError(f"a pickle of {total} bytes cannot have {count} pieces")
    for index in range(count):
        memcpy(&length, memory.data + 8 * index, 8)
        offset += padding_after(offset)
        if not 0 <= length <= total - offset:
            raise ValueError(f"a piece of a pickle reaches past the end of its {total} bytes")
        if length < PIECE_COPIED_BELOW or length <= allowance:
            allowance -= length
            pieces.append(copy_piece(memory.data + offset, length))
        else:
            pieces.append(view_piece(whole, memory.data + offset, length))
        offset += length
    return pieces


def unpickle_pieces(int64_t count, data):
    """Unpickle a payload with out-of-band buffers. Payloads name this function; see above."""
    pieces = split(np.frombuffer(data, np.uint8), count)
    return loads(pieces[0], buffers=pieces[1:])


# Receiving

@cython.final
@cython.freelist(4)
cdef class Arrival:
    """Received data while it is being turned into an object and delivered.

    An interrupt can come at any point of that. The bytes are then put back, so that the request can
    deliver them at its next wait.
    """

    cdef int take_bytes(self) except -1:
        """Copy the data into a ``bytes`` object, ``keeper``, and free the received memory."""
        self.keeper = PyBytes_FromStringAndSize(self.view.data, self.view.descriptor.nbytes)
        self.data = <bytes>self.keeper
        release_view(self.view)
        return 0

    cdef int put_back(self) except -1:
        """Give the view its data again. It is copied, since objects made from it may live on."""
        if not self.view.owns_data:
            self.view.data = allocate(self.view.descriptor.nbytes)
            if self.view.data == NULL:
                raise MemoryError()
            memcpy(self.view.data, self.data, self.view.descriptor.nbytes)
            self.view.owns_data = True
        return 0

    cdef int abort(self, error) except -1:
        """Handle an exception: keep the data after an interrupt, and otherwise free it."""
        if is_interrupt(error):
            self.put_back()
            error.request = None  # until the request has put itself there
        else:
            release_view(self.view)
        return 0


cdef Arrival arrival_of(BufferView* view):
    cdef Arrival arrival = Arrival.__new__(Arrival)
    arrival.view = view
    return arrival


@cython.final
cdef class MessageMemory:
    """Frees memory that the engine has allocated for a message, as an array's base object."""

    cdef char* memory

    def __dealloc__(self):
        deallocate(self.memory)


cdef cnp.ndarray adopt(Arrival arrival, int ndim, const int64_t* shape, int numpy_type):
    """Return a NumPy array that takes ownership of the received memory."""
    cdef MessageMemory owner = MessageMemory.__new__(MessageMemory)
    arrival.data = owner.memory = arrival.view.data
    arrival.keeper = owner
    arrival.view.owns_data = False
    cdef cnp.ndarray array = cnp.PyArray_SimpleNewFromData(
        ndim, <cnp.npy_intp*>shape, numpy_type, owner.memory)
    cnp.set_array_base(array, owner)
    return array


cdef bint shape_matches_size(const Descriptor* descriptor) noexcept:
    """Check a peer's descriptor, since an array built on a wrong one would overrun its memory."""
    cdef int axis
    if descriptor.dtype > CLONGDOUBLE or descriptor.ndim > MAX_DESCRIBED_DIMS:
        return False
    cdef double nbytes = ITEMSIZES[descriptor.dtype]  # exact for any real size; cannot wrap
    for axis in range(descriptor.ndim):
        nbytes *= descriptor.shape[axis]
    return nbytes == descriptor.nbytes


cdef object rebuild(Arrival arrival, destination):
    """Turn received data into the kind of object that was sent."""
    cdef BufferView* view = arrival.view
    cdef Descriptor* descriptor = &view.descriptor
    cdef cnp.ndarray array
    cdef Buffer recv_buffer = None
    if view.mem_info != NULL:
        require_intact(view)
        recv_buffer = cuda_backend().buffer_of(<object>view.mem_info.owner)
    if descriptor.form == AS_OBJECT and descriptor.flags & ON_DEVICE:
        if recv_buffer is None:
            recv_buffer = as_buffer(adopt(arrival, 1, &descriptor.nbytes, cnp.NPY_UINT8))
        return cuda_backend().unpickle_pieces(recv_buffer, descriptor.shape[0], destination)
    if descriptor.form == AS_OBJECT and descriptor.ndim:
        array = adopt(arrival, 1, &descriptor.nbytes, cnp.NPY_UINT8)
        pieces = split(array[ALIGNMENT:], descriptor.shape[0])
        arrival.keeper = array, pieces  # a piece that is dropped loses its pages
        return loads(pieces[0], buffers=pieces[1:])
    if descriptor.form == AS_OBJECT or descriptor.form == AS_BYTES:
        arrival.take_bytes()
        return arrival.keeper if descriptor.form == AS_BYTES else loads(arrival.keeper)
    if descriptor.fingerprint:
        raise TypeMismatchError(
            f"an array of {descriptor_text(descriptor)} arrived where another type was expected")
    if not shape_matches_size(descriptor):
        raise TransportError(f"a garbled message arrived: {descriptor_text(descriptor)}")
    if recv_buffer is not None:
        return recv_buffer.result()
    if descriptor.nbytes >= COPIED_BELOW:
        array = adopt(arrival, descriptor.ndim, descriptor.shape, numpy_type_of(descriptor.dtype))
    else:
        array = cnp.PyArray_EMPTY(
            descriptor.ndim, <cnp.npy_intp*>descriptor.shape, numpy_type_of(descriptor.dtype), 0)
        memcpy(array.data, view.data, descriptor.nbytes)
    if descriptor.flags & ON_DEVICE:
        return present_on_device(array, descriptor, destination)
    return present_array(array, descriptor)


cdef Arrival take_to_fill(BufferView* view, destination, out):
    """Return an ``Arrival`` with the received object. ``fill`` releases the view's memory.

    If device arrays cannot be allocated, host arrays will do, provided that ``out`` has a place to
    copy each of them to.
    """
    cdef Arrival arrival = arrival_of(view)
    try:
        arrival.value = rebuild(arrival, destination)
    except BaseException as error:
        arrival.value = getattr(error, "payload", None)
        if out is None or arrival.value is None or not view.descriptor.flags & ON_DEVICE or any([
                leaf is None for _, leaf in leaves_of(out, None)]):
            arrival.abort(error)
            raise
    return arrival


cdef object take_payload(BufferView* view, destination):
    """Return the object that was received into new memory, and release that.

    After an interrupt the data is still there.
    """
    payload = take_to_fill(view, destination, None).value
    release_view(view)
    return payload


cdef object copy_payload(BufferView* view, destination):
    """As ``take_payload``, but keep the data. Only device data is shared with the result."""
    cdef Arrival arrival = take_to_fill(view, destination, None)
    arrival.put_back()
    return arrival.value


cdef object take_for_host(BufferView* view, destination):
    """As ``take_payload``, but with host arrays if device arrays cannot be allocated."""
    payload = take_to_fill(view, destination, ()).value
    release_view(view)
    return payload


# Filling ``out``

cdef list leaves_of(tree, str name, int depth=0):
    """Return ``(name, item)`` for each item of nested lists, tuples and dicts.

    Only an ``out`` has a name, and must not be nested too deeply.
    """
    if not isinstance(tree, (list, tuple, dict)):
        return [(name, tree)]
    if depth > MAX_NESTING:
        if name is None:
            return []
        raise ValueError(f"out contains itself, or is nested more than {MAX_NESTING} deep")
    cdef list leaves = []
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        leaves += leaves_of(item, None if name is None else f"{name}[{key!r}]", depth + 1)
    return leaves


cdef inline bint is_device_leaf(leaf) except -1:
    return not isinstance(leaf, type) and type(leaf) is not cnp.ndarray and (
        not subclasses.own_hooks(type(leaf)) and host_arrays.is_on_device(leaf))


cdef Buffer stream_dependency_of(tree):
    """Return a buffer that is ready when all device arrays in a container are; None if it has none.

    Their streams are recorded now, because ``fill`` may run later and on another thread, where the
    caller's streams are not current.
    """
    if tree is None or not uses_devices():
        return None
    buffers = [as_buffer(leaf) for _, leaf in leaves_of(tree, None) if is_device_leaf(leaf)]
    return cuda_backend().fuse(buffers) if buffers else None


cdef Buffer as_target(out, str name):
    """Check ``out`` and return its buffer; None if the data must arrive first, for ``fill``."""
    if type(out) is not cnp.ndarray and isinstance(out, (list, tuple, dict)):
        for leaf_name, leaf in leaves_of(out, name):
            if as_buffer(leaf) is not None or subclasses.is_filled_in_place(leaf):
                as_target(leaf, leaf_name)
        return None
    if isinstance(out, cnp.ndarray) and type(out) is not cnp.ndarray and (
            subclasses.assigns_itself(out)):
        as_output(np.asarray(out), name)
        return None
    return as_output(out, name)


cdef list filled_buffers(out, str name):
    """Return ``(name, buffer)`` for each array that ``fill`` would write in a checked ``out``."""
    return [
        (leaf_name, buffer) for leaf_name, leaf in leaves_of(out, name)
        if (buffer := as_buffer(subclasses.plain_view(leaf))) is not None]


cdef object does_not_fit(str call, const Descriptor* offer, const Descriptor* recv_buffer):
    """Return the error for data whose dtype or shape does not fit its receive buffer."""
    kind = ShapeMismatchError if offer.dtype == recv_buffer.dtype else TypeMismatchError
    return kind(
        f"{call}: the data is {descriptor_text(offer)}, but its place is "
        f"{descriptor_text(recv_buffer)}")


cdef object rows_of(Buffer buffer, Py_ssize_t rows):
    """Return the result of a receive that has written only the first ``rows`` of its buffer."""
    result = buffer.result()
    if buffer.array.ndim == 0 or rows == buffer.array.shape[0]:
        return result
    if buffer.device_buffer is not None:
        return result[:rows] if device_libraries().can_be_sliced(result) else (
            buffer.cut(slice(rows)).result())
    if isinstance(result, cnp.ndarray) or buffer.view.descriptor.form == AS_TORCH:
        return result[:rows]
    if buffer.view.descriptor.form == AS_NUMPY:
        return callers_memory(buffer)[:rows]
    return memoryview(result)[:rows]


cdef object fill(out, value, str call, bint exactly):
    """Copy an object or an ``Arrival`` into ``out``, and return the result.

    Unless ``exactly``, an array may have fewer rows than ``out``. If the data does not fit, the
    error's ``payload`` has it.
    """
    if type(value) is not Arrival:
        return fill_with(out, value, call, exactly)
    cdef Arrival arrival = <Arrival>value
    try:
        result = fill_with(out, arrival.value, call, exactly)
    except BaseException as error:
        arrival.abort(error)
        raise
    release_view(arrival.view)
    return result


cdef object fill_with(out, value, str call, bint exactly):
    try:
        if not isinstance(out, (list, tuple, dict)) and not exactly:
            if subclasses.assigns_itself(out):
                return assign(out, value, call, "out", False)
            target = as_output(out, "out")
            return rows_of(target, copy_into(target, value, call, "out", False))
        return fill_item(out, value, call, "out")
    except (TypeMismatchError, ShapeMismatchError) as error:
        error.payload = value
        raise


cdef object fill_item(out, value, str call, str name):
    """Fill an array or container from ``value``. Any other item is replaced by the value."""
    if isinstance(out, (list, tuple, dict)):
        return fill_container(out, value, call, name)
    if type(out) is not cnp.ndarray and subclasses.assigns_itself(out):
        return assign(out, value, call, name, True)
    if as_buffer(out) is None:
        return value
    cdef Buffer target = as_output(out, name)
    copy_into(target, value, call, name, True)
    return target.result()


cdef object assign(out, value, str call, str name, bint exactly):
    """Fill an array subclass by its own assignment, which may convert units."""
    cdef Buffer target = as_buffer(np.asarray(out))
    cdef Py_ssize_t rows = rows_filled(
        target, parse_value(subclasses.plain_view(value)), value, call, name, exactly)
    place = out if out.ndim == 0 or rows == len(out) else out[:rows]
    place[...] = value if np.shape(value) == place.shape else np.reshape(value, place.shape)
    return place


cdef inline Buffer parse_value(value):
    return as_buffer(np.asarray(value) if isinstance(value, np.generic) else value)


cdef Py_ssize_t copy_into(Buffer target, value, str call, str name, bint exactly) except -1:
    """Copy an array into a buffer by the rules of ``fits``, and return how many rows it filled."""
    cdef Buffer source = parse_value(value)
    cdef Py_ssize_t rows = rows_filled(target, source, value, call, name, exactly)
    if not copy_data(&target.view, &source.view):
        raise device_error(call)
    return rows


cdef Py_ssize_t rows_filled(
        Buffer target, Buffer source, value, str call, str name, bint exactly) except -1:
    """Return how many rows of ``target`` the data fills, or raise if it does not fit."""
    if source is None:
        raise TypeMismatchError(
            f"{call}: the data is a {type(value).__name__}, but {name} is an array")
    if not same_type(target, source):
        raise TypeMismatchError(
            f"{call}: the data has dtype {type_name(source)}, but {name} has {type_name(target)}")
    cdef bint flat = target.array.ndim == 1 and not (exactly and source.array.ndim)
    cdef Py_ssize_t capacity = target.array.shape[0] if target.array.ndim else 1
    cdef Py_ssize_t rows = len(source.array) if source.array.ndim and not flat else (
        cnp.PyArray_SIZE(source.array))
    if not (flat or same_shape(target, source, 1)) or rows > capacity or (
            exactly and rows < capacity):
        raise ShapeMismatchError(
            f"{call}: the data has shape {np.shape(source.array)}, "
            f"but {name} has {np.shape(target.array)}")
    return rows


cdef object fill_container(out, value, str call, str name):
    """Fill a list, tuple or dict item by item. A tuple whose items change is made anew."""
    cdef bint keyed = isinstance(out, dict)
    cdef bint has_plain_type = type(out) is dict or type(out) is list or type(out) is tuple
    cdef bint is_one_value = not has_plain_type and (
        containers.has_arithmetic(type(out)) and containers.has_arithmetic(type(value)))
    if not isinstance(value, dict if keyed else (list, tuple)) or (
            is_one_value and type(out).__name__ != type(value).__name__):
        raise TypeMismatchError(
            f"{call}: the data is a {type(value).__name__}, but {name} is a {type(out).__name__}")
    whole = value
    if not has_plain_type:
        value = in_order_of_fields(out, value, call, name)
        if isinstance(out, Counter) and isinstance(value, Counter) and out.keys() < value.keys():
            dict.update(out, {key: 0 for key in value if key not in out})
    if out.keys() != value.keys() if keyed else len(out) != len(value):
        what = f"keys {list(value)}, but {name} has {list(out)}" if keyed else (
            f"{len(value)} items, but {name} has {len(out)}")
        raise ShapeMismatchError(f"{call}: the data has {what}")
    keys = list(out) if keyed else range(len(out))
    items = [fill_item(out[key], value[key], call, f"{name}[{key!r}]") for key in keys]
    changed = [(key, item) for key, item in zip(keys, items) if item is not out[key]]
    if changed and isinstance(out, tuple):
        out = containers.tuple_like(out, items)
    else:
        for key, item in changed:
            out[key] = item
    if is_one_value:
        containers.take_attributes(out, whole)
    return out


cdef object in_order_of_fields(out, value, str call, str name):
    """Return a named tuple's items in the order of the fields of ``out``, if both have fields."""
    wanted, given = containers.field_names(type(out)), containers.field_names(type(value))
    if wanted is None or given is None or wanted == given:
        return value
    if sorted(wanted) != sorted(given):
        raise ShapeMismatchError(
            f"{call}: the data has fields {list(given)}, but {name} has {list(wanted)}")
    return [value[given.index(field)] for field in wanted]
