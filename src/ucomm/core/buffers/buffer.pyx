"""The buffer parser: describes any array argument in a C struct that the engine can use.

A contiguous NumPy array is described without allocating. Any other array gets a ``Buffer``, which
holds a NumPy view of it. The view of a device array serves only to work out addresses.

The struct is a ``BufferView`` (``core/datatype/view.pxd``). A *plain* array is an ndarray that
needs no ``Buffer``. A *form* is the type that a result is returned as, such as ``AS_TORCH``, and
to *present* an array is to convert it to that. *Custom semantics* are those of a subclass whose
items mean more than their numbers, such as a quantity with units (``core/arrays/subclasses.py``).
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyObject_CheckBuffer
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport llabs

from ucomm.core.buffers.dlpack cimport export_capsule, view_capsule
from ucomm.core.datatype cimport reduction
from ucomm.core.datatype.layout cimport strided_layout
from ucomm.core.datatype.view cimport (
    AS_JAX, AS_NUMPY, AS_OBJECT, AS_TORCH, BYTE_SWAPPED, LIBRARY_SHIFT, MAX_DESCRIBED_DIMS, OPAQUE,
    BufferView, Descriptor, copy_data, describe_bytes)
from ucomm.core.sys cimport always_inline  # no-cython-lint

import math
import zlib
from importlib import import_module

import numpy as np

from ucomm.core.arrays import host_arrays
from ucomm.core.arrays.subclasses import own_hooks, plain_view
from ucomm.core.arrays.version_counters import increment_version
from ucomm.core.buffers import interleaving
from ucomm.core.datatype.reduction import DTYPE_NAMES


cnp.import_array()

cdef enum:
    BUILTIN_TYPES = 24
    MAX_DIMS = 64

cdef unsigned char[BUILTIN_TYPES] DTYPE_CODES
cdef int[32] NUMPY_TYPES
cdef frozenset BUILTIN_VALUES = frozenset([float, int, list, dict, tuple, str, bool, complex])
cdef object backend_module = None
cdef object device_arrays = None


cdef int fill_type_tables() except -1:
    for number in range(BUILTIN_TYPES):
        DTYPE_CODES[number] = OPAQUE
    for code, name in enumerate(DTYPE_NAMES):
        NUMPY_TYPES[code] = np.dtype("uint16" if name == "bfloat16" else name).num
        if name != "bfloat16":
            DTYPE_CODES[NUMPY_TYPES[code]] = code
    DTYPE_CODES[<int>cnp.NPY_LONGLONG] = reduction.INT64
    DTYPE_CODES[<int>cnp.NPY_ULONGLONG] = reduction.UINT64
    return 0


fill_type_tables()


cdef int numpy_type_of(int dtype) noexcept:
    return NUMPY_TYPES[dtype]


cdef bint uses_devices() noexcept:
    """Whether this process has loaded the module for device arrays."""
    return backend_module is not None


cdef object cuda_backend():
    """Return the module for device arrays. It loads, or says what is missing, on first use."""
    global backend_module
    if backend_module is None:
        backend_module = import_module("ucomm.core.cuda.backend")
    return backend_module


cdef object device_libraries():
    """Return the module that calls CuPy, PyTorch, JAX and Numba, which loads on first use."""
    global device_arrays
    if device_arrays is None:
        from ucomm.core.arrays import device_arrays
    return device_arrays


cdef object device_error(str call):
    error = cuda_backend().latest_failure()
    return type(error)(f"{call}: {error}")


cdef inline int builtin_code(cnp.ndarray array) noexcept:
    cdef int number = cnp.PyArray_TYPE(array)
    return DTYPE_CODES[number] if 0 <= number < BUILTIN_TYPES else OPAQUE


cdef int dtype_code(cnp.ndarray array, bint bfloat16) except -1:
    cdef int dtype = builtin_code(array)
    if bfloat16 or (dtype == OPAQUE and array.dtype.name == "bfloat16"):
        return reduction.BFLOAT16
    return dtype


cdef inline void describe_array(BufferView* view, cnp.ndarray array, int form, int dtype) noexcept:
    """Describe the array as if it were contiguous."""
    cdef int64_t nbytes = cnp.PyArray_ITEMSIZE(array)
    cdef const cnp.npy_intp* shape = array.shape
    cdef int axis, ndim = array.ndim
    for axis in range(ndim):
        nbytes *= shape[axis]
        if axis < MAX_DESCRIBED_DIMS:
            view.descriptor.shape[axis] = shape[axis]
    describe_bytes(view, array.data, nbytes)
    view.descriptor.form = form
    view.descriptor.dtype = dtype
    view.descriptor.ndim = ndim


cdef bint describe_if_plain(BufferView* view, obj, bint writable) noexcept:
    """Describe a contiguous NumPy array of native numbers. False for anything else."""
    if type(obj) is not cnp.ndarray:
        return False
    cdef int dtype = builtin_code(<cnp.ndarray>obj)
    if (dtype == OPAQUE or cnp.PyArray_NDIM(<cnp.ndarray>obj) > MAX_DESCRIBED_DIMS
            or not cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>obj)
            or not cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>obj)
            or (writable and not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>obj))):
        return False
    describe_array(view, <cnp.ndarray>obj, AS_NUMPY, dtype)
    return True


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Buffer:
    """Owns the memory of an array or a pickle, and holds its description for the engine."""

    cdef int describe(self, int form, int dtype) except -1:
        cdef int ndim = cnp.PyArray_NDIM(self.array)
        describe_array(&self.view, self.array, form, dtype)
        if dtype == OPAQUE or ndim > MAX_DESCRIBED_DIMS:
            self.view.descriptor.fingerprint = fingerprint(self.array, dtype)
        if not cnp.PyArray_IS_C_CONTIGUOUS(self.array):
            self.layout = strided_layout(
                ndim, <const int64_t*>cnp.PyArray_DIMS(self.array),
                <const int64_t*>cnp.PyArray_STRIDES(self.array), cnp.PyArray_ITEMSIZE(self.array))
            self.view.layout = self.layout.node
        return 0

    cdef Buffer copy(self):
        if self.device_buffer is not None:
            return cuda_backend().copy(self)
        return sibling(self, self.array.copy())

    cdef Buffer cut(self, index):
        """Return the buffer of ``array[index]``."""
        cdef Buffer piece = sibling(self, self.array[index])
        if has_custom_semantics(self):
            piece.source = self.source[index]
        return piece

    cdef Buffer new_like(self, int ndim, const int64_t* shape):
        """Allocate an array of this dtype, whose result is of this buffer's library."""
        if self.device_buffer is not None:
            return cuda_backend().new_like(self, tuple([shape[axis] for axis in range(ndim)]))
        if has_custom_semantics(self):
            raise TypeError(
                f"the rows of a {type(self.source).__name__} mean more than their numbers, and "
                "cannot be joined; pass whole parts, as to allgather, or a plain view")
        return sibling(self, new_array(ndim, shape, self.array.descr))

    cdef Buffer new_rows(self, int64_t rows):
        cdef int64_t[MAX_DIMS] shape
        cdef int axis
        for axis in range(1, self.array.ndim):
            shape[axis] = self.array.shape[axis]
        shape[0] = rows
        return self.new_like(self.array.ndim, shape)

    cdef object result(self):
        """Return what the caller gets once the engine has written this buffer."""
        if self.device_buffer is not None:
            require_intact(&self.view)
            return cuda_backend().finished(self)
        if self.source is None:
            return present_array(self.array, &self.view.descriptor)
        if self.original is not None:
            self.original[...] = self.array
        return self.source


