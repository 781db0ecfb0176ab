/* A copy with non-temporal stores, for results too large to be worth a place in the cache. */
#include <string.h>

#include "reduce.h"

enum { LINE_BYTES = 64 };

#if defined(__x86_64__)
#include <emmintrin.h>

static inline void stream_line(char *target, const char *source)
{
    for (int part = 0; part < LINE_BYTES / 16; part++)
        _mm_stream_si128((__m128i *)target + part,
                         _mm_loadu_si128((const void *)(source + 16 * part)));
}

static inline void fence_stores(void)
{
    _mm_sfence();
}
#else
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

static inline void fence_stores(void)
{
    __atomic_thread_fence(__ATOMIC_RELEASE);
}
#endif

void ucomm_stream_copy(void *target, const void *source, size_t nbytes)
{
    char *to = target;
    const char *from = source;
    if (nbytes == 0)
        return;
    /* Only whole lines stream well, so the ragged ends are copied in the ordinary way. */
    size_t position = -(uintptr_t)to % LINE_BYTES;
    if (position > nbytes)
        position = nbytes;
    memcpy(to, from, position);
    for (; nbytes - position >= LINE_BYTES; position += LINE_BYTES)
        stream_line(to + position, from + position);
    memcpy(to + position, from + position, nbytes - position);
    fence_stores();
}
