/* NCCL's functions: their checks, groups, and the controls that tests use. */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/random.h>
#include <unistd.h>

#include "nccl.h"

enum { VERSION = 22809, FIRST_WITH_BLOCKING_FIELD = 21400, MOST_FUNCTIONS = 32 };
enum { ID_RANDOM_BYTES = 16, POLL_MICROSECONDS = 200 };

typedef struct {
    char text[128];
} UniqueId;

typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking;
} Config;

typedef struct {
    char name[40];
    long long calls;
    int planned_failure;
} Function;

static const char ID_PREFIX[] = "simulated-nccl-";
static pthread_mutex_t records_lock = PTHREAD_MUTEX_INITIALIZER;
static Function functions[MOST_FUNCTIONS];
static char last_error[512];

static _Thread_local int group_depth, group_error;
static _Thread_local Operation *group;

int complain(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&records_lock);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    fprintf(stderr, "simulated NCCL: %s\n", last_error);
    pthread_mutex_unlock(&records_lock);
    va_end(arguments);
    return status;
}

int check_driver(int status, const char *call) {
    return status ? complain(CUDA_ERROR, "Cuda failure %d in %s", status, call) : SUCCESS;
}

void *zeroed(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) abort();
    return memory;
}

void start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    if (pthread_create(&thread, NULL, run, argument)) abort();
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_detach(thread);
}

static Function *function_named(const char *name) {
    Function *found = functions;
    while (found->name[0] && strcmp(found->name, name))
        if (++found == functions + MOST_FUNCTIONS) abort();
    snprintf(found->name, sizeof found->name, "%s", name);
    return found;
}

static int count_call(const char *name) {
    pthread_mutex_lock(&records_lock);
    Function *function = function_named(name);
    int status = function->planned_failure;
    function->planned_failure = SUCCESS;
    function->calls++;
    pthread_mutex_unlock(&records_lock);
    return status ? complain(status, "a test has made %s fail", name) : SUCCESS;
}

/* Gives the name of the function with this index, and its count; null after the last. */
API const char *simulated_nccl_calls(int index, long long *calls) {
    pthread_mutex_lock(&records_lock);
    bool exists = index < MOST_FUNCTIONS && functions[index].name[0];
    if (exists) *calls = functions[index].calls;
    pthread_mutex_unlock(&records_lock);
    return exists ? functions[index].name : NULL;
}

API void simulated_nccl_fail(const char *name, int status) {
    pthread_mutex_lock(&records_lock);
    function_named(name)->planned_failure = status;
    pthread_mutex_unlock(&records_lock);
}

API int ncclGetVersion(int *version) {
    TRY(count_call(__func__));
    const char *claimed = getenv("UCOMM_SIMULATOR_NCCL_VERSION");
    *version = claimed ? atoi(claimed) : VERSION;
    return SUCCESS;
}

API const char *ncclGetErrorString(int status) {
    static const char *const texts[] = {
        "no error",         "unhandled cuda error", "unhandled system error", "internal error",
        "invalid argument", "invalid usage",        "remote process exited",  "in progress"};
    return status >= 0 && status <= IN_PROGRESS ? texts[status] : "unknown result code";
}

API const char *ncclGetLastError(Communicator *unused) { return last_error; }

API int ncclGetUniqueId(UniqueId *id) {
    TRY(count_call(__func__));
    unsigned char random[ID_RANDOM_BYTES];
    if (getrandom(random, sizeof random, 0) < 0) return complain(SYSTEM_ERROR, "getrandom failed");
    *id = (UniqueId){0};
    char *end = stpcpy(id->text, ID_PREFIX);
    for (int index = 0; index < ID_RANDOM_BYTES; index++)
        end += sprintf(end, "%02x", random[index]);
    id->text[sizeof id->text - 1] = 1; /* so that an id which was cut at a null is noticed */
    return SUCCESS;
}

