/* The arguments of the device kernels. Each kernel takes one of these structs, by value. */
#ifndef UCOMM_CUDA_KERNELS_H
#define UCOMM_CUDA_KERNELS_H

enum {
    UCOMM_MOST_SOURCES = 128,
    UCOMM_MOST_LOOPS = 40,
    UCOMM_MOST_RUNS = 128,
    UCOMM_THREADS_PER_BLOCK = 256
};

/* fold_OP_DTYPE: target = ((s0 op s1) op s2)... The target may be exactly one of the sources.
 * Addresses need only be aligned to an item. Only `mean` uses the divisor. */
typedef struct {
    char *target;
    long long count;
    long long divisor;
    int source_count;
    const char *sources[UCOMM_MOST_SOURCES];
} FoldArguments;

/* copy_grid: between `packed` and a stretch of the packed form of a strided array. The array is
 * nested loops, outermost first, around runs of `run_bytes`. `packed` is where the stretch starts.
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
    long long counts[UCOMM_MOST_LOOPS];
    long long strides[UCOMM_MOST_LOOPS];
} GridArguments;

/* copy_runs: many plain copies of any alignment. The launch has one row of blocks for each. */
typedef struct {
    char *target;
    const char *source;
    long long nbytes;
} RunToCopy;

typedef struct {
    RunToCopy runs[UCOMM_MOST_RUNS];
} RunArguments;

#endif
