/* Builds layout trees in normal form: adjacent runs and loops are merged, and a regular list of
 * blocks becomes a loop. Sizes and addresses that overflow 64 bits are refused. */
#include <errno.h>
#include <stdlib.h>

#include "layout.h"

#define ADD_OVERFLOWS __builtin_add_overflow
#define MULTIPLY_OVERFLOWS __builtin_mul_overflow

static Node run_of(int64_t nbytes)
{
    return (Node){.nbytes = nbytes, .high = nbytes, .body_bytes = nbytes, .run_count = nbytes > 0};
}

static Node *overflowed(Node *unfinished)
{
    free(unfinished);
    errno = EOVERFLOW;
    return NULL;
}

static bool span_overflows(const Node *node)
{
    int64_t span;
    return __builtin_sub_overflow(node->high, node->low, &span);
}

/* Puts one more loop around a node, whose loops are stored innermost first while it is being
 * built. Returns false on overflow. */
static bool wrap_in_loop(Node *node, int64_t count, int64_t stride)
{
    const int64_t iteration_bytes = node->nbytes;
    int64_t reach, seamless_stride;
    int64_t *bound = stride < 0 ? &node->low : &node->high;
    if (count == 1)
        return true;
    if (MULTIPLY_OVERFLOWS(iteration_bytes, count, &node->nbytes) ||
        MULTIPLY_OVERFLOWS(count - 1, stride, &reach) || ADD_OVERFLOWS(*bound, reach, bound))
        return false;
    if (ucomm_is_run(node) && stride == iteration_bytes) {
        node->body_bytes = node->nbytes;
        return true;
    }
    node->run_count *= count;
    if (node->loop_count > 0) {
        Loop *inner = &node->loops[node->loop_count - 1];
        if (!MULTIPLY_OVERFLOWS(inner->count, inner->stride, &seamless_stride) &&
            stride == seamless_stride) {
            inner->count *= count;
            return true;
        }
    }
    node->loops[node->loop_count++] = (Loop){count, stride, iteration_bytes};
    return true;
}

static void reverse_loops(Node *node)
{
    for (int outer = 0, inner = node->loop_count - 1; outer < inner; outer++, inner--) {
        Loop loop = node->loops[outer];
        node->loops[outer] = node->loops[inner];
        node->loops[inner] = loop;
    }
}

Node *ucomm_build_loops(int ndim, const int64_t *shape, const int64_t *strides, const Node *body,
                        int64_t itemsize)
{
    const int inner_loops = body ? body->loop_count : 0;
    bool empty = (body ? body->nbytes : itemsize) == 0;
    for (int axis = 0; axis < ndim; axis++)
        empty |= shape[axis] == 0;
    if (empty)
        return calloc(1, sizeof(Node));

    Node *node = malloc(sizeof(Node) + ((size_t)inner_loops + ndim) * sizeof(Loop));
    if (!node)
        return NULL;
    if (body)
        *node = *body;
    else
        *node = run_of(itemsize);
    for (int level = 0; level < inner_loops; level++)
        node->loops[level] = body->loops[inner_loops - 1 - level];
    for (int axis = ndim - 1; axis >= 0; axis--)
        if (!wrap_in_loop(node, shape[axis], strides[axis]))
            return overflowed(node);
    reverse_loops(node);
    return span_overflows(node) ? overflowed(node) : node;
}

/* Adds a nonempty block to a list, merging it with the last if they are adjacent runs. Returns
 * false on overflow. */
static bool append_block(Node *list, Block *blocks, int64_t displacement, const Node *content)
{
    const int64_t start = list->nbytes;
    const bool is_run = ucomm_is_run(content);
    int64_t low, high;
    if (ADD_OVERFLOWS(displacement, content->low, &low) ||
        ADD_OVERFLOWS(displacement, content->high, &high) ||
        ADD_OVERFLOWS(start, content->nbytes, &list->nbytes))
        return false;
    if (start == 0 || low < list->low)
        list->low = low;
    if (start == 0 || high > list->high)
        list->high = high;
    if (content->depth >= list->depth)
        list->depth = content->depth + 1;

    if (is_run && start > 0) {
        Block *last = &blocks[list->block_count - 1];
        int64_t last_bytes = start - (last == blocks ? 0 : last[-1].end);
        if (!last->child && last->displacement + last_bytes == low) {
            last->end = list->nbytes;
            return true;
        }
    }
    blocks[list->block_count++] = is_run ? (Block){low, list->nbytes, NULL}
                                         : (Block){displacement, list->nbytes, content};
    list->run_count += content->run_count;
    return true;
}

/* Whether the blocks are all alike and evenly spaced, as a single block is. */
static bool is_regular(const Node *list, int64_t *stride)
{
    const Block *blocks = list->blocks;
    *stride = 0;
    for (int64_t index = 1; index < list->block_count; index++) {
        const Block *block = &blocks[index], *previous = block - 1;
        int64_t gap;
        if (block->child != previous->child || block->end - previous->end != blocks[0].end ||
            __builtin_sub_overflow(block->displacement, previous->displacement, &gap) ||
            (index > 1 && gap != *stride))
            return false;
        *stride = gap;
    }
    return true;
}

/* Replaces a regular list by a loop. */
static Node *roll_up(Node *list, int64_t stride)
{
    const Block first = list->blocks[0];
    Node *node = ucomm_build_loops(1, &list->block_count, &stride, first.child, first.end);
    if (node) {
        node->low = list->low;
        node->high = list->high;
        if (ADD_OVERFLOWS(node->displacement, first.displacement, &node->displacement))
            node = overflowed(node);
    }
    free(list);
    return node;
}

Node *ucomm_build_blocks(int64_t count, const int64_t *displacements, const int64_t *lengths,
                         const Node **children)
{
    Node *list = malloc(sizeof(Node) + count * sizeof(Block));
    if (!list)
        return NULL;
    *list = run_of(0);
    /* A new list has no loops, so its blocks take their place. */
    Block *blocks = (Block *)(list + 1);
    for (int64_t index = 0; index < count; index++) {
        const Node *child = children ? children[index] : NULL;
        const Node run = run_of(child ? 0 : lengths[index]);
        const Node *content = child ? child : &run;
        if (content->nbytes > 0 && !append_block(list, blocks, displacements[index], content))
            return overflowed(list);
    }
    if (span_overflows(list))
        return overflowed(list);
    list->blocks = blocks;
    list->body_bytes = list->nbytes;
    int64_t stride;
    return list->block_count > 0 && is_regular(list, &stride) ? roll_up(list, stride) : list;
}
