/* Reduction kernels for aarch64, where every processor has NEON. */
#include "reduce_variant.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define TARGET
#define VECTOR_BYTES(itemsize) 16
#define UNROLL 4
#define WIDEN_HALVES(stored) (f32)vcvt_f32_f16((float16x4_t)stored)
#define NARROW_HALVES(value) (halves)vcvt_f16_f32((float32x4_t)value)
#include "reduce_kernels.h"

const Variant ucomm_neon = {"neon", {KERNEL_ROWS}};
#endif
