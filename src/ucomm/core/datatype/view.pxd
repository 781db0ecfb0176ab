# Buffer views: the C struct by which the engine knows a buffer, and the copies to and from one.
#
# A view has a descriptor (library, dtype, shape), an address, and a layout if the data is not
# contiguous. A view of device memory also has a memory info. The descriptor travels with the data,
# so a receiver can check it, or allocate for it, without a separate exchange of sizes.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from posix.mman cimport MADV_HUGEPAGE, madvise

from ucomm.core.datatype.layout cimport (
    LONG_COPY_BYTES, Node, contiguous_run, copy_between, pack, stream_copy, unpack)


cdef enum:
    MAX_DESCRIBED_DIMS = 5  # an array with more has a fingerprint, and is pickled
    DESCRIPTOR_HEAD = 16  # the bytes before the shape
    MAX_CUDA_EVENTS = 6  # that one memory info holds
    UNCACHED_FROM = 16777216  # bytes; an output this large is written with non-temporal stores
    OPAQUE = 255  # the dtype code of anything that has no reduction kernel

cdef enum:  # the kind of object that the receiver makes; host_arrays.py has the same list
    AS_NUMPY
    AS_TORCH
    AS_JAX
    AS_BYTES
    AS_BYTEARRAY
    AS_ARRAY
    AS_MEMORYVIEW
    AS_OBJECT

cdef enum:  # descriptor flags
    BYTE_SWAPPED = 1  # the sender's array was; the bytes that travel are always in native order
    ON_DEVICE = 2  # it is a device array
    FOLLOWS = 4  # only in an envelope: the data comes separately, in a pipeline
    FROM_DEVICE = 8  # only in an envelope: the pipeline's chunks may be in device memory
    LIBRARY_SHIFT = 4  # the bits from here up are the number of a device array's library

cdef enum:  # which messages fit a receive buffer
    TAKES_ANYTHING  # none, since there is no memory yet; it is allocated on arrival
    TAKES_SAME_SHAPE  # those of exactly its dtype and shape
    TAKES_PREFIX  # also those with fewer rows, or if it has one dimension, any small enough
    TAKES_BYTES  # any that are no longer, whatever their type, as in MPI

# The type and shape of a payload. Only the dimensions in use are sent.
cdef struct Descriptor:
    uint8_t form  # AS_NUMPY and so on
    uint8_t dtype  # a code from reduction.pxd, or OPAQUE
    uint8_t ndim
    uint8_t flags
    uint32_t fingerprint  # a hash of an opaque dtype and of further dimensions; else 0
    int64_t nbytes
    int64_t shape[MAX_DESCRIBED_DIMS]

# An allocation of device memory, as the driver knows it.
cdef struct DeviceAllocation:
    uint64_t identity  # the driver's buffer id, never reused in a process; 0 if unknown
    char* start
    int64_t nbytes

# The memory info of a device buffer: where it is, and what to wait for before touching it.
cdef struct MemInfo:
    const DeviceOps* backend
    void* owner  # the Python object that holds this struct
    void* device  # its `Gpu`
    DeviceAllocation allocation  # that it lies in, if it is shareable
    bint shareable  # another process can map it by CUDA IPC
    bint pooled  # it is the first field of a pool block
    bint mixed  # some of it is out of reach of its device's kernels
    bint failed  # a driver call on it has failed, so the data cannot be trusted
    bint pageable  # it is ordinary host memory, but a stream may be using it
    int event_count
    void* events[MAX_CUDA_EVENTS]  # CUDA events after the work that the program has queued on it
    int piece_count  # nonzero if it is a concatenation of several views
    int pieces_ready  # how many of those have no events left
    BufferView* pieces
    int64_t* ends  # the byte offset at which each piece ends

# A buffer view: the type, address and layout of the data of one send, receive or copy.
cdef struct BufferView:
    Descriptor descriptor
    char* data  # the base address, to which the layout's displacements are added
    const Node* layout  # NULL where the data is contiguous
    MemInfo* mem_info  # NULL for plain host memory
    int peer  # in a collective: the rank that it is sent to or received from
    int position  # of an incoming block: its number among its sender's outgoing ones
    uint8_t takes  # of a receive buffer: TAKES_ANYTHING and so on
    bint owns_data  # the engine has allocated the memory, and `release_view` frees it

# A place in a block of the pool, as a rank of the same host needs it in order to read from there.
cdef struct RemoteRun:
    uint64_t process  # 0 if there is no such place
    char* block  # that process's address of it
    int64_t offset
    char handle[64]  # for CUDA IPC

# A scratch block from a device's pool, with a CUDA stream of its own.
cdef struct ScratchBlock:
    MemInfo mem_info
    char* memory
    int64_t size
    bint pinned  # it is pinned host memory, and otherwise device memory
    bint lost  # UCX or a peer may still write to it, so it is never reused
    void* stream
    RemoteRun exported  # its start, once it has been asked for
    ScratchBlock* next  # in the pool's free list

