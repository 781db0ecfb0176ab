/* Device memory of other processes. A handle says where in whose file the shadow is. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "driver.h"

enum { LAZY_ENABLE_PEER_ACCESS = 1, SIGNATURE = 0x49504331 };

typedef struct {
    long long signature, process, descriptor, file, file_offset, bytes, ledger_offset, start;
} Handle;
_Static_assert(sizeof(Handle) == 64, "the size of a CUipcMemHandle");

API cuIpcGetMemHandle(void *result, uintptr_t address) {
    ENTER_UNSAFE(context);
    Allocation *found = allocation_at(address);
    REQUIRE(found && found->kind == DEVICE, INVALID_VALUE);
    Handle handle = {SIGNATURE,          getpid(),     memory_file,          found->file,
                     found->file_offset, found->bytes, found->ledger_offset, found->start};
    memcpy(result, &handle, sizeof handle);
    return SUCCESS;
}

/* Zero if the owner has freed the memory, or has ended. */
static uintptr_t map(const Handle *handle) {
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%lld/fd/%lld", handle->process, handle->descriptor);
    if (stat(path, &status) || (long long)status.st_ino != handle->file) return 0;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return 0;
    bool is_live = locked_bytes(file, handle->file_offset, handle->file_offset + 1);
    uintptr_t start = is_live ? map_into_window(file, handle->file_offset, handle->bytes) : 0;
    close(file);
    return start;
}

/* The mapping of whatever was at these addresses of the owner's, which may since have been freed. */
static Allocation *mapping_of(const Handle *handle, const Context *context) {
    for (Allocation *found = allocations; found; found = found->next)
        if (found->kind == IMPORTED && found->context == context && found->file == handle->file &&
            found->owners_start < handle->start + handle->bytes &&
            handle->start < found->owners_start + found->bytes)
            return found;
    return NULL;
}

API cuIpcOpenMemHandle_v2(uintptr_t *start, Handle handle, unsigned flags) {
    ENTER_MAPPING(context);
    REQUIRE(flags == LAZY_ENABLE_PEER_ACCESS && handle.signature == SIGNATURE, INVALID_VALUE);
    REQUIRE(handle.process != getpid(), INVALID_CONTEXT);
    Allocation *found = mapping_of(&handle, context);
    REQUIRE(!found || found->file_offset == handle.file_offset, ALREADY_MAPPED);
    if (!found) {
        uintptr_t mapped = map(&handle);
        REQUIRE(mapped, INVALID_HANDLE);
        found = track(context, IMPORTED, mapped, handle.bytes);
        found->file = handle.file;
        found->file_offset = handle.file_offset;
        found->ledger_offset = handle.ledger_offset;
        found->owners_start = handle.start;
        share_in_ledger(found);
    }
    found->references++;
    *start = found->start;
    return SUCCESS;
}

API cuIpcCloseMemHandle(uintptr_t start) {
    ENTER_MAPPING(context);
    Allocation *found = allocation_at(start);
    REQUIRE(found && found->kind == IMPORTED && found->start == start, INVALID_VALUE);
    if (--found->references == 0) release(found);
    return SUCCESS;
}
