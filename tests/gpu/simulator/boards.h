/* How many devices the simulated machine has, for the driver and for NVML. */
#ifndef SIMULATOR_BOARDS_H
#define SIMULATOR_BOARDS_H

#include <stdlib.h>

enum { MOST_DEVICES = 4 };

static inline int board_count(void) {
    int count = atoi(getenv("SIMULATED_GPUS") ?: "2");
    return count < MOST_DEVICES ? count : MOST_DEVICES;
}

#endif
