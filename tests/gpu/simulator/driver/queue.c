/* Runs the work of streams as late as it can, and only what is being waited for.
 *
 * The thread that waits does the work. A host function counts as waiting, since its caller may
 * sleep until it has run; those, and what precedes them, run on a thread of the driver's. So do
 * writes of values, which anybody may be polling, on a second thread that no host function stops. */
#include <signal.h>
#include <sys/prctl.h>
#include <time.h>

#include "driver.h"

enum { QUERIES_NOT_READY = 2, SHORTEST_TICK_NANOSECONDS = 20000, TICK_NANOSECONDS = 1000000 };

static Stream *busy_streams;
static int host_functions;
static pthread_cond_t work_finished = PTHREAD_COND_INITIALIZER;
static pthread_cond_t host_function_due = PTHREAD_COND_INITIALIZER;
static pthread_cond_t prompt_work_due = PTHREAD_COND_INITIALIZER;
static unsigned long long finished_work;
static double last_use_of_values;

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Nothing announces a change to a word, so it is polled: less often the longer all is quiet. */
static void wait_a_tick(pthread_cond_t *condition) {
    double tick = (now() - last_use_of_values) * 1e9 / 4 + SHORTEST_TICK_NANOSECONDS;
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    time.tv_nsec += tick < TICK_NANOSECONDS ? tick : TICK_NANOSECONDS;
    time.tv_sec += time.tv_nsec / 1000000000;
    time.tv_nsec %= 1000000000;
    pthread_cond_timedwait(condition, &driver_lock, &time);
}

static bool is_for_host(const Work *work) { return work->host_function || work->callback; }

static bool is_reached(Mark mark) { return !mark.stream || mark.stream->finished >= mark.position; }

static void finish_first(Stream *stream) {
    Work *work = stream->first;
    stream->first = work->next;
    stream->finished++;
    finished_work++;
    if (work->has_value || work->is_prompt) last_use_of_values = now();
    free(work->owned);
    free(work);
    if (stream->first) return;
    stream->queries = 0;
    Stream **link = &busy_streams;
    while (*link != stream) link = &(*link)->next_busy;
    *link = stream->next_busy;
}

static bool is_blocked(const Work *work, Context *context) {
    if (context->fault) return false;
    if (work->has_value) return !work->has_value(work, context);
    return work->hold && now() < work->held_until;
}

/* Runs work up to the mark, without blocking, and says whether it got there. */
static bool advance(Mark mark) {
    while (!is_reached(mark)) {
        Work *work = mark.stream->first;
        Context *context = mark.stream->context;
        if (is_for_host(work)) {
            pthread_cond_signal(&host_function_due);
            return false;
        }
        if (is_blocked(work, context) || !advance(work->after)) return false;
        if (work->run && !context->fault) work->run(work, context);
        finish_first(mark.stream);
    }
    return true;
}

static bool run_next_host_function(Stream *stream) {
    Mark before = {stream, stream->finished};
    Work *work = stream->first;
    for (; !is_for_host(work); work = work->next) before.position++;
    if (!advance(before)) return false;
    Status fault = stream->context->fault;
    pthread_mutex_unlock(&driver_lock);
    if (work->callback) work->callback(work->handle, fault, work->data);
    if (work->host_function && !fault) work->host_function(work->data);
    pthread_mutex_lock(&driver_lock);
    host_functions--;
    stream->host_functions--;
    finish_first(stream);
    wake_waiters();
    return true;
}

static bool run_any_host_function(void) {
    /* A stream that runs dry meanwhile leaves the list, but still points to the rest of it. */
    for (Stream *stream = busy_streams; stream; stream = stream->next_busy)
        if (stream->host_functions && run_next_host_function(stream)) return true;
    return false;
}

static void *serve_host_functions(void *unused) {
    in_host_function = true;
    pthread_mutex_lock(&driver_lock);
    for (;;) {
        while (!host_functions) pthread_cond_wait(&host_function_due, &driver_lock);
        wait_a_tick(&host_function_due);
        while (run_any_host_function()) continue;
    }
    return NULL;
}

