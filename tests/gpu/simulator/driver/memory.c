/* Allocating, freeing and registering memory. */
#include "driver.h"

static Status allocate_at(uintptr_t *start, Context *context, Kind kind, size_t bytes) {
    Allocation *allocation;
    REQUIRE(start, INVALID_VALUE);
    TRY(allocate(context, kind, bytes, &allocation));
    *start = allocation->start;
    return SUCCESS;
}

static Allocation *starting_at(uintptr_t start, Kind kind) {
    Allocation *found = allocation_at(start);
    bool fits = found && found->start == start && found->kind == kind && !found->free_is_queued;
    return fits ? found : NULL;
}

static Status synchronize_and_free(Allocation *allocation) {
    REQUIRE(allocation, INVALID_VALUE);
    uintptr_t start = allocation->start;
    unsigned long long id = allocation->id;
    TRY(synchronize_device(allocation->context));
    allocation = allocation_at(start); /* the wait let other threads in */
    REQUIRE(allocation && allocation->id == id, INVALID_VALUE);
    release(allocation);
    return SUCCESS;
}

API cuMemAlloc_v2(uintptr_t *start, size_t bytes) {
    ENTER_MAPPING(context);
    return allocate_at(start, context, DEVICE, bytes);
}

API cuMemAllocManaged(uintptr_t *start, size_t bytes, unsigned attachment) {
    ENTER_MAPPING(context);
    REQUIRE(attachment == 1 || attachment == 2, INVALID_VALUE);
    return allocate_at(start, context, MANAGED, bytes);
}

API cuMemFree_v2(uintptr_t start) {
    ENTER_MAPPING(context);
    if (!start) return SUCCESS;
    Allocation *pooled = starting_at(start, POOLED);
    if (!pooled)
        return synchronize_and_free(starting_at(start, DEVICE) ?: starting_at(start, MANAGED));
    release(pooled);
    return SUCCESS;
}

API cuMemHostAlloc(uintptr_t *start, size_t bytes, unsigned flags) {
    ENTER_MAPPING(context);
    REQUIRE(flags < 8, INVALID_VALUE);
    return allocate_at(start, context, PINNED, bytes);
}

API cuMemAllocHost_v2(uintptr_t *start, size_t bytes) {
    ENTER_MAPPING(context);
    return allocate_at(start, context, PINNED, bytes);
}

API cuMemFreeHost(uintptr_t start) {
    ENTER_UNSAFE(context);
    return start ? synchronize_and_free(starting_at(start, PINNED)) : SUCCESS;
}

API cuMemHostRegister_v2(uintptr_t start, size_t bytes, unsigned flags) {
    ENTER_MAPPING(context);
    REQUIRE(start && bytes && flags < 16 && !in_window(start), INVALID_VALUE);
    for (Allocation *other = allocations; other; other = other->next)
        if (other->start < start + bytes && start < other->start + other->bytes)
            return other->kind == REGISTERED ? HOST_MEMORY_ALREADY_REGISTERED : INVALID_VALUE;
    track(context, REGISTERED, start, bytes);
    return SUCCESS;
}

API cuMemHostUnregister(uintptr_t start) {
    ENTER_MAPPING(context);
    Allocation *allocation = starting_at(start, REGISTERED);
    REQUIRE(allocation, HOST_MEMORY_NOT_REGISTERED);
    release(allocation);
    return SUCCESS;
}

static Allocation *subject_of(const Work *work) {
    Allocation *allocation = allocation_at(work->target.address);
    return allocation && allocation->id == work->target.allocation_id ? allocation : NULL;
}

static void make_usable(Work *work, Context *context) {
    if (subject_of(work)) subject_of(work)->awaits_stream = false;
}

static void free_in_order(Work *work, Context *context) {
    if (subject_of(work)) release(subject_of(work));
}

/* A graph's own allocations are not simulated. */
static Status check_pool_use(const Stream *stream) {
    return stream->capture ? NOT_SUPPORTED : forbid_during_capture();
}

API cuMemAllocAsync(uintptr_t *start, size_t bytes, Stream *handle) {
    ENTER();
    Stream *stream;
    Allocation *allocation;
    TRY(find_stream(handle, &stream));
    TRY(check_pool_use(stream));
    *start = 0;
    if (!bytes) return SUCCESS;
    TRY(allocate(stream->context, POOLED, bytes, &allocation));
    allocation->awaits_stream = true;
    *start = allocation->start;
    enqueue(stream, (Work){.run = make_usable, .target = {*start, allocation->id}});
    return SUCCESS;
}

API cuMemFreeAsync(uintptr_t start, Stream *handle) {
    ENTER();
    Stream *stream;
    TRY(find_stream(handle, &stream));
    TRY(check_pool_use(stream));
    if (!start) return SUCCESS;
    Allocation *allocation = starting_at(start, POOLED) ?: starting_at(start, DEVICE);
    REQUIRE(allocation, INVALID_VALUE);
    allocation->free_is_queued = true;
    enqueue(stream, (Work){.run = free_in_order, .target = {start, allocation->id}});
    return SUCCESS;
}

static size_t left_of(size_t total, size_t used) { return total > used ? total - used : 0; }

/* A limit that a test has lowered counts only this process's allocations. */
API cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    ENTER_CONTEXT(context);
    size_t limit = memory_limits[context->device];
    size_t size = limit > DEVICE_BYTES ? limit : DEVICE_BYTES;
    size_t for_all = left_of(size, taken_bytes(context->device));
    size_t for_us = left_of(limit, context->used_bytes);
    if (free_bytes) *free_bytes = for_all < for_us ? for_all : for_us;
    if (total_bytes) *total_bytes = limit;
    return SUCCESS;
}
