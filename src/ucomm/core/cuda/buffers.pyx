"""Device arrays as ``Buffer`` objects: parsing, allocating, copying, concatenating and pickling.

This is the device half of ``core.buffers``. A device buffer's ``array`` is a NumPy array with the
device address, which serves for shapes and strides and must never be read.
"""

cimport cython
cimport numpy as cnp
from cpython.pylifecycle cimport Py_IsInitialized
from libc.math cimport fabs
from libc.stdint cimport int64_t

from ucomm.core.buffers.buffer cimport (
    Buffer, Scope, as_buffer, current_scope, device_error, dtype_code, find_bounds, overlap,
    require_intact)
from ucomm.core.buffers.dlpack cimport view_capsule
from ucomm.core.buffers.numpy_view cimport view_at
from ucomm.core.cuda.device_ops cimport enqueue_copy, enqueue_event_waits, wait_until_ready
from ucomm.core.cuda.driver cimport Device, cuda, current_ordinal, device_at, require
from ucomm.core.cuda.pointer_info cimport DeviceBuffer, join, locate
from ucomm.core.datatype.reduction cimport BFLOAT16
from ucomm.core.datatype.view cimport (
    AS_NUMPY, AS_OBJECT, LIBRARY_SHIFT, ON_DEVICE, OPAQUE, MemInfo, copy_data)

import pickle

import numpy as np

from ucomm.core.arrays import device_arrays, host_arrays
from ucomm.core.cuda import driver
from ucomm.errors import ConfigError

cnp.import_array()

cdef extern from "cuda/kernels.h":
    enum:
        UCOMM_MAX_GRID_LOOPS

cdef enum:
    ALIGNMENT = 64  # of the host pieces in a pickle

# indexed by the library number in a descriptor's flags
cdef tuple LIBRARIES = tuple(device_arrays.LIBRARIES)
cdef object ON_HOST = object()  # as a destination: unpickle device arrays as host arrays
cdef object PADDING = np.zeros(ALIGNMENT, np.uint8)


cdef cnp.ndarray view_of(export, exporter, bint* bfloat16):
    """Return a NumPy array with the address, dtype, shape and strides of an exported array."""
    cdef cnp.npy_intp[UCOMM_MAX_GRID_LOOPS] shape, strides
    cdef cnp.ndarray view = None
    cdef int ndim, axis
    if export.capsule is not None:
        view = view_capsule(export.capsule, exporter, bfloat16, True)
        if view is None:
            raise TypeError(f"the dtype of this {type(exporter).__name__} is not supported")
        ndim = view.ndim
    else:
        ndim = len(export.shape)
    if ndim > UCOMM_MAX_GRID_LOOPS:
        raise ValueError(f"a device array can have {UCOMM_MAX_GRID_LOOPS} dimensions, not {ndim}")
    if export.capsule is not None:
        return view
    for axis in range(ndim):
        shape[axis] = export.shape[axis]
        strides[axis] = 0 if export.strides is None else export.strides[axis]
    bfloat16[0] = export.bfloat16
    return view_at(
        <void*><size_t>export.pointer, export.dtype, ndim, shape,
        NULL if export.strides is None else &strides[0], not export.read_only)


cdef Buffer new_buffer(DeviceBuffer device_buffer, source, cnp.ndarray view, int dtype,
                       int library):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.array = view
    buffer.source = source
    buffer.describe(AS_NUMPY, dtype)
    buffer.view.descriptor.flags = ON_DEVICE | library << LIBRARY_SHIFT
    buffer.view.mem_info = &device_buffer.mem_info
    buffer.device_buffer = device_buffer
    return buffer


cdef int require_addressable(cnp.ndarray view, exporter) except -1:
    """Reject an array whose bounds overflow, since they would pass every later range check."""
    cdef double span = 0
    cdef int axis
    for axis in range(view.ndim):
        span += (view.shape[axis] - 1) * fabs(view.strides[axis])
    if span > 2.0 ** 56 or <size_t>view.data >> 62:
        raise BufferError(
            f"this {type(exporter).__name__} lies outside the address space; check its pointer, "
            "shape and strides")
    return 0


