/* A communicator's own thread: it joins the peers, and runs the jobs whose streams have arrived. */
#include <sys/eventfd.h>
#include <unistd.h>

#include "nccl.h"

enum { BUSY_MICROSECONDS = 100, IDLE_MICROSECONDS = 1000, ASLEEP_MICROSECONDS = 500000 };
enum { JOIN_MICROSECONDS = 20000, RELAXED = 2, FIRST_STICKY_STATUS = 700 };
#define PER_THREAD_STREAM ((void *)2)

void wake(Communicator *comm) {
    pthread_mutex_lock(&comm->lock);
    if (comm->alarm >= 0) eventfd_write(comm->alarm, 1);
    pthread_mutex_unlock(&comm->lock);
}

static int check_identities(Communicator *comm) {
    for (int rank = 0; rank < comm->size; rank++) {
        const Identity *one = (Identity *)comm->peers[rank].inbox[GREETING]->data;
        if (one->size != comm->size)
            return complain(INVALID_USAGE, "rank %d counts %d ranks", rank, one->size);
        for (int earlier = 0; earlier < rank; earlier++)
            if (!memcmp(one, comm->peers[earlier].inbox[GREETING]->data, sizeof *one))
                return complain(INVALID_USAGE, "Duplicate GPU detected : rank %d and rank %d",
                                earlier, rank);
    }
    return SUCCESS;
}

static void join(Communicator *comm) {
    for (int rank = 0; rank < comm->size; rank++)
        post(comm, rank, GREETING, (Signature){0}, &comm->identity, sizeof comm->identity);
    while (!comm->is_aborted && !(have_all_sent(comm, GREETING) && is_flushed(comm)))
        exchange(comm, IDLE_MICROSECONDS);
    if (!comm->is_aborted) comm->error = comm->error ?: check_identities(comm);
    comm->is_joining = false;
}

static bool are_all_gates(const Job *job, unsigned state) {
    for (int index = 0; index < job->gate_count; index++)
        if (*job->gates[index].word != state) return false;
    return true;
}

static void release(Job *job) {
    for (int index = 0; index < job->gate_count; index++)
        atomic_compare_exchange_strong(job->gates[index].word, &(unsigned){ARRIVED}, RELEASED);
}

/* Jobs run in the order of their calls, whatever their streams. Each graph has its own order. */
static bool has_turn(const Job *job) {
    for (const Job *earlier = job->comm->jobs; earlier != job; earlier = earlier->next)
        if (earlier->capture == job->capture && earlier->runs <= job->runs) return false;
    return true;
}

static Job *next_job(const Communicator *comm) {
    Job *job = comm->jobs;
    while (job && (job->is_broken || !are_all_gates(job, ARRIVED) || !has_turn(job)))
        job = job->next;
    return job;
}

static void run_jobs(Communicator *comm) {
    if (!comm->running && (comm->running = next_job(comm)))
        for (Operation *each = comm->running->operations; each; each = each->next)
            start_operation(each);
    /* Once its stream has gone on, the process may exit, so nothing may be left to send. */
    if (comm->running && finish_operations(comm->running) && is_flushed(comm)) {
        comm->running->runs++;
        release(comm->running);
        comm->running = NULL;
    }
}

static void free_ended_jobs(Communicator *comm) {
    for (Job **link = &comm->jobs; *link;) {
        Job *job = *link;
        bool has_ended = job->capture ? job->has_lost_graph : are_all_gates(job, FINISHED);
        if (has_ended && job != comm->running) {
            *link = job->next;
            free_job(job);
        } else {
            link = &job->next;
        }
    }
}

/* Nothing announces a stream's arrival, so gates are polled. */
static long patience(const Communicator *comm) {
    for (const Job *job = comm->jobs; job && !comm->running; job = job->next)
        if (!job->capture) return BUSY_MICROSECONDS;
    return comm->jobs ? IDLE_MICROSECONDS : ASLEEP_MICROSECONDS;
}

/* After an abort, every gate opens at once. In a ruined context no stream will reach one. */
static void drain(Communicator *comm) {
    int mode = RELAXED;
    cuThreadExchangeStreamCaptureMode(&mode);
    cuCtxPushCurrent_v2(comm->context);
    comm->running = NULL;
    while (comm->jobs || comm->is_launching) {
        bool is_ruined = cuStreamQuery(PER_THREAD_STREAM) >= FIRST_STICKY_STATUS;
        for (Job *job = comm->jobs; job; job = job->next) {
            release(job);
            if (is_ruined && !job->capture) job->is_broken = true;
        }
        free_ended_jobs(comm);
        pthread_mutex_unlock(&comm->lock);
        usleep(IDLE_MICROSECONDS);
        pthread_mutex_lock(&comm->lock);
    }
}

void *serve(void *argument) {
    Communicator *comm = argument;
    usleep(JOIN_MICROSECONDS); /* to catch a caller that does not wait */
    pthread_mutex_lock(&comm->lock);
    join(comm);
    while (!comm->is_aborted) {
        if (!comm->error) run_jobs(comm);
        free_ended_jobs(comm);
        exchange(comm, patience(comm));
    }
    close_network(comm);
    drain(comm);
    pthread_mutex_unlock(&comm->lock);
    return NULL;
}
