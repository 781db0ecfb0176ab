/* The capture of streams' work into graphs, and the calls that a capture forbids. */
#include "driver.h"

enum { GLOBAL, THREAD_LOCAL, RELAXED };
enum { NOT_CAPTURING, ACTIVE, INVALIDATED };

struct Capture {
    Capture *next; /* of those that have not ended */
    unsigned long long id;
    int mode;
    pthread_t thread;
    bool is_invalid;
    Graph *graph;     /* null once ended */
    Stream **streams; /* one for each lane of the graph; the first is the origin */
};

static Arena all_captures = {sizeof(Capture)};
static Capture *captures;
static _Thread_local int thread_mode = GLOBAL;

static Status invalidate(Capture *capture, Status status) {
    capture->is_invalid = true;
    return status;
}

Status forbid_during_capture(void) {
    Status status = SUCCESS;
    for (Capture *capture = captures; capture && thread_mode != RELAXED; capture = capture->next) {
        bool is_own = pthread_equal(capture->thread, pthread_self());
        if (is_own ? capture->mode != RELAXED : capture->mode == GLOBAL && thread_mode == GLOBAL)
            status = invalidate(capture, STREAM_CAPTURE_UNSUPPORTED);
    }
    return status;
}

Status forbid_if_captured(Stream *stream) {
    return stream->capture ? invalidate(stream->capture, STREAM_CAPTURE_UNSUPPORTED) : SUCCESS;
}

static bool has_stream(const Capture *capture, const Context *context, bool only_blocking) {
    for (int lane = 0; lane < capture->graph->lane_count; lane++) {
        const Stream *stream = capture->streams[lane];
        if (stream->context == context && (stream->is_blocking || !only_blocking)) return true;
    }
    return false;
}

Status forbid_if_any_is_captured(const Context *context) {
    Status status = SUCCESS;
    for (Capture *capture = captures; capture; capture = capture->next)
        if (has_stream(capture, context, false))
            status = invalidate(capture, STREAM_CAPTURE_UNSUPPORTED);
    return status;
}

Status forbid_if_event_is_captured(const Event *event) {
    return event->capture ? invalidate(event->capture, CAPTURED_EVENT) : SUCCESS;
}

/* The legacy stream would have to wait for a blocking stream that is being captured. */
static Capture *blocker_of(const Stream *stream) {
    if (stream != stream->context->legacy_stream) return NULL;
    Capture *capture = captures;
    while (capture && !has_stream(capture, stream->context, true)) capture = capture->next;
    return capture;
}

Status check_capture(Stream *stream) {
    if (blocker_of(stream)) return invalidate(blocker_of(stream), STREAM_CAPTURE_IMPLICIT);
    return stream->capture && stream->capture->is_invalid ? STREAM_CAPTURE_INVALIDATED : SUCCESS;
}

Step *capture_step(Stream *stream, Work work) {
    Graph *graph = stream->capture->graph;
    graph->steps = grown(graph->steps, graph->step_count, sizeof(Step));
    Step *step = &graph->steps[graph->step_count];
    *step = (Step){work, stream->lane, .previous = stream->last_step, .awaited = NO_STEP};
    stream->last_step = graph->step_count++;
    return step;
}

static void join(Capture *capture, Stream *stream) {
    int lane = capture->graph->lane_count++;
    capture->streams = grown(capture->streams, lane, sizeof(Stream *));
    capture->streams[lane] = stream;
    stream->capture = capture;
    stream->lane = lane;
    stream->last_step = NO_STEP;
}

void capture_record(Stream *stream, Event *event) {
    capture_step(stream, (Work){0});
    event->capture = stream->capture;
    event->step = stream->last_step;
}

Status capture_wait(Stream *stream, const Event *event) {
    Capture *capture = event->capture;
    if (!capture)
        return event->mark.stream ? invalidate(stream->capture, STREAM_CAPTURE_ISOLATION) : SUCCESS;
    REQUIRE(capture->graph, INVALID_VALUE);
    REQUIRE(!capture->is_invalid, STREAM_CAPTURE_INVALIDATED);
    if (stream == stream->context->legacy_stream)
        return invalidate(capture, STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture) join(capture, stream);
    if (stream->capture != capture)
        return invalidate(capture, invalidate(stream->capture, STREAM_CAPTURE_MERGE));
    capture_step(stream, (Work){0})->awaited = event->step;
    return SUCCESS;
}

