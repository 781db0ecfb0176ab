/* Streams and events. Only the default streams, and making a handle, need a current context. */
#include "driver.h"

enum { PER_THREAD_HANDLE = 2, NON_BLOCKING = 1 };
enum { DISABLE_TIMING = 2, INTERPROCESS = 4, EXTERNAL = 1 };

static Arena own_streams = {sizeof(Stream)}, hidden_streams = {sizeof(Stream)};
static Arena events = {sizeof(Event)};

static Stream *new_stream(Arena *arena, Context *context, bool is_blocking) {
    Stream *stream = new_handle(arena);
    *stream = (Stream){.context = context, .context_id = context->id, .is_blocking = is_blocking};
    return stream;
}

Stream *new_hidden_stream(Context *context) { return new_stream(&hidden_streams, context, false); }

Status look_up_stream(Stream *handle, Stream **stream) {
    static _Thread_local Stream *thread_streams[MOST_DEVICES];
    if ((uintptr_t)handle > PER_THREAD_HANDLE) {
        REQUIRE(is_handle(&own_streams, handle) && !handle->destroyed, INVALID_HANDLE);
        *stream = handle;
        return handle->context->fault;
    }
    Context *context;
    TRY(current_context(&context));
    Stream **known = (uintptr_t)handle == PER_THREAD_HANDLE ? &thread_streams[context->device]
                                                            : &context->legacy_stream;
    if (!*known || (*known)->context_id != context->id)
        *known = new_stream(&hidden_streams, context, true);
    *stream = *known;
    return SUCCESS;
}

Status find_stream(Stream *handle, Stream **stream) {
    TRY(look_up_stream(handle, stream));
    return check_capture(*stream);
}

void set_event(Event *event, Mark mark) { *event = (Event){event->context, mark}; }

static Status check_event(const Event *event) {
    REQUIRE(is_handle(&events, event) && event->context, INVALID_HANDLE);
    return event->context->fault;
}

static void destroy_stream(Stream *stream) {
    abandon_capture(stream);
    stream->destroyed = true; /* its work still runs if something waits for it */
    statistics.streams--;
}

static void destroy_event(Event *event) {
    event->context = NULL;
    statistics.events--;
}

void destroy_streams_and_events(const Context *context) {
    for (size_t index = 0; index < own_streams.count; index++) {
        Stream *stream = (Stream *)own_streams.items + index;
        if (stream->context == context && !stream->destroyed) destroy_stream(stream);
    }
    for (size_t index = 0; index < events.count; index++) {
        Event *event = (Event *)events.items + index;
        if (event->context == context) destroy_event(event);
    }
}

static Status create_stream(Stream **handle, Context *context, unsigned flags) {
    REQUIRE(handle && flags <= NON_BLOCKING, INVALID_VALUE);
    *handle = new_stream(&own_streams, context, flags != NON_BLOCKING);
    statistics.streams++;
    return SUCCESS;
}

API cuStreamCreate(Stream **handle, unsigned flags) {
    ENTER_CONTEXT(context);
    return create_stream(handle, context, flags);
}

API cuStreamCreateWithPriority(Stream **handle, unsigned flags, int priority) {
    ENTER_CONTEXT(context);
    return create_stream(handle, context, flags);
}

#define ENTER_STREAM(stream) \
    ENTER();                 \
    Stream *stream;          \
    TRY(find_stream(handle, &stream))
#define ENTER_ANY_STREAM(stream) \
    ENTER();                     \
    Stream *stream;              \
    TRY(look_up_stream(handle, &stream))

API cuStreamDestroy_v2(Stream *handle) {
    ENTER_ANY_STREAM(stream);
    REQUIRE(stream == handle, INVALID_HANDLE);
    destroy_stream(stream);
    return SUCCESS;
}

API cuStreamQuery(Stream *handle) {
    ENTER_STREAM(stream);
    TRY(forbid_if_captured(stream));
    TRY(forbid_during_capture());
    return query(end_of(stream), &stream->queries);
}

