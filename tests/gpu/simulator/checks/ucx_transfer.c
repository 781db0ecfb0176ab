/* Sends active messages by rendezvous between two processes, with UCX set up as ucomm does it.
 *
 *     ucx_transfer BYTES SENDER RECEIVER      each side is KIND:CUDA_VISIBLE_DEVICES
 *
 * KIND is device, pooled, managed, pinned or host. The workers exist before any context does, no
 * context is current while UCX runs, and both sides sleep whenever UCX lets them. Each side prints
 * its role, the bytes it copied (to, from and between devices), and how many contexts it made. */
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "../driver/driver.h"

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "failed: %s\n", #holds), exit(1)))
enum { ROUNDS = 3, LONGEST_SLEEP_MS = 20000 };

int cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuCtxSynchronize(void);
int cuMemAlloc_v2(void **, size_t), cuMemAllocAsync(void **, size_t, void *);
int cuMemAllocManaged(void **, size_t, unsigned), cuMemHostAlloc(void **, size_t, unsigned);
int cuMemcpy(void *, const void *, size_t), simulator_statistics(Statistics *, size_t);

static ucp_worker_h worker;
static void *announced, *context;
static int line;

static void progress_or_sleep(int other_descriptor) {
    struct pollfd watched[] = {{.events = POLLIN}, {other_descriptor, POLLIN}};
    CHECK(ucp_worker_get_efd(worker, &watched[0].fd) == UCS_OK);
    if (!ucp_worker_progress(worker) && ucp_worker_arm(worker) == UCS_OK)
        CHECK(poll(watched, 2, LONGEST_SLEEP_MS) > 0);
}

static void complete(ucs_status_ptr_t request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    if (!request) return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS) progress_or_sleep(-1);
    CHECK(ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
}

static void meet(void) {
    char token = 0;
    CHECK(write(line, &token, 1) == 1);
    while (recv(line, &token, 1, MSG_DONTWAIT) < 0) progress_or_sleep(line);
}

static ucs_status_t on_message(void *unused, const void *header, size_t header_bytes, void *data,
                               size_t bytes, const ucp_am_recv_param_t *details) {
    announced = data;
    return UCS_INPROGRESS;
}

static void on_error(void *unused, ucp_ep_h endpoint, ucs_status_t status) {}

static ucp_ep_h connect_workers(void) {
    ucp_context_h ucx;
    ucp_params_t features = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
    CHECK(ucp_init(&features, NULL, &ucx) == UCS_OK);
    CHECK(ucp_worker_create(ucx, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB,
        .cb = on_message};
    CHECK(ucp_worker_set_am_recv_handler(worker, &handler) == UCS_OK);

    static char address[1 << 16];
    ucp_worker_attr_t ours = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    CHECK(ucp_worker_query(worker, &ours) == UCS_OK);
    CHECK(write(line, ours.address, ours.address_length) > 0);
    CHECK(read(line, address, sizeof address) > 0);
    ucp_ep_h endpoint;
    ucp_ep_params_t peer = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (void *)address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_error}};
    CHECK(ucp_ep_create(worker, &peer, &endpoint) == UCS_OK);
    return endpoint;
}

static void *new_buffer(const char *kind, size_t bytes) {
    void *buffer = NULL;
    if (!strcmp(kind, "host")) return malloc(bytes);
    CHECK(!cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
    if (!strcmp(kind, "device")) cuMemAlloc_v2(&buffer, bytes);
    if (!strcmp(kind, "pooled")) cuMemAllocAsync(&buffer, bytes, NULL);
    if (!strcmp(kind, "managed")) cuMemAllocManaged(&buffer, bytes, 1);
    if (!strcmp(kind, "pinned")) cuMemHostAlloc(&buffer, bytes, 0);
    CHECK(buffer && !cuCtxSynchronize() && !cuCtxSetCurrent(NULL));
    return buffer;
}

static void copy(void *target, const void *source, size_t bytes) {
    if (!context) {
        memcpy(target, source, bytes);
        return;
    }
    CHECK(!cuCtxSetCurrent(context) && !cuMemcpy(target, source, bytes));
    CHECK(!cuCtxSynchronize() && !cuCtxSetCurrent(NULL));
}

static void transfer(bool sends, ucp_ep_h endpoint, void *buffer, size_t bytes) {
    ucp_request_param_t options = {.op_attr_mask = sends ? UCP_OP_ATTR_FIELD_FLAGS : 0,
                                   .flags = UCP_AM_SEND_FLAG_RNDV};
    if (sends) {
        complete(ucp_am_send_nbx(endpoint, 0, NULL, 0, buffer, bytes, &options));
        return;
    }
    while (!announced) progress_or_sleep(-1);
    void *message = announced;
    announced = NULL;
    complete(ucp_am_recv_data_nbx(worker, message, buffer, bytes, &options));
}

static void take_part(bool sends, char *side, size_t bytes) {
    const char *kind = strsep(&side, ":");
    setenv("CUDA_VISIBLE_DEVICES", side, 1);
    ucp_ep_h endpoint = connect_workers();
    void *buffer = new_buffer(kind, bytes);
    char *expected = malloc(bytes), *received = malloc(bytes);
    Statistics before, after;
    long long uploaded = 0, downloaded = 0, direct = 0;
    for (int round = 0; round < ROUNDS; round++) {
        for (size_t index = 0; index < bytes; index++) expected[index] = index % 251 + round;
        if (sends) copy(buffer, expected, bytes);
        meet();
        simulator_statistics(&before, sizeof before);
        transfer(sends, endpoint, buffer, bytes);
        simulator_statistics(&after, sizeof after);
        uploaded += after.host_to_device_bytes - before.host_to_device_bytes;
        downloaded += after.device_to_host_bytes - before.device_to_host_bytes;
        direct += after.device_to_device_bytes - before.device_to_device_bytes;
        copy(received, buffer, bytes);
        CHECK(!memcmp(received, expected, bytes));
    }
    meet();
    printf("%s %lld %lld %lld %lld\n", sends ? "sender" : "receiver", uploaded / ROUNDS,
           downloaded / ROUNDS, direct / ROUNDS, after.contexts_created);
}

int main(int count, char **arguments) {
    int lines[2], status = 0;
    CHECK(count == 4 && !socketpair(AF_UNIX, SOCK_SEQPACKET, 0, lines));
    bool sends = fork() != 0;
    alarm(50);
    line = lines[sends];
    close(lines[!sends]);
    take_part(sends, arguments[sends ? 2 : 3], atol(arguments[1]));
    if (sends) wait(&status);
    return status != 0;
}
