/* Packs, unpacks and copies by walking layout trees from any packed offset. Nested loops around
 * a run go to the strided copy in layout_grid.c. */
#include "copy.h"
#include "layout.h"
#include "layout_grid.h"

enum {
    /* Small enough to stay in the first-level cache between being packed and unpacked. */
    BOUNCE_BYTES = 16384,
    /* From this average length, finding each run costs less than copying it twice. */
    LONG_RUN_BYTES = 1024,
};

/* An integer, because a base may be NULL and the displacements from it absolute. */
typedef uintptr_t Address;

/* The position in the packed buffer, which advances as bytes are copied, and the direction. */
typedef struct {
    char *position;
    bool packing;
} Cursor;

static int64_t block_start(const Node *node, const Block *block)
{
    return block == node->blocks ? 0 : block[-1].end;
}

static const Block *find_block(const Node *node, int64_t offset)
{
    int64_t first = 0, last = offset == 0 ? 0 : node->block_count - 1;
    while (first < last) {
        int64_t middle = first + (last - first) / 2;
        if (node->blocks[middle].end <= offset)
            first = middle + 1;
        else
            last = middle;
    }
    return &node->blocks[first];
}

/* ---- Packing and unpacking ---- */

static void move_node(Cursor *cursor, Address base, const Node *node, int64_t offset,
                      int64_t nbytes);

INLINE void move_run(Cursor *cursor, Address address, int64_t nbytes)
{
    char *packed = cursor->position;
    cursor->position += nbytes;
    if (cursor->packing)
        copy_run(packed, (const char *)address, nbytes);
    else
        copy_run((char *)address, packed, nbytes);
}

static void move_blocks(Cursor *cursor, Address base, const Node *node, int64_t offset,
                        int64_t nbytes)
{
    const int64_t end = offset + nbytes;
    const Block *block = find_block(node, offset);
    for (int64_t skipped = offset - block_start(node, block); offset < end; block++, skipped = 0) {
        int64_t part = lesser(block->end, end) - offset;
        if (block->child)
            move_node(cursor, base + block->displacement, block->child, skipped, part);
        else
            move_run(cursor, base + block->displacement + skipped, part);
        offset += part;
    }
}

/* Copies whole iterations of one loop of a node whose body is a run. It is never inlined, which
 * keeps the axes out of the frames of the recursion. */
__attribute__((noinline)) static void move_grid(Cursor *cursor, Address address, const Node *node,
                                                int level, int64_t iterations)
{
    Axis axes[UCOMM_MAX_LOOPS];
    const Loop *loops = node->loops + level;
    const int axis_count = node->loop_count - level;
    for (int axis = 0; axis < axis_count; axis++) {
        const Loop loop = loops[axis];
        const int64_t count = axis == 0 ? iterations : loop.count;
        axes[axis] = cursor->packing ? (Axis){count, loop.nbytes, loop.stride}
                                     : (Axis){count, loop.stride, loop.nbytes};
    }
    char *packed = cursor->position;
    cursor->position += iterations * loops[0].nbytes;
    if (cursor->packing)
        ucomm_copy_grid(packed, (const char *)address, axes, axis_count, node->body_bytes);
    else
        ucomm_copy_grid((char *)address, packed, axes, axis_count, node->body_bytes);
}

/* Copies a byte range of what the loops from `level` inwards cover. */
static void move_loops(Cursor *cursor, Address address, const Node *node, int level,
                       int64_t offset, int64_t nbytes)
{
    if (level == node->loop_count) {
        if (node->block_count)
            move_blocks(cursor, address, node, offset, nbytes);
        else
            move_run(cursor, address + offset, nbytes);
        return;
    }
    const Loop loop = node->loops[level];
    if (offset >= loop.nbytes) {
        address += offset / loop.nbytes * loop.stride;
        offset %= loop.nbytes;
    }
    while (nbytes > 0) {
        int64_t iterations = 1, part = lesser(loop.nbytes - offset, nbytes);
        if (part == loop.nbytes && node->block_count == 0) {
            iterations = nbytes / loop.nbytes;
            part *= iterations;
            move_grid(cursor, address, node, level, iterations);
        } else {
            move_loops(cursor, address, node, level + 1, offset, part);
        }
        address += (Address)iterations * loop.stride;
        nbytes -= part;
        offset = 0;
    }
}

static void move_node(Cursor *cursor, Address base, const Node *node, int64_t offset,
                      int64_t nbytes)
{
    if (nbytes <= 0)
        return;
    if (node)
        move_loops(cursor, base + node->displacement, node, 0, offset, nbytes);
    else
        move_run(cursor, base + offset, nbytes);
}

