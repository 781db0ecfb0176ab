/* The capture of streams' work into graphs. */
#include "driver.h"

enum { GLOBAL, THREAD_LOCAL, RELAXED };

static _Thread_local int thread_mode = GLOBAL;

API cuThreadExchangeStreamCaptureMode(int *mode) {
    ENTER();
    REQUIRE(mode && *mode >= GLOBAL && *mode <= RELAXED, INVALID_VALUE);
    int previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return SUCCESS;
}
