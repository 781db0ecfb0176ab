# A part is one payload as the engine sees it: a description and the place of its bytes.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from posix.mman cimport MADV_HUGEPAGE, madvise

from ucomm.core.datatype.layout cimport (
    LONG_COPY_BYTES, Node, contiguous_run, copy_between, pack, stream_copy, unpack)


cdef enum:
    MAX_DESCRIBED_DIMS = 5
    DESCRIPTOR_HEAD = 16  # the bytes before the shape
    MOST_EVENTS = 6
    UNCACHED_FROM = 16777216  # an output this large would only flush the cache
    OPAQUE = 255  # the dtype code of anything that has no reduction kernel

cdef enum:  # what a payload turns into at its receiver; host_arrays.py has the same list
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
    FOLLOWS = 4  # only on the way: the data is not here, but comes in messages of its own
    FROM_DEVICE = 8  # only on the way: those can be in device memory
    LIBRARY_SHIFT = 4  # the bits from here up number a device array's library

cdef enum:  # what a receiving part takes
    TAKES_ANYTHING  # it has no memory yet
    TAKES_SAME_SHAPE
    TAKES_PREFIX  # also fewer rows, or into one dimension any shape that is small enough
    TAKES_BYTES  # of any type, as MPI does; more than it holds arrive in new memory

cdef struct Descriptor:
    uint8_t form
    uint8_t dtype
    uint8_t ndim
    uint8_t flags
    uint32_t fingerprint  # of an opaque dtype and of further dimensions; else 0
    int64_t nbytes
    int64_t shape[MAX_DESCRIBED_DIMS]

cdef struct DeviceAllocation:  # of device memory, as the driver made it
    uint64_t identity  # which no other allocation of the process ever has; 0 if not yet known
    char* start
    int64_t nbytes

cdef struct Residence:  # of data that the processor must not simply touch
    const Backend* backend
    void* owner  # its Python object
    void* device
    DeviceAllocation allocation  # where it is shareable
    bint shareable  # one run of memory that another process can map
    bint pooled  # it is a block's, and begins it
    bint mixed  # some of it is out of its device's reach
    bint failed  # a driver call has, so the data cannot be trusted
    bint pageable  # ordinary host memory after all, but a stream may be using it
    int event_count
    void* events[MOST_EVENTS]  # the work to wait for
    int piece_count  # where the data is several parts, one after another
    int pieces_ready
    Part* pieces
    int64_t* ends  # of the pieces

cdef struct Part:
    Descriptor descriptor
    char* data
    const Node* layout  # NULL where the data is contiguous
    Residence* residence  # NULL for plain host memory
    int peer  # in a collective: the rank it goes to or comes from
    int position  # of an incoming part, among its sender's outgoing ones
    uint8_t takes
    bint owns_data

cdef struct Block:  # scratch memory of a device or pinned for it, with a stream of its own
    Residence residence
    char* memory
    int64_t size
    bint pinned
    bint lost  # UCX or a peer may yet write to it, so it is never used again
    void* stream
    Block* next

# All that the engine asks of a device. The modules that provide it load with the first device
# array. A failure sets `failed` on the part that is written, or on the block.
cdef struct Backend:
    bint (*is_ready)(Residence*) noexcept nogil  # whether its owner's earlier work has finished
    void (*release)(Residence*) noexcept nogil  # takes the GIL
    # Copy a stretch, and wait for that and for both parts to be ready. False if it failed.
    bint (*move)(Part* target, int64_t, const Part* source, int64_t, int64_t) noexcept nogil
    Block* (*take_block)(Residence*, int64_t nbytes, bint pinned) noexcept nogil  # or NULL
    void (*give_back)(Block*) noexcept nogil
    # These queue work on the block's stream, for parts that are ready.
    void (*start_copy)(
        Block*, char* packed, const Part*, int64_t offset, int64_t nbytes,
        bint packs) noexcept nogil
    void (*start_fold)(
        Block*, void* kernel, char* target, const void** sources, int source_count, int64_t count,
        int64_t itemsize, int64_t divisor) noexcept nogil
    bint (*is_idle)(Block*) noexcept nogil


cdef inline size_t descriptor_size(const Descriptor* descriptor) noexcept nogil:
    return DESCRIPTOR_HEAD + 8 * min(<int>descriptor.ndim, <int>MAX_DESCRIBED_DIMS)


cdef inline size_t copy_descriptor(void* target, const void* source) noexcept nogil:
    """Copy only the dimensions in use, from an aligned address to any, and return the size."""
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
    part.residence = NULL
    part.takes = TAKES_SAME_SHAPE
    part.owns_data = False