cdef extern from "numpy/arrayobject.h":
    cnp.ndarray PyArray_Empty(int ndim, const cnp.npy_intp* shape, cnp.dtype dtype, int fortran)


cdef inline cnp.ndarray new_array(int ndim, const int64_t* shape, cnp.dtype dtype):
    Py_INCREF(dtype)  # the next call steals it
    return PyArray_Empty(ndim, <const cnp.npy_intp*>shape, dtype, 0)


cdef inline Buffer sibling(Buffer model, cnp.ndarray array):
    """Return a buffer for ``array``, with the form, dtype and device memory of ``model``."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.array = array
    buffer.describe(model.view.descriptor.form, model.view.descriptor.dtype)
    buffer.view.descriptor.flags = model.view.descriptor.flags
    buffer.view.mem_info = model.view.mem_info
    buffer.device_buffer = model.device_buffer
    return buffer


cdef uint32_t fingerprint(array, int dtype) except 0:
    """Hash what a descriptor has no room for: a dtype without a code, and further dimensions."""
    text = str(array.dtype) if dtype == OPAQUE else ""
    return zlib.crc32(f"{text}{array.shape[MAX_DESCRIBED_DIMS:]}".encode()) | 1


cdef uint32_t type_fingerprint(Buffer buffer) except? 0:
    """Return a hash that tells a dtype without a code of its own from others; else 0."""
    if buffer.view.descriptor.dtype != OPAQUE:
        return 0
    return zlib.crc32(str(buffer.array.dtype).encode()) | 1


cdef object present_array(cnp.ndarray array, const Descriptor* descriptor):
    cdef bint bfloat16 = descriptor.dtype == reduction.BFLOAT16
    if descriptor.form == AS_NUMPY and not (bfloat16 or descriptor.flags & BYTE_SWAPPED):
        return array
    return host_arrays.present(
        array, descriptor.form, bfloat16, descriptor.flags & BYTE_SWAPPED != 0)


cdef object present_on_device(cnp.ndarray array, const Descriptor* descriptor, destination):
    """Copy received host data to a new device array. On failure the error carries the data."""
    cdef Buffer source = as_buffer(array)
    cdef Buffer recv_buffer
    try:
        recv_buffer = new_recv_buffer(descriptor, destination)
        with nogil:
            copy_data(&recv_buffer.view, &source.view)
        return recv_buffer.result()
    except Exception as error:
        error.payload = host_arrays.host_stand_in(array, descriptor.dtype == reduction.BFLOAT16)
        raise


cdef Buffer new_recv_buffer(const Descriptor* descriptor, destination):
    """Allocate a device array to receive into: of bytes, unless dtype and shape are known."""
    shape, dtype = (descriptor.nbytes,), reduction.UINT8
    if descriptor.dtype != OPAQUE and not descriptor.fingerprint:
        shape = tuple([descriptor.shape[axis] for axis in range(descriptor.ndim)])
        dtype = descriptor.dtype
    return cuda_backend().new_array(
        descriptor.flags >> LIBRARY_SHIFT, shape, cnp.PyArray_DescrFromType(NUMPY_TYPES[dtype]),
        dtype == reduction.BFLOAT16, destination)


cdef bint claim_recv_buffer(BufferView* recv_buffer, const Descriptor* descriptor,
                            destination) except -1:
    """Give a view a `new_recv_buffer` to own. False if the data must go to the host instead."""
    cdef Buffer buffer
    try:
        buffer = new_recv_buffer(descriptor, destination)
    except Exception:
        return False  # whoever wants the data meets this error again
    Py_INCREF(buffer.device_buffer)
    recv_buffer[0] = buffer.view
    return True


# Parsing

cdef Buffer parse_into_buffer(BufferView* view, obj, str output):
    cdef Buffer buffer = parse_input(obj) if output is None else parse_output(obj, output)
    if buffer is not None:
        copy_description(view, &buffer.view)
    return buffer


cdef inline void copy_description(BufferView* target, const BufferView* source) noexcept:
    cdef int peer = target.peer, position = target.position
    target[0] = source[0]
    target.peer, target.position = peer, position


cdef Buffer buffer_of(const BufferView* view, owner):
    """Return the ``Buffer`` of a parsed argument, making one for a plain array."""
    return numpy_buffer(owner, view.descriptor.dtype) if is_plain(owner) else <Buffer>owner


cdef Buffer as_buffer(obj):
    """Parse an input into a ``Buffer``. Returns None for what only a pickle can carry."""
    cdef BufferView view
    return buffer_of(&view, parse_buffer(&view, obj, None))


cdef Buffer as_output(obj, str name):
    """Parse an array that will be written into a ``Buffer``. ``name`` is the argument's."""
    cdef BufferView view
    return buffer_of(&view, parse_buffer(&view, obj, name))


