/* Long copies of contiguous memory, with ordinary or non-temporal stores. */
#include "copy.h"

/* Beyond the second-level cache, memcpy has better ways of its own. */
enum { MAX_LOOPED_BYTES = 1 << 20 };

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

/* On AMD's family 19h, memcpy's `rep movsb` is slow unless both sides are aligned alike: five times
 * slower from the start of a page to an array that begins 16 bytes into one, as NumPy's do. */
static bool prefers_loop;

__attribute__((constructor)) static void identify_processor(void)
{
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    prefers_loop = __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2") &&
                   __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
                   (eax >> 8 & 0xf) + (eax >> 20 & 0xff) == 0x19;
}

__attribute__((target("avx2"))) static inline void copy_line(char *target, const char *source)
{
    const __m256i low = _mm256_loadu_si256((const void *)source);
    const __m256i high = _mm256_loadu_si256((const void *)(source + 32));
    _mm256_storeu_si256((void *)target, low);
    _mm256_storeu_si256((void *)(target + 32), high);
}

__attribute__((target("avx2"))) static void copy_by_loop(char *target, const char *source,
                                                         size_t nbytes)
{
    const size_t last = nbytes - LINE_BYTES;
    copy_line(target, source);
    for (size_t at = LINE_BYTES - (uintptr_t)target % LINE_BYTES; at < last; at += LINE_BYTES)
        copy_line(target + at, source + at);
    copy_line(target + last, source + last);
}

static inline void stream_line(char *target, const char *source)
{
    for (int part = 0; part < LINE_BYTES / 16; part++)
        _mm_stream_si128((__m128i *)target + part,
                         _mm_loadu_si128((const void *)(source + 16 * part)));
}

void ucomm_fence_stores(void)
{
    _mm_sfence();
}
#else
static const bool prefers_loop = false;
#define copy_by_loop memcpy

static inline void stream_line(char *target, const char *source)
{
#if defined(__aarch64__)
    __asm__ volatile("ldp q0, q1, [%1]\n\t"
                     "ldp q2, q3, [%1, 32]\n\t"
                     "stnp q0, q1, [%0]\n\t"
                     "stnp q2, q3, [%0, 32]"
                     :
                     : "r"(target), "r"(source)
                     : "v0", "v1", "v2", "v3", "memory");
#else
    memcpy(target, source, LINE_BYTES);
#endif
}

void ucomm_fence_stores(void)
{
    __atomic_thread_fence(__ATOMIC_RELEASE);
}
#endif

bool ucomm_copies_by_loop(void)
{
    return prefers_loop;
}

void ucomm_copy_long(char *target, const char *source, int64_t nbytes)
{
    if (prefers_loop && nbytes >= LINE_BYTES && nbytes < MAX_LOOPED_BYTES)
        copy_by_loop(target, source, nbytes);
    else
        memcpy(target, source, nbytes);
}

/* Only whole lines stream well, so the ragged ends are copied in the ordinary way. */
void ucomm_stream_unfenced(char *target, const char *source, int64_t nbytes)
{
    int64_t position = lesser(-(uintptr_t)target % LINE_BYTES, nbytes);
    memcpy(target, source, position);
    for (; nbytes - position >= LINE_BYTES; position += LINE_BYTES)
        stream_line(target + position, source + position);
    memcpy(target + position, source + position, nbytes - position);
}

void ucomm_stream_copy(char *target, const char *source, int64_t nbytes)
{
    if (nbytes > 0) {
        ucomm_stream_unfenced(target, source, nbytes);
        ucomm_fence_stores();
    }
}
