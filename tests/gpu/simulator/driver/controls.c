/* What tests can see and arrange; support/simulator.py wraps and describes these. */
#include "driver.h"

typedef struct Failure {
    struct Failure *next;
    char function[64];
    int calls_left;
    Status status;
} Failure;

typedef struct {
    const char *function;
    long long count;
} Calls;
enum { MOST_FUNCTIONS = 256 };

Statistics statistics;
static Failure *failures;
static Calls calls[MOST_FUNCTIONS];

/* The name is a function's __func__, so its address identifies it. */
void count_call(const char *function) {
    Calls *entry = calls;
    while (entry->function && entry->function != function) entry++;
    *entry = (Calls){function, entry->count + 1};
}

Status planned_failure(const char *function) {
    Status status = SUCCESS;
    for (Failure **link = &failures; *link;) {
        Failure *failure = *link;
        size_t length = strcspn(function, "_");
        bool matches = !strncmp(failure->function, function, length) && !failure->function[length];
        if (matches && --failure->calls_left == 0) {
            status = failure->status;
            *link = failure->next;
            free(failure);
        } else {
            link = &failure->next;
        }
    }
    return status;
}

API simulator_plan_failure(const char *function, int nth, int status) {
    LOCK();
    REQUIRE(nth > 0 && status && strlen(function) < sizeof failures->function, INVALID_VALUE);
    Failure *failure = zeroed(sizeof *failure);
    *failure = (Failure){.next = failures, .calls_left = nth, .status = status};
    strcpy(failure->function, function);
    failures = failure;
    return SUCCESS;
}

API simulator_cancel_failures(int *count) {
    LOCK();
    for (*count = 0; failures; ++*count) {
        Failure *failure = failures;
        failures = failure->next;
        free(failure);
    }
    return SUCCESS;
}

API simulator_statistics(Statistics *result, size_t bytes) {
    LOCK();
    REQUIRE(bytes == sizeof statistics, INVALID_VALUE);
    *result = statistics;
    return SUCCESS;
}

API simulator_calls(Calls *result, size_t bytes) {
    LOCK();
    REQUIRE(bytes == sizeof calls, INVALID_VALUE);
    memcpy(result, calls, bytes);
    return SUCCESS;
}

API simulator_ruin_context(int device, int status) {
    LOCK();
    TRY(check_device(device));
    REQUIRE(contexts[device].id, INVALID_CONTEXT);
    REQUIRE(status, INVALID_VALUE);
    contexts[device].fault = status;
    wake_waiters();
    return SUCCESS;
}

API simulator_reset_peak(void) {
    LOCK();
    statistics.peak_bytes = statistics.allocated_bytes;
    return SUCCESS;
}

API simulator_set_memory_limit(int device, size_t bytes) {
    LOCK();
    REQUIRE(device >= 0 && device < MOST_DEVICES, INVALID_DEVICE);
    memory_limits[device] = bytes;
    return SUCCESS;
}

API simulator_hold(Stream *handle, double seconds, long long *hold) {
    static long long holds;
    ENTER();
    Stream *stream;
    TRY(find_stream(handle, &stream));
    REQUIRE(!stream->capture, NOT_SUPPORTED);
    *hold = ++holds;
    enqueue(stream, (Work){.hold = *hold, .held_until = now() + seconds});
    return SUCCESS;
}

API simulator_release(long long hold) {
    LOCK();
    release_hold(hold);
    return SUCCESS;
}
