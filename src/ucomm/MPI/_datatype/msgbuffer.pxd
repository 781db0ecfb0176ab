cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

from ucomm.core.buffers.buffer cimport Buffer, is_plain
from ucomm.core.datatype.reduction cimport UINT8
from ucomm.core.datatype.view cimport AS_NUMPY, TAKES_BYTES, BufferView, Descriptor, describe_bytes
from ucomm.MPI._datatype.typemap cimport TypeMap


cdef extern from *:
    bint product_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t* product) nogil

cdef enum:
    INLINE_BLOCKS = 16

cdef struct VectorBlock:  # what a v- or w-collective exchanges with one rank
    int64_t count
    int64_t offset  # in bytes
    PyObject* typemap

# A parsed buffer argument. What it points to is predefined, or kept by the owner that the parser
# returns with it: the array itself if that is plain, and otherwise a MessageOwner.
cdef struct MessageSpec:
    char* base  # where displacements count from
    char* low  # the bounds of the buffer
    char* high
    int64_t count  # of the items in each block, unless it is a vector
    PyObject* typemap
    bint is_vector  # its blocks are listed below
    bint has_block_types  # as in a w-collective
    VectorBlock* many_blocks  # NULL if they fit in `few_blocks`
    VectorBlock few_blocks[INLINE_BLOCKS]


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class MessageOwner:
    cdef object obj  # what the caller passed as the memory
    cdef bint writable
    cdef bint is_absolute  # so only the driver knows whether it is on a device
    cdef bint has_view
    cdef Py_buffer view
    cdef object export  # keeps the memory of an array that has no buffer protocol
    cdef Buffer device
    cdef object typemaps  # the derived ones
    cdef VectorBlock* blocks


cdef TypeMap typemap_for(datatype)
cdef MessageOwner open_exporter(MessageSpec* message, obj, bint typed, bint writable)
cdef MessageOwner full_owner(owner)
cdef bint renew(owner) except -1
cdef int clip_count(MessageSpec* message, owner) except -1
cdef object finish_description(
    BufferView* view, const MessageSpec* message, owner, int64_t count, TypeMap typemap)
cdef object pack_items(MessageSpec* message, owner)
cdef int unpack_items(MessageSpec* message, owner, packed) except -1
cdef bint types_clash(int expected, const Descriptor* arrived) noexcept
cdef object packed_copy(const BufferView* view)
cdef object copy_to_host(BufferView* view)
cdef int copy_packed(BufferView* target, const BufferView* source) except -1


cdef inline VectorBlock* blocks_of(MessageSpec* message) noexcept:
    return &message.few_blocks[0] if message.many_blocks == NULL else message.many_blocks


cdef inline void set_bounds(MessageSpec* message, void* low, int64_t nbytes) noexcept:
    message.base = message.low = <char*>low
    message.high = <char*>low + nbytes


cdef inline void describe_run(
        BufferView* view, char* data, int64_t nbytes, int64_t elements, int dtype) noexcept:
    describe_bytes(view, data, nbytes)
    view.takes = TAKES_BYTES
    view.descriptor.form = AS_NUMPY
    view.descriptor.dtype = dtype
    view.descriptor.ndim = 1
    view.descriptor.shape[0] = elements


cdef inline bint describe_dense(
        BufferView* view, char* data, int64_t count, PyObject* typemap) noexcept:
    """Describe items as if they had no gaps. False if their size overflows."""
    cdef int64_t nbytes
    cdef bint overflows = product_overflows(count, (<TypeMap>typemap).size, &nbytes)
    cdef int dtype = (<TypeMap>typemap).dtype
    describe_run(view, data, nbytes, nbytes if dtype < 0 else count * (<TypeMap>typemap).elements,
                 UINT8 if dtype < 0 else dtype)
    return not overflows


cdef inline bint begin_description(
        BufferView* view, const MessageSpec* message, PyObject* owner, VectorBlock items) noexcept:
    """Describe items as if they had no gaps. False unless that leaves nothing to finish."""
    cdef char* data = message.base + items.offset
    return (describe_dense(view, data, items.count, items.typemap)
            and (<TypeMap>items.typemap).dense and is_plain(<object>owner)
            and message.low <= data and view.descriptor.nbytes <= message.high - data)


cdef inline object describe_at(BufferView* view, MessageSpec* message, owner, int64_t offset,
                               int64_t count, PyObject* typemap):
    """Describe items from a byte offset on. Returns None, or one more object to keep."""
    if begin_description(view, message, <PyObject*>owner, VectorBlock(count, offset, typemap)):
        return None
    return finish_description(view, message, owner, count, <TypeMap>typemap)


cdef inline object describe_items(
        BufferView* view, MessageSpec* message, owner, int64_t first, int64_t count):
    """Describe ``count`` items from ``first`` on. Returns None, or one more object to keep."""
    return describe_at(
        view, message, owner, first * (<TypeMap>message.typemap).extent, count, message.typemap)


cdef inline VectorBlock block_at(MessageSpec* message, int index) noexcept:
    """Return where one rank's block lies."""
    if message.is_vector:
        return blocks_of(message)[index]
    return VectorBlock(
        message.count, index * message.count * (<TypeMap>message.typemap).extent, message.typemap)
