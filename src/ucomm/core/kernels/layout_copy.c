/* Writes a peer's shared memory, with ordinary or non-temporal ("streaming") stores, whichever
 * is measured to be faster at the moment. */
#include "layout.h"
#include "layout_grid.h"
#include "sys/system.h"

enum {
    LINE_BYTES = 64,
    /* Beyond the second-level cache, memcpy has better ways of its own. */
    MOST_LOOPED_BYTES = 1 << 20,
    /* Below this, the fence after streaming costs more than streaming can save. */
    LEAST_STREAMED_BYTES = 4096,
    BOUNCED_BYTES = 16384,
    /* A shorter trial would time little but the fences. */
    LEAST_TRIAL_BYTES = 8192,
    TRIAL_BYTES = 16384,
    BYTES_BETWEEN_TRIALS = 1 << 20,
    /* It takes this many trials to reverse a firm choice, since an interrupt can spoil one. */
    MOST_VOTES = 3,
};

/* Streaming also makes the reader go to memory, so it must win by a margin. */
static const double STREAMING_MARGIN = 1.25;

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

static inline void fence_stores(void)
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

static inline void fence_stores(void)
{
    __atomic_thread_fence(__ATOMIC_RELEASE);
}
#endif

void ucomm_copy_long(char *target, const char *source, int64_t nbytes)
{
    if (prefers_loop && nbytes >= LINE_BYTES && nbytes < MOST_LOOPED_BYTES)
        copy_by_loop(target, source, nbytes);
    else
        memcpy(target, source, nbytes);
}

/* Only whole lines stream well, so the ragged ends are copied in the ordinary way. */
static void stream_unfenced(char *target, const char *source, int64_t nbytes)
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
        stream_unfenced(target, source, nbytes);
        fence_stores();
    }
}

/* Packs with long copies only, gathering short runs in a bounce buffer first. Only a long copy
 * replaces whole cache lines without fetching them from their last reader. A loop of ordinary
 * stores fetches them anyway, so there the gathering is skipped. */
static void pack_by_long_copies(bool streaming, char *packed, const char *base, const Node *node,
                                int64_t offset, int64_t nbytes)
{
    if (prefers_loop && !streaming) {
        ucomm_pack(packed, base, node, offset, nbytes);
        return;
    }
    _Alignas(LINE_BYTES) char bounce[BOUNCED_BYTES];
    for (int64_t length; nbytes > 0; packed += length, offset += length, nbytes -= length) {
        const char *run = ucomm_contiguous_run((char *)base, node, offset, &length);
        length = lesser(length, nbytes);
        if (length < LEAST_STREAMED_BYTES && length < nbytes) {
            length = lesser(nbytes, BOUNCED_BYTES);
            ucomm_pack(bounce, base, node, offset, length);
            run = bounce;
        }
        (streaming ? stream_unfenced : ucomm_copy_long)(packed, run, length);
    }
    if (streaming)
        fence_stores();
}

/* Times one half of the data with each kind of store, and moves the tuner towards the faster.
 * The packing is not timed. */
static void hold_trial(Pace *pace, char *packed, const char *base, const Node *node,
                       int64_t offset, int64_t nbytes)
{
    _Alignas(LINE_BYTES) char bounce[TRIAL_BYTES];
    const int64_t half = nbytes / 2;
    ucomm_pack(bounce, base, node, offset, nbytes);
    full_fence();
    const double start = now();
    ucomm_copy_long(packed, bounce, half);
    full_fence();
    const double middle = now();
    ucomm_stream_copy(packed + half, bounce + half, nbytes - half);
    full_fence();
    const double end = now();
    if (middle - start > STREAMING_MARGIN * (end - middle))
        pace->votes += pace->votes < MOST_VOTES;
    else
        pace->votes -= pace->votes > 1 - MOST_VOTES;
    pace->until_trial = BYTES_BETWEEN_TRIALS;
}

void ucomm_pack_for_peer(Pace *pace, char *packed, const char *base, const Node *node,
                         int64_t offset, int64_t nbytes)
{
    if (nbytes < LEAST_STREAMED_BYTES) {
        ucomm_pack(packed, base, node, offset, nbytes);
        return;
    }
    const bool is_due = pace->until_trial <= 0 && nbytes >= LEAST_TRIAL_BYTES;
    const int64_t tried = is_due ? lesser(nbytes, TRIAL_BYTES) : 0;
    if (is_due)
        hold_trial(pace, packed, base, node, offset, tried);
    pace->until_trial -= nbytes;
    pack_by_long_copies(pace->votes > 0, packed + tried, base, node, offset + tried,
                        nbytes - tried);
}