void ucomm_pack(char *packed, const char *base, const Node *node, int64_t offset, int64_t nbytes)
{
    move_node(&(Cursor){packed, true}, (Address)base, node, offset, nbytes);
}

void ucomm_unpack(char *base, const Node *node, int64_t offset, const char *packed, int64_t nbytes)
{
    move_node(&(Cursor){(char *)packed, false}, (Address)base, node, offset, nbytes);
}

char *ucomm_contiguous_run(char *base, const Node *node, int64_t offset, int64_t *length)
{
    Address address = (Address)base;
    int64_t run_bytes = INT64_MAX;
    if (node && offset >= node->nbytes) {
        *length = 0;
        return base;
    }
    while (node) {
        address += node->displacement;
        for (const Loop *loop = node->loops; loop < node->loops + node->loop_count; loop++) {
            address += offset / loop->nbytes * loop->stride;
            offset %= loop->nbytes;
        }
        run_bytes = node->body_bytes;
        if (node->block_count == 0)
            break;
        const Block *block = find_block(node, offset);
        address += block->displacement;
        offset -= block_start(node, block);
        run_bytes = block->end - block_start(node, block);
        node = block->child;
    }
    *length = run_bytes - offset;
    return (char *)(address + offset);
}

/* ---- From one layout to another ---- */

/* An iterator over a node's loops, innermost first, which splits them to match another node's. */
typedef struct {
    const Node *node;
    int level;
    int64_t count, stride;
} LoopSplitter;

static void split_off(LoopSplitter *splitter, int64_t count)
{
    splitter->count /= count;
    if (splitter->count > 1) {
        splitter->stride *= count;
    } else if (splitter->level > 0) {
        const Loop *loop = &splitter->node->loops[--splitter->level];
        splitter->count = loop->count;
        splitter->stride = loop->stride;
    }
}

/* Copies between two equally long nests of loops if one grid describes both, as it does for
 * arrays of one shape. */
static bool copy_on_common_grid(Address target_base, const Node *target, Address source_base,
                                const Node *source)
{
    Axis axes[UCOMM_MAX_LOOPS];
    int first = UCOMM_MAX_LOOPS;
    int64_t itemsize = 0;
    LoopSplitter to = {target, target->loop_count, target->body_bytes, 1};
    LoopSplitter from = {source, source->loop_count, source->body_bytes, 1};
    do {
        int64_t count = lesser(to.count, from.count);
        if (to.count % count || from.count % count)
            return false;
        if (itemsize == 0)
            itemsize = count;
        else
            axes[--first] = (Axis){count, to.stride, from.stride};
        split_off(&to, count);
        split_off(&from, count);
    } while (to.count > 1);
    ucomm_copy_grid((char *)(target_base + target->displacement),
                    (const char *)(source_base + source->displacement), axes + first,
                    UCOMM_MAX_LOOPS - first, itemsize);
    return true;
}

static bool is_whole_grid(const Node *node, int64_t nbytes)
{
    return node->block_count == 0 && node->nbytes == nbytes;
}

static int64_t average_run_bytes(const Node *node)
{
    return node->nbytes / node->run_count;
}

void ucomm_copy_between(char *target_base, const Node *target, const char *source_base,
                        const Node *source, int64_t nbytes)
{
    if (nbytes <= 0)
        return;
    if (target && source && is_whole_grid(target, nbytes) && is_whole_grid(source, nbytes) &&
        copy_on_common_grid((Address)target_base, target, (Address)source_base, source))
        return;

    /* Each run of the side that has the longer ones serves as packed memory for the other. */
    const int64_t target_run = target ? average_run_bytes(target) : INT64_MAX;
    const int64_t source_run = source ? average_run_bytes(source) : INT64_MAX;
    const int64_t long_enough = lesser(nbytes, LONG_RUN_BYTES);
    for (int64_t offset = 0, part; offset < nbytes; offset += part) {
        if (target_run >= source_run && target_run >= long_enough) {
            char *run = ucomm_contiguous_run(target_base, target, offset, &part);
            part = lesser(part, nbytes - offset);
            ucomm_pack(run, source_base, source, offset, part);
        } else if (source_run >= long_enough) {
            const char *run = ucomm_contiguous_run((char *)source_base, source, offset, &part);
            part = lesser(part, nbytes - offset);
            ucomm_unpack(target_base, target, offset, run, part);
        } else {
            _Alignas(64) char bounce[BOUNCE_BYTES];
            part = lesser(BOUNCE_BYTES, nbytes - offset);
            ucomm_pack(bounce, source_base, source, offset, part);
            ucomm_unpack(target_base, target, offset, bounce, part);
        }
    }
}