# The device functions that the engine needs, which `core.cuda` provides. A failure sets `failed` on
# the buffer that is written, or on the block.
cdef struct DeviceOps:
    bint (*is_ready)(MemInfo*) noexcept nogil  # whether all its events have happened
    void (*release)(MemInfo*) noexcept nogil  # frees an array that was received; takes the GIL
    # Wait for both buffers, copy a byte range, and wait for the copy. False if it failed.
    bint (*move)(BufferView* target, int64_t, const BufferView* source, int64_t,
                 int64_t) noexcept nogil
    ScratchBlock* (*take_block)(MemInfo*, int64_t nbytes, bint pinned) noexcept nogil  # or NULL
    void (*give_back)(ScratchBlock*) noexcept nogil
    # These two enqueue work on the block's stream. The buffers must be ready.
    void (*start_copy)(ScratchBlock*, char* packed, const BufferView*, int64_t offset,
                       int64_t nbytes, bint packs) noexcept nogil
    void (*start_reduce)(ScratchBlock*, void* kernel, char* target, const void** sources,
                         int source_count, int64_t count, int64_t itemsize,
                         int64_t divisor) noexcept nogil
    bint (*is_idle)(ScratchBlock*) noexcept nogil  # whether that work has finished
    # Describe a contiguous view in a block for another process. False if the driver refuses.
    bint (*export_run)(const BufferView*, RemoteRun*) noexcept nogil
    # Fill a contiguous view from such a run, and wait. False if it cannot be mapped.
    bint (*copy_remote)(BufferView*, const RemoteRun*) noexcept nogil


cdef inline size_t descriptor_size(const Descriptor* descriptor) noexcept nogil:
    """Return how many bytes of a descriptor are in use."""
    return DESCRIPTOR_HEAD + 8 * min(<int>descriptor.ndim, <int>MAX_DESCRIBED_DIMS)


cdef inline size_t copy_descriptor(void* target, const void* source) noexcept nogil:
    """Copy the used bytes of an aligned descriptor to any address, and return their number."""
    cdef size_t size = descriptor_size(<const Descriptor*>source)
    cdef size_t offset
    memcpy(target, source, DESCRIPTOR_HEAD)
    for offset in range(DESCRIPTOR_HEAD, size, 8):
        memcpy(<char*>target + offset, <const char*>source + offset, 8)
    return size


cdef inline bint same_descriptor(const Descriptor* first, const Descriptor* second) noexcept nogil:
    """Whether two descriptors have the same dtype and shape. Library and memory may differ."""
    cdef int axis
    if (first.nbytes != second.nbytes or first.dtype != second.dtype or first.ndim != second.ndim
            or first.fingerprint != second.fingerprint):
        return False
    for axis in range(min(<int>first.ndim, <int>MAX_DESCRIBED_DIMS)):
        if first.shape[axis] != second.shape[axis]:
            return False
    return True


cdef inline void describe_bytes(BufferView* view, char* data, int64_t nbytes) noexcept nogil:
    """Fill in a view of plain contiguous bytes in host memory."""
    view.descriptor.form = AS_BYTES
    view.descriptor.dtype = OPAQUE
    view.descriptor.ndim = 0
    view.descriptor.flags = 0
    view.descriptor.fingerprint = 0
    view.descriptor.nbytes = nbytes
    view.data = data
    view.layout = NULL
    view.mem_info = NULL
    view.takes = TAKES_SAME_SHAPE
    view.owns_data = False


cdef inline bint fits(const BufferView* view, const Descriptor* incoming) noexcept nogil:
    """Whether data with this descriptor can be received straight into the view's memory."""
    cdef const Descriptor* own = &view.descriptor
    cdef int axis
    if view.takes == TAKES_BYTES:
        return incoming.nbytes <= own.nbytes
    if (view.takes == TAKES_ANYTHING or incoming.form == AS_OBJECT or incoming.dtype != own.dtype
            or incoming.fingerprint != own.fingerprint or incoming.nbytes > own.nbytes):
        return False
    if view.takes == TAKES_PREFIX and own.ndim == 1:
        return True
    if incoming.ndim != own.ndim:
        return False
    for axis in range(1, min(<int>own.ndim, <int>MAX_DESCRIBED_DIMS)):
        if incoming.shape[axis] != own.shape[axis]:
            return False
    if view.takes == TAKES_PREFIX:
        return own.ndim == 0 or incoming.shape[0] <= own.shape[0]
    return incoming.nbytes == own.nbytes and (own.ndim == 0 or incoming.shape[0] == own.shape[0])


cdef inline char* allocate(int64_t nbytes) noexcept nogil:
    """Allocate memory aligned to a cache line, for ``deallocate`` to free; NULL on failure.

    It aligns by hand, because glibc never reuses a large block from ``aligned_alloc``.
    """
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


