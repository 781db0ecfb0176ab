# A part is one payload as the engine sees it: a description and the place of its bytes.

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from posix.mman cimport MADV_HUGEPAGE, madvise
from posix.stdlib cimport posix_memalign

from ucomm.core.layout cimport Node, copy_between, pack, unpack


cdef enum:
    MAX_DESCRIBED_DIMS = 5
    DESCRIPTOR_HEAD = 16  # the bytes before the shape
    OPAQUE = 255  # the dtype code of anything that has no reduction kernel

cdef enum:  # what a payload turns into at its receiver; arrays.py has the same list
    AS_NUMPY
    AS_TORCH
    AS_JAX
    AS_BYTES
    AS_BYTEARRAY
    AS_ARRAY
    AS_MEMORYVIEW
    AS_OBJECT

cdef enum:  # descriptor flags
    BYTE_SWAPPED = 1  # the caller's array was; the bytes that travel never are
    ON_DEVICE = 2  # the memory kind; the host otherwise

cdef enum:  # what a receiving part takes
    TAKES_ANYTHING  # it has no memory yet
    TAKES_SAME_SHAPE
    TAKES_PREFIX  # also fewer rows, or into one dimension any shape that is small enough

cdef struct Descriptor:
    uint8_t form
    uint8_t dtype
    uint8_t ndim
    uint8_t flags
    uint32_t fingerprint  # of an opaque dtype and of further dimensions; else 0
    int64_t nbytes
    int64_t shape[MAX_DESCRIBED_DIMS]

cdef struct Part:
    Descriptor descriptor
    char* data
    const Node* layout  # NULL where the data is contiguous
    int peer  # in a collective: the rank it goes to or comes from
    int position  # of an incoming part, among its sender's outgoing ones
    uint8_t takes
    bint owns_data


cdef inline size_t descriptor_size(const Descriptor* descriptor) noexcept nogil:
    return DESCRIPTOR_HEAD + 8 * min(<int>descriptor.ndim, <int>MAX_DESCRIBED_DIMS)


cdef inline size_t copy_descriptor(void* target, const void* source) noexcept nogil:
    """Copy only the dimensions in use, between any addresses, and return the size."""
    cdef size_t size = descriptor_size(<const Descriptor*>source)
    cdef size_t offset
    memcpy(target, source, DESCRIPTOR_HEAD)
    for offset in range(DESCRIPTOR_HEAD, size, 8):
        memcpy(<char*>target + offset, <const char*>source + offset, 8)
    return size


cdef inline bint same_descriptor(const Descriptor* first, const Descriptor* second) noexcept nogil:
    cdef int axis
    if (first.nbytes != second.nbytes or first.dtype != second.dtype or first.ndim != second.ndim
            or first.fingerprint != second.fingerprint):
        return False
    for axis in range(min(<int>first.ndim, <int>MAX_DESCRIBED_DIMS)):
        if first.shape[axis] != second.shape[axis]:
            return False
    return True


cdef inline void describe_bytes(Part* part, char* data, int64_t nbytes) noexcept nogil:
    """Make a part of bytes that have a meaning only to the engine."""
    part.descriptor.form = AS_BYTES
    part.descriptor.dtype = OPAQUE
    part.descriptor.ndim = 0
    part.descriptor.flags = 0
    part.descriptor.fingerprint = 0
    part.descriptor.nbytes = nbytes
    part.data = data
    part.layout = NULL
    part.takes = TAKES_SAME_SHAPE
    part.owns_data = False


cdef inline bint fits(const Part* part, const Descriptor* offer) noexcept nogil:
    """Whether the offered data can go straight into the part's memory."""
    cdef const Descriptor* room = &part.descriptor
    cdef int axis
    if (part.takes == TAKES_ANYTHING or offer.form == AS_OBJECT or offer.dtype != room.dtype
            or offer.fingerprint != room.fingerprint or offer.nbytes > room.nbytes):
        return False
    if part.takes == TAKES_PREFIX and room.ndim == 1:
        return True
    if offer.ndim != room.ndim:
        return False
    for axis in range(1, min(<int>room.ndim, <int>MAX_DESCRIBED_DIMS)):
        if offer.shape[axis] != room.shape[axis]:
            return False
    if part.takes == TAKES_PREFIX:
        return room.ndim == 0 or offer.shape[0] <= room.shape[0]
    return offer.nbytes == room.nbytes and (room.ndim == 0 or offer.shape[0] == room.shape[0])


cdef inline char* allocate(int64_t nbytes) noexcept nogil:
    cdef void* memory = NULL
    if nbytes < 4096:
        return <char*>malloc(nbytes + 1)
    if nbytes < 4 << 20:
        posix_memalign(&memory, 64, nbytes)
    elif posix_memalign(&memory, 4096, nbytes) == 0:
        madvise(memory, nbytes, MADV_HUGEPAGE)  # page faults cost more than the transfer
    return <char*>memory


cdef inline bint make_room(Part* part, const Descriptor* offer) noexcept nogil:
    """Take the offer, into new memory if it does not fit. False when memory has run out."""
    if not fits(part, offer):
        part.data = allocate(offer.nbytes)
        part.layout = NULL
        part.owns_data = part.data != NULL
        if not part.owns_data:
            return False
    copy_descriptor(&part.descriptor, offer)
    return True


cdef inline void release_part(Part* part) noexcept nogil:
    if part.owns_data:
        free(part.data)
        part.owns_data = False


cdef inline void read_part(
        char* packed, const Part* part, int64_t offset, int64_t nbytes) noexcept nogil:
    if part.layout != NULL:
        pack(packed, part.data, part.layout, offset, nbytes)
    elif nbytes:
        memcpy(packed, part.data + offset, nbytes)


cdef inline void write_part(
        Part* part, int64_t offset, const char* packed, int64_t nbytes) noexcept nogil:
    if part.layout != NULL:
        unpack(part.data, part.layout, offset, packed, nbytes)
    elif nbytes:
        memcpy(part.data + offset, packed, nbytes)


cdef inline void copy_part(Part* target, const Part* source) noexcept nogil:
    """Fill a part that has made room. Parts that start at one address are the same memory."""
    if target.data == source.data:
        return
    if source.layout == NULL:
        write_part(target, 0, source.data, source.descriptor.nbytes)
    else:
        copy_between(
            target.data, target.layout, source.data, source.layout, source.descriptor.nbytes)
