cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t

from ucomm.core.datatype.layout cimport Layout
from ucomm.core.datatype.view cimport OPAQUE, BufferView, Descriptor


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Buffer:
    cdef BufferView view
    cdef readonly cnp.ndarray array  # a view of the data in native byte order; None for a pickle
    cdef readonly object source  # what the caller passed, or what keeps a pickle alive
    cdef cnp.ndarray original  # the caller's memory, where `array` is a copy of it
    cdef Layout layout
    # Owns the view's memory info, on a device. `array` must then never be read or written.
    cdef object device_buffer

    cdef int describe(self, int form, int dtype) except -1
    cdef Buffer copy(self)
    cdef Buffer cut(self, index)
    cdef Buffer new_like(self, int ndim, const int64_t* shape)
    cdef Buffer new_rows(self, int64_t rows)
    cdef object result(self)


cdef bint describe_if_plain(BufferView* view, obj, bint writable) noexcept
cdef Buffer parse_into_buffer(BufferView* view, obj, str output)
cdef Buffer buffer_of(const BufferView* view, owner)
cdef object new_like(BufferView* result, const BufferView* model, owner)
cdef Buffer as_buffer(obj)
cdef Buffer as_output(obj, str name)
cdef void find_bounds(cnp.ndarray array, char** low, char** high) noexcept
cdef bint overlap(Buffer first, Buffer second) except -1
cdef bint same_memory(const BufferView* first, Buffer first_owner, Buffer second) except -1
cdef int require_disjoint(list written, list read, str call) except -1
cdef object present_array(cnp.ndarray array, const Descriptor* descriptor)
cdef int dtype_code(cnp.ndarray array, bint bfloat16) except -1
cdef uint32_t type_fingerprint(Buffer buffer) except? 0
cdef int numpy_type_of(int dtype) noexcept
cdef object present_on_device(cnp.ndarray array, const Descriptor* descriptor, destination)
cdef Buffer new_recv_buffer(const Descriptor* descriptor, destination)
cdef bint claim_recv_buffer(BufferView* recv_buffer, const Descriptor* descriptor,
                            destination) except -1
cdef bint uses_devices() noexcept
cdef object cuda_backend()
cdef object device_libraries()
cdef object device_error(str call)
cdef str type_name(Buffer buffer)
cdef str dtype_text(int dtype)
cdef str descriptor_text(const Descriptor* descriptor)


cdef inline object parse_buffer(BufferView* view, obj, str output):
    """Describe an array in ``view``, and return its owner, which must outlive the view's use.

    The owner is the array itself if that is plain, and a ``Buffer`` otherwise. For an array that
    will be written, ``output`` is the argument's name. For an input it is None, and the result is
    None if only a pickle can carry the object.
    """
    if describe_if_plain(view, obj, output is not None):
        return obj
    return parse_into_buffer(view, obj, output)


cdef inline bint is_plain(owner) noexcept:
    return type(owner) is cnp.ndarray


cdef inline cnp.ndarray array_of(owner):
    return <cnp.ndarray>owner if is_plain(owner) else (<Buffer>owner).array


cdef inline object result_of(owner):
    return owner if is_plain(owner) else (<Buffer>owner).result()


cdef inline bint runs_overlap(const BufferView* first, const BufferView* second) noexcept nogil:
    """Whether two contiguous views share a byte. False if either has gaps."""
    return first.layout == NULL and second.layout == NULL and (
        max(first.data, second.data)
        < min(first.data + first.descriptor.nbytes, second.data + second.descriptor.nbytes))


cdef inline bint views_overlap(
        const BufferView* first, first_owner, const BufferView* second, second_owner) except -1:
    """Whether two parsed arguments share a byte."""
    if is_plain(first_owner) and is_plain(second_owner):
        return runs_overlap(first, second)
    return overlap(buffer_of(first, first_owner), buffer_of(second, second_owner))


cdef inline int require_intact(const BufferView* view) except -1:
    if view.mem_info != NULL and view.mem_info.failed:
        raise device_error("writing a device array")
    return 0


cdef inline cnp.ndarray callers_memory(Buffer buffer):
    return buffer.array if buffer.original is None else buffer.original


cdef inline bint same_type(Buffer first, Buffer second) except -1:
    return first.view.descriptor.dtype == second.view.descriptor.dtype and (
        first.view.descriptor.dtype != OPAQUE or first.array.dtype == second.array.dtype)


cdef inline bint same_shape(Buffer first, Buffer second, int from_axis) noexcept:
    cdef int axis
    if first.array.ndim != second.array.ndim:
        return False
    for axis in range(from_axis, first.array.ndim):
        if first.array.shape[axis] != second.array.shape[axis]:
            return False
    return True


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Scope:
    cdef size_t stream  # the handle of the caller's `stream=`; 0 if there is none
    cdef object stream_object
    cdef bint blocking
    cdef list device_arrays_seen  # of the device arrays that were parsed; None if there are none
    cdef void* outer
    cdef bint is_open

    cdef void open(self) noexcept
    cdef void close(self) noexcept
    cdef int record_events(self) except -1


cdef Scope new_scope(stream, bint blocking)
cdef Scope current_scope()
cdef Scope take_scope()
cdef size_t handle_of(stream) except 0
cdef object destination_on(int ordinal)