cdef Buffer from_export(export, exporter, int library):
    """Build the buffer of an exported array, and ask the driver where its memory is."""
    cdef bint bfloat16 = False
    cdef cnp.ndarray view = view_of(export, exporter, &bfloat16)
    cdef char* low = NULL
    cdef char* high = NULL
    if cnp.PyArray_SIZE(view):
        require_addressable(view, exporter)
        find_bounds(view, &low, &high)
    cdef DeviceBuffer device_buffer = locate(exporter, low, high, export.streams)
    device_buffer.kept, device_buffer.is_tensor = export.owner, LIBRARIES[library] == "torch"
    return new_buffer(device_buffer, exporter, view, dtype_code(view, bfloat16), library)


def parse(obj, bint writable):
    """Return the buffer of a device array.

    Its ``source`` is None if the array had to be writable and is not; the caller raises for that.
    """
    cdef Scope scope = current_scope()
    library = device_arrays.library_of(obj)
    export = device_arrays.export(
        obj, library, lambda: device_at(obj.__dlpack_device__()[1]).consumer_stream(), writable,
        0 if scope is None else scope.stream)
    cdef Buffer buffer = from_export(export, obj, LIBRARIES.index(library))
    if writable and cnp.PyArray_SIZE(buffer.array) and not cnp.PyArray_ISWRITEABLE(buffer.array):
        buffer.source = None
    return buffer


cpdef Buffer new_array(int library, tuple shape, dtype, bint bfloat16, destination):
    """Allocate an array with one of the array libraries, and return its buffer.

    ``destination`` is a device ordinal and each library's stream there, or None for device 0.
    """
    ordinal, streams = destination or (0, None)
    cdef Device device = device_at(ordinal)
    cdef Buffer buffer
    with device:
        array, export = device_arrays.allocate(
            LIBRARIES[library], shape, dtype, bfloat16, ordinal, streams, device.consumer_stream)
        buffer = from_export(export, array, library)
    (<DeviceBuffer>buffer.device_buffer).model = (
        array, buffer.array, buffer.view.descriptor.dtype, library)
    return buffer


def zeros(tuple shape, dtype):
    """Return a zeroed CuPy array on the current device, ready for use on any stream."""
    cdef bint bfloat16 = dtype.name == "bfloat16"
    cdef int ordinal = current_ordinal()
    cdef Buffer buffer = new_array(
        0, shape, dtype, bfloat16, (ordinal, device_arrays.current_streams(ordinal)))
    buffer.device_buffer.clear(<size_t>buffer.view.data, buffer.view.descriptor.nbytes)
    return finished(buffer)


def buffer_of(DeviceBuffer device_buffer):
    """Rebuild the buffer that ``new_array`` returned, from its memory."""
    array, view, dtype, library = device_buffer.model
    return new_buffer(device_buffer, array, view, dtype, library)


cpdef Buffer new_like(Buffer model, tuple shape):
    """Allocate an array of this shape, with the library, dtype and device of ``model``."""
    return new_array(
        model.view.descriptor.flags >> LIBRARY_SHIFT, shape, model.array.dtype,
        model.view.descriptor.dtype == BFLOAT16, model.device_buffer.destination())


