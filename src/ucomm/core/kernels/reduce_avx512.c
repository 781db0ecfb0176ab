/* Reduction kernels for x86-64 processors with AVX-512. */
#include "reduce_variant.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#define VECTOR_BYTES(itemsize) 64
#define UNROLL 4
#define WIDEN_HALVES(stored) _mm512_cvtph_ps((__m256i)stored)
#define NARROW_HALVES(value) (halves)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)
#define WIDEN_BITS(stored) (u32)_mm512_cvtepu16_epi32((__m256i)stored)
#define NARROW_BITS(bits) (halves)_mm512_cvtepi32_epi16((__m512i)bits)
#include "reduce_kernels.h"

const Variant ucomm_avx512 = {"avx512", {KERNEL_ROWS}};
#endif
