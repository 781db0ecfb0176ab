/* The way into the driver: its lock, initialisation, and the look-up of functions and errors. */
#include <ctype.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

enum { DRIVER_VERSION = 13000, MOST_HANDLES = 1 << 22, PER_THREAD_DEFAULT_STREAM = 2 };

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
_Thread_local bool in_host_function;
static bool initialized, forked, has_shut_down;

int lock_driver(void) { return pthread_mutex_lock(&driver_lock); }

void unlock_driver(int *locked) { pthread_mutex_unlock(&driver_lock); }

Status admit(const char *function) {
    count_call(function);
    REQUIRE(!has_shut_down, DEINITIALIZED);
    REQUIRE(initialized, NOT_INITIALIZED);
    REQUIRE(!in_host_function, NOT_PERMITTED);
    return planned_failure(function);
}

void *zeroed(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) abort();
    return memory;
}

void *grown(void *items, size_t count, size_t item_bytes) {
    bool is_full = (count & (count - 1)) == 0;
    if (is_full && !(items = realloc(items, (count ? 2 * count : 1) * item_bytes))) abort();
    return items;
}

void *new_handle(Arena *arena) {
    if (!arena->items)
        arena->items = mmap(NULL, MOST_HANDLES * arena->item_bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (arena->items == MAP_FAILED || arena->count == MOST_HANDLES) {
        fputs("simulated CUDA driver: out of handles\n", stderr);
        abort();
    }
    return arena->items + arena->item_bytes * arena->count++;
}

bool is_handle(const Arena *arena, const void *handle) {
    uintptr_t offset = (uintptr_t)handle - (uintptr_t)arena->items;
    return offset < arena->count * arena->item_bytes && offset % arena->item_bytes == 0;
}

static void before_fork(void) { lock_driver(); }

static void after_fork_in_parent(void) { unlock_driver(NULL); }

static void after_fork_in_child(void) {
    forked |= initialized;
    initialized = false;
    if (memory_file >= 0) close(memory_file);
    if (ledger_file >= 0) close(ledger_file);
    memory_file = ledger_file = -1;
    unlock_driver(NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* Exit handlers that were registered before cuInit, and libraries' destructors, come after this. */
static void shut_down(void) {
    LOCK();
    has_shut_down = true;
}

API cuInit(unsigned flags) {
    LOCK();
    REQUIRE(!has_shut_down, DEINITIALIZED);
    REQUIRE(!forked, NOT_INITIALIZED);
    TRY(planned_failure(__func__));
    REQUIRE(flags == 0, INVALID_VALUE);
    TRY(find_devices());
    if (!initialized) atexit(shut_down);
    initialized = true;
    return SUCCESS;
}

API cuDriverGetVersion(int *version) {
    REQUIRE(version, INVALID_VALUE);
    *version = DRIVER_VERSION;
    return SUCCESS;
}

#define DESCRIBE_STATUS(name, number) {number, "CUDA_ERROR_" #name, #name},
static struct {
    int number;
    const char *name;
    char text[32];
} statuses[] = {{0, "CUDA_SUCCESS", "NO_ERROR"}, STATUSES(DESCRIBE_STATUS)};
enum { STATUS_COUNT = sizeof statuses / sizeof *statuses };

__attribute__((constructor)) static void spell_out_statuses(void) {
    for (int index = 0; index < STATUS_COUNT; index++)
        for (char *letter = statuses[index].text; *letter; letter++)
            *letter = *letter == '_' ? ' ' : tolower(*letter);
}

static Status describe(int number, const char **result, bool by_name) {
    *result = NULL;
    REQUIRE(!has_shut_down, DEINITIALIZED);
    for (int index = 0; index < STATUS_COUNT; index++)
        if (statuses[index].number == number)
            *result = by_name ? statuses[index].name : statuses[index].text;
    return *result ? SUCCESS : INVALID_VALUE;
}

API cuGetErrorName(int number, const char **name) { return describe(number, name, true); }

API cuGetErrorString(int number, const char **text) { return describe(number, text, false); }

/* These versions take other arguments, and are not simulated. */
static bool is_left_out(const char *name, int version) {
    return (version >= 13000 && !strcmp(name, "cuCtxGetDevice")) ||
           (version >= 13000 && !strcmp(name, "cuCtxSynchronize")) ||
           (version < 11030 && !strcmp(name, "cuStreamGetCaptureInfo")) ||
           (version >= 12050 && !strcmp(name, "cuStreamGetCtx"));
}

API cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                        int *is_missing) {
    REQUIRE(name && function && version <= DRIVER_VERSION, INVALID_VALUE);
    REQUIRE(flags != PER_THREAD_DEFAULT_STREAM, NOT_SUPPORTED);
    *function = NULL;
    if (!strncmp(name, "cu", 2) && !strchr(name, '_') && !is_left_out(name, version)) {
        char revised[128];
        bool is_third = version >= 12030 && !strcmp(name, "cuStreamGetCaptureInfo");
        snprintf(revised, sizeof revised, "%s_v%d", name, is_third ? 3 : 2);
        void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
        *function = dlsym(library, revised);
        if (!*function) *function = dlsym(library, name);
        dlclose(library);
    }
    if (is_missing) *is_missing = !*function;
    return SUCCESS;
}

/* NVRTC asks here for the driver's cache of compiled code. It copes with a refusal, but it calls
 * this function without checking that it exists. */
API cuGetExportTable(const void **table, const void *id) {
    *table = NULL;
    return INVALID_VALUE;
}

/* UCX links to virtual memory management and memory pools, which the devices do not have. */
#define REFUSE(name, status) \
    API name(void) { return status; }
REFUSE(cuMemRetainAllocationHandle, INVALID_VALUE)
REFUSE(cuMemAddressFree, NOT_SUPPORTED)
REFUSE(cuMemAddressReserve, NOT_SUPPORTED)
REFUSE(cuMemCreate, NOT_SUPPORTED)
REFUSE(cuMemExportToShareableHandle, NOT_SUPPORTED)
REFUSE(cuMemGetAllocationGranularity, NOT_SUPPORTED)
REFUSE(cuMemGetAllocationPropertiesFromHandle, NOT_SUPPORTED)
REFUSE(cuMemImportFromShareableHandle, NOT_SUPPORTED)
REFUSE(cuMemMap, NOT_SUPPORTED)
REFUSE(cuMemPoolDestroy, NOT_SUPPORTED)
REFUSE(cuMemPoolExportPointer, NOT_SUPPORTED)
REFUSE(cuMemPoolExportToShareableHandle, NOT_SUPPORTED)
REFUSE(cuMemPoolImportFromShareableHandle, NOT_SUPPORTED)
REFUSE(cuMemPoolImportPointer, NOT_SUPPORTED)
REFUSE(cuMemPoolSetAccess, NOT_SUPPORTED)
REFUSE(cuMemRelease, NOT_SUPPORTED)
REFUSE(cuMemSetAccess, NOT_SUPPORTED)
REFUSE(cuMemUnmap, NOT_SUPPORTED)