static int state_of(Communicator *comm) {
    bool is_busy = comm->is_joining || comm->is_launching; /* first, as errors are set before */
    return comm->error ?: is_busy ? IN_PROGRESS : SUCCESS;
}

static int check_alive(const Communicator *comm) {
    if (!comm) return complain(INVALID_ARGUMENT, "comm argument is NULL");
    return comm->is_aborted ? complain(INVALID_ARGUMENT, "comm has been aborted") : SUCCESS;
}

static int identify(Communicator *comm) {
    int device;
    DRIVER(cuCtxGetDevice, &device);
    DRIVER(cuCtxGetCurrent, &comm->context);
    DRIVER(cuDeviceGetUuid, comm->identity.gpu, device);
    snprintf(comm->identity.host, sizeof comm->identity.host, "%s", getenv("NCCL_HOSTID") ?: "");
    comm->identity.size = comm->size;
    return SUCCESS;
}

API int ncclCommInitRankConfig(Communicator **result, int size, UniqueId id, int rank,
                               const Config *config) {
    TRY(count_call(__func__));
    if (config && (config->size < sizeof *config || config->magic != 0xcafebeef))
        return complain(INVALID_ARGUMENT, "ncclConfig_t argument not initialized");
    if (rank < 0 || rank >= size)
        return complain(INVALID_ARGUMENT, "Invalid rank requested : %d/%d", rank, size);
    if (strncmp(id.text, ID_PREFIX, strlen(ID_PREFIX)) || id.text[sizeof id.text - 1] != 1)
        return complain(INVALID_ARGUMENT, "this id is not from ncclGetUniqueId");
    Communicator *comm = zeroed(sizeof *comm);
    *comm = (Communicator){size, rank, .is_joining = true, .lock = PTHREAD_MUTEX_INITIALIZER};
    comm->is_blocking = !config || config->version < FIRST_WITH_BLOCKING_FIELD || config->blocking;
    memcpy(comm->name, id.text, sizeof comm->name - 1);
    int status = identify(comm) ?: open_staging() ?: open_network(comm);
    if (status) {
        free(comm);
        return status;
    }
    *result = comm;
    start_thread(serve, comm);
    if (!comm->is_blocking) return IN_PROGRESS;
    while (comm->is_joining) usleep(POLL_MICROSECONDS);
    return comm->error;
}

API int ncclCommGetAsyncError(Communicator *comm, int *status) {
    TRY(count_call(__func__));
    TRY(check_alive(comm));
    *status = state_of(comm);
    return SUCCESS;
}

static bool has_live_jobs(Communicator *comm) {
    pthread_mutex_lock(&comm->lock);
    Job *job = comm->jobs;
    while (job && job->is_broken) job = job->next;
    pthread_mutex_unlock(&comm->lock);
    return job;
}

API int ncclCommAbort(Communicator *comm) {
    TRY(count_call(__func__));
    if (!comm) return SUCCESS;
    TRY(check_alive(comm));
    comm->is_aborted = true;
    wake(comm);
    while (comm->is_joining || comm->is_launching || has_live_jobs(comm)) usleep(POLL_MICROSECONDS);
    return SUCCESS;
}

API int ncclCommDestroy(Communicator *comm) {
    TRY(count_call(__func__));
    if (!comm) return SUCCESS;
    TRY(check_alive(comm));
    while (comm->is_joining || comm->is_launching || has_live_jobs(comm)) usleep(POLL_MICROSECONDS);
    comm->is_aborted = true;
    wake(comm);
    return SUCCESS;
}

/* Takes one communicator's operations out of the group, in their order. */
static Operation *extract(const Communicator *comm) {
    Operation *taken = NULL, **end = &taken;
    for (Operation **link = &group; *link;) {
        Operation *operation = *link;
        if (operation->comm != comm) {
            link = &operation->next;
            continue;
        }
        *link = operation->next;
        operation->next = NULL;
        *end = operation;
        end = &operation->next;
    }
    return taken;
}