cdef inline bint fits(const Part* part, const Descriptor* offer) noexcept nogil:
    """Whether the offered data can go straight into the part's memory."""
    cdef const Descriptor* room = &part.descriptor
    cdef int axis
    if part.takes == TAKES_BYTES:
        return offer.nbytes <= room.nbytes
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
    """Memory aligned to a cache line. glibc's own aligned blocks, if large, are never reused."""
    cdef char* block = <char*>malloc(nbytes + 64)
    if block == NULL:
        return NULL
    cdef size_t skipped = -<size_t>block % 4096
    if nbytes >= 4 << 20:  # page faults cost more than the transfer
        madvise(block + skipped, nbytes - skipped, MADV_HUGEPAGE)
    skipped = 64 - <size_t>block % 64
    block[skipped - 1] = skipped
    return block + skipped


cdef inline void deallocate(char* memory) noexcept nogil:
    if memory != NULL:
        free(memory - memory[-1])


cdef inline bint make_room(Part* part, const Descriptor* offer) noexcept nogil:
    """Take the offer, into new memory if it does not fit. False when memory has run out."""
    if not fits(part, offer):
        part.data = allocate(offer.nbytes)
        part.layout = NULL
        part.residence = NULL
        part.owns_data = part.data != NULL
        if not part.owns_data:
            return False
    copy_descriptor(&part.descriptor, offer)
    return True


cdef inline void take_over(Part* part, const Part* room, const Descriptor* offer) noexcept nogil:
    """As `make_room`, with a new device array."""
    copy_descriptor(&part.descriptor, offer)
    part.data = room.data
    part.layout = NULL
    part.residence = room.residence
    part.owns_data = True


cdef inline void release_part(Part* part) noexcept nogil:
    """Not under the engine's lock, if the part may own device memory."""
    if part.owns_data:
        part.owns_data = False
        if part.residence == NULL:
            deallocate(part.data)
        else:
            part.residence.backend.release(part.residence)
            part.residence = NULL


cdef inline bint is_plain_run(const Part* part) noexcept nogil:
    return part.layout == NULL and part.residence == NULL


cdef inline bint is_shareable_run(const Part* part) noexcept nogil:
    return part.layout == NULL and part.residence != NULL and part.residence.shareable


cdef inline bint has_device_data(const Part* part) noexcept nogil:
    return part.residence != NULL and part.descriptor.nbytes > 0


cdef inline bint download_part(
        char* packed, const Part* part, int64_t offset, int64_t nbytes) noexcept nogil:
    """As `read_part`, for a part with a residence. False if that failed."""
    cdef Part target
    describe_bytes(&target, packed, nbytes)
    return part.residence.backend.move(&target, 0, part, offset, nbytes)


cdef inline void upload_part(
        Part* part, int64_t offset, const char* packed, int64_t nbytes) noexcept nogil:
    cdef Part source
    describe_bytes(&source, <char*>packed, nbytes)
    part.residence.backend.move(part, offset, &source, 0, nbytes)


cdef inline void read_part(
        char* packed, const Part* part, int64_t offset, int64_t nbytes) noexcept nogil:
    """Only for host memory: a device can fail, and then nothing may be sent."""
    if part.layout != NULL or nbytes >= LONG_COPY_BYTES:
        pack(packed, part.data, part.layout, offset, nbytes)
    elif nbytes:
        memcpy(packed, part.data + offset, nbytes)


cdef inline void write_part(
        Part* part, int64_t offset, const char* packed, int64_t nbytes) noexcept nogil:
    if part.residence != NULL:
        upload_part(part, offset, packed, nbytes)
    elif part.layout != NULL or nbytes >= LONG_COPY_BYTES:
        unpack(part.data, part.layout, offset, packed, nbytes)
    elif nbytes:
        memcpy(part.data + offset, packed, nbytes)


cdef inline void write_piece(
        Part* part, int64_t offset, const char* packed, int64_t nbytes) noexcept nogil:
    """As `write_part`, for one of many pieces, whose copy cannot tell how large the whole is."""
    cdef int64_t length = 0
    cdef char* run = NULL
    if part.descriptor.nbytes >= UNCACHED_FROM and part.residence == NULL:
        run = contiguous_run(part.data, part.layout, offset, &length)
    if length >= nbytes >= LONG_COPY_BYTES:
        stream_copy(run, packed, nbytes)
    else:
        write_part(part, offset, packed, nbytes)


cdef inline char* first_byte(const Part* part) noexcept nogil:
    cdef int64_t length
    return part.data if part.layout == NULL else contiguous_run(part.data, part.layout, 0, &length)


cdef inline bint copy_part(Part* target, const Part* source) noexcept nogil:
    """Fill a part that has made room. False if a device failed.

    Parts that start at one address are the same memory.
    """
    cdef Residence* residence = target.residence if source.residence == NULL else source.residence
    if first_byte(target) == first_byte(source):
        return True
    if residence != NULL:
        return residence.backend.move(target, 0, source, 0, source.descriptor.nbytes)
    if source.layout == NULL:
        write_part(target, 0, source.data, source.descriptor.nbytes)
    else:
        copy_between(
            target.data, target.layout, source.data, source.layout, source.descriptor.nbytes)
    return True