cpdef Buffer copy(Buffer original):
    """Return a contiguous copy of a device buffer.

    The copy is only enqueued, after the work on the original's streams.
    """
    cdef Buffer new = new_like(original, (<object>original.array).shape)
    cdef DeviceBuffer device_buffer = new.device_buffer
    cdef MemInfo* source = original.view.mem_info
    cdef void* stream = <void*>device_buffer.own_stream()
    device_buffer.kept = device_buffer.kept, original
    if source.mixed:
        fill(new, original)
        return new
    require_intact(&original.view)
    if (<DeviceBuffer>original.device_buffer).streams != device_buffer.streams[:1]:
        (<DeviceBuffer>original.device_buffer).record_events()
    with device_buffer.device:
        enqueue_event_waits(source, stream)
        if not enqueue_copy(device_buffer.device.gpu, stream, new.view.data, False, &original.view,
                            0, original.view.descriptor.nbytes, True):
            raise device_error("copying a device array")
    device_buffer.follow(device_buffer)
    return new


cdef int record_events() except -1:
    """Record the events that the current scope has deferred, as the host is about to wait."""
    cdef Scope scope = current_scope()
    return 0 if scope is None else scope.record_events()


cdef int fill(Buffer target, Buffer source) except -1:
    """Copy ``source`` into ``target``, and wait for the copy."""
    cdef bint done
    record_events()
    with nogil:
        done = copy_data(&target.view, &source.view)
    if not done:
        raise device_error("copying a device array")
    return 0


def finished(Buffer buffer):
    """Wait for the work on a buffer, and return its library's array, ready for any stream.

    A slice of a buffer has no such array, so it is copied into a new one.
    """
    if buffer.source is None:
        buffer = copy(buffer)
    wait_for(buffer)
    return buffer.source


def call_on_device(Buffer model, function, argument):
    """Call a user's function with the device of ``model`` current.

    It may run on the progress thread, where device 0 would be current otherwise.
    """
    cdef DeviceBuffer device_buffer = model.device_buffer
    with device_buffer.device:
        return function(argument)


cpdef wait_for(Buffer buffer):
    """Block until the work queued on a buffer has finished, and raise if it failed."""
    record_events()
    with nogil:
        wait_until_ready(buffer.view.mem_info)
    require_intact(&buffer.view)


cpdef Buffer fuse(list buffers):
    """Return one buffer that concatenates several without copying. At least one is on a device."""
    cdef Buffer fused = Buffer.__new__(Buffer)
    cdef Buffer buffer
    cdef DeviceBuffer device_buffer = join(buffers, &fused.view.descriptor.nbytes)
    fused.source = buffers
    fused.device_buffer = device_buffer
    fused.view.mem_info = &device_buffer.mem_info
    fused.view.descriptor.dtype = (<Buffer>buffers[0]).view.descriptor.dtype
    for buffer in buffers:
        if buffer.device_buffer is not None:
            fused.view.descriptor.flags = buffer.view.descriptor.flags
            break
    return fused


# Pickles that hold device arrays, in the format that ``core.buffers.serialize`` describes

def reduce(Buffer buffer, memory):
    """Return the ``__reduce__`` value of a device array, whose out-of-band buffer is ``memory``."""
    return rebuild, (
        memory, buffer.view.descriptor.flags >> LIBRARY_SHIFT, (<object>buffer.array).shape,
        buffer.array.dtype, buffer.view.descriptor.dtype == BFLOAT16)


def rebuild(piece, library, shape, dtype, bfloat16):
    """Unpickle a device array: allocate it at the destination, and copy its items in."""
    memory, destination = piece
    if destination is ON_HOST:
        items = on_host(memory, 0, (<Buffer>memory).view.descriptor.nbytes)
        return host_arrays.host_stand_in(items.view(dtype).reshape(shape), bfloat16)
    cdef Buffer array = new_array(library, shape, dtype, bfloat16, destination)
    fill(array, memory)
    return finished(array)


cdef Buffer pickle_payload(list buffers, Py_ssize_t count):
    """Concatenate buffers into the payload of a pickled object of ``count`` pieces."""
    cdef Buffer payload = fuse(buffers)
    payload.view.descriptor.form = AS_OBJECT
    payload.view.descriptor.dtype = OPAQUE
    payload.view.descriptor.ndim = 1
    payload.view.descriptor.shape[0] = count
    return payload


