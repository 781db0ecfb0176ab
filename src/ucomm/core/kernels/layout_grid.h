/* Copies equal runs that lie on a regular grid, as at the leaves of a layout. */
#ifndef UCOMM_LAYOUT_GRID_H
#define UCOMM_LAYOUT_GRID_H

#include <stdint.h>

/* One dimension of the grid. Strides are in bytes. */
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

#endif
