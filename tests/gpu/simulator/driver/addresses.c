/* The address space: where each allocation is, and the memory behind it.
 *
 * Shadows are parts of one nameless file, which other processes can map and which goes when the
 * last of them does. Addresses are reused at once, as on hardware; parts of the file never are.
 * The owner locks each part while it is allocated, which tells others that a handle is current. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "driver.h"

#define RESERVED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

uintptr_t window;
Allocation *allocations;
int memory_file = -1;
static Allocation *slots[SLOT_COUNT];

static size_t slots_for(size_t bytes) { return (bytes + SLOT_BYTES - 1) / SLOT_BYTES; }

static bool is_on_device(Kind kind) { return kind == DEVICE || kind == POOLED; }

bool in_window(uintptr_t address) { return window && address - window < WINDOW_BYTES; }

char *bytes_at(uintptr_t address) {
    return (char *)(in_window(address) ? address + WINDOW_BYTES : address);
}

Allocation *allocation_at(uintptr_t address) {
    if (in_window(address)) {
        Allocation *owner = slots[(address - window) / SLOT_BYTES];
        return owner && address - owner->start < owner->bytes ? owner : NULL;
    }
    for (Allocation *allocation = allocations; allocation; allocation = allocation->next)
        if (address - allocation->start < allocation->bytes) return allocation;
    return NULL;
}

bool is_reachable(const Allocation *allocation, const Context *context) {
    return !in_window(allocation->start) || allocation->context == context ||
           (allocation->kind == DEVICE && context->peers & 1u << allocation->context->device);
}

uintptr_t map_into_window(int file, long long offset, size_t bytes) {
    if (!window) {
        void *space = mmap(NULL, 2 * WINDOW_BYTES + SLOT_BYTES, PROT_NONE, RESERVED, -1, 0);
        if (space == MAP_FAILED) return 0;
        window = slots_for((uintptr_t)space) * SLOT_BYTES;
    }
    /* The first slot stays empty, so that an address just before any allocation is ours too. */
    size_t slot = 1, free_slots = 0;
    for (; slot < SLOT_COUNT && free_slots < slots_for(bytes); slot++)
        free_slots = slots[slot] ? 0 : free_slots + 1;
    if (free_slots < slots_for(bytes)) return 0;
    uintptr_t start = window + (slot - free_slots) * SLOT_BYTES;
    void *shadow = mmap(bytes_at(start), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                        file, offset);
    return shadow == MAP_FAILED ? 0 : start;
}

static void set_slots(const Allocation *allocation, Allocation *owner) {
    if (!in_window(allocation->start)) return;
    for (size_t slot = 0; slot < slots_for(allocation->bytes); slot++)
        slots[(allocation->start - window) / SLOT_BYTES + slot] = owner;
}

static void account(const Allocation *allocation, int change) {
    long long bytes = change * (long long)allocation->bytes;
    if (is_on_device(allocation->kind)) allocation->context->used_bytes += bytes;
    if (allocation->kind == IMPORTED) {
        statistics.ipc_mappings += change;
    } else if (allocation->kind == REGISTERED) {
        statistics.registrations += change;
    } else if (allocation->kind == PINNED) {
        statistics.pinned_allocations += change;
        statistics.pinned_bytes += bytes;
    } else {
        statistics.allocations += change;
        statistics.allocated_bytes += bytes;
        if (statistics.allocated_bytes > statistics.peak_bytes)
            statistics.peak_bytes = statistics.allocated_bytes;
    }
}

Allocation *track(Context *context, Kind kind, uintptr_t start, size_t bytes) {
    static unsigned long long ids;
    Allocation *allocation = zeroed(sizeof *allocation);
    *allocation = (Allocation){allocations, start, bytes, kind, context, ++ids};
    allocations = allocation;
    set_slots(allocation, allocation);
    account(allocation, 1);
    return allocation;
}

static Status allocate_on_device(Context *context, Kind kind, size_t bytes, Allocation **made) {
    static long long file_bytes;
    size_t limit = memory_limits[context->device];
    REQUIRE(bytes <= limit && context->used_bytes <= limit - bytes, OUT_OF_MEMORY);
    if (memory_file < 0) memory_file = memfd_create("simulated-gpu", MFD_CLOEXEC);
    long long offset = file_bytes;
    file_bytes += slots_for(bytes) * SLOT_BYTES;
    struct stat file;
    REQUIRE(!ftruncate(memory_file, file_bytes) && !fstat(memory_file, &file), OPERATING_SYSTEM);
    uintptr_t start = map_into_window(memory_file, offset, bytes);
    REQUIRE(start, OUT_OF_MEMORY);
    *made = track(context, kind, start, bytes);
    (*made)->file = file.st_ino;
    (*made)->file_offset = offset;
    (*made)->ledger_offset = enter_in_ledger(context->device, bytes);
    set_lock(memory_file, offset, slots_for(bytes) * SLOT_BYTES, true);
    return SUCCESS;
}

Status allocate(Context *context, Kind kind, size_t bytes, Allocation **made) {
    REQUIRE(bytes, INVALID_VALUE);
    if (is_on_device(kind)) {
        TRY(allocate_on_device(context, kind, bytes, made));
    } else {
        REQUIRE(bytes <= (size_t)2 << 30, OUT_OF_MEMORY);
        void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        REQUIRE(start != MAP_FAILED, OUT_OF_MEMORY);
        *made = track(context, kind, (uintptr_t)start, bytes);
    }
    /* Neighbours get different garbage, so that two unwritten buffers do not compare equal. */
    memset(bytes_at((*made)->start), 0xc1 + (*made)->id % 31, bytes);
    return SUCCESS;
}

void release(Allocation *allocation) {
    if (in_window(allocation->start))
        mmap(bytes_at(allocation->start), allocation->bytes, PROT_NONE, RESERVED | MAP_FIXED,
             -1, 0);
    else if (allocation->kind != REGISTERED)
        munmap((void *)allocation->start, allocation->bytes);
    if (is_on_device(allocation->kind)) {
        long long offset = allocation->file_offset, span = slots_for(allocation->bytes) * SLOT_BYTES;
        set_lock(memory_file, offset, span, false);
        fallocate(memory_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, span);
    }
    if (in_window(allocation->start)) strike_from_ledger(allocation);
    set_slots(allocation, NULL);
    account(allocation, -1);
    Allocation **link = &allocations;
    while (*link != allocation) link = &(*link)->next;
    *link = allocation->next;
    free(allocation);
}
