/* Reduction kernels for x86-64 processors with AVX2 and F16C. */
#include "reduce_variant.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,f16c")))
#define VECTOR_BYTES(itemsize) 32
#define UNROLL 4
#define WIDEN_HALVES(stored) _mm256_cvtph_ps((__m128i)stored)
#define NARROW_HALVES(value) (halves)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)
#define WIDEN_BITS(stored) (u32)_mm256_cvtepu16_epi32((__m128i)stored)
#define NARROW_BITS(bits)                                                                        \
    (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits),                              \
                             _mm256_extracti128_si256((__m256i)bits, 1))
#include "reduce_kernels.h"

const Variant ucomm_avx2 = {"avx2", {KERNEL_ROWS}};
#endif