static void *serve_prompt_work(void *unused) {
    prctl(PR_SET_TIMERSLACK, 1000);
    pthread_mutex_lock(&driver_lock);
    for (;;) {
        unsigned long long before = finished_work;
        bool is_all_done = true;
        for (Stream *stream = busy_streams; stream; stream = stream->next_busy)
            is_all_done &= advance((Mark){stream, stream->last_prompt});
        if (finished_work != before)
            pthread_cond_broadcast(&work_finished);
        else if (is_all_done)
            pthread_cond_wait(&prompt_work_due, &driver_lock);
        else
            wait_a_tick(&prompt_work_due);
    }
    return NULL;
}

static void start_once(bool *has_started, void *(*serve)(void *)) {
    if (*has_started) return;
    pthread_t thread;
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    if (pthread_create(&thread, NULL, serve, NULL)) abort();
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    *has_started = true;
}

static void expect_prompt_work(Stream *stream) {
    static bool has_thread;
    start_once(&has_thread, serve_prompt_work);
    stream->last_prompt = stream->queued;
    pthread_cond_signal(&prompt_work_due);
}

static void expect_host_function(Stream *stream) {
    static bool has_thread;
    start_once(&has_thread, serve_host_functions);
    stream->host_functions++;
    if (host_functions++ == 0) pthread_cond_signal(&host_function_due);
}

static void append(Stream *stream, Work work) {
    Work *added = zeroed(sizeof work);
    *added = work;
    if (stream->first) {
        stream->last->next = added;
    } else {
        stream->first = added;
        stream->next_busy = busy_streams;
        busy_streams = stream;
    }
    stream->last = added;
    stream->queued++;
}

/* The legacy stream and the blocking streams of a context take turns. */
static void take_turn(Stream *stream) {
    Stream *legacy = stream->context->legacy_stream;
    if (!stream->is_blocking) return;
    for (Stream *other = busy_streams; other; other = other->next_busy) {
        bool follows = stream == legacy ? other->is_blocking : other == legacy;
        if (follows && other != stream && other->context == stream->context)
            append(stream, (Work){.after = {other, other->queued}});
    }
}

Mark enqueue(Stream *stream, Work work) {
    if (stream->capture) {
        capture_step(stream, work);
        return (Mark){0};
    }
    take_turn(stream);
    append(stream, work);
    if (is_for_host(&work)) expect_host_function(stream);
    if (work.has_value) stream->last_value_wait = stream->queued;
    if (work.is_prompt) expect_prompt_work(stream);
    if (work.has_value || work.is_prompt) last_use_of_values = now();
    return (Mark){stream, stream->queued};
}

Mark end_of(Stream *stream) {
    if (stream == stream->context->legacy_stream) take_turn(stream);
    return (Mark){stream, stream->queued};
}

static Status outcome(Mark mark) { return mark.stream ? mark.stream->context->fault : SUCCESS; }

Status query(Mark mark, int *queries) {
    if (!is_reached(mark) && *queries < QUERIES_NOT_READY) {
        ++*queries;
        return NOT_READY;
    }
    return advance(mark) ? outcome(mark) : NOT_READY;
}

Status wait_for(Mark mark) {
    while (!advance(mark)) wait_a_tick(&work_finished);
    return outcome(mark);
}

Status wait_for_device(Context *context) {
    Stream everything = {.context = context};
    for (Stream *stream = busy_streams; stream; stream = stream->next_busy)
        if (stream->context == context && stream->context_id)
            append(&everything, (Work){.after = {stream, stream->queued}});
    return wait_for((Mark){&everything, everything.queued});
}

Status synchronize_device(Context *context) {
    statistics.device_synchronizations++;
    return wait_for_device(context);
}

static bool any_waits_for_value(const Context *context) {
    for (Stream *stream = busy_streams; stream; stream = stream->next_busy)
        if (stream->context == context && !advance((Mark){stream, stream->last_value_wait}) &&
            stream->first->has_value)
            return true;
    return false;
}

Status wait_for_values(Context *context) {
    while (any_waits_for_value(context)) wait_a_tick(&work_finished);
    return context->fault;
}

void release_hold(long long hold) {
    for (Stream *stream = busy_streams; stream; stream = stream->next_busy)
        for (Work *work = stream->first; work; work = work->next)
            if (work->hold == hold) work->held_until = 0;
    wake_waiters();
}

void wake_waiters(void) {
    pthread_cond_broadcast(&work_finished);
    pthread_cond_signal(&prompt_work_due);
}
