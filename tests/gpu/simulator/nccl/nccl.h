/* What the parts of the simulated NCCL share. README.md says how they work together. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define API __attribute__((visibility("default")))
#define TRY(call)                    \
    do {                             \
        int failure = (call);        \
        if (failure) return failure; \
    } while (0)

enum { SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE,
       REMOTE_ERROR, IN_PROGRESS };
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, DTYPES };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE, OPERATORS };
enum { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECEIVE };

typedef struct Communicator Communicator;

typedef struct {
    int kind, dtype, op;
    int peer; /* or the root */
    size_t count;
} Signature;

typedef struct {
    char *user; /* the caller's pointer */
    char *host; /* a staged copy, or the same pointer if that is to pinned memory */
    size_t bytes;
} Operand;

typedef struct Operation {
    struct Operation *next;
    Signature signature;
    Communicator *comm;
    void *stream;
    Operand source, target;
    bool is_done;
} Operation;

/* The word by which one stream and the communicator's thread take turns. */
enum { NOT_REACHED, ARRIVED, RELEASED, FINISHED };
typedef struct {
    void *stream;
    atomic_uint *word;
} Gate;

/* A group's operations on one communicator. A captured one runs at each launch of its graph. */
typedef struct Job {
    struct Job *next;
    Communicator *comm;
    Operation *operations;
    Gate *gates;
    int gate_count;
    uint64_t capture; /* its id, or 0 */
    long long runs;
    atomic_bool has_lost_graph, is_broken;
} Job;

enum { GREETING, COLLECTIVE, PAYLOAD, RECEIPT, CHANNELS };
typedef struct {
    int source, channel;
    Signature signature;
    size_t bytes;
} Header;

typedef struct Message {
    struct Message *next;
    size_t moved; /* of the header and data together */
    Header header;
    char data[];
} Message;

typedef struct {
    int outgoing; /* a socket, or one of the next two */
    Message *outbox, *inbox[CHANNELS];
} Peer;
enum { NOT_CONNECTED = -1, GONE = -2 };

typedef struct {
    int socket;
    Header header;
    size_t header_bytes;
    Message *message;
} Incoming;

typedef struct {
    int size;
    char gpu[16], host[256];
} Identity;

/* It is never freed, so that a use after its end can be reported. */
struct Communicator {
    int size, rank;
    bool is_blocking;
    void *context;
    char name[64];
    Identity identity;
    atomic_int error;
    atomic_bool is_joining, is_launching, is_aborted, has_launched;

    pthread_mutex_t lock; /* of the rest */
    Job *jobs, *running;
    int listener, alarm, incoming_count;
    Peer *peers;
    Incoming *incoming;
};

/* entry.c */
int complain(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
int check_driver(int status, const char *call);
#define DRIVER(function, ...) TRY(check_driver(function(__VA_ARGS__), #function))
void *zeroed(size_t bytes);
void start_thread(void *(*run)(void *), void *argument);

/* staging.c */
int open_staging(void);
void *take_staging(size_t bytes);
void return_staging(void *start);

/* launches.c */
int launch(Communicator *comm, Operation *operations);
void free_job(Job *job);
void free_operations(Operation *operations);

/* server.c */
void *serve(void *comm);
void wake(Communicator *comm);

/* network.c */
int open_network(Communicator *comm);
void close_network(Communicator *comm);
void post(Communicator *comm, int peer, int channel, Signature signature, const void *data,
          size_t bytes);
Message *take_message(Communicator *comm, int peer, int channel);
bool have_all_sent(const Communicator *comm, int channel);
bool is_flushed(const Communicator *comm);
void exchange(Communicator *comm, long most_microseconds);

/* operations.c */
void size_operands(Operation *operation);
void start_operation(Operation *operation);
bool finish_operations(Job *job);

/* arithmetic.c */
size_t item_bytes(int dtype);
void reduce(void *target, Message **parts, int part_count, Signature signature);

/* The driver's public functions */
int cuCtxGetCurrent(void **context);
int cuCtxGetDevice(int *device);
int cuCtxPushCurrent_v2(void *context);
int cuCtxPopCurrent_v2(void **context);
int cuDeviceGetUuid(void *uuid, int device);
int cuMemHostRegister_v2(void *start, size_t bytes, unsigned flags);
int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, void *pointer);
int cuMemcpyAsync(void *target, const void *source, size_t bytes, void *stream);
int cuStreamQuery(void *stream);
int cuStreamWaitValue32_v2(void *stream, void *word, uint32_t value, unsigned flags);
int cuStreamWriteValue32_v2(void *stream, void *word, uint32_t value, unsigned flags);
int cuStreamGetCaptureInfo_v2(void *stream, int *state, uint64_t *id, void **graph,
                              void **dependencies, size_t *count);
int cuThreadExchangeStreamCaptureMode(int *mode);
int cuUserObjectCreate(void **object, void *data, void (*destroy)(void *), unsigned count,
                       unsigned flags);
int cuGraphRetainUserObject(void *graph, void *object, unsigned count, unsigned flags);
