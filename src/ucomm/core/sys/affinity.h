/* Moves the calling thread to a less loaded core, without binding it there. */
#ifndef UCOMM_AFFINITY_H
#define UCOMM_AFFINITY_H

#include <limits.h>
#include <sched.h>
#include <stdio.h>

/* Returns the number of runnable threads on the machine, from /proc/loadavg; INT_MAX if unknown.
 * It parses by hand, because fscanf and strtol would tie a wheel to the glibc that it was built
 * with. */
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

/* Moves to an allowed core that has at least two ranks fewer than ours. `cores` has each rank's
 * core, and `here` of them are ours. Nothing happens if the machine has other work, since that
 * may be why the kernel avoids the core. */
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
