/* User objects: a count of references, some held by graphs, and a destructor. */
#include "driver.h"

enum { NO_DESTRUCTOR_SYNC = 1, MOVE = 1 };

struct UserObject {
    void (*destroy)(void *data);
    void *data;
    long long of_caller, of_graphs;
};

static Arena objects = {sizeof(UserObject)};

static Status check_references(const UserObject *object, unsigned count) {
    REQUIRE(is_handle(&objects, object) && object->of_caller + object->of_graphs, INVALID_VALUE);
    return count && count <= INT32_MAX ? SUCCESS : INVALID_VALUE;
}

/* The destructor runs a little later, on a thread of the driver's, and may not call CUDA. */
static void destroy_if_unused(const UserObject *object) {
    static Stream *destructors;
    if (object->of_caller + object->of_graphs) return;
    if (!destructors) destructors = new_hidden_stream(&no_context);
    enqueue(destructors, (Work){.host_function = object->destroy, .data = object->data});
}

static void add_reference(Graph *graph, Reference reference) {
    graph->references = grown(graph->references, graph->reference_count, sizeof reference);
    graph->references[graph->reference_count++] = reference;
    reference.object->of_graphs += reference.count;
}

void share_objects(const Graph *graph, Graph *copy) {
    for (int index = 0; index < graph->reference_count; index++)
        add_reference(copy, graph->references[index]);
}

void release_objects(Graph *graph) {
    for (int index = 0; index < graph->reference_count; index++) {
        Reference reference = graph->references[index];
        reference.object->of_graphs -= reference.count;
        destroy_if_unused(reference.object);
    }
    free(graph->references);
}

API cuUserObjectCreate(UserObject **object, void *data, void (*destroy)(void *), unsigned count,
                       unsigned flags) {
    ENTER();
    REQUIRE(object && destroy && count && count <= INT32_MAX && flags == NO_DESTRUCTOR_SYNC,
            INVALID_VALUE);
    *object = new_handle(&objects);
    **object = (UserObject){destroy, data, count};
    return SUCCESS;
}

API cuUserObjectRetain(UserObject *object, unsigned count) {
    ENTER();
    TRY(check_references(object, count));
    object->of_caller += count;
    return SUCCESS;
}

API cuUserObjectRelease(UserObject *object, unsigned count) {
    ENTER();
    TRY(check_references(object, count));
    REQUIRE(count <= object->of_caller, INVALID_VALUE);
    object->of_caller -= count;
    destroy_if_unused(object);
    return SUCCESS;
}

API cuGraphRetainUserObject(Graph *graph, UserObject *object, unsigned count, unsigned flags) {
    ENTER();
    TRY(check_graph(graph));
    TRY(check_references(object, count));
    REQUIRE(flags == 0 || (flags == MOVE && count <= object->of_caller), INVALID_VALUE);
    if (flags == MOVE) object->of_caller -= count;
    add_reference(graph, (Reference){object, count});
    return SUCCESS;
}
