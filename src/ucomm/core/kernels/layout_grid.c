/* Strided copies, with an inner loop for each size of item and each common pattern. */
#include <stdbool.h>
#include <stdlib.h>

#include "layout_grid.h"

enum {
    LINE_BYTES = 64,
    /* A transposition reads this many cache lines in turn. At a stride that is a power of two
     * they compete for one cache set, which has at least eight places. */
    BAND_ITEMS = 8,
};

typedef void CopyPlane(char *target, const char *source, Axis rows, Axis columns, int64_t itemsize);

/* ---- Items of 1, 2, 4, 8 or 16 bytes. `size` is a constant wherever these are inlined. ---- */

INLINE void copy_line(char *restrict target, int64_t target_stride, const char *restrict source,
                      int64_t source_stride, int64_t count, int size)
{
    for (int64_t index = 0; index < count; index++)
        memcpy(target + index * target_stride, source + index * source_stride, size);
}

INLINE void copy_line_unrolled(char *target, int64_t target_stride, const char *source,
                               int64_t source_stride, int64_t count, int size)
{
#pragma GCC unroll 4
    for (int64_t index = 0; index < count; index++)
        memcpy(target + index * target_stride, source + index * source_stride, size);
}

#define EACH_ROW(rows)                                                                           \
    for (int64_t row = 0; row < rows.count;                                                      \
         row++, target += rows.target_stride, source += rows.source_stride)

INLINE void copy_small_items(char *target, const char *source, Axis rows, Axis columns, int size)
{
    const int64_t count = columns.count, to = columns.target_stride, from = columns.source_stride;
    /* Constant strides let the compiler use vector shuffles. */
    if (to == size && from == -size)
        EACH_ROW(rows) copy_line(target, size, source, -size, count, size);
    else if (to == size && from == 2 * size)
        EACH_ROW(rows) copy_line(target, size, source, 2 * size, count, size);
    else if (to == size && count == BAND_ITEMS)
        EACH_ROW(rows) copy_line(target, size, source, from, BAND_ITEMS, size);
    else
        EACH_ROW(rows) copy_line_unrolled(target, to, source, from, count, size);
}

/* ---- Items of any other size ---- */

#define EACH_ITEM(statement)                                                                     \
    EACH_ROW(rows) for (int64_t column = 0; column < columns.count; column++) {                  \
        char *to = target + column * columns.target_stride;                                      \
        const char *from = source + column * columns.source_stride;                              \
        statement;                                                                               \
    }

INLINE void copy_any_items(char *target, const char *source, Axis rows, Axis columns, int64_t size)
{
    if (size == 1)
        copy_small_items(target, source, rows, columns, 1);
    else if (size == 2)
        copy_small_items(target, source, rows, columns, 2);
    else if (size == 4)
        copy_small_items(target, source, rows, columns, 4);
    else if (size == 8)
        copy_small_items(target, source, rows, columns, 8);
    else if (size == 16)
        copy_small_items(target, source, rows, columns, 16);
    else if (size <= 32)
        EACH_ITEM(copy_run(to, from, size))
    else if (size <= 64)
        EACH_ITEM(copy_both_ends(to, from, size, 32))
    else
        EACH_ITEM(memcpy(to, from, size))
}

static void copy_plane_portable(char *target, const char *source, Axis rows, Axis columns,
                                int64_t itemsize)
{
    copy_any_items(target, source, rows, columns, itemsize);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void copy_plane_avx2(char *target, const char *source,
                                                            Axis rows, Axis columns,
                                                            int64_t itemsize)
{
    copy_any_items(target, source, rows, columns, itemsize);
}
#endif

static CopyPlane *best_plane_copier(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return copy_plane_avx2;
#endif
    return copy_plane_portable;
}

/* ---- The order of the walk ---- */

static void copy_axes(char *target, const char *source, const Axis *axes, int axis_count,
                      int64_t itemsize)
{
    if (axis_count == 2) {
        best_plane_copier()(target, source, axes[0], axes[1], itemsize);
        return;
    }
    EACH_ROW(axes[0]) copy_axes(target, source, axes + 1, axis_count - 1, itemsize);
}

void ucomm_copy_grid(char *target, const char *source, Axis *axes, int axis_count, int64_t itemsize)
{
    if (axis_count == 0) { memcpy(target, source, itemsize); return; }
    if (axis_count == 1) { axes[1] = axes[0]; axes[0] = (Axis){1,0,0}; axis_count = 2; }
    copy_axes(target, source, axes, axis_count, itemsize);
}