/* Whether the origin's end comes after all work, and after the start of every other stream. */
static bool is_joined(const Capture *capture) {
    const Graph *graph = capture->graph;
    bool *precedes_end = zeroed(graph->step_count + 1), all_do = true;
    for (int index = graph->step_count - 1; index >= 0; index--) {
        const Step *step = &graph->steps[index];
        if (step->lane == 0 || precedes_end[index]) {
            if (step->previous != NO_STEP) precedes_end[step->previous] = true;
            if (step->awaited != NO_STEP) precedes_end[step->awaited] = true;
        } else if (is_node(step) || step->previous == NO_STEP) {
            all_do = false;
        }
    }
    free(precedes_end);
    return all_do;
}

/* Gives the graph, or destroys it if the capture has failed. */
static Status end(Capture *capture, Graph **result) {
    Status status = capture->is_invalid  ? STREAM_CAPTURE_INVALIDATED
                    : is_joined(capture) ? SUCCESS
                                         : STREAM_CAPTURE_UNJOINED;
    Graph *graph = capture->graph;
    for (int lane = 0; lane < graph->lane_count; lane++) capture->streams[lane]->capture = NULL;
    free(capture->streams);
    capture->graph = NULL;
    Capture **link = &captures;
    while (*link != capture) link = &(*link)->next;
    *link = capture->next;
    graph->is_being_captured = false;
    if (result) *result = status ? NULL : graph;
    if (status || !result) destroy_graph(graph);
    return status;
}

void abandon_capture(Stream *stream) {
    if (stream->capture && stream->lane == 0) end(stream->capture, NULL);
}

API cuStreamBeginCapture_v2(Stream *handle, int mode) {
    ENTER();
    Stream *stream;
    TRY(look_up_stream(handle, &stream));
    REQUIRE(mode >= GLOBAL && mode <= RELAXED, INVALID_VALUE);
    REQUIRE(stream != stream->context->legacy_stream, STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    Capture *capture = new_handle(&all_captures);
    *capture = (Capture){captures, all_captures.count, mode, pthread_self(), .graph = new_graph()};
    captures = capture;
    join(capture, stream);
    return SUCCESS;
}

API cuStreamEndCapture(Stream *handle, Graph **graph) {
    ENTER();
    Stream *stream;
    TRY(look_up_stream(handle, &stream));
    Capture *capture = stream->capture;
    if (graph) *graph = NULL;
    REQUIRE(capture, ILLEGAL_STATE);
    if (stream->lane) return invalidate(capture, STREAM_CAPTURE_UNMATCHED);
    if (capture->mode != RELAXED && !pthread_equal(capture->thread, pthread_self()))
        return invalidate(capture, STREAM_CAPTURE_WRONG_THREAD);
    return end(capture, graph);
}

static Status describe(Stream *handle, int *state, uint64_t *id, Graph **graph) {
    Stream *stream;
    TRY(look_up_stream(handle, &stream));
    REQUIRE(state, INVALID_VALUE);
    REQUIRE(!blocker_of(stream), STREAM_CAPTURE_IMPLICIT);
    Capture *capture = stream->capture;
    *state = !capture ? NOT_CAPTURING : capture->is_invalid ? INVALIDATED : ACTIVE;
    if (*state == ACTIVE && id) *id = capture->id;
    if (*state == ACTIVE && graph) *graph = capture->graph;
    return SUCCESS;
}

API cuStreamIsCapturing(Stream *handle, int *state) {
    ENTER();
    return describe(handle, state, NULL, NULL);
}

/* Nodes have no handles here, so a stream never reports dependencies. */
API cuStreamGetCaptureInfo_v2(Stream *handle, int *state, uint64_t *id, Graph **graph,
                              void **dependencies, size_t *count) {
    ENTER();
    if (dependencies) *dependencies = NULL;
    if (count) *count = 0;
    return describe(handle, state, id, graph);
}

API cuStreamGetCaptureInfo_v3(Stream *handle, int *state, uint64_t *id, Graph **graph,
                              void **dependencies, void **edges, size_t *count) {
    if (edges) *edges = NULL;
    return cuStreamGetCaptureInfo_v2(handle, state, id, graph, dependencies, count);
}

API cuThreadExchangeStreamCaptureMode(int *mode) {
    ENTER();
    REQUIRE(mode && *mode >= GLOBAL && *mode <= RELAXED, INVALID_VALUE);
    int previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return SUCCESS;
}
