/* Puts a group's operations on their streams: copy out, wait at a gate, copy back. */
#include <unistd.h>

#include "nccl.h"

enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9 }; /* attributes of a pointer */
enum { HOST_MEMORY = 1, CAPTURE_IS_ACTIVE = 1, EQUAL = 1, NO_DESTRUCTOR_SYNC = 1, MOVE = 1 };
enum { FIRST_LAUNCH_MICROSECONDS = 20000, LAUNCH_MICROSECONDS = 200 };

void free_operations(Operation *operations) {
    while (operations) {
        Operation *operation = operations;
        operations = operation->next;
        for (Operand *operand = &operation->source; operand <= &operation->target; operand++)
            if (operand->host && operand->host != operand->user) return_staging(operand->host);
        free(operation);
    }
}

void free_job(Job *job) {
    free_operations(job->operations);
    for (int index = 0; index < job->gate_count; index++) return_staging(job->gates[index].word);
    free(job->gates);
    free(job);
}

/* Pinned memory is used where it lies, since a copy within the host would block the caller. */
static int place(Operand *operand) {
    static const int attributes[] = {MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL};
    int type = 0, is_managed = 0, device = 0, own_device;
    if (!operand->bytes) return SUCCESS;
    if (operand->user)
        DRIVER(cuPointerGetAttributes, 3, attributes, (void *[]){&type, &is_managed, &device},
               operand->user);
    DRIVER(cuCtxGetDevice, &own_device);
    bool is_pinned = type == HOST_MEMORY && !is_managed;
    if (!type || (!is_pinned && !is_managed && device != own_device))
        return complain(INVALID_ARGUMENT, "device %d cannot reach %p", own_device, operand->user);
    operand->host = is_pinned ? operand->user : take_staging(operand->bytes);
    return SUCCESS;
}

static void provide_gate(Job *job, void *stream) {
    for (int index = 0; index < job->gate_count; index++)
        if (job->gates[index].stream == stream) return;
    job->gates = realloc(job->gates, (job->gate_count + 1) * sizeof(Gate));
    Gate *gate = &job->gates[job->gate_count++];
    *gate = (Gate){stream, take_staging(sizeof *gate->word)};
    *gate->word = NOT_REACHED;
}

static void lose_graph(void *job) { ((Job *)job)->has_lost_graph = true; }

static int tie_to_graph(Job *job) {
    void *graph = NULL, *object;
    for (int index = 0; index < job->gate_count; index++) {
        int state;
        uint64_t id = 0;
        void *stream = job->gates[index].stream;
        DRIVER(cuStreamGetCaptureInfo_v2, stream, &state, &id, &graph, NULL, NULL);
        if (state != CAPTURE_IS_ACTIVE) id = 0;
        if (index && id != job->capture)
            return complain(INVALID_USAGE, "a group's streams are not captured by the same graph");
        job->capture = id;
    }
    if (!job->capture) return SUCCESS;
    DRIVER(cuUserObjectCreate, &object, job, lose_graph, 1, NO_DESTRUCTOR_SYNC);
    DRIVER(cuGraphRetainUserObject, graph, object, 1, MOVE);
    return SUCCESS;
}

static int prepare(Job *job) {
    int unmatched = 0;
    for (Operation *each = job->operations; each; each = each->next) {
        if (each->signature.peer == job->comm->rank)
            unmatched += (each->signature.kind == SEND) - (each->signature.kind == RECEIVE);
        TRY(place(&each->source));
        TRY(place(&each->target));
        provide_gate(job, each->stream);
    }
    if (unmatched) return complain(INVALID_USAGE, "a send to self needs its recv in the group");
    return tie_to_graph(job);
}

static bool is_staged(Operand operand) { return operand.bytes && operand.host != operand.user; }

/* Every stream arrives before any waits, as one may hold up another. */
static int enqueue(const Job *job) {
    const Gate *gates = job->gates, *end = gates + job->gate_count;
    for (const Operation *each = job->operations; each; each = each->next)
        if (is_staged(each->source))
            DRIVER(cuMemcpyAsync, each->source.host, each->source.user, each->source.bytes,
                   each->stream);
    for (const Gate *gate = gates; gate < end; gate++)
        DRIVER(cuStreamWriteValue32_v2, gate->stream, gate->word, ARRIVED, 0);
    for (const Gate *gate = gates; gate < end; gate++)
        DRIVER(cuStreamWaitValue32_v2, gate->stream, gate->word, RELEASED, EQUAL);
    for (const Operation *each = job->operations; each; each = each->next)
        if (is_staged(each->target))
            DRIVER(cuMemcpyAsync, each->target.user, each->target.host, each->target.bytes,
                   each->stream);
    for (const Gate *gate = gates; gate < end; gate++)
        DRIVER(cuStreamWriteValue32_v2, gate->stream, gate->word, FINISHED, 0);
    return SUCCESS;
}

static int submit(Job *job) {
    Communicator *comm = job->comm;
    int status = prepare(job);
    if (status) {
        free_job(job);
        return status;
    }
    pthread_mutex_lock(&comm->lock);
    Job **end = &comm->jobs;
    while (*end) end = &(*end)->next;
    *end = job;
    status = enqueue(job);
    job->is_broken = status != SUCCESS;
    pthread_mutex_unlock(&comm->lock);
    wake(comm);
    return status;
}

static int submit_in_context(Job *job) {
    void *context = job->comm->context;
    DRIVER(cuCtxPushCurrent_v2, context);
    int status = submit(job);
    cuCtxPopCurrent_v2(&context);
    return status;
}

/* The pause is there to catch a caller that does not wait for the launch. */
static void *submit_later(void *job) {
    Communicator *comm = ((Job *)job)->comm;
    bool is_first = !atomic_exchange(&comm->has_launched, true);
    usleep(is_first ? FIRST_LAUNCH_MICROSECONDS : LAUNCH_MICROSECONDS);
    int status = submit_in_context(job);
    if (status) comm->error = status;
    comm->is_launching = false;
    return NULL;
}

int launch(Communicator *comm, Operation *operations) {
    Job *job = zeroed(sizeof *job);
    *job = (Job){.comm = comm, .operations = operations};
    if (comm->is_blocking) return submit_in_context(job);
    comm->is_launching = true;
    start_thread(submit_later, job);
    return IN_PROGRESS;
}
