/* How much of each device's memory all processes of a job keep taken, together.
 *
 * An allocation has a range of bytes in the ledger. Its owner, and everybody who has it mapped,
 * holds a read lock on that range of this library's own file. So the memory is taken until the last
 * of them lets go or dies, and nothing is left to clean up. Each job has its own part of the file's
 * offsets, and each of its devices a part of that, so that tests can run side by side. */
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/random.h>
#include <unistd.h>

#include "driver.h"

#define DEVICE_SPAN (1LL << 40)
#define JOB_COUNT ((1LL << 62) / DEVICE_SPAN / MOST_DEVICES)

int ledger_file = -1;

/* The ranks of a job have their store in common. Any other process is a job of its own. */
static uint64_t job_number(void) {
    const char *store = getenv("UCOMM_STORE");
    if (!store) return getpid();
    uint64_t hash = 0;
    while (*store) hash = (hash + *store++) * 0x9e3779b97f4a7c15;
    return hash >> 32;
}

static long long first_offset(int device) {
    static long long job;
    if (ledger_file < 0) {
        Dl_info library;
        dladdr(&ledger_file, &library);
        if ((ledger_file = open(library.dli_fname, O_RDONLY | O_CLOEXEC)) < 0) abort();
        job = job_number() % JOB_COUNT;
    }
    return (job * MOST_DEVICES + boards[device]) * DEVICE_SPAN;
}

void set_lock(int file, long long start, long long bytes, bool is_held) {
    struct flock lock = {is_held ? F_RDLCK : F_UNLCK, SEEK_SET, start, bytes};
    if (fcntl(file, F_OFD_SETLK, &lock)) abort();
}

/* Asks in the name of the process, so that it sees the locks of its own open files too. */
long long locked_bytes(int file, long long start, long long end) {
    struct flock lock = {F_WRLCK, SEEK_SET, start, end - start};
    if (start >= end || fcntl(file, F_GETLK, &lock) || lock.l_type == F_UNLCK) return 0;
    long long from = lock.l_start > start ? lock.l_start : start;
    long long to = lock.l_start + lock.l_len < end ? lock.l_start + lock.l_len : end;
    return locked_bytes(file, start, from) + to - from + locked_bytes(file, to, end);
}

/* Ranges follow each other while they can, since the kernel then merges their locks. */
long long enter_in_ledger(int device, long long bytes) {
    static unsigned long long next;
    for (long long first = first_offset(device);; next = 0) {
        if (!next && getrandom(&next, sizeof next, 0) < 0) abort();
        long long start = first + next % (DEVICE_SPAN / 2);
        if (locked_bytes(ledger_file, start, start + bytes)) continue;
        set_lock(ledger_file, start, bytes, true);
        next += bytes;
        return start;
    }
}

void share_in_ledger(const Allocation *allocation) {
    first_offset(allocation->context->device); /* opens the file */
    set_lock(ledger_file, allocation->ledger_offset, allocation->bytes, true);
}

void strike_from_ledger(const Allocation *allocation) {
    for (const Allocation *other = allocations; other; other = other->next)
        if (other != allocation && other->file == allocation->file &&
            other->ledger_offset == allocation->ledger_offset)
            return; /* another context of this process has it mapped */
    set_lock(ledger_file, allocation->ledger_offset, allocation->bytes, false);
}

size_t taken_bytes(int device) {
    long long first = first_offset(device);
    return locked_bytes(ledger_file, first, first + DEVICE_SPAN);
}
