/* A simulated CUDA driver. Names and numbers are those of NVIDIA's driver API reference.
 * One lock guards all state; every function declared here expects it to be held. */
#ifndef SIMULATOR_DRIVER_H
#define SIMULATOR_DRIVER_H

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../launch.h"

#define STATUSES(X)                                   \
    X(INVALID_VALUE, 1)                               \
    X(OUT_OF_MEMORY, 2)                               \
    X(NOT_INITIALIZED, 3)                             \
    X(DEINITIALIZED, 4)                               \
    X(NO_DEVICE, 100)                                 \
    X(INVALID_DEVICE, 101)                            \
    X(INVALID_IMAGE, 200)                             \
    X(INVALID_CONTEXT, 201)                           \
    X(NO_BINARY_FOR_GPU, 209)                         \
    X(ECC_UNCORRECTABLE, 214)                         \
    X(INVALID_PTX, 218)                               \
    X(OPERATING_SYSTEM, 304)                          \
    X(INVALID_HANDLE, 400)                            \
    X(NOT_FOUND, 500)                                 \
    X(NOT_READY, 600)                                 \
    X(ILLEGAL_ADDRESS, 700)                           \
    X(LAUNCH_OUT_OF_RESOURCES, 701)                   \
    X(PEER_ACCESS_ALREADY_ENABLED, 704)               \
    X(CONTEXT_IS_DESTROYED, 709)                      \
    X(HOST_MEMORY_ALREADY_REGISTERED, 712)            \
    X(HOST_MEMORY_NOT_REGISTERED, 713)                \
    X(MISALIGNED_ADDRESS, 716)                        \
    X(LAUNCH_FAILED, 719)                             \
    X(NOT_PERMITTED, 800)                             \
    X(NOT_SUPPORTED, 801)                             \
    X(UNKNOWN, 999)

#define DEFINE_STATUS(name, number) name = number,
typedef enum { SUCCESS, STATUSES(DEFINE_STATUS) } Status;

#define API __attribute__((visibility("default"))) Status
#define TRY(call)                       \
    do {                                \
        Status tried = (call);          \
        if (tried) return tried;        \
    } while (0)
#define REQUIRE(condition, status) TRY((condition) ? SUCCESS : (status))

/* entry.c. These macros hold the lock until the function returns. */
#define LOCK() __attribute__((cleanup(unlock_driver))) int locked = lock_driver()
#define ENTER() \
    LOCK();     \
    TRY(admit(__func__))
#define ENTER_CONTEXT(context) \
    ENTER();                   \
    Context *context;          \
    TRY(current_context(&context))

extern pthread_mutex_t driver_lock;
extern _Thread_local bool in_host_function;
int lock_driver(void);
void unlock_driver(int *locked);
Status admit(const char *function);
void *zeroed(size_t bytes);

/* Handles are never reused, so that a stale one is always recognised. */
typedef struct {
    size_t item_bytes, count;
    char *items;
} Arena;
void *new_handle(Arena *arena);
bool is_handle(const Arena *arena, const void *handle);

/* controls.c. The fields are those of Statistics in support/simulator.py. */
typedef struct {
    long long host_to_device_bytes, device_to_host_bytes, device_to_device_bytes, launches;
    long long allocations, allocated_bytes, peak_bytes, pinned_allocations, pinned_bytes;
    long long registrations, ipc_mappings, streams, events, contexts_created;
    long long device_synchronizations;
} Statistics;
extern Statistics statistics;
Status planned_failure(const char *function);
void count_call(const char *function);

/* devices.c and contexts.c. A device has only its primary context. */
enum { MOST_DEVICES = 2 };
typedef struct Stream Stream;
typedef struct {
    unsigned long long id; /* new with each activation; zero while inactive */
    int device, references;
    unsigned flags, peers;
    Status fault; /* once set, it is the answer to every call */
    Stream *legacy_stream;
    size_t used_bytes;
} Context;

extern int device_count;
extern size_t memory_limits[MOST_DEVICES];
extern Context contexts[MOST_DEVICES];
Status find_devices(void);
Status check_device(int device);
Status current_context(Context **context);
void set_fault(Context *context, Status fault, const char *culprit, uintptr_t address);

/* addresses.c */
typedef enum { DEVICE, POOLED, IMPORTED, MANAGED, PINNED, REGISTERED } Kind;
typedef struct Allocation {
    struct Allocation *next;
    uintptr_t start;
    size_t bytes;
    Kind kind;
    Context *context;
    unsigned long long id;
    bool awaits_stream, free_is_queued; /* of pooled memory */
    long long file, file_offset;        /* the inode and place that hold a shadow */
    int references;                     /* of imported memory */
} Allocation;

extern uintptr_t window;
extern Allocation *allocations;
extern int memory_file;
bool in_window(uintptr_t address);
Allocation *allocation_at(uintptr_t address);
char *bytes_at(uintptr_t address);
bool is_reachable(const Allocation *allocation, const Context *context);
Status allocate(Context *context, Kind kind, size_t bytes, Allocation **made);
Allocation *track(Context *context, Kind kind, uintptr_t start, size_t bytes);
uintptr_t map_into_window(int file, long long offset, size_t bytes);
void release(Allocation *allocation);

/* queue.c */
typedef struct {
    Stream *stream;
    unsigned long long position;
} Mark;

typedef struct {
    uintptr_t address;
    unsigned long long allocation_id; /* zero if the memory is not the driver's */
} Operand;

typedef struct Work {
    struct Work *next;
    void (*run)(struct Work *work, Context *context);
    bool (*has_value)(const struct Work *work, Context *context); /* of a wait for a value */
    bool is_prompt; /* runs as soon as it can, though nothing waits for it */
    Mark after;
    double held_until;
    long long hold;
    void (*host_function)(void *data);
    void (*callback)(Stream *handle, Status status, void *data);
    Stream *handle;
    void *data;
    Operand target, source;
    size_t bytes;
    uint64_t value;
    int comparison;
    void *owned; /* freed with the work */
} Work;

struct Stream {
    Context *context;
    unsigned long long context_id, queued, finished, last_prompt;
    bool destroyed, is_blocking;
    int queries, host_functions;
    Work *first, *last;
    Stream *next_busy;
};

double now(void);
Mark enqueue(Stream *stream, Work work);
Mark end_of(Stream *stream);
Status query(Mark mark, int *queries);
Status wait_for(Mark mark);
Status synchronize_device(Context *context);
void release_hold(long long hold);
void wake_waiters(void);

/* copies.c */
bool is_usable(Operand operand, Context *context, const char *user);

/* streams.c */
Status find_stream(Stream *handle, Stream **stream);
void destroy_streams_and_events(const Context *context);

#endif
