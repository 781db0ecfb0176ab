/* The tree that describes noncontiguous data, and its routines. layout.pxd has their contracts. */
#ifndef UCOMM_LAYOUT_H
#define UCOMM_LAYOUT_H

#include <stdbool.h>
#include <stdint.h>

#include "layout_tuner.h"

/* Every loop at least doubles a size that fits in 63 bits. */
enum { UCOMM_MAX_LOOPS = 64 };

typedef struct ucomm_node Node;

typedef struct {
    int64_t count; /* iterations; at least 2 */
    int64_t stride; /* bytes in memory from one iteration to the next */
    int64_t nbytes; /* packed bytes in one iteration */
} Loop;

typedef struct {
    int64_t displacement;
    int64_t end;       /* the packed offset at which the next block starts */
    const Node *child; /* NULL for a contiguous run */
} Block;

/* Nested loops, outermost first, around a body: a contiguous run, or a list of blocks.
 * Children, and at times the list itself, are borrowed from other nodes. */
struct ucomm_node {
    int64_t nbytes;
    int64_t displacement;
    int64_t low, high;   /* the data lies in [low, high), counted from the base */
    int64_t body_bytes;
    int64_t block_count; /* 0 if the body is a run */
    int64_t run_count;   /* how many contiguous runs there are in all */
    const Block *blocks;
    int depth;           /* how many block lists nest */
    int loop_count;
    Loop loops[];
};

static inline bool ucomm_is_run(const Node *node)
{
    return node->loop_count == 0 && node->block_count == 0;
}

#pragma GCC visibility push(hidden)

/* The builders return a normalised node, to be given to free(), or NULL with errno set to
 * ENOMEM or EOVERFLOW. No count or length may be negative. */

/* Repeats `body`, or if that is NULL a run of `itemsize` bytes, over a grid in C order. */
Node *ucomm_build_loops(int ndim, const int64_t *shape, const int64_t *strides, const Node *body,
                        int64_t itemsize);
/* `children`, and any item of it, may be NULL; `lengths` serves only the blocks without one. */
Node *ucomm_build_blocks(int64_t count, const int64_t *displacements, const int64_t *lengths,
                         const Node **children);

void ucomm_pack(char *packed, const char *base, const Node *node, int64_t offset, int64_t nbytes);
void ucomm_unpack(char *base, const Node *node, int64_t offset, const char *packed,
                  int64_t nbytes);
void ucomm_copy_between(char *target_base, const Node *target, const char *source_base,
                        const Node *source, int64_t nbytes);
char *ucomm_contiguous_run(char *base, const Node *node, int64_t offset, int64_t *length);
void ucomm_pack_for_peer(CopyTuner *tuner, char *packed, const char *base, const Node *node,
                         int64_t offset, int64_t nbytes);

#pragma GCC visibility pop

#endif