cdef object new_like(BufferView* result, const BufferView* model, owner):
    """Allocate an array like a parsed argument, describe it in ``result``, and return its owner."""
    cdef cnp.ndarray array = array_of(owner)
    cdef Buffer buffer
    if is_plain(owner):
        array = new_array(array.ndim, <const int64_t*>array.shape, array.descr)
        describe_array(result, array, AS_NUMPY, model.descriptor.dtype)
        return array
    buffer = (<Buffer>owner).new_like(array.ndim, <const int64_t*>array.shape)
    copy_description(result, &buffer.view)
    return buffer


cdef inline Buffer numpy_buffer(obj, int dtype):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.array = <cnp.ndarray>obj
    buffer.source = obj
    buffer.describe(AS_NUMPY, dtype)
    return buffer


cdef Buffer parse_input(obj):
    cdef int dtype
    if type(obj) is cnp.ndarray:
        dtype = builtin_code(<cnp.ndarray>obj)
        if dtype != OPAQUE and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>obj):
            return numpy_buffer(obj, dtype)
    elif obj is None or (type(type(obj)) is type and type(obj) in BUILTIN_VALUES):
        return None
    return parse_any(obj, False)


cdef Buffer parse_any(obj, bint writable):
    cdef cnp.ndarray array
    cdef bint bfloat16 = False
    cdef int form = AS_NUMPY
    cdef Buffer buffer
    if isinstance(obj, (np.generic, type)):
        return None
    if own_hooks(type(obj)):
        return None if writable else parse_subclass(obj)
    cdef bint is_tensor = host_arrays.is_torch_type(type(obj))
    if not is_tensor and hasattr(type(obj), "_lend_to_ucomm"):  # a BufferRegion counts borrowers
        buffer = parse_any(obj._lend_to_ucomm(), writable)
        if buffer.source is not None:
            buffer.source = obj
        return buffer
    if (obj.is_cuda if is_tensor else type(obj) is not cnp.ndarray) and (
            host_arrays.is_on_device(obj)):
        return cuda_backend().parse(obj, writable)
    if isinstance(obj, cnp.ndarray):
        array = np.asarray(obj)
    else:
        form = AS_TORCH if is_tensor else host_arrays.form_of(obj)
        array = view_exporter(obj, form, writable, &bfloat16)
    if array is None or array.dtype.hasobject:
        return None

    buffer = Buffer.__new__(Buffer)
    if writable and (form == AS_JAX or not cnp.PyArray_ISWRITEABLE(array)):
        buffer.array = array
        return buffer  # without a source, which tells parse_output that it is read-only
    buffer.source = obj
    if not array.dtype.isnative:
        buffer.original = array
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    buffer.array = array
    buffer.describe(form, dtype_code(array, bfloat16))
    if buffer.original is not None:
        buffer.view.descriptor.flags = BYTE_SWAPPED
    return buffer


