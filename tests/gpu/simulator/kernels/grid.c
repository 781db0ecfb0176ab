/* Runs a kernel once for each thread of its grid, and checks each access before it is made.
 * The driver runs one launch at a time. */
#include <setjmp.h>
#include <string.h>

#include "../launch.h"
#include "kernels.h"

#define EXPORTED __attribute__((visibility("default")))
enum { THREAD_INDEX, BLOCK_INDEX, BLOCK_SIZE, GRID_SIZE, INDEX_BYTES = 3 * sizeof(unsigned) };
enum { CACHED_RANGES = 256 };

void locate_indices(unsigned *indices[4]);

static Launch *running;
static jmp_buf escape;
static uintptr_t stack_top;
static unsigned *indices[4];
static Range cached[CACHED_RANGES];

static _Noreturn void fail(Fault fault, uintptr_t address) {
    running->faulty_address = address;
    longjmp(escape, fault);
}

static inline bool covers(Range range, uintptr_t address, size_t bytes) {
    return address >= range.start && address < range.end && bytes <= range.end - address;
}

static __attribute__((noinline)) Range look_up(uintptr_t address, size_t bytes) {
    Range range = running->permitted(address);
    if (!covers(range, address, bytes)) fail(FAULT_ILLEGAL, address);
    return range;
}

static inline void check(uintptr_t address, size_t bytes) {
    if (address >= (uintptr_t)__builtin_frame_address(0) && address < stack_top) return;
    Range *range = &cached[address / SLOT_BYTES % CACHED_RANGES];
    if (covers(*range, address, bytes)) return;
    for (int index = 0; index < 4; index++)
        if (address - (uintptr_t)indices[index] < INDEX_BYTES) return;
    *range = look_up(address, bytes);
}

#define CHECK_ACCESSES(bytes)                                                       \
    void __tsan_read##bytes(uintptr_t address) { check(address, bytes); }           \
    void __tsan_write##bytes(uintptr_t address) { check(address, bytes); }          \
    void __tsan_unaligned_read##bytes(uintptr_t address) { check(address, bytes); } \
    void __tsan_unaligned_write##bytes(uintptr_t address) { check(address, bytes); }
CHECK_ACCESSES(1)
CHECK_ACCESSES(2)
CHECK_ACCESSES(4)
CHECK_ACCESSES(8)
CHECK_ACCESSES(16)
void __tsan_read_range(uintptr_t address, size_t bytes) { check(address, bytes); }
void __tsan_write_range(uintptr_t address, size_t bytes) { check(address, bytes); }
void __tsan_init(void) {}
void __tsan_func_entry(void *caller) {}
void __tsan_func_exit(void) {}

void __ubsan_handle_type_mismatch_v1_abort(void *description, uintptr_t address) {
    fail(FAULT_MISALIGNED, address);
}

static void call_reduce(void *code, void *arguments) {
    ((void (*)(ReduceArguments))code)(*(ReduceArguments *)arguments);
}

static void call_grid(void *code, void *arguments) {
    ((void (*)(GridArguments))code)(*(GridArguments *)arguments);
}

static void call_runs(void *code, void *arguments) {
    ((void (*)(RunArguments))code)(*(RunArguments *)arguments);
}

static void call_views(void *code, void *arguments) {
    ((void (*)(ViewArguments))code)(*(ViewArguments *)arguments);
}

typedef struct {
    const char *prefix;
    size_t argument_bytes;
    void (*call)(void *code, void *arguments);
} Family;

static const Family families[] = {
    {"reduce_", sizeof(ReduceArguments), call_reduce},
    {"copy_grid", sizeof(GridArguments), call_grid},
    {"copy_runs", sizeof(RunArguments), call_runs},
    {"copy_views", sizeof(ViewArguments), call_views},
    {"", 0, NULL},
};
#define FITS(Arguments) (sizeof(Arguments) <= sizeof running->arguments)
_Static_assert(FITS(ReduceArguments) && FITS(GridArguments) && FITS(RunArguments),
               "a kernel's arguments are limited to 4 KiB");

static const Family *family_of(const char *name) {
    const Family *family = families;
    while (strncmp(name, family->prefix, strlen(family->prefix))) family++;
    return family;
}

EXPORTED size_t kernel_argument_bytes(const char *name) { return family_of(name)->argument_bytes; }

/* Counts through a three-dimensional index, and says when it has wrapped round to zero. */
static bool step(unsigned *index, const unsigned *size) {
    for (int axis = 0; axis < 3; axis++) {
        if (++index[axis] < size[axis]) return true;
        index[axis] = 0;
    }
    return false;
}

static __attribute__((noinline)) void run_threads(const Family *family) {
    locate_indices(indices);
    memset(indices[THREAD_INDEX], 0, INDEX_BYTES);
    memset(indices[BLOCK_INDEX], 0, INDEX_BYTES);
    memcpy(indices[BLOCK_SIZE], running->block, INDEX_BYTES);
    memcpy(indices[GRID_SIZE], running->grid, INDEX_BYTES);
    do family->call(running->code, running->arguments);
    while (step(indices[THREAD_INDEX], running->block) ||
           step(indices[BLOCK_INDEX], running->grid));
}

EXPORTED Fault run_grid(Launch *launch) {
    const Family *family = family_of(launch->name);
    /* No count or stride is as large as a device address, so any such word is a pointer. */
    for (size_t word = 0; word < family->argument_bytes / sizeof(uintptr_t); word++)
        if (launch->window && launch->arguments[word] - launch->window < WINDOW_BYTES)
            launch->arguments[word] += WINDOW_BYTES;
    running = launch;
    stack_top = (uintptr_t)__builtin_frame_address(0);
    memset(cached, 0, sizeof cached);
    switch (setjmp(escape)) {
    case FAULT_NONE: run_threads(family); return FAULT_NONE;
    case FAULT_MISALIGNED: return FAULT_MISALIGNED;
    default: return FAULT_ILLEGAL;
    }
}
