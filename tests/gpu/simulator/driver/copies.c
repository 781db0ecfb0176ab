/* Copies and memsets, timed as in the reference's "API synchronization behavior". Where that says
 * that a call might block, it does block here, and yet leaves the copy itself unfinished. */
#include "driver.h"

enum { LARGEST_UNBLOCKED_UPLOAD = 64 << 10, SYNC_MEMOPS = 0x80 };

typedef enum { PAGEABLE, PAGE_LOCKED, ON_DEVICE } Place;
typedef enum { ANY_MEMORY, HOST_ONLY, DRIVER_ONLY } Expectation;

typedef struct {
    Operand operand;
    Place place;
} Side;

static Status locate(uintptr_t address, size_t bytes, Expectation expected, Side *side) {
    Allocation *found = allocation_at(address);
    *side = (Side){{address, 0}, PAGEABLE};
    REQUIRE(address && !(expected == HOST_ONLY && in_window(address)), INVALID_VALUE);
    if (!found) return in_window(address) || expected == DRIVER_ONLY ? INVALID_VALUE : SUCCESS;
    REQUIRE(bytes <= found->start + found->bytes - address, INVALID_VALUE);
    side->place = found->kind == PINNED || found->kind == REGISTERED ? PAGE_LOCKED : ON_DEVICE;
    side->operand.allocation_id = found->id;
    return SUCCESS;
}

/* Memory can be freed, or not yet allocated in stream order, by the time that work runs. */
bool is_usable(Operand operand, Context *context, const char *user) {
    if (!operand.allocation_id) return true;
    Allocation *found = allocation_at(operand.address);
    if (found && found->id == operand.allocation_id && !found->awaits_stream) return true;
    set_fault(context, ILLEGAL_ADDRESS, user, operand.address);
    return false;
}

static void run_copy(Work *work, Context *context) {
    if (is_usable(work->target, context, "a copy") && is_usable(work->source, context, "a copy"))
        memmove(bytes_at(work->target.address), bytes_at(work->source.address), work->bytes);
}

static void run_memset(Work *work, Context *context) {
    if (is_usable(work->target, context, "a memset"))
        memset(bytes_at(work->target.address), work->value, work->bytes);
}

static void count_copy(Place to, Place from, size_t bytes) {
    if (to == ON_DEVICE && from == ON_DEVICE) statistics.device_to_device_bytes += bytes;
    if (to == ON_DEVICE && from != ON_DEVICE) statistics.host_to_device_bytes += bytes;
    if (to != ON_DEVICE && from == ON_DEVICE) statistics.device_to_host_bytes += bytes;
}

static Status copy(uintptr_t target, Expectation of_target, uintptr_t source, Expectation of_source,
                   size_t bytes, Stream *handle, bool is_synchronous) {
    Stream *stream;
    Side to, from;
    TRY(find_stream(handle, &stream));
    if (!bytes) return SUCCESS;
    TRY(locate(target, bytes, of_target, &to));
    TRY(locate(source, bytes, of_source, &from));
    if (is_synchronous) TRY(forbid_during_capture());
    count_copy(to.place, from.place, bytes);
    statistics.device_synchronizations += is_synchronous;

    Work work = {.run = run_copy, .target = to.operand, .source = from.operand, .bytes = bytes};
    if (stream->capture) { /* even pageable memory is touched only when the graph runs */
        enqueue(stream, work);
        return SUCCESS;
    }
    bool is_staged = from.place == PAGEABLE && to.place == ON_DEVICE;
    if (to.place == PAGEABLE || (is_staged && (is_synchronous || bytes > LARGEST_UNBLOCKED_UPLOAD)))
        TRY(wait_for(enqueue(stream, (Work){0})));
    if (is_staged) {
        REQUIRE(work.owned = malloc(bytes), OUT_OF_MEMORY);
        work.source.address = (uintptr_t)memcpy(work.owned, (void *)source, bytes);
    }
    Mark copied = enqueue(stream, work);

    bool within_host = to.place != ON_DEVICE && from.place != ON_DEVICE;
    bool may_return_early = is_staged || (to.place == ON_DEVICE && from.place == ON_DEVICE);
    if (stream->context->flags & SYNC_MEMOPS) may_return_early = false;
    return within_host || (is_synchronous && !may_return_early) ? wait_for(copied) : SUCCESS;
}

#define DEFINE_COPIES(synchronous, asynchronous, of_target, of_source)                   \
    API synchronous(uintptr_t target, uintptr_t source, size_t bytes) {                  \
        ENTER_CONTEXT(context);                                                          \
        return copy(target, of_target, source, of_source, bytes, NULL, true);            \
    }                                                                                    \
    API asynchronous(uintptr_t target, uintptr_t source, size_t bytes, Stream *handle) { \
        ENTER_CONTEXT(context);                                                          \
        return copy(target, of_target, source, of_source, bytes, handle, false);         \
    }
DEFINE_COPIES(cuMemcpy, cuMemcpyAsync, ANY_MEMORY, ANY_MEMORY)
DEFINE_COPIES(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, DRIVER_ONLY, HOST_ONLY)
DEFINE_COPIES(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, HOST_ONLY, DRIVER_ONLY)
DEFINE_COPIES(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, DRIVER_ONLY, DRIVER_ONLY)

static Status fill(uintptr_t target, int value, size_t bytes, Stream *handle, bool is_synchronous) {
    Stream *stream;
    Side to;
    TRY(find_stream(handle, &stream));
    if (!bytes) return SUCCESS;
    TRY(locate(target, bytes, DRIVER_ONLY, &to));
    REQUIRE(is_reachable(allocation_at(target), stream->context), INVALID_VALUE);
    if (is_synchronous) TRY(forbid_during_capture());
    Work work = {.run = run_memset, .target = to.operand, .value = value, .bytes = bytes};
    Mark filled = enqueue(stream, work);
    return is_synchronous && to.place == PAGE_LOCKED ? wait_for(filled) : SUCCESS;
}

API cuMemsetD8_v2(uintptr_t target, unsigned char value, size_t bytes) {
    ENTER_CONTEXT(context);
    return fill(target, value, bytes, NULL, true);
}

API cuMemsetD8Async(uintptr_t target, unsigned char value, size_t bytes, Stream *handle) {
    ENTER_CONTEXT(context);
    return fill(target, value, bytes, handle, false);
}
