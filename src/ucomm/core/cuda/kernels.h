/* The arguments of the device kernels. Each kernel takes one of these structs, by value. */
#ifndef UCOMM_CUDA_KERNELS_H
#define UCOMM_CUDA_KERNELS_H

enum {
    UCOMM_MAX_SOURCES = 128,
    UCOMM_MAX_GRID_LOOPS = 40,
    UCOMM_MAX_RUNS = 128,
    UCOMM_MAX_REDUCTIONS = 80,
    UCOMM_MAX_ADDRESSES = 384,
    UCOMM_MAX_VIEW_LOOPS = 4,
    UCOMM_MAX_VIEW_COPIES = 20,
    UCOMM_THREADS_PER_BLOCK = 256
};

/* reduce_OP_DTYPE: a batch of reductions, each of which writes ((s0 op s1) op s2)... to all its
 * targets. A target may be exactly one of its own sources. Addresses need only be aligned to an
 * item. Only `mean` uses the divisor. */
typedef struct {
    long long divisor;
    int source_count;
    int target_count;
    int reduction_count;
    unsigned end_blocks[UCOMM_MAX_REDUCTIONS]; /* where each one's thread blocks end */
    long long counts[UCOMM_MAX_REDUCTIONS];
    char *addresses[UCOMM_MAX_ADDRESSES]; /* each one's sources, and then its targets */
} ReduceArguments;

/* copy_grid: packs or unpacks a byte range of a strided array. The array is nested loops, outermost
 * first, around contiguous runs of `run_bytes`. `packed` holds the range from its first byte.
 * `width` (1, 2, 4, 8 or 16) divides every address, stride, offset and size here. */
typedef struct {
    char *packed;
    char *base;
    long long offset;
    long long nbytes;
    long long run_bytes;
    int width;
    int packs; /* or else it unpacks */
    int loop_count;
    long long counts[UCOMM_MAX_GRID_LOOPS];
    long long strides[UCOMM_MAX_GRID_LOOPS];
} GridArguments;

/* copy_runs: many plain copies of any alignment. The launch has one row of blocks for each. */
typedef struct {
    char *target;
    const char *source;
    long long nbytes;
} RunToCopy;

typedef struct {
    RunToCopy runs[UCOMM_MAX_RUNS];
} RunArguments;

/* A strided array, as for copy_grid. */
typedef struct {
    char *base;
    long long run_bytes;
    int loop_count;
    long long counts[UCOMM_MAX_VIEW_LOOPS];
    long long strides[UCOMM_MAX_VIEW_LOOPS];
} Strided;

/* copy_views: many copies between strided arrays, with one row of blocks for each. The offsets
 * count packed bytes, and `width` is as for copy_grid. */
typedef struct {
    Strided target, source;
    long long target_offset, source_offset;
    int width;
    unsigned units; /* of that width */
} ViewToCopy;

typedef struct {
    ViewToCopy views[UCOMM_MAX_VIEW_COPIES];
} ViewArguments;

#endif