API cuStreamSynchronize(Stream *handle) {
    ENTER_STREAM(stream);
    TRY(forbid_if_captured(stream));
    TRY(forbid_during_capture());
    return wait_for(end_of(stream));
}

static Status capture_external(Stream *stream, Event *event, bool records) {
    REQUIRE(stream->capture, ILLEGAL_STATE);
    Step *step = capture_step(stream, (Work){0});
    step->external_event = event;
    step->records = records;
    return SUCCESS;
}

API cuStreamWaitEvent(Stream *handle, Event *event, unsigned flags) {
    ENTER_STREAM(stream);
    TRY(check_event(event));
    REQUIRE(flags <= EXTERNAL, INVALID_VALUE);
    if (flags == EXTERNAL) return capture_external(stream, event, false);
    if (stream->capture || event->capture) return capture_wait(stream, event);
    enqueue(stream, (Work){.after = event->mark});
    return SUCCESS;
}

API cuStreamGetCtx(Stream *handle, Context **context) {
    ENTER_ANY_STREAM(stream);
    *context = stream->context;
    return SUCCESS;
}

API cuStreamGetFlags(Stream *handle, unsigned *flags) {
    ENTER_ANY_STREAM(stream);
    *flags = stream->is_blocking ? 0 : NON_BLOCKING;
    return SUCCESS;
}

API cuStreamGetId(Stream *handle, unsigned long long *id) {
    ENTER_ANY_STREAM(stream);
    *id = (uintptr_t)stream;
    return SUCCESS;
}

API cuLaunchHostFunc(Stream *handle, void (*function)(void *), void *data) {
    ENTER_STREAM(stream);
    REQUIRE(function, INVALID_VALUE);
    enqueue(stream, (Work){.host_function = function, .data = data});
    return SUCCESS;
}

API cuStreamAddCallback(Stream *handle, void (*callback)(Stream *, Status, void *), void *data,
                        unsigned flags) {
    ENTER_STREAM(stream);
    REQUIRE(callback && flags == 0, INVALID_VALUE);
    TRY(forbid_if_captured(stream));
    enqueue(stream, (Work){.callback = callback, .handle = handle, .data = data});
    return SUCCESS;
}

API cuEventCreate(Event **event, unsigned flags) {
    ENTER_CONTEXT(context);
    REQUIRE(event && flags < 8 && (!(flags & INTERPROCESS) || flags & DISABLE_TIMING),
            INVALID_VALUE);
    *event = new_handle(&events);
    (*event)->context = context;
    statistics.events++;
    return SUCCESS;
}

API cuEventDestroy_v2(Event *event) {
    ENTER();
    TRY(check_event(event));
    destroy_event(event);
    return SUCCESS;
}

static Status record(Event *event, Stream *stream, unsigned flags) {
    TRY(check_event(event));
    REQUIRE(event->context == stream->context, INVALID_HANDLE);
    REQUIRE(flags <= EXTERNAL, INVALID_VALUE);
    if (flags == EXTERNAL) return capture_external(stream, event, true);
    if (stream->capture)
        capture_record(stream, event);
    else
        set_event(event, enqueue(stream, (Work){0}));
    return SUCCESS;
}

API cuEventRecord(Event *event, Stream *handle) {
    ENTER_STREAM(stream);
    return record(event, stream, 0);
}

API cuEventRecordWithFlags(Event *event, Stream *handle, unsigned flags) {
    ENTER_STREAM(stream);
    return record(event, stream, flags);
}

API cuEventQuery(Event *event) {
    ENTER();
    TRY(check_event(event));
    TRY(forbid_if_event_is_captured(event));
    TRY(forbid_during_capture());
    return query(event->mark, &event->queries);
}

API cuEventSynchronize(Event *event) {
    ENTER();
    TRY(check_event(event));
    TRY(forbid_if_event_is_captured(event));
    TRY(forbid_during_capture());
    return wait_for(event->mark);
}
