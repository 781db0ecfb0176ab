/* Strided copies, with an inner loop for each size of item and each common pattern. */
#include <stdbool.h>
#include <stdlib.h>

#include "copy.h"
#include "layout_grid.h"

enum {
    /* A transposition works on tiles one cache line long and this many lines wide. */
    TILE_LINES = 4,
};

typedef void CopyPlane(char *target, const char *source, Axis rows, Axis columns, int64_t itemsize);

static const Axis SINGLE_POINT = {1, 0, 0};

#define EACH_ROW(rows)                                                                           \
    for (int64_t row = 0; row < rows.count;                                                      \
         row++, target += rows.target_stride, source += rows.source_stride)

#define EACH_ITEM(statement)                                                                     \
    EACH_ROW(rows) for (int64_t column = 0; column < columns.count; column++) {                  \
        char *to = target + column * columns.target_stride;                                      \
        const char *from = source + column * columns.source_stride;                              \
        statement;                                                                               \
    }

static inline Axis first_part(Axis axis, int64_t count)
{
    axis.count = count < axis.count ? count : axis.count;
    return axis;
}

/* ---- Items of 1, 2, 4, 8 or 16 bytes. `size` is a constant wherever these are inlined. ---- */

/* For constant strides, which the compiler turns into vector shuffles. */
INLINE void gather_line(char *restrict target, const char *restrict source, int source_stride,
                        int64_t count, int size)
{
    for (int64_t index = 0; index < count; index++)
        memcpy(target + index * size, source + index * source_stride, size);
}

INLINE void copy_line(char *target, const char *source, Axis line, int size)
{
    int64_t left = line.count;
    for (; left >= 4; left -= 4, target += 4 * line.target_stride, source += 4 * line.source_stride)
        for (int index = 0; index < 4; index++)
            memcpy(target + index * line.target_stride, source + index * line.source_stride, size);
    for (; left > 0; left--, target += line.target_stride, source += line.source_stride)
        memcpy(target, source, size);
}

typedef uint8_t Bytes __attribute__((vector_size(16)));

/* Alternates the items of one half of `a` with those of the same half of `b`. */
#define PICK(byte, size, half)                                                                   \
    (half * 8 + byte / (2 * size) * size + byte % size + byte / size % 2 * 16)
#define PICK_4(byte, ...)                                                                        \
    PICK(byte, __VA_ARGS__), PICK((byte + 1), __VA_ARGS__), PICK((byte + 2), __VA_ARGS__),       \
        PICK((byte + 3), __VA_ARGS__)
#define PICK_16(...)                                                                             \
    PICK_4(0, __VA_ARGS__), PICK_4(4, __VA_ARGS__), PICK_4(8, __VA_ARGS__), PICK_4(12, __VA_ARGS__)
#ifdef __clang__
#define ZIP_AS(a, b, size, half) __builtin_shufflevector(a, b, PICK_16(size, half))
#else
#define ZIP_AS(a, b, size, half) __builtin_shuffle(a, b, (Bytes){PICK_16(size, half)})
#endif
#define ZIP(a, b, size, half)                                                                    \
    (size == 1   ? ZIP_AS(a, b, 1, half)                                                         \
     : size == 2 ? ZIP_AS(a, b, 2, half)                                                         \
     : size == 4 ? ZIP_AS(a, b, 4, half)                                                         \
                 : ZIP_AS(a, b, 8, half))

#define UNROLLED _Pragma("GCC unroll 16")

/* Transposes a square of items, one vector wide, by log2(side) perfect shuffles. */
INLINE void transpose_square(char *target, int64_t target_stride, const char *source,
                             int64_t source_stride, int size)
{
    const int side = sizeof(Bytes) / size;
    Bytes lines[16], zipped[16];
    UNROLLED for (int line = 0; line < side; line++)
        memcpy(&lines[line], source + line * source_stride, sizeof(Bytes));
    UNROLLED for (int round = 0; round < __builtin_ctz(side); round++) {
        UNROLLED for (int line = 0; line < side / 2; line++) {
            zipped[2 * line] = ZIP(lines[line], lines[line + side / 2], size, 0);
            zipped[2 * line + 1] = ZIP(lines[line], lines[line + side / 2], size, 1);
        }
        UNROLLED for (int line = 0; line < side; line++)
            lines[line] = zipped[line];
    }
    UNROLLED for (int line = 0; line < side; line++)
        memcpy(target + line * target_stride, &lines[line], sizeof(Bytes));
}

