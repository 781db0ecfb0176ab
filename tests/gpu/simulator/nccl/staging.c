/* Pinned memory for operands and gates. It is registered once, since pinning and unpinning would
 * wait for the device or break a capture. Only the pages in use take room. */
#include <sys/mman.h>

#include "nccl.h"

enum { PORTABLE_AND_MAPPED = 3, RELAXED = 2, PAGE = 4096, LARGEST_KEPT = 64 << 10 };
static const size_t CAPACITY = (size_t)16 << 30;

typedef struct Stretch {
    struct Stretch *next; /* in order of address */
    char *start;
    size_t bytes;
} Stretch;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *space;
static Stretch *taken;

static int map_and_register(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, mode = RELAXED;
    char *mapped = mmap(NULL, CAPACITY, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (mapped == MAP_FAILED) return complain(SYSTEM_ERROR, "mmap failed");
    madvise(mapped, CAPACITY, MADV_DONTDUMP);
    cuThreadExchangeStreamCaptureMode(&mode);
    int status = cuMemHostRegister_v2(mapped, CAPACITY, PORTABLE_AND_MAPPED);
    cuThreadExchangeStreamCaptureMode(&mode);
    if (status)
        munmap(mapped, CAPACITY);
    else
        space = mapped;
    return check_driver(status, "cuMemHostRegister");
}

int open_staging(void) {
    pthread_mutex_lock(&lock);
    int status = space ? SUCCESS : map_and_register();
    pthread_mutex_unlock(&lock);
    return status;
}

void *take_staging(size_t bytes) {
    bytes = (bytes + PAGE - 1) / PAGE * PAGE;
    pthread_mutex_lock(&lock);
    char *start = space;
    Stretch **link = &taken;
    for (; *link && (size_t)((*link)->start - start) < bytes; link = &(*link)->next)
        start = (*link)->start + (*link)->bytes;
    if (bytes > CAPACITY - (start - space)) {
        complain(SYSTEM_ERROR, "no room to stage %zu more bytes", bytes);
        abort();
    }
    Stretch *added = zeroed(sizeof *added);
    *added = (Stretch){*link, start, bytes};
    *link = added;
    pthread_mutex_unlock(&lock);
    return start;
}

void return_staging(void *start) {
    pthread_mutex_lock(&lock);
    Stretch **link = &taken;
    while ((*link)->start != start) link = &(*link)->next;
    Stretch *found = *link;
    if (found->bytes > LARGEST_KEPT) madvise(start, found->bytes, MADV_DONTNEED);
    *link = found->next;
    free(found);
    pthread_mutex_unlock(&lock);
}
