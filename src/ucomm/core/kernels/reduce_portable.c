/* Reduction kernels in whatever instructions the compiler may assume of any processor. */
#define TARGET
#define VECTOR_BYTES(itemsize) PORTABLE_VECTOR_BYTES
#define UNROLL 4
#include "reduce_kernels.h"

const Variant ucomm_portable = {"portable", {KERNEL_ROWS}};