cdef Buffer parse_subclass(obj):
    """Parse a subclass with custom semantics. It gets a dtype that matches no plain array's."""
    view = plain_view(obj)
    cdef Buffer buffer = None if view is obj or host_arrays.is_on_device(view) else as_buffer(view)
    if buffer is not None:
        buffer.source = obj
        buffer.view.descriptor.dtype = OPAQUE
        buffer.view.descriptor.fingerprint = fingerprint(buffer.array, OPAQUE)
    return buffer


cdef inline bint has_custom_semantics(Buffer buffer) except -1:
    return buffer.view.descriptor.dtype == OPAQUE and bool(own_hooks(type(buffer.source)))


cdef cnp.ndarray view_exporter(obj, int form, bint writable, bint* bfloat16):
    """Return a NumPy view of a host object, by DLPack or the buffer protocol; else None."""
    if form == AS_TORCH:
        capsule = host_arrays.torch_capsule(obj, writable)
        return None if capsule is None else view_capsule(capsule, obj, bfloat16)
    if form == AS_JAX and not host_arrays.jax_exports(obj):
        return None
    if hasattr(type(obj), "__dlpack__"):
        return view_capsule(export_capsule(obj), obj, bfloat16)
    if PyObject_CheckBuffer(obj):
        try:
            return np.asarray(memoryview(obj))
        except ValueError as error:
            raise BufferError(f"the buffer of this {type(obj).__name__}: {error}") from None
    return None


