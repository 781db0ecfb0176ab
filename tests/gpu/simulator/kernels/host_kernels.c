/* The product's kernels, for the host. This file is compiled with a sanitizer's instrumentation
 * but without its runtime: grid.c supplies the functions that it calls for each access. */
#include "../cuda_language.h"

#define UCOMM_ALL_KERNELS
#include "kernels.cu"

__attribute__((no_sanitize("thread"))) void locate_indices(unsigned *indices[4]) {
    indices[0] = &threadIdx.x;
    indices[1] = &blockIdx.x;
    indices[2] = &blockDim.x;
    indices[3] = &gridDim.x;
}
