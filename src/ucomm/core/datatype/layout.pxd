cimport cython
from libc.stdint cimport int64_t


cdef extern from *:
    """
    struct ucomm_node;
    """
    # Only layout.pyx, which includes kernels/layout.h, can reach the fields.
    struct Node "ucomm_node":
        int64_t nbytes
        int64_t displacement
        int64_t low
        int64_t high
        int64_t block_count
        int depth
        int loop_count


cdef extern from "kernels/layout_pace.h":
    ctypedef struct Pace:
        int64_t until_trial
        int votes

cdef enum:
    LONG_COPY_BYTES = 2048  # from here on, `pack` and `unpack` can beat memcpy on one run


@cython.final
@cython.no_gc
cdef class Layout:
    cdef Node* node  # NULL if the data is one run that starts at the base
    cdef readonly int64_t nbytes
    cdef readonly int64_t lower_bound
    cdef readonly int64_t extent
    cdef Node* tree  # the same as `node`, but never NULL
    cdef object borrowed  # the layouts whose trees this one points into
    cdef int64_t alignment
    cdef bint is_resized


# The items of an array in C order. Strides are in bytes, and may be negative or zero.
cdef Layout strided_layout(
    int ndim, const int64_t* shape, const int64_t* strides, int64_t itemsize
)

# Blocks in the order given. A block is its child, or where that (or `children`) is None a run
# of `lengths[i]` bytes. The length given for a block with a child is not read.
cdef Layout block_layout(
    Py_ssize_t count, const int64_t* displacements, const int64_t* lengths, list children
)

# Below, a NULL node means contiguous memory, and offsets count packed bytes. The caller keeps
# within the layout's `nbytes`, and keeps source and target apart. Where a target layout names
# a byte twice, either value may end up there.
cdef void pack(
    char* packed, const char* base, const Node* node, int64_t offset, int64_t nbytes
) noexcept nogil

# The same into memory that another core reads next, and has read before. Where the two share no
# cache, writing past the cache is twice as fast, and elsewhere half as fast. Ranks and virtual
# cores move, so a few KiB of every MiB are timed both ways, and `pace` keeps the verdict.
cdef void pack_for_peer(
    Pace* pace, char* packed, const char* base, const Node* node, int64_t offset, int64_t nbytes
) noexcept nogil

# Copy past the cache, then fence.
cdef void stream_copy(char* target, const char* source, int64_t nbytes) noexcept nogil

cdef void unpack(
    char* base, const Node* node, int64_t offset, const char* packed, int64_t nbytes
) noexcept nogil

cdef void copy_between(
    char* target_base, const Node* target,
    const char* source_base, const Node* source,
    int64_t nbytes,
) noexcept nogil

# The address of a packed offset, with the length of the run from there: 0 at the end of the
# layout, and INT64_MAX - offset for a NULL node, which has no end.
cdef char* contiguous_run(
    char* base, const Node* node, int64_t offset, int64_t* length
) noexcept nogil