static int end_group(void) {
    if (--group_depth) return SUCCESS;
    int status = group_error;
    group_error = SUCCESS;
    while (group) {
        Communicator *comm = group->comm;
        if (status == SUCCESS || status == IN_PROGRESS)
            status = launch(comm, extract(comm)) ?: status;
        else
            free_operations(extract(comm));
    }
    return status;
}

API int ncclGroupStart(void) {
    TRY(count_call(__func__));
    group_depth++;
    return SUCCESS;
}

API int ncclGroupEnd(void) {
    int planned = count_call(__func__);
    if (!group_depth) return complain(INVALID_USAGE, "ncclGroupEnd: not in a group call.");
    group_error = group_error ?: planned;
    return end_group();
}

static int check_operation(Communicator *comm, Signature asked) {
    if (state_of(comm) == IN_PROGRESS)
        return complain(INVALID_ARGUMENT, "Attempt to use communicator before the previous "
                                          "operation returned ncclSuccess");
    TRY(comm->error);
    if (asked.dtype < 0 || asked.dtype >= DTYPES)
        return complain(INVALID_ARGUMENT, "invalid type %d", asked.dtype);
    if (asked.op < 0 || asked.op >= OPERATORS)
        return complain(INVALID_ARGUMENT, "invalid reduction operation %d", asked.op);
    if (asked.peer < 0 || asked.peer >= comm->size)
        return complain(INVALID_ARGUMENT, "invalid root or peer %d", asked.peer);
    return SUCCESS;
}

static int add(const char *name, Signature asked, const void *source, void *target,
               Communicator *comm, void *stream) {
    group_depth++;
    int status = count_call(name) ?: check_alive(comm) ?: check_operation(comm, asked);
    if (status) {
        group_error = group_error ?: status;
        if (comm && !comm->is_blocking) comm->error = status;
    } else if (asked.count || asked.kind >= SEND) { /* empty collectives are dropped */
        Operation **end = &group;
        while (*end) end = &(*end)->next;
        *end = zeroed(sizeof **end);
        **end = (Operation){NULL, asked, comm, stream, {(char *)source}, {target}};
        size_operands(*end);
    }
    return end_group() ?: status;
}

API int ncclAllReduce(const void *source, void *target, size_t count, int dtype, int op,
                      Communicator *comm, void *stream) {
    Signature asked = {ALL_REDUCE, dtype, op, 0, count};
    return add(__func__, asked, source, target, comm, stream);
}

API int ncclReduce(const void *source, void *target, size_t count, int dtype, int op, int root,
                   Communicator *comm, void *stream) {
    Signature asked = {REDUCE, dtype, op, root, count};
    return add(__func__, asked, source, target, comm, stream);
}

API int ncclReduceScatter(const void *source, void *target, size_t count, int dtype, int op,
                          Communicator *comm, void *stream) {
    Signature asked = {REDUCE_SCATTER, dtype, op, 0, count};
    return add(__func__, asked, source, target, comm, stream);
}

API int ncclBroadcast(const void *source, void *target, size_t count, int dtype, int root,
                      Communicator *comm, void *stream) {
    Signature asked = {BROADCAST, dtype, SUM, root, count};
    return add(__func__, asked, source, target, comm, stream);
}

API int ncclAllGather(const void *source, void *target, size_t count, int dtype, Communicator *comm,
                      void *stream) {
    Signature asked = {ALL_GATHER, dtype, SUM, 0, count};
    return add(__func__, asked, source, target, comm, stream);
}

API int ncclSend(const void *source, size_t count, int dtype, int peer, Communicator *comm,
                 void *stream) {
    return add(__func__, (Signature){SEND, dtype, SUM, peer, count}, source, NULL, comm, stream);
}

API int ncclRecv(void *target, size_t count, int dtype, int peer, Communicator *comm,
                 void *stream) {
    return add(__func__, (Signature){RECEIVE, dtype, SUM, peer, count}, NULL, target, comm, stream);
}
