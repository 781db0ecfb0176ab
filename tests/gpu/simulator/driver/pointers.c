/* What the driver says about an address. */
#include "driver.h"

enum {
    CONTEXT = 1,
    MEMORY_TYPE = 2,
    DEVICE_POINTER = 3,
    HOST_POINTER = 4,
    SYNC_MEMOPS = 6,
    BUFFER_ID = 7,
    IS_MANAGED = 8,
    DEVICE_ORDINAL = 9,
    IS_LEGACY_CUDA_IPC_CAPABLE = 10,
    RANGE_START_ADDR = 11,
    RANGE_SIZE = 12,
    MAPPED = 13,
    ALLOWED_HANDLE_TYPES = 14,
    MEMPOOL_HANDLE = 17,
};
enum { HOST_MEMORY = 1, DEVICE_MEMORY = 2, NO_ORDINAL = -2, PREFERRED_LOCATION = 2 };

static bool is_host_memory(const Allocation *allocation) {
    return allocation->kind == PINNED || allocation->kind == REGISTERED;
}

/* Memory that the driver does not know, where `found` is null, gets the default values. */
static Status read_attribute(void *data, int attribute, const Allocation *found,
                             uintptr_t address) {
    int *narrow = data;
    uint64_t *wide = data;
    Context *context;
    REQUIRE(data, INVALID_VALUE);
    switch (attribute) {
    case CONTEXT: *wide = found && found->kind != POOLED ? (uintptr_t)found->context : 0; break;
    case MEMORY_TYPE:
        *narrow = !found ? 0 : is_host_memory(found) ? HOST_MEMORY : DEVICE_MEMORY;
        break;
    case DEVICE_POINTER:
        *wide = found && !current_context(&context) && is_reachable(found, context) ? address : 0;
        break;
    case HOST_POINTER: *wide = found && !in_window(address) ? address : 0; break;
    case BUFFER_ID: *wide = found ? found->id : 0; break;
    case IS_MANAGED: *narrow = found && found->kind == MANAGED; break;
    case DEVICE_ORDINAL: *narrow = found ? found->context->device : NO_ORDINAL; break;
    case IS_LEGACY_CUDA_IPC_CAPABLE: *narrow = found && found->kind == DEVICE; break;
    case RANGE_START_ADDR: *wide = found ? found->start : 0; break;
    case RANGE_SIZE: *wide = found ? found->bytes : 0; break;
    case MAPPED: *narrow = found != NULL; break;
    case ALLOWED_HANDLE_TYPES: *wide = 0; break;
    case MEMPOOL_HANDLE:
        *wide = found && found->kind == POOLED ? 1 + found->context->device : 0;
        break;
    default: return INVALID_VALUE;
    }
    return SUCCESS;
}

API cuPointerGetAttribute(void *data, int attribute, uintptr_t address) {
    ENTER();
    Context *context;
    Allocation *found = allocation_at(address);
    REQUIRE(found, INVALID_VALUE);
    if (attribute == DEVICE_POINTER) {
        TRY(current_context(&context));
        REQUIRE(is_reachable(found, context), INVALID_VALUE);
    }
    REQUIRE(attribute != HOST_POINTER || !in_window(address), INVALID_VALUE);
    return read_attribute(data, attribute, found, address);
}

API cuPointerGetAttributes(unsigned count, int *attributes, void **data, uintptr_t address) {
    ENTER();
    Allocation *found = allocation_at(address);
    for (unsigned index = 0; index < count; index++)
        TRY(read_attribute(data[index], attributes[index], found, address));
    return SUCCESS;
}

API cuPointerSetAttribute(const void *value, int attribute, uintptr_t address) {
    ENTER();
    return attribute == SYNC_MEMOPS && allocation_at(address) ? SUCCESS : INVALID_VALUE;
}

API cuMemGetAddressRange_v2(uintptr_t *start, size_t *bytes, uintptr_t address) {
    ENTER_CONTEXT(context);
    Allocation *found = allocation_at(address);
    REQUIRE(found, NOT_FOUND);
    if (start) *start = found->start;
    if (bytes) *bytes = found->bytes;
    return SUCCESS;
}

API cuMemHostGetDevicePointer_v2(uintptr_t *on_device, uintptr_t address, unsigned flags) {
    ENTER_CONTEXT(context);
    Allocation *found = allocation_at(address);
    REQUIRE(found && is_host_memory(found) && flags == 0, INVALID_VALUE);
    *on_device = address;
    return SUCCESS;
}

API cuMemRangeGetAttribute(int *data, size_t size, int attribute, uintptr_t address, size_t bytes) {
    ENTER();
    Allocation *found = allocation_at(address);
    REQUIRE(found && found->kind == MANAGED && size == sizeof *data, INVALID_VALUE);
    REQUIRE(attribute == PREFERRED_LOCATION, NOT_SUPPORTED);
    *data = NO_ORDINAL;
    return SUCCESS;
}