cdef Buffer parse_output(obj, str name):
    cdef Buffer buffer
    if type(obj) is cnp.ndarray and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>obj):
        buffer = parse_input(obj)
    else:
        buffer = parse_any(obj, True)
    if buffer is None:
        kind = f"of dtype {obj.dtype}" if type(obj) is cnp.ndarray else f"a {type(obj).__name__}"
        if own_hooks(type(obj)):
            kind += ", whose items mean more than their numbers; use the result, or a plain view"
        raise TypeError(f"{name} must be a writable array of plain data, but is {kind}")
    if buffer.source is None:
        raise ValueError(f"{name} is a read-only {type(obj).__name__}; pass a writable array")
    if (buffer.layout is not None or buffer.original is not None) and overlaps_itself(buffer):
        raise ValueError(f"{name} is a broadcast or window view, whose elements share memory")
    if type(obj) is not cnp.ndarray:
        increment_version(obj)
    if (buffer.view.descriptor.dtype == OPAQUE and buffer.original is None
            and bytes_in_fields(buffer.array.dtype) < cnp.PyArray_ITEMSIZE(buffer.array)):
        if buffer.device_buffer is not None:
            raise TypeError(f"{name} is a device array of records with gaps between their fields")
        return staged(buffer)  # the gaps may be fields that the view leaves out
    return buffer


cdef Py_ssize_t bytes_in_fields(dtype) except -1:
    if dtype.subdtype is not None:
        return bytes_in_fields(dtype.base) * math.prod(dtype.shape)
    if dtype.names is None:
        return dtype.itemsize
    return sum([bytes_in_fields(dtype[name]) for name in dtype.names])


cdef Buffer staged(Buffer output):
    """Return a copy to be written in the output's place. Its ``result`` assigns it back."""
    cdef Buffer copy = output.copy()
    copy.source = output.source
    copy.original = output.array
    return copy


# Overlap

cdef void find_bounds(cnp.ndarray array, char** low, char** high) noexcept:
    cdef int64_t reach
    cdef int axis
    low[0] = array.data
    high[0] = array.data + cnp.PyArray_ITEMSIZE(array)
    for axis in range(array.ndim):
        reach = (array.shape[axis] - 1) * array.strides[axis]
        (high if reach > 0 else low)[0] += reach


cdef bint overlap(Buffer first, Buffer second) except -1:
    """Whether two buffers share a byte. Interleaved views that share none do not overlap."""
    cdef char* low[2]
    cdef char* high[2]
    if not (first.view.descriptor.nbytes and second.view.descriptor.nbytes):
        return False
    cdef cnp.ndarray one = callers_memory(first)
    cdef cnp.ndarray other = callers_memory(second)
    find_bounds(one, &low[0], &high[0])
    find_bounds(other, &low[1], &high[1])
    return low[0] < high[1] and low[1] < high[0] and np.shares_memory(one, other)


cdef bint has_nested_strides(cnp.ndarray array) noexcept:
    """Whether each axis steps over all that the finer ones span, as in any slice or transpose."""
    cdef int64_t span
    cdef int axis, other
    for axis in range(array.ndim):
        span = cnp.PyArray_ITEMSIZE(array)
        for other in range(array.ndim):
            if other != axis and llabs(array.strides[other]) <= llabs(array.strides[axis]):
                span += (array.shape[other] - 1) * llabs(array.strides[other])
        if array.shape[axis] > 1 and llabs(array.strides[axis]) < span:
            return False
    return True


