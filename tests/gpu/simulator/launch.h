/* What the driver and the kernels that were compiled for the host know of each other. */
#ifndef SIMULATOR_LAUNCH_H
#define SIMULATOR_LAUNCH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Device addresses lie in a window that is never accessible. Their bytes are WINDOW_BYTES
 * further on, in the shadow. The window is dealt out in slots. */
#define SLOT_BYTES ((uintptr_t)1 << 21)
#define SLOT_COUNT ((uintptr_t)1 << 16)
#define WINDOW_BYTES (SLOT_BYTES * SLOT_COUNT)

typedef struct {
    uintptr_t start, end;
} Range;

typedef enum { FAULT_NONE, FAULT_ILLEGAL, FAULT_MISALIGNED } Fault;

typedef struct {
    const char *name;
    void *code;
    unsigned grid[3], block[3];
    uintptr_t window;
    /* The memory around an address that the kernel may touch; empty if there is none. */
    Range (*permitted)(uintptr_t address);
    uintptr_t faulty_address;
    uintptr_t arguments[4096 / sizeof(uintptr_t)];
} Launch;

/* Zero for a kernel whose arguments are unknown. */
size_t kernel_argument_bytes(const char *name);
Fault run_grid(Launch *launch);

#endif
