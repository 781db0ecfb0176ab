cimport cython
from libc.stdint cimport int64_t


cdef extern from *:
    """
    struct ucomm_node;
    """
    # A node of a layout's tree. Only modules that include kernels/layout.h can use the fields.
    struct Node "ucomm_node":
        int64_t nbytes
        int64_t displacement
        int64_t low
        int64_t high
        int64_t block_count
        int depth
        int loop_count


cdef extern from "kernels/layout_tuner.h":
    # The copy tuner: which way of writing a peer's shared memory is faster; see `pack_for_peer`.
    ctypedef struct CopyTuner:
        int64_t until_trial
        int score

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
    cdef object borrowed  # the layouts whose trees this one points into, to keep them alive
    cdef int64_t alignment  # the strictest of its items, to which `struct` pads the extent
    cdef bint is_resized  # its bounds were set by `resized`, here or in a member


# Return the layout of an array, in C order. Strides are in bytes, and may be negative or zero.
cdef Layout strided_layout(
    int ndim, const int64_t* shape, const int64_t* strides, int64_t itemsize
)

# Return the layout of blocks in the order given. Block i has the layout `children[i]`; if that or
# `children` is None, it is `lengths[i]` contiguous bytes. Other lengths are not read.
cdef Layout block_layout(
    Py_ssize_t count, const int64_t* displacements, const int64_t* lengths, list children
)

# The rest point to the routines in kernels/, which only this module links.
#
# For all, a NULL node means contiguous memory, and offsets count packed bytes. The caller keeps
# within the layout's `nbytes`, and keeps source and target apart. Where a target layout names
# a byte twice, either value may end up there.
cdef void (*pack)(
    char* packed, const char* base, const Node* node, int64_t offset, int64_t nbytes
) noexcept nogil

# Pack into shared memory that another core has read before, and will read next. Non-temporal
# stores are twice as fast if the two cores share no cache, and otherwise half as fast. Ranks and
# virtual cores move, so a few KiB of every MiB are timed both ways, and the tuner keeps the result.
cdef void (*pack_for_peer)(CopyTuner* copy_tuner, char* packed, const char* base, const Node* node,
                           int64_t offset, int64_t nbytes) noexcept nogil

# Copy with non-temporal stores, which bypass the cache, and then fence.
cdef void (*stream_copy)(char* target, const char* source, int64_t nbytes) noexcept nogil

cdef void (*unpack)(
    char* base, const Node* node, int64_t offset, const char* packed, int64_t nbytes
) noexcept nogil

cdef void (*copy_between)(
    char* target_base, const Node* target,
    const char* source_base, const Node* source,
    int64_t nbytes,
) noexcept nogil

# Return the address of a packed offset, and set `length` to the contiguous bytes from there. That
# is 0 at the end of the layout, and INT64_MAX - offset for a NULL node, which has no end.
cdef char* (*contiguous_run)(
    char* base, const Node* node, int64_t offset, int64_t* length
) noexcept nogil
