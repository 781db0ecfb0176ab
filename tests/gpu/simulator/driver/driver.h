/* A simulated CUDA driver. Names and numbers are those of NVIDIA's driver API reference.
 * One lock guards all state; every function declared here expects it to be held. */
#ifndef SIMULATOR_DRIVER_H
#define SIMULATOR_DRIVER_H

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../boards.h"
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
    X(ALREADY_MAPPED, 208)                            \
    X(NO_BINARY_FOR_GPU, 209)                         \
    X(ECC_UNCORRECTABLE, 214)                         \
    X(INVALID_PTX, 218)                               \
    X(OPERATING_SYSTEM, 304)                          \
    X(INVALID_HANDLE, 400)                            \
    X(ILLEGAL_STATE, 401)                             \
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
    X(STREAM_CAPTURE_UNSUPPORTED, 900)                \
    X(STREAM_CAPTURE_INVALIDATED, 901)                \
    X(STREAM_CAPTURE_MERGE, 902)                      \
    X(STREAM_CAPTURE_UNMATCHED, 903)                  \
    X(STREAM_CAPTURE_UNJOINED, 904)                   \
    X(STREAM_CAPTURE_ISOLATION, 905)                  \
    X(STREAM_CAPTURE_IMPLICIT, 906)                   \
    X(CAPTURED_EVENT, 907)                            \
    X(STREAM_CAPTURE_WRONG_THREAD, 908)               \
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
#define ENTER_UNSAFE(context) \
    ENTER_CONTEXT(context);   \
    TRY(forbid_during_capture())
/* For calls that change the device's mappings, which may have to stop all its streams. */
#define ENTER_MAPPING(context) \
    ENTER_UNSAFE(context);     \
    TRY(wait_for_values(context))

extern pthread_mutex_t driver_lock;
extern _Thread_local bool in_host_function;
int lock_driver(void);
void unlock_driver(int *locked);
Status admit(const char *function);
void *zeroed(size_t bytes);
void *grown(void *items, size_t count, size_t item_bytes); /* with room for one more */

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
#define DEVICE_BYTES ((size_t)2 << 30)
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
extern int boards[MOST_DEVICES]; /* the physical device behind each visible one */
extern size_t memory_limits[MOST_DEVICES];
extern Context contexts[MOST_DEVICES];
extern Context no_context; /* for the driver's own work, which no fault stops */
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
    long long ledger_offset;
    int references; /* of imported memory, as is the next */
    uintptr_t owners_start;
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

/* ledger.c */
extern int ledger_file;
void set_lock(int file, long long start, long long bytes, bool is_held);
long long locked_bytes(int file, long long start, long long end);
long long enter_in_ledger(int device, long long bytes);
void share_in_ledger(const Allocation *allocation);
void strike_from_ledger(const Allocation *allocation);
size_t taken_bytes(int device);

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
    size_t owned_bytes;
} Work;

typedef struct Capture Capture;

struct Stream {
    Context *context;
    unsigned long long context_id, queued, finished, last_prompt, last_value_wait;
    bool destroyed, is_blocking;
    int queries, host_functions;
    Work *first, *last;
    Stream *next_busy;
    Capture *capture;
    int lane, last_step; /* in that capture */
};

double now(void);
Mark enqueue(Stream *stream, Work work);
Mark end_of(Stream *stream);
Status query(Mark mark, int *queries);
Status wait_for(Mark mark);
Status wait_for_device(Context *context);
Status synchronize_device(Context *context); /* the same, and counted */
Status wait_for_values(Context *context);
void release_hold(long long hold);
void wake_waiters(void);

/* copies.c */
bool is_usable(Operand operand, Context *context, const char *user);

/* streams.c */
typedef struct {
    Context *context; /* null once destroyed */
    Mark mark;
    int queries;
    Capture *capture; /* in which it was last recorded, if any */
    int step;
} Event;

Status look_up_stream(Stream *handle, Stream **stream);
Status find_stream(Stream *handle, Stream **stream); /* one that may be used just now */
Stream *new_hidden_stream(Context *context);
void set_event(Event *event, Mark mark);
void destroy_streams_and_events(const Context *context);

/* graphs.c and objects.c. A lane is the part of a graph that one stream captured. */
enum { NO_STEP = -1 };
typedef struct {
    Work work;
    int lane, previous, awaited; /* the last two are the steps that it follows */
    Event *external_event;
    bool records; /* that event, instead of waiting for it */
} Step;

typedef struct UserObject UserObject;
typedef struct {
    UserObject *object;
    unsigned count;
} Reference;

typedef struct {
    bool exists, is_being_captured;
    int lane_count, step_count, reference_count;
    Step *steps;
    Reference *references;
} Graph;

Graph *new_graph(void);
Status check_graph(const Graph *graph);
void destroy_graph(Graph *graph);
bool is_node(const Step *step);
void share_objects(const Graph *graph, Graph *copy);
void release_objects(Graph *graph);

/* capture.c. A call that is forbidden also invalidates the captures that forbid it. */
Status forbid_during_capture(void); /* for unsafe calls, as the capture modes say */
Status forbid_if_captured(Stream *stream);
Status forbid_if_any_is_captured(const Context *context);
Status forbid_if_event_is_captured(const Event *event);
Status check_capture(Stream *stream);
Step *capture_step(Stream *stream, Work work);
void capture_record(Stream *stream, Event *event);
Status capture_wait(Stream *stream, const Event *event);
void abandon_capture(Stream *stream);

#endif