/* The source is contiguous from row to row, and the target from column to column. */
INLINE void transpose_tile(char *target, const char *source, Axis rows, Axis columns, int size)
{
    const int side = sizeof(Bytes) / size;
    const int64_t to = rows.target_stride, from = columns.source_stride;
    const int64_t square_columns = columns.count & -side;
    for (; rows.count >= side; rows.count -= side, target += side * to, source += side * size) {
        int64_t column = 0;
        for (; column < square_columns; column += side)
            transpose_square(target + column * size, to, source + column * from, from, size);
        for (; column < columns.count; column++)
            copy_line(target + column * size, source + column * from, (Axis){side, to, size}, size);
    }
    EACH_ROW(rows) copy_line(target, source, columns, size);
}

/* Cuts a transposition into tiles, so that each cache line is used up while it is at hand. */
INLINE void transpose(char *target, const char *source, Axis rows, Axis columns, int size)
{
    const bool wide = columns.count >= rows.count;
    const Axis along = wide ? columns : rows, across = wide ? rows : columns;
    const int64_t width = TILE_LINES * LINE_BYTES / size;
    const int64_t length = LINE_BYTES / size;
    for (int64_t strip = 0; strip < across.count; strip += width) {
        Axis short_side = across, long_side = along;
        short_side.count -= strip;
        short_side = first_part(short_side, width);
        char *to = target + strip * across.target_stride;
        const char *from = source + strip * across.source_stride;
        for (; long_side.count > 0; long_side.count -= length) {
            const Axis step = first_part(long_side, length);
            transpose_tile(to, from, wide ? short_side : step, wide ? step : short_side, size);
            to += length * along.target_stride;
            from += length * along.source_stride;
        }
    }
}

INLINE void copy_small_items(char *target, const char *source, Axis rows, Axis columns, int size)
{
    const bool dense = columns.target_stride == size;
    const int64_t side = sizeof(Bytes) / size;
    if (dense && columns.source_stride == -size)
        EACH_ROW(rows) gather_line(target, source, -size, columns.count, size);
    else if (dense && columns.source_stride == 2 * size)
        EACH_ROW(rows) gather_line(target, source, 2 * size, columns.count, size);
    else if (dense && rows.source_stride == size && rows.count >= side && columns.count >= side)
        transpose(target, source, rows, columns, size);
    else
        EACH_ROW(rows) copy_line(target, source, columns, size);
}

/* ---- Items of any size ---- */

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
    else if (size <= 128)
        EACH_ITEM(copy_both_ends(to, from, size, 64))
    else
        EACH_ITEM(ucomm_copy_long(to, from, size))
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
    if (axis_count > 2)
        EACH_ROW(axes[0]) copy_axes(target, source, axes + 1, axis_count - 1, itemsize);
    else if (axis_count > 0)
        best_plane_copier()(target, source, axis_count == 2 ? axes[0] : SINGLE_POINT,
                            axes[axis_count - 1], itemsize);
    else
        copy_run(target, source, itemsize);
}

/* Moves an axis to a later place, keeping the order of the others. */
static void move_inwards(Axis *axes, int from, int to)
{
    const Axis moved = axes[from];
    for (; from < to; from++)
        axes[from] = axes[from + 1];
    axes[to] = moved;
}

/* The last axis is the densest in the target. If another is denser in the source, the two become
 * neighbours, so that the plane which they span is copied as a transposition. */
static void choose_plane(Axis *axes, int axis_count, int64_t itemsize)
{
    const int last = axis_count - 1;
    int densest = last;
    for (int axis = 0; axis < last; axis++)
        if (llabs(axes[axis].source_stride) < llabs(axes[densest].source_stride))
            densest = axis;
    if (densest != last && itemsize < LINE_BYTES)
        move_inwards(axes, densest, last - 1);
}

void ucomm_copy_grid(char *target, const char *source, Axis *axes, int axis_count, int64_t itemsize)
{
    /* Order the axes so that the target is written from its lowest address to its highest. */
    int kept = 0;
    for (int index = 0; index < axis_count; index++) {
        Axis axis = axes[index];
        if (axis.count == 1)
            continue;
        if (axis.target_stride < 0) {
            target += (axis.count - 1) * axis.target_stride;
            source += (axis.count - 1) * axis.source_stride;
            axis = (Axis){axis.count, -axis.target_stride, -axis.source_stride};
        }
        int place = kept++;
        for (; place > 0 && axes[place - 1].target_stride < axis.target_stride; place--)
            axes[place] = axes[place - 1];
        axes[place] = axis;
    }
    /* In that order, runs may turn out to be contiguous on both sides. */
    while (kept > 0 && axes[kept - 1].target_stride == itemsize &&
           axes[kept - 1].source_stride == itemsize)
        itemsize *= axes[--kept].count;
    if (kept > 2)
        choose_plane(axes, kept, itemsize);
    copy_axes(target, source, axes, kept, itemsize);
}
