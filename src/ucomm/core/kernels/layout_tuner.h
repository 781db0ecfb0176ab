/* The state of the copy tuner, which picks the faster way to write a peer's shared memory. */
#ifndef UCOMM_LAYOUT_TUNER_H
#define UCOMM_LAYOUT_TUNER_H

#include <stdint.h>

typedef struct {
    int64_t until_trial; /* bytes to write before both ways are timed again */
    int score; /* above 0: use non-temporal stores. All starts as 0. */
} CopyTuner;

#endif
