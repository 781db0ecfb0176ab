/* The device kernels, in what C11 and CUDA C++ have in common. kernels.h describes their arguments.
 *
 * Including this file defines no kernel. COPY_KERNEL(name) and REDUCE_KERNEL(op, dtype) define one
 * each, and UCOMM_ALL_KERNELS asks for all. Reductions give the same bits as the host's kernels
 * in ../kernels/reduce_kernels.h.
 */
#include "kernels.h"

#define DEVICE static __device__ __forceinline__

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

DEVICE float half_to_float(unsigned short half)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

DEVICE unsigned short float_to_half(float value)
{
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

/* To hide the latency of memory, a thread issues a batch of loads before it uses the first.
 * Batches start as zeros, or their unused places would hold registers all through a kernel. */
enum { VECTOR_BYTES = 16, BATCH = 4 };

#define EACH(index, count) UNROLLED for (int index = 0; index < (count); index++)

DEVICE i64 thread_index(void)
{
    return (i64)blockIdx.x * blockDim.x + threadIdx.x;
}

DEVICE i64 thread_count(void)
{
    return (i64)gridDim.x * blockDim.x;
}

/* How many of `nbytes` lie before the first address that `width`, a power of two, divides. */
DEVICE i64 head_bytes(const char *address, int width, i64 nbytes)
{
    const i64 head = (i64)((0 - (u64)address) & (u64)(width - 1));
    return head < nbytes ? head : nbytes;
}

/* ---- Copies ---- */

/* A thread's batch of copies, of one unit each. */
typedef struct {
    char *targets[BATCH];
    const char *sources[BATCH];
    int count;
} Moves;

#define MOVE_AS(Unit)                                                                            \
    {                                                                                            \
        Unit units[BATCH] = {0};                                                                 \
        EACH(move, BATCH)                                                                        \
            if (move < moves->count)                                                             \
                units[move] = *(const Unit *)moves->sources[move];                               \
        EACH(move, BATCH)                                                                        \
            if (move < moves->count)                                                             \
                *(Unit *)moves->targets[move] = units[move];                                     \
    }

DEVICE void make_moves(const Moves *moves, int width)
{
    if (width == 16)
        MOVE_AS(uint4)
    else if (width == 8)
        MOVE_AS(u64)
    else if (width == 4)
        MOVE_AS(u32)
    else if (width == 2)
        MOVE_AS(u16)
    else
        MOVE_AS(u8)
}

/* Dividing in 64 bits takes several times as long. */
DEVICE i64 quotient(i64 dividend, i64 divisor)
{
    return (dividend | divisor) >> 32 ? dividend / divisor : (u32)dividend / (u32)divisor;
}

DEVICE i64 offset_of_run(int loop_count, const i64 *counts, const i64 *strides, i64 run)
{
    i64 offset = 0;
    ROLLED for (int loop = loop_count - 1; loop > 0; loop--) {
        const i64 outer = quotient(run, counts[loop]);
        offset += (run - outer * counts[loop]) * strides[loop];
        run = outer;
    }
    return loop_count ? offset + run * strides[0] : 0;
}

typedef GridArguments copy_grid_arguments;

DEVICE void copy_grid_thread(const GridArguments *grid)
{
    i64 position = thread_index() * grid->width;
    if (position >= grid->nbytes)
        return;
    /* A step is so many runs and so many bytes, which saves a division for each move. */
    const i64 run_bytes = grid->run_bytes, step = thread_count() * grid->width;
    const i64 step_runs = quotient(step, run_bytes), step_bytes = step - step_runs * run_bytes;
    i64 run = quotient(grid->offset + position, run_bytes);
    i64 within = grid->offset + position - run * run_bytes;
    while (position < grid->nbytes) {
        Moves moves = {{0}, {0}, 0};
        EACH(move, BATCH) {
            if (position < grid->nbytes) {
                char *packed = grid->packed + position;
                char *strided = grid->base + within +
                                offset_of_run(grid->loop_count, grid->counts, grid->strides, run);
                moves.targets[move] = grid->packs ? packed : strided;
                moves.sources[move] = grid->packs ? strided : packed;
                moves.count++;
            }
            position += step;
            run += step_runs;
            within += step_bytes;
            if (within >= run_bytes) {
                within -= run_bytes;
                run++;
            }
        }
        make_moves(&moves, grid->width);
    }
}

typedef RunArguments copy_runs_arguments;

DEVICE void copy_runs_thread(const RunArguments *arguments)
{
    char *const target = arguments->runs[blockIdx.y].target;
    const char *const source = arguments->runs[blockIdx.y].source;
    const i64 nbytes = arguments->runs[blockIdx.y].nbytes;
    /* The lowest bit in which the addresses differ is the widest unit that suits both. */
    const u32 differing = (u32)((u64)target ^ (u64)source) | VECTOR_BYTES;
    const int width = (int)(differing & (0 - differing));
    const i64 head = head_bytes(target, width, nbytes), body = (nbytes - head) & -(i64)width;
    const i64 step = thread_count() * width;
    for (i64 position = thread_index() * width; position < body;) {
        Moves moves = {{0}, {0}, 0};
        EACH(move, BATCH) {
            moves.targets[move] = target + head + position;
            moves.sources[move] = source + head + position;
            moves.count += position < body;
            position += step;
        }
        make_moves(&moves, width);
    }
    ROLLED for (i64 edge = thread_index(); edge < nbytes - body; edge += thread_count()) {
        const i64 position = edge < head ? edge : edge + body;
        target[position] = source[position];
    }
}

DEVICE char *address_in(const Strided *view, i64 offset)
{
    const i64 run = quotient(offset, view->run_bytes);
    return view->base + (offset - run * view->run_bytes) +
           offset_of_run(view->loop_count, view->counts, view->strides, run);
}

typedef ViewArguments copy_views_arguments;

DEVICE void copy_views_thread(const ViewArguments *arguments)
{
    const ViewToCopy *copy = &arguments->views[blockIdx.y];
    for (i64 unit = thread_index(); unit < copy->units;) {
        Moves moves = {{0}, {0}, 0};
        EACH(move, BATCH) {
            if (unit < copy->units) {
                const i64 position = unit * copy->width;
                moves.targets[move] = address_in(&copy->target, copy->target_offset + position);
                moves.sources[move] = address_in(&copy->source, copy->source_offset + position);
                moves.count++;
            }
            unit += thread_count();
        }
        make_moves(&moves, copy->width);
    }
}

#define COPY_KERNEL(name)                                                                        \
    KERNEL name(const name##_arguments arguments)                                                \
    {                                                                                            \
        name##_thread(&arguments);                                                               \
    }

/* ---- The loop of a reduction ---- */

/* A thread's share of the reduction that its block works on. `body` bytes go as vectors. The
 * `head` before them, and whatever follows, go as single items. */
typedef struct {
    int sources, targets; /* where their addresses start */
    i64 nbytes, head, body;
    i64 thread, threads;
} Share;

DEVICE Share find_share(const ReduceArguments *args, int itemsize)
{
    int low = 0, high = args->reduction_count - 1;
    ROLLED while (low < high) {
        const int middle = (low + high) / 2;
        if (args->end_blocks[middle] > blockIdx.x)
            high = middle;
        else
            low = middle + 1;
    }
    const unsigned first_block = low ? args->end_blocks[low - 1] : 0;
    const int addresses = args->source_count + args->target_count;
    Share share;
    share.sources = low * addresses;
    share.targets = share.sources + args->source_count;
    share.nbytes = args->counts[low] * itemsize;
    share.thread = (i64)(blockIdx.x - first_block) * blockDim.x + threadIdx.x;
    share.threads = (i64)(args->end_blocks[low] - first_block) * blockDim.x;
    const char *const first = args->addresses[share.sources];
    u32 differing = 0;
    ROLLED for (int other = 1; other < addresses; other++)
        differing |= (u32)((u64)args->addresses[share.sources + other] ^ (u64)first);
    share.head = head_bytes(first, VECTOR_BYTES, share.nbytes);
    share.body = 0;
    if (differing % VECTOR_BYTES == 0 && share.head % itemsize == 0)
        share.body = (share.nbytes - share.head) & -(i64)VECTOR_BYTES;
    return share;
}

#define UNIT_AT(Unit, address) (*(Unit *)(args.addresses[address] + position))

/* Reduces the one Unit at `position`. Every source is read before a target is written. */
#define REDUCE_UNIT(Unit, Item, Total, widen, combine, narrow)                                   \
    {                                                                                            \
        enum { LANES = sizeof(Unit) / sizeof(Item) };                                            \
        union Lanes { Unit unit; Item items[LANES]; } first;                                     \
        Total totals[LANES] = {0};                                                               \
        first.unit = UNIT_AT(const Unit, share.sources);                                         \
        int next = 1;                                                                            \
        ROLLED do {                                                                              \
            union Lanes others[BATCH] = {0};                                                     \
            EACH(other, BATCH)                                                                   \
                if (next + other < args.source_count)                                            \
                    others[other].unit = UNIT_AT(const Unit, share.sources + next + other);      \
            if (next == 1)                                                                       \
                EACH(lane, LANES)                                                                \
                    totals[lane] = widen(first.items[lane]);                                     \
            EACH(other, BATCH)                                                                   \
                if (next + other < args.source_count)                                            \
                    EACH(lane, LANES) {                                                          \
                        const Total operand = widen(others[other].items[lane]);                  \
                        totals[lane] = combine(totals[lane], operand);                           \
                    }                                                                            \
            next += BATCH;                                                                       \
        } while (next < args.source_count);                                                      \
        EACH(lane, LANES)                                                                        \
            first.items[lane] = narrow(totals[lane]);                                            \
        ROLLED for (int target = 0; target < args.target_count; target++)                        \
            UNIT_AT(Unit, share.targets + target) = first.unit;                                  \
    }

/* `widen` turns an Item into the Total that `combine` works on, and `narrow` turns it back. */
#define REDUCE(name, Item, Total, widen, combine, narrow)                                        \
    KERNEL name(const ReduceArguments args)                                                      \
    {                                                                                            \
        const i64 itemsize = sizeof(Item);                                                       \
        const Share share = find_share(&args, sizeof(Item));                                     \
        ROLLED for (i64 position = share.head + share.thread * VECTOR_BYTES;                     \
                    position < share.head + share.body; position += share.threads * VECTOR_BYTES)\
            REDUCE_UNIT(uint4, Item, Total, widen, combine, narrow)                              \
        ROLLED for (i64 edge = share.thread * itemsize; edge < share.nbytes - share.body;        \
                    edge += share.threads * itemsize) {                                          \
            const i64 position = edge < share.head ? edge : edge + share.body;                   \
            REDUCE_UNIT(Item, Item, Total, widen, combine, narrow)                               \
        }                                                                                        \
    }

#define SAME(a) (a)
#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))

/* ---- Integers. Only min and max need the sign; unsigned arithmetic wraps. ---- */

#define TRUTH(a) ((a) != 0)
#define AND(a, b) ((a) & (b))
#define OR(a, b) ((a) | (b))
#define XOR(a, b) ((a) ^ (b))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

#define INTEGER_sum(name, Item, Wide) REDUCE(name, Item, Wide, SAME, ADD, SAME)
#define INTEGER_prod(name, Item, Wide) REDUCE(name, Item, Wide, SAME, MULTIPLY, SAME)
#define INTEGER_min(name, Item, Wide) REDUCE(name, Item, Item, SAME, LESSER, SAME)
#define INTEGER_max(name, Item, Wide) REDUCE(name, Item, Item, SAME, GREATER, SAME)
#define INTEGER_land(name, Item, Wide) REDUCE(name, Item, u32, TRUTH, AND, SAME)
#define INTEGER_lor(name, Item, Wide) REDUCE(name, Item, u32, TRUTH, OR, SAME)
#define INTEGER_lxor(name, Item, Wide) REDUCE(name, Item, u32, TRUTH, XOR, SAME)
#define INTEGER_band(name, Item, Wide) REDUCE(name, Item, Wide, SAME, AND, SAME)
#define INTEGER_bor(name, Item, Wide) REDUCE(name, Item, Wide, SAME, OR, SAME)
#define INTEGER_bxor(name, Item, Wide) REDUCE(name, Item, Wide, SAME, XOR, SAME)

#define BOOL_prod INTEGER_land
#define BOOL_min INTEGER_land
#define BOOL_max INTEGER_lor
#define BOOL_land INTEGER_land
#define BOOL_lor INTEGER_lor
#define BOOL_lxor INTEGER_lxor
#define BOOL_band INTEGER_land
#define BOOL_bor INTEGER_lor
#define BOOL_bxor INTEGER_lxor

/* ---- Floats. Every NaN becomes the positive quiet one, and -0.0 is less than 0.0. ---- */

#define FLOAT_HELPERS(F, to_bits, from_bits, quiet_nan)                                          \
    DEVICE F canonical_##F(F value)                                                              \
    {                                                                                            \
        return from_bits(value != value ? quiet_nan : to_bits(value));                           \
    }                                                                                            \
    DEVICE F lesser_##F(F a, F b)                                                                \
    {                                                                                            \
        return (a != a) | (a < b) | ((a == b) & (to_bits(a) < 0)) ? a : b;                       \
    }                                                                                            \
    DEVICE F greater_##F(F a, F b)                                                               \
    {                                                                                            \
        return (a != a) | (a > b) | ((a == b) & (to_bits(a) >= 0)) ? a : b;                      \
    }

FLOAT_HELPERS(float, __float_as_int, __int_as_float, 0x7fc00000)
FLOAT_HELPERS(double, __double_as_longlong, __longlong_as_double, 0x7ff8000000000000ll)

DEVICE u16 narrow_float16(float value)
{
    return value != value ? 0x7e00 : float_to_half(value);
}

DEVICE float widen_bfloat16(u16 item)
{
    return __int_as_float((int)((u32)item << 16));
}

/* Rounds to nearest even. */
DEVICE u16 narrow_bfloat16(float value)
{
    const u32 bits = (u32)__float_as_int(value);
    return value != value ? 0x7fc0 : (u16)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#define MEAN_OF_float(total) ((total) / (float)args.divisor)
#define MEAN_OF_double(total) ((total) / (double)args.divisor)
#define narrow_float16_mean(total) narrow_float16(MEAN_OF_float(total))
#define narrow_bfloat16_mean(total) narrow_bfloat16(MEAN_OF_float(total))
#define canonical_float_mean(total) canonical_float(MEAN_OF_float(total))
#define canonical_double_mean(total) canonical_double(MEAN_OF_double(total))

#define FLOAT_sum(name, Item, F, widen, narrow) REDUCE(name, Item, F, widen, ADD, narrow)
#define FLOAT_prod(name, Item, F, widen, narrow) REDUCE(name, Item, F, widen, MULTIPLY, narrow)
#define FLOAT_min(name, Item, F, widen, narrow) REDUCE(name, Item, F, widen, lesser_##F, narrow)
#define FLOAT_max(name, Item, F, widen, narrow) REDUCE(name, Item, F, widen, greater_##F, narrow)
#define FLOAT_mean(name, Item, F, widen, narrow) REDUCE(name, Item, F, widen, ADD, narrow##_mean)

/* ---- Complex numbers. `rounded_product` is never fused with a sum. ---- */

#define COMPLEX_HELPERS(C, F, rounded_product)                                                   \
    typedef struct {                                                                             \
        F real, imaginary;                                                                       \
    } C;                                                                                         \
    DEVICE C add_##C(C a, C b)                                                                   \
    {                                                                                            \
        const C sum = {a.real + b.real, a.imaginary + b.imaginary};                              \
        return sum;                                                                              \
    }                                                                                            \
    DEVICE C multiply_##C(C a, C b)                                                              \
    {                                                                                            \
        const C product = {                                                                      \
            rounded_product(a.real, b.real) - rounded_product(a.imaginary, b.imaginary),         \
            rounded_product(a.imaginary, b.real) + rounded_product(a.real, b.imaginary)};        \
        return product;                                                                          \
    }                                                                                            \
    DEVICE C canonical_##C(C value)                                                              \
    {                                                                                            \
        const C settled = {canonical_##F(value.real), canonical_##F(value.imaginary)};           \
        return settled;                                                                          \
    }                                                                                            \
    DEVICE C divide_##C(C total, i64 divisor)                                                    \
    {                                                                                            \
        const C mean = {total.real / (F)divisor, total.imaginary / (F)divisor};                  \
        return canonical_##C(mean);                                                              \
    }

COMPLEX_HELPERS(c64, float, __fmul_rn)
COMPLEX_HELPERS(c128, double, __dmul_rn)

#define MEAN_OF_c64(total) divide_c64(total, args.divisor)
#define MEAN_OF_c128(total) divide_c128(total, args.divisor)

#define COMPLEX_sum(name, C) REDUCE(name, C, C, SAME, add_##C, canonical_##C)
#define COMPLEX_prod(name, C) REDUCE(name, C, C, SAME, multiply_##C, canonical_##C)
#define COMPLEX_mean(name, C) REDUCE(name, C, C, SAME, add_##C, MEAN_OF_##C)

/* ---- The table ---- */

#define REDUCE_bool(name, op) BOOL_##op(name, u8, u32)
#define REDUCE_int8(name, op) INTEGER_##op(name, signed char, u32)
#define REDUCE_int16(name, op) INTEGER_##op(name, short, u32)
#define REDUCE_int32(name, op) INTEGER_##op(name, int, u32)
#define REDUCE_int64(name, op) INTEGER_##op(name, i64, u64)
#define REDUCE_uint8(name, op) INTEGER_##op(name, u8, u32)
#define REDUCE_uint16(name, op) INTEGER_##op(name, u16, u32)
#define REDUCE_uint32(name, op) INTEGER_##op(name, u32, u32)
#define REDUCE_uint64(name, op) INTEGER_##op(name, u64, u64)
#define REDUCE_float16(name, op) FLOAT_##op(name, u16, float, half_to_float, narrow_float16)
#define REDUCE_bfloat16(name, op) FLOAT_##op(name, u16, float, widen_bfloat16, narrow_bfloat16)
#define REDUCE_float32(name, op) FLOAT_##op(name, float, float, SAME, canonical_float)
#define REDUCE_float64(name, op) FLOAT_##op(name, double, double, SAME, canonical_double)
#define REDUCE_complex64(name, op) COMPLEX_##op(name, c64)
#define REDUCE_complex128(name, op) COMPLEX_##op(name, c128)

#define REDUCE_KERNEL(op, dtype) REDUCE_##dtype(reduce_##op##_##dtype, op)

#ifdef UCOMM_ALL_KERNELS
#define COMPLEX_KERNELS(dtype)                                                                   \
    REDUCE_KERNEL(sum, dtype) REDUCE_KERNEL(prod, dtype) REDUCE_KERNEL(mean, dtype)
#define FLOAT_KERNELS(dtype)                                                                     \
    COMPLEX_KERNELS(dtype) REDUCE_KERNEL(min, dtype) REDUCE_KERNEL(max, dtype)
#define INTEGER_KERNELS(dtype)                                                                   \
    REDUCE_KERNEL(sum, dtype) REDUCE_KERNEL(prod, dtype)                                         \
    REDUCE_KERNEL(min, dtype) REDUCE_KERNEL(max, dtype)                                          \
    REDUCE_KERNEL(land, dtype) REDUCE_KERNEL(lor, dtype) REDUCE_KERNEL(lxor, dtype)              \
    REDUCE_KERNEL(band, dtype) REDUCE_KERNEL(bor, dtype) REDUCE_KERNEL(bxor, dtype)

COPY_KERNEL(copy_grid) COPY_KERNEL(copy_runs) COPY_KERNEL(copy_views)
REDUCE_KERNEL(prod, bool) REDUCE_KERNEL(min, bool) REDUCE_KERNEL(max, bool)
REDUCE_KERNEL(land, bool) REDUCE_KERNEL(lor, bool) REDUCE_KERNEL(lxor, bool)
REDUCE_KERNEL(band, bool) REDUCE_KERNEL(bor, bool) REDUCE_KERNEL(bxor, bool)
INTEGER_KERNELS(int8) INTEGER_KERNELS(int16) INTEGER_KERNELS(int32) INTEGER_KERNELS(int64)
INTEGER_KERNELS(uint8) INTEGER_KERNELS(uint16) INTEGER_KERNELS(uint32) INTEGER_KERNELS(uint64)
FLOAT_KERNELS(float16) FLOAT_KERNELS(bfloat16) FLOAT_KERNELS(float32) FLOAT_KERNELS(float64)
COMPLEX_KERNELS(complex64) COMPLEX_KERNELS(complex128)
#endif
