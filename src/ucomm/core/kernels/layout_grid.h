/* The copies at the leaves of a layout: one run, or equal runs on a regular grid. */
#ifndef UCOMM_LAYOUT_GRID_H
#define UCOMM_LAYOUT_GRID_H

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

typedef struct {
    int64_t count;
    int64_t target_stride;
    int64_t source_stride;
} Axis;

/* Copies `itemsize` bytes for each point of a grid, in the order that suits the cache.
 * Overwrites `axes`. */
__attribute__((visibility("hidden"))) void ucomm_copy_grid(char *target, const char *source,
                                                           Axis *axes, int axis_count,
                                                           int64_t itemsize);

/* A memcpy that avoids the slow cases of the C library's, which begin at LONG_COPY_BYTES. */
__attribute__((visibility("hidden"))) void ucomm_copy_long(char *target, const char *source,
                                                           int64_t nbytes);
enum { LONG_COPY_BYTES = 2048 };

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
