/* What a writer has learnt about the faster way to its readers. It starts as zeros. */
#ifndef UCOMM_LAYOUT_PACE_H
#define UCOMM_LAYOUT_PACE_H

#include <stdint.h>

typedef struct {
    int64_t until_trial; /* bytes */
    int votes;           /* above 0: write past the cache */
} Pace;

#endif
