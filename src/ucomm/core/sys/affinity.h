/* Moves the calling thread to another core, without binding it there. */
#ifndef UCOMM_MIGRATE_H
#define UCOMM_MIGRATE_H

#include <limits.h>
#include <sched.h>
#include <stdio.h>

/* The fourth field. fscanf and strtol would tie a wheel to the glibc that it was compiled on. */
static inline int runnable_threads(void)
{
    int count = 0, field = 0, next;
    FILE *load = fopen("/proc/loadavg", "re");
    if (load) {
        while ((next = fgetc(load)) != EOF && next != '/') {
            if (next == ' ')
                field++;
            else if (field == 3)
                count = 10 * count + (next - '0');
        }
        fclose(load);
    }
    return count > 0 ? count : INT_MAX;
}

/* `cores` has the core of each rank, and `here` of them are on ours. Goes to a core that has at
 * least two fewer, unless the machine has other work, which may be why the kernel avoids it. */
static inline void move_to_emptier_core(const int *cores, int ranks, int here)
{
    cpu_set_t allowed, chosen;
    int emptiest = -1, fewest = here - 1;
    if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0)
        return;
    for (int core = 0, left = CPU_COUNT(&allowed); left > 0; core++) {
        if (!CPU_ISSET(core, &allowed))
            continue;
        int there = 0;
        for (int rank = 0; rank < ranks; rank++)
            there += cores[rank] == core;
        if (there < fewest) {
            fewest = there;
            emptiest = core;
        }
        left--;
    }
    if (emptiest < 0 || runnable_threads() > ranks)
        return;
    CPU_ZERO(&chosen);
    CPU_SET(emptiest, &chosen);
    if (sched_setaffinity(0, sizeof(chosen), &chosen) == 0)
        sched_setaffinity(0, sizeof(allowed), &allowed);
}

#endif
