/* Captured graphs and their launches. Each captured stream is replayed on a stream of its own, so
 * branches are as independent, and as lazy, as they were outside the graph. */
#include "driver.h"

typedef struct {
    Graph *graph; /* a copy; null once destroyed */
    Stream **lanes;
    Mark last_launch;
} Executable;

static Arena graphs = {sizeof(Graph)}, executables = {sizeof(Executable)};

Graph *new_graph(void) {
    Graph *graph = new_handle(&graphs);
    graph->exists = graph->is_being_captured = true;
    return graph;
}

Status check_graph(const Graph *graph) {
    return is_handle(&graphs, graph) && graph->exists ? SUCCESS : INVALID_VALUE;
}

void destroy_graph(Graph *graph) {
    for (int index = 0; index < graph->step_count; index++) free(graph->steps[index].work.owned);
    free(graph->steps);
    release_objects(graph);
    *graph = (Graph){0};
}

bool is_node(const Step *step) {
    const Work *work = &step->work;
    return work->run || work->has_value || work->host_function || step->external_event;
}

static Work copy_of(Work work) {
    if (work.owned) work.owned = memcpy(zeroed(work.owned_bytes), work.owned, work.owned_bytes);
    return work;
}

static Status instantiate(Executable **result, const Graph *graph) {
    TRY(check_graph(graph));
    REQUIRE(result && !graph->is_being_captured, INVALID_VALUE);
    Graph *copy = new_graph();
    copy->lane_count = graph->lane_count;
    copy->step_count = graph->step_count;
    copy->steps = zeroed((graph->step_count + 1) * sizeof(Step));
    for (int index = 0; index < graph->step_count; index++) {
        copy->steps[index] = graph->steps[index];
        copy->steps[index].work = copy_of(graph->steps[index].work);
    }
    share_objects(graph, copy);
    *result = new_handle(&executables);
    **result = (Executable){copy, zeroed(graph->lane_count * sizeof(Stream *))};
    return SUCCESS;
}

API cuGraphInstantiateWithFlags(Executable **result, Graph *graph, unsigned long long flags) {
    ENTER_CONTEXT(context);
    REQUIRE(flags < 16, INVALID_VALUE);
    return instantiate(result, graph);
}

API cuGraphInstantiate_v2(Executable **result, Graph *graph, void **node, char *log, size_t bytes) {
    ENTER_CONTEXT(context);
    return instantiate(result, graph);
}

static Status check_executable(const Executable *executable) {
    return is_handle(&executables, executable) && executable->graph ? SUCCESS : INVALID_VALUE;
}

API cuGraphLaunch(Executable *executable, Stream *handle) {
    ENTER();
    Stream *stream;
    TRY(find_stream(handle, &stream));
    TRY(check_executable(executable));
    TRY(forbid_if_captured(stream));
    const Graph *graph = executable->graph;
    Stream **lanes = executable->lanes;
    lanes[0] = stream;
    for (int lane = 1; lane < graph->lane_count; lane++)
        if (!lanes[lane] || lanes[lane]->context_id != stream->context_id)
            lanes[lane] = new_hidden_stream(stream->context);

    enqueue(stream, (Work){.after = executable->last_launch});
    Mark *marks = zeroed((graph->step_count + 1) * sizeof *marks);
    for (int index = 0; index < graph->step_count; index++) {
        const Step *step = &graph->steps[index];
        Work work = copy_of(step->work);
        Event *event = step->external_event;
        if (step->awaited != NO_STEP) work.after = marks[step->awaited];
        if (event && !step->records) work.after = event->mark;
        marks[index] = enqueue(lanes[step->lane], work);
        if (event && step->records) set_event(event, marks[index]);
    }
    free(marks);
    executable->last_launch = enqueue(stream, (Work){0});
    return SUCCESS;
}

static void destroy_launched_graph(Work *work, Context *context) { destroy_graph(work->data); }

API cuGraphExecDestroy(Executable *executable) {
    ENTER();
    TRY(check_executable(executable));
    Graph *graph = executable->graph;
    Work last = {.run = destroy_launched_graph, .data = graph, .after = executable->last_launch};
    last.is_prompt = true; /* the owner of an object may be waiting for its destructor */
    if (graph->reference_count)
        enqueue(new_hidden_stream(&no_context), last);
    else
        destroy_graph(graph);
    free(executable->lanes);
    executable->graph = NULL;
    return SUCCESS;
}

API cuGraphDestroy(Graph *graph) {
    ENTER();
    TRY(check_graph(graph));
    REQUIRE(!graph->is_being_captured, ILLEGAL_STATE);
    destroy_graph(graph);
    return SUCCESS;
}
