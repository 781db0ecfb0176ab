/* Waits for, and writes of, a word of memory by a stream. Other processes may share the word. */
#include "driver.h"

enum { AT_LEAST, EQUAL, ANY_BIT_SET, ANY_BIT_CLEAR, FLUSH = 1 << 30, NO_MEMORY_BARRIER = 1 };
enum { WAIT_32 = 1, WRITE_32 = 2, WAIT_64 = 4, WRITE_64 = 5, LARGEST_BATCH = 255 };

typedef struct {
    int operation;
    uintptr_t address;
    uint64_t value;
    unsigned flags;
    uintptr_t unused[2];
} Operation;
_Static_assert(sizeof(Operation) == 48, "the size of a CUstreamBatchMemOpParams");

static bool has_value(const Work *work, Context *context) {
    if (!is_usable(work->target, context, "a wait for a value")) return true;
    void *word = bytes_at(work->target.address);
    uint64_t found = work->bytes == 4 ? __atomic_load_n((uint32_t *)word, __ATOMIC_SEQ_CST)
                                      : __atomic_load_n((uint64_t *)word, __ATOMIC_SEQ_CST);
    /* With both in the top bits, one comparison serves both widths. */
    int shift = 64 - 8 * work->bytes;
    uint64_t left = found << shift, right = work->value << shift;
    switch (work->comparison) {
    case AT_LEAST: return (int64_t)(left - right) >= 0;
    case EQUAL: return left == right;
    case ANY_BIT_SET: return left & right;
    default: return ~(left | right) >> shift;
    }
}

static void run_write(Work *work, Context *context) {
    if (!is_usable(work->target, context, "a write of a value")) return;
    void *word = bytes_at(work->target.address);
    if (work->bytes == 4)
        __atomic_store_n((uint32_t *)word, work->value, __ATOMIC_SEQ_CST);
    else
        __atomic_store_n((uint64_t *)word, work->value, __ATOMIC_SEQ_CST);
}

static Status prepare(const Operation *asked, const Context *context, Work *work) {
    int kind = asked->operation;
    bool is_wait = kind == WAIT_32 || kind == WAIT_64;
    REQUIRE(is_wait || kind == WRITE_32 || kind == WRITE_64, NOT_SUPPORTED);
    REQUIRE(!is_wait || !(asked->flags & FLUSH), NOT_SUPPORTED);
    REQUIRE(asked->flags <= (is_wait ? ANY_BIT_CLEAR : NO_MEMORY_BARRIER), INVALID_VALUE);
    size_t bytes = kind == WAIT_32 || kind == WRITE_32 ? 4 : 8;
    Allocation *found = allocation_at(asked->address);
    REQUIRE(found && found->kind != MANAGED && is_reachable(found, context), INVALID_VALUE);
    REQUIRE(asked->address % bytes == 0 && asked->address + bytes <= found->start + found->bytes,
            INVALID_VALUE);
    *work = (Work){.target = {asked->address, found->id}, .bytes = bytes, .value = asked->value};
    if (is_wait) {
        work->has_value = has_value;
        work->comparison = asked->flags;
    } else {
        work->run = run_write;
        work->is_prompt = true;
    }
    return SUCCESS;
}

static Status submit_all(Stream *handle, unsigned count, const Operation *operations) {
    Stream *stream;
    Work work[count];
    TRY(find_stream(handle, &stream));
    for (unsigned index = 0; index < count; index++)
        TRY(prepare(&operations[index], stream->context, &work[index]));
    for (unsigned index = 0; index < count; index++) enqueue(stream, work[index]);
    return SUCCESS;
}

#define DEFINE_OPERATION(name, operation, Word)                                       \
    API name(Stream *handle, uintptr_t address, Word value, unsigned flags) {         \
        ENTER_CONTEXT(context);                                                       \
        return submit_all(handle, 1, &(Operation){operation, address, value, flags}); \
    }
DEFINE_OPERATION(cuStreamWaitValue32_v2, WAIT_32, uint32_t)
DEFINE_OPERATION(cuStreamWaitValue64_v2, WAIT_64, uint64_t)
DEFINE_OPERATION(cuStreamWriteValue32_v2, WRITE_32, uint32_t)
DEFINE_OPERATION(cuStreamWriteValue64_v2, WRITE_64, uint64_t)

API cuStreamBatchMemOp_v2(Stream *handle, unsigned count, Operation *operations, unsigned flags) {
    ENTER_CONTEXT(context);
    REQUIRE(count && count <= LARGEST_BATCH && operations && flags == 0, INVALID_VALUE);
    return submit_all(handle, count, operations);
}