cdef bint overlaps_itself(Buffer buffer) except -1:
    if not buffer.view.descriptor.nbytes or has_nested_strides(callers_memory(buffer)):
        return False
    cdef object rest = callers_memory(buffer)
    for _ in range(buffer.array.ndim):
        if np.shares_memory(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False


cdef bint same_memory(const BufferView* first, Buffer first_owner, Buffer second) except -1:
    """Whether ``second`` is, item for item, ``first``: all of ``first_owner``, or some rows."""
    cdef cnp.ndarray whole = callers_memory(first_owner)
    cdef cnp.ndarray other = callers_memory(second)
    cdef int skipped = whole.ndim - other.ndim
    cdef char* start = first.data
    cdef int axis
    if first_owner.original is not None:
        start = whole.data
        if whole.ndim and first_owner.view.descriptor.nbytes:
            start += whole.strides[0] * (
                (first.data - first_owner.view.data) // first_owner.array.strides[0])
    if (start != other.data or first.descriptor.nbytes != second.view.descriptor.nbytes
            or not 0 <= skipped <= 1):
        return False
    for axis in range(other.ndim):
        if other.shape[axis] > 1 and other.strides[axis] != whole.strides[axis + skipped]:
            return False
    return True


cdef int require_disjoint(list written, list read, str call) except -1:
    """Refuse a written buffer that overlaps any other. Both lists hold ``(name, buffer)``."""
    cdef char* low
    cdef char* high
    cdef Buffer buffer
    cdef list named = written + read
    cdef list highs = [None] * len(named)
    cdef list unended
    cdef dict arrays = {}
    for index, (_, buffer) in enumerate(named):
        if buffer.view.descriptor.nbytes:
            find_bounds(callers_memory(buffer), &low, &high)
            arrays[index], highs[index] = (<size_t>low, callers_memory(buffer)), <size_t>high
    for group in interleaving.groups(arrays):
        if len(group) < 2 or min(group) >= len(written):
            continue
        unended = []
        for start, index in sorted([(group[index][0], index) for index in group]):
            unended = [earlier for earlier in unended if highs[earlier] > start]
            for earlier in unended:
                if min(earlier, index) < len(written) and overlap(
                        named[earlier][1], named[index][1]):
                    raise ValueError(
                        f"{call}: {named[earlier][0]} and {named[index][0]} overlap in memory")
            unended.append(index)
    return 0


# Text for error messages

cdef str type_name(Buffer buffer):
    if has_custom_semantics(buffer):
        return f"{buffer.array.dtype} in a {type(buffer.source).__name__}"
    if buffer.view.descriptor.dtype == OPAQUE:
        return str(buffer.array.dtype)
    return dtype_text(buffer.view.descriptor.dtype)


cdef str dtype_text(int dtype):
    return DTYPE_NAMES[dtype] if dtype < len(DTYPE_NAMES) else "a non-numeric dtype"


cdef str descriptor_text(const Descriptor* descriptor):
    if descriptor.form == AS_OBJECT:
        return "an object"
    shape = tuple([
        descriptor.shape[axis] for axis in range(min(descriptor.ndim, MAX_DESCRIBED_DIMS))])
    text = str(shape)
    if descriptor.ndim > MAX_DESCRIBED_DIMS:
        text = text.replace(")", ", ...)")
    return f"{dtype_text(descriptor.dtype)} of shape {text}, {descriptor.nbytes} bytes"


# Scopes: the CUDA stream and the device arrays of the call that this thread is parsing
#
# Outside a scope, parsing a device array records an event on each of its streams, for the engine to
# wait for. Within one it only lists the array, since a call that is ordered on a stream needs no
# events. A method opens a scope before it parses. Whoever starts the request takes the scope, and
# then either orders the work after the listed arrays' streams, or calls ``record_events``.

cdef extern from *:
    """
    static _Thread_local void *ucomm_innermost_scope;
    """
    void* innermost "ucomm_innermost_scope"


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Scope:
    """One call's ``stream=`` and device arrays. Dropping it closes it, as when parsing raises."""

    def __dealloc__(self):
        self.close()

    cdef void open(self) noexcept:
        global innermost
        self.outer, innermost, self.is_open = innermost, <void*>self, True

    cdef void close(self) noexcept:
        global innermost
        if self.is_open:
            innermost, self.is_open = self.outer, False

    cdef int record_events(self) except -1:
        """Have the engine wait for the work that is queued so far on the arrays' streams."""
        for device_buffer in self.device_arrays_seen or ():
            device_buffer.record_events()
        return 0


cdef size_t handle_of(stream) except 0:
    """Return the driver's handle for a user's ``stream=``."""
    return device_libraries().stream_handle(stream)


cdef Scope new_scope(stream, bint blocking):
    """Open a scope for a call that has this ``stream=``."""
    cdef Scope scope = Scope.__new__(Scope)
    if stream is not None:
        scope.stream, scope.stream_object = handle_of(stream), stream
    scope.blocking = blocking
    scope.open()
    return scope


cdef Scope current_scope():
    return None if innermost == NULL else <Scope>innermost


cdef Scope take_scope():
    """Close the thread's scope and return it; None if it has none. Nothing may wait before this."""
    cdef Scope scope = current_scope()
    if scope is not None:
        scope.close()
    return scope


cdef object destination_on(int ordinal):
    """Return the device and the streams on which this thread's call allocates its results."""
    if innermost != NULL and (<Scope>innermost).stream:
        return ordinal, device_libraries().streams_for((<Scope>innermost).stream)
    return ordinal, device_libraries().current_streams(ordinal)
