/* Copies of contiguous memory, on which all the layout routines are built. */
#ifndef UCOMM_COPY_H
#define UCOMM_COPY_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum {
    LINE_BYTES = 64,
    /* From this length on, the C library's memcpy has slow cases. */
    LONG_COPY_BYTES = 2048,
};

#pragma GCC visibility push(hidden)

/* A memcpy that avoids those slow cases. */
void ucomm_copy_long(char *target, const char *source, int64_t nbytes);

/* Whether ucomm_copy_long uses a loop of ordinary stores on this processor. */
bool ucomm_copies_by_loop(void);

/* Copies with non-temporal stores. ucomm_fence_stores must follow before another core reads. */
void ucomm_stream_unfenced(char *target, const char *source, int64_t nbytes);
void ucomm_fence_stores(void);

/* ucomm_stream_unfenced, followed by ucomm_fence_stores. */
void ucomm_stream_copy(char *target, const char *source, int64_t nbytes);

#pragma GCC visibility pop

INLINE int64_t lesser(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

/* Copies from `width` to twice `width` bytes as two moves that may overlap. */
INLINE void copy_both_ends(char *target, const char *source, int64_t nbytes, int width)
{
    memcpy(target, source, width);
    memcpy(target + nbytes - width, source + nbytes - width, width);
}

/* A memcpy of at least one byte that makes no call for short runs. */
INLINE void copy_run(char *target, const char *source, int64_t nbytes)
{
    if (nbytes >= LONG_COPY_BYTES)
        ucomm_copy_long(target, source, nbytes);
    else if (nbytes > 32)
        memcpy(target, source, nbytes);
    else if (nbytes >= 16)
        copy_both_ends(target, source, nbytes, 16);
    else if (nbytes >= 8)
        copy_both_ends(target, source, nbytes, 8);
    else if (nbytes >= 4)
        copy_both_ends(target, source, nbytes, 4);
    else if (nbytes >= 2)
        copy_both_ends(target, source, nbytes, 2);
    else
        *target = *source;
}

#endif