def gather_pieces(list pieces):
    """Return the payload for a pickle's pieces, which are NumPy arrays or device buffers.

    It starts with a table of their lengths, in which a device piece's is complemented.
    """
    cdef Buffer buffer
    cdef list buffers = [
        piece if type(piece) is Buffer
        else as_buffer(np.ascontiguousarray(piece).reshape(-1).view(np.uint8)) for piece in pieces]
    lengths = [buffer.view.descriptor.nbytes if buffer.device_buffer is None
               else ~buffer.view.descriptor.nbytes for buffer in buffers]
    cdef list padded = []
    for buffer in [as_buffer(np.array(lengths, np.int64)), *buffers]:
        padded.append(buffer)
        # Device pieces get no padding, since copying it from the host would dominate the cost.
        if buffer.device_buffer is None:
            padded.append(as_buffer(PADDING[:-buffer.view.descriptor.nbytes & (ALIGNMENT - 1)]))
    return pickle_payload(padded, len(pieces))


def pickle_apart_from(Buffer payload, Buffer target):
    """Return the payload, with copies in place of the pieces that overlap ``target``."""
    cdef Buffer piece
    pieces = [piece.copy() if overlap(piece, target) else piece for piece in payload.source]
    return payload if pieces == payload.source else pickle_payload(
        pieces, payload.view.descriptor.shape[0])


cdef object on_host(Buffer stream, int64_t offset, int64_t length):
    """Download a byte range of a received payload into a new NumPy array."""
    array = np.empty(length, np.uint8)
    fill(as_buffer(array), stream.cut(slice(offset, offset + length)))
    return array


def unpickle_pieces(Buffer stream, int64_t count, destination):
    """Unpickle an object from a payload in device memory.

    If its device arrays cannot be allocated, the error's ``payload`` has the object with host
    arrays, so the message is not lost.
    """
    try:
        return load_pieces(stream, count, destination)
    except (ConfigError, MemoryError) as error:
        error.payload = load_pieces(stream, count, ON_HOST)
        raise


cdef object load_pieces(Buffer stream, int64_t count, destination):
    cdef int64_t offset = 8 * count + (-8 * count & (ALIGNMENT - 1))
    cdef int64_t length
    pieces = []
    for length in on_host(stream, 0, 8 * count).view(np.int64).tolist():
        if length < 0:
            pieces.append((stream.cut(slice(offset, offset + ~length)), destination))
            offset += ~length
        else:
            pieces.append(on_host(stream, offset, length))
            offset += length + (-length & (ALIGNMENT - 1))
    return pickle.loads(pieces[0], buffers=pieces[1:])


# Raw memory, for BufferRegion


@cython.final
cdef class DeviceBytes:
    """Zeroed memory on the current device that belongs to no array library."""

    cdef Device device
    cdef char* data
    cdef Py_ssize_t nbytes

    def __init__(self, Py_ssize_t nbytes):
        self.device = device_at(current_ordinal())
        self.nbytes = nbytes
        if nbytes:
            with self.device:
                require(cuda.allocate(&self.data, nbytes), "cuMemAlloc")
                require(cuda.memset_async(self.data, 0, nbytes, self.device.gpu.stream),
                        "cuMemsetD8Async")
                # If this fails, cuMemFree waits for the memset, which so harms no later owner.
                require(cuda.sync_stream(self.device.gpu.stream), "cuStreamSynchronize")

    def __del__(self):
        if self.data != NULL and Py_IsInitialized():
            with self.device:
                driver.call("cuMemFree", <size_t>self.data)

    @property
    def __cuda_array_interface__(self):
        """Describe the memory, with CuPy's current stream as the one most likely to write it."""
        stream = device_arrays.current_streams(self.device.gpu.ordinal).get("cupy")
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1",
                "data": (<size_t>self.data, False),
                "stream": getattr(stream, "ptr", 0) or device_arrays.LEGACY_STREAM}
