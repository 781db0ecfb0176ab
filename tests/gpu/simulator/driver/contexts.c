/* Primary contexts, and each thread's stack of current ones. */
#include "driver.h"

enum { DEEPEST_STACK = 64 };

Context contexts[MOST_DEVICES] = {{.device = 0}, {.device = 1}, {.device = 2}, {.device = 3}};
Context no_context;
static _Thread_local Context *stack[DEEPEST_STACK];
static _Thread_local int depth;

static bool is_context(const Context *context) {
    return is_handle(&(Arena){sizeof *context, MOST_DEVICES, (char *)contexts}, context);
}

Status current_context(Context **context) {
    REQUIRE(depth, INVALID_CONTEXT);
    *context = stack[depth - 1];
    return (*context)->id ? (*context)->fault : CONTEXT_IS_DESTROYED;
}

void set_fault(Context *context, Status fault, const char *culprit, uintptr_t address) {
    fprintf(stderr, "simulated CUDA driver: %s touched the %s address %#lx on device %d\n", culprit,
            fault == MISALIGNED_ADDRESS ? "misaligned" : "illegal", address, context->device);
    context->fault = fault;
}

static void reset(Context *context) {
    synchronize_device(context);
    if (context->references) return; /* another thread retained it during the wait */
    destroy_streams_and_events(context);
    for (Allocation *allocation = allocations, *next; allocation; allocation = next) {
        next = allocation->next;
        if (allocation->context == context) release(allocation);
    }
    *context = (Context){.device = context->device};
}

API cuDevicePrimaryCtxRetain(Context **context, int device) {
    ENTER();
    TRY(check_device(device));
    *context = &contexts[device];
    if (!contexts[device].id) contexts[device].id = ++statistics.contexts_created;
    contexts[device].references++;
    return SUCCESS;
}

API cuDevicePrimaryCtxRelease_v2(int device) {
    ENTER();
    TRY(check_device(device));
    REQUIRE(contexts[device].references, INVALID_CONTEXT);
    if (--contexts[device].references == 0) reset(&contexts[device]);
    return SUCCESS;
}

API cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    ENTER();
    TRY(check_device(device));
    *flags = contexts[device].flags;
    *is_active = contexts[device].id != 0;
    return SUCCESS;
}

API cuCtxGetCurrent(Context **context) {
    ENTER();
    *context = depth ? stack[depth - 1] : NULL;
    return SUCCESS;
}

API cuCtxSetCurrent(Context *context) {
    ENTER();
    REQUIRE(!context || is_context(context), INVALID_CONTEXT);
    if (depth) depth--;
    if (context) stack[depth++] = context;
    return SUCCESS;
}

API cuCtxPushCurrent_v2(Context *context) {
    ENTER();
    REQUIRE(context, INVALID_VALUE);
    REQUIRE(is_context(context), INVALID_CONTEXT);
    REQUIRE(depth < DEEPEST_STACK, OUT_OF_MEMORY);
    stack[depth++] = context;
    return SUCCESS;
}

API cuCtxPopCurrent_v2(Context **context) {
    ENTER();
    REQUIRE(depth, INVALID_CONTEXT);
    depth--;
    if (context) *context = stack[depth];
    return SUCCESS;
}

API cuCtxGetDevice(int *device) {
    ENTER();
    REQUIRE(depth, INVALID_CONTEXT);
    REQUIRE(stack[depth - 1]->id, CONTEXT_IS_DESTROYED);
    *device = stack[depth - 1]->device;
    return SUCCESS;
}

static Status given_or_current(Context **context) {
    if (!*context && depth) *context = stack[depth - 1];
    REQUIRE(is_context(*context), INVALID_CONTEXT);
    return (*context)->id ? SUCCESS : CONTEXT_IS_DESTROYED;
}

API cuCtxGetId(Context *context, unsigned long long *id) {
    ENTER();
    TRY(given_or_current(&context));
    *id = context->id;
    return SUCCESS;
}

API cuCtxGetApiVersion(Context *context, unsigned *version) {
    ENTER();
    TRY(given_or_current(&context));
    *version = 3020;
    return SUCCESS;
}

API cuCtxSetFlags(unsigned flags) {
    ENTER_CONTEXT(context);
    context->flags = flags;
    return SUCCESS;
}

API cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    ENTER_CONTEXT(context);
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return SUCCESS;
}

API cuCtxEnablePeerAccess(Context *peer, unsigned flags) {
    ENTER_CONTEXT(context);
    REQUIRE(is_context(peer) && peer->id, INVALID_CONTEXT);
    REQUIRE(peer != context && flags == 0, INVALID_VALUE);
    REQUIRE(!(context->peers & 1u << peer->device), PEER_ACCESS_ALREADY_ENABLED);
    context->peers |= 1u << peer->device;
    return SUCCESS;
}

API cuCtxSynchronize(void) {
    ENTER_UNSAFE(context);
    TRY(forbid_if_any_is_captured(context));
    return synchronize_device(context);
}