cdef inline bint alloc_recv_buffer(BufferView* view, const Descriptor* incoming) noexcept nogil:
    """Prepare a view to receive data with this descriptor, in new memory if it does not fit.

    Returns False if memory has run out.
    """
    if not fits(view, incoming):
        view.data = allocate(incoming.nbytes)
        view.layout = NULL
        view.mem_info = NULL
        view.owns_data = view.data != NULL
        if not view.owns_data:
            return False
    copy_descriptor(&view.descriptor, incoming)
    return True


cdef inline void take_over(
        BufferView* view, const BufferView* array, const Descriptor* incoming) noexcept nogil:
    """As ``alloc_recv_buffer``, but the view takes ownership of a new device array."""
    copy_descriptor(&view.descriptor, incoming)
    view.data = array.data
    view.layout = NULL
    view.mem_info = array.mem_info
    view.owns_data = True


cdef inline void release_view(BufferView* view) noexcept nogil:
    """Free the memory that a view owns, if any.

    Device memory takes the GIL to free, so then the caller must not hold the engine's lock.
    """
    if view.owns_data:
        view.owns_data = False
        if view.mem_info == NULL:
            deallocate(view.data)
        else:
            view.mem_info.backend.release(view.mem_info)
            view.mem_info = NULL


cdef inline bint is_plain_run(const BufferView* view) noexcept nogil:
    """Whether the data is contiguous and in host memory."""
    return view.layout == NULL and view.mem_info == NULL


cdef inline bint is_shareable_run(const BufferView* view) noexcept nogil:
    """Whether the data is contiguous, and in device memory that CUDA IPC can map."""
    return view.layout == NULL and view.mem_info != NULL and view.mem_info.shareable


cdef inline bint has_device_data(const BufferView* view) noexcept nogil:
    return view.mem_info != NULL and view.descriptor.nbytes > 0


cdef inline bint download_view(
        char* packed, const BufferView* view, int64_t offset, int64_t nbytes) noexcept nogil:
    """As ``pack_view``, for a device buffer. False if the copy has failed."""
    cdef BufferView target
    describe_bytes(&target, packed, nbytes)
    return view.mem_info.backend.move(&target, 0, view, offset, nbytes)


cdef inline void upload_view(
        BufferView* view, int64_t offset, const char* packed, int64_t nbytes) noexcept nogil:
    """Copy packed host bytes into a byte range of a device buffer, and wait for that."""
    cdef BufferView source
    describe_bytes(&source, <char*>packed, nbytes)
    view.mem_info.backend.move(view, offset, &source, 0, nbytes)


cdef inline void pack_view(
        char* packed, const BufferView* view, int64_t offset, int64_t nbytes) noexcept nogil:
    """Pack a byte range of a host buffer.

    A device buffer needs ``download_view``, whose failure the caller must check before it sends.
    """
    if view.layout != NULL or nbytes >= LONG_COPY_BYTES:
        pack(packed, view.data, view.layout, offset, nbytes)
    elif nbytes:
        memcpy(packed, view.data + offset, nbytes)


cdef inline void unpack_view(BufferView* view, int64_t offset, const char* packed,
                             int64_t nbytes) noexcept nogil:
    """Unpack bytes into a byte range of a host or device buffer."""
    if view.mem_info != NULL:
        upload_view(view, offset, packed, nbytes)
    elif view.layout != NULL or nbytes >= LONG_COPY_BYTES:
        unpack(view.data, view.layout, offset, packed, nbytes)
    elif nbytes:
        memcpy(view.data + offset, packed, nbytes)


cdef inline void write_piece(
        BufferView* view, int64_t offset, const char* packed, int64_t nbytes) noexcept nogil:
    """As ``unpack_view``, for one fragment of a message.

    If the whole buffer is too large for the cache, the fragment bypasses it.
    """
    cdef int64_t length = 0
    cdef char* run = NULL
    if view.descriptor.nbytes >= UNCACHED_FROM and view.mem_info == NULL:
        run = contiguous_run(view.data, view.layout, offset, &length)
    if length >= nbytes >= LONG_COPY_BYTES:
        stream_copy(run, packed, nbytes)
    else:
        unpack_view(view, offset, packed, nbytes)


cdef inline char* first_byte(const BufferView* view) noexcept nogil:
    """Return the address of the first byte in packed order."""
    cdef int64_t length
    return view.data if view.layout == NULL else contiguous_run(view.data, view.layout, 0, &length)


cdef inline bint copy_data(BufferView* target, const BufferView* source) noexcept nogil:
    """Copy all of ``source`` into a buffer that is large enough. False if a device has failed.

    Views that start at the same address are taken to be the same memory, and nothing is copied.
    """
    cdef MemInfo* mem_info = target.mem_info if source.mem_info == NULL else source.mem_info
    if first_byte(target) == first_byte(source):
        return True
    if mem_info != NULL:
        return mem_info.backend.move(target, 0, source, 0, source.descriptor.nbytes)
    if source.layout == NULL:
        unpack_view(target, 0, source.data, source.descriptor.nbytes)
    else:
        copy_between(
            target.data, target.layout, source.data, source.layout, source.descriptor.nbytes)
    return True
