/* Moves bytes between two processes with no library, matching or check in the way.
 *
 *     bare ROUTE oneway|sendrecv BYTES FRESH SECONDS CORE CORE
 *
 * prints the seconds of one call. The exit status is 2 if the system forbids the route.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 16, SLOT_BYTES = 32768 - 8, HUGE_FROM = 4 << 20, FORBIDDEN = 2 };

typedef struct {
    _Alignas(128) atomic_long number; /* in the same cache line as the first bytes */
    char data[SLOT_BYTES];
} Slot;

/* What one process writes, and the other reads. */
typedef struct {
    _Alignas(128) atomic_long meetings;
    _Alignas(128) atomic_long slots_read;
    Slot slots[SLOTS];
} Side;

static Side *own, *other;
static char *source, *target; /* at the same addresses in both processes */
static long nbytes;
static pid_t peer;
static int connection;

static void require(bool holds, const char *call)
{
    if (!holds) {
        const int status = errno == EPERM || errno == ENOSYS ? FORBIDDEN : 1;
        perror(call);
        exit(status);
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void meet(void)
{
    static long count;
    atomic_store_explicit(&own->meetings, ++count, memory_order_release);
    while (other->meetings < count) {
    }
}

/* Two copies, through shared memory. */
static void by_ring(bool sends, bool receives)
{
    static long written, taken, known_read;
    long sent = sends ? 0 : nbytes, received = receives ? 0 : nbytes;
    while (sent < nbytes || received < nbytes) {
        if (sent < nbytes &&
            (written - known_read < SLOTS || written - (known_read = other->slots_read) < SLOTS)) {
            Slot *slot = &own->slots[written++ % SLOTS];
            const long length = nbytes - sent < SLOT_BYTES ? nbytes - sent : SLOT_BYTES;
            memcpy(slot->data, source + sent, length);
            atomic_store_explicit(&slot->number, written, memory_order_release);
            sent += length;
        }
        const Slot *slot = &other->slots[taken % SLOTS];
        if (received < nbytes && slot->number > taken) {
            const long length = nbytes - received < SLOT_BYTES ? nbytes - received : SLOT_BYTES;
            memcpy(target + received, slot->data, length);
            if (++taken % (SLOTS / 4) == 0)
                atomic_store_explicit(&own->slots_read, taken, memory_order_release);
            received += length;
        }
    }
}

/* One copy by cross-memory attach: the receiver reads up to `split`, and the sender writes on. */
static void copy_once(bool sends, bool receives, long split)
{
    const struct iovec from[] = {{source, split}, {source + split, nbytes - split}};
    const struct iovec to[] = {{target, split}, {target + split, nbytes - split}};
    meet();
    if (receives)
        require(process_vm_readv(peer, to, 1, from, 1, 0) == split, "process_vm_readv");
    if (sends && split < nbytes)
        require(process_vm_writev(peer, from + 1, 1, to + 1, 1, 0) == nbytes - split,
                "process_vm_writev");
    meet();
}

static void by_cma(bool sends, bool receives)
{
    copy_once(sends, receives, nbytes);
}

static void by_cma_from_both_ends(bool sends, bool receives)
{
    copy_once(sends, receives, nbytes / 2);
}

static long moved(long result)
{
    require(result > 0 || (result < 0 && errno == EAGAIN), "the connection");
    return result < 0 ? 0 : result;
}

static void by_socket(bool sends, bool receives)
{
    long sent = sends ? 0 : nbytes, received = receives ? 0 : nbytes;
    while (sent < nbytes || received < nbytes) {
        if (sent < nbytes)
            sent += moved(send(connection, source + sent, nbytes - sent, MSG_DONTWAIT));
        if (received < nbytes)
            received += moved(recv(connection, target + received, nbytes - received, MSG_DONTWAIT));
    }
}

static void connect_on_loopback(int ends[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    const int listener = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    require(!bind(listener, &address, length) && !listen(listener, 1) &&
                !getsockname(listener, &address, &length) && !connect(ends[0], &address, length) &&
                (ends[1] = accept(listener, NULL, NULL)) >= 0,
            "connecting");
    for (int end = 0; end < 2; end++)
        setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    close(listener);
}

static char *map(long length, int sharing)
{
    char *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED, "mmap");
    if (length >= HUGE_FROM) /* as NumPy does */
        madvise(memory, length, MADV_HUGEPAGE);
    return memory;
}

static void on_child_ended(int signal)
{
    int status;
    wait(&status);
    if (status != 0)
        _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 1);
}

/* Forks, binds each process to its core, and returns whether this is the first. */
static bool start_pair(char **cores)
{
    Side *sides = (Side *)map(2 * sizeof(Side), MAP_SHARED);
    int ends[2];
    connect_on_loopback(ends);
    signal(SIGCHLD, on_child_ended);
    const pid_t parent = getpid(), child = fork();
    require(child >= 0, "fork");
    const bool first = child != 0;
    peer = first ? child : parent;
    first ? prctl(PR_SET_PTRACER, child) : prctl(PR_SET_PDEATHSIG, SIGKILL);
    own = &sides[first], other = &sides[!first], connection = ends[first];
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(atoi(cores[first]), &set);
    require(!sched_setaffinity(0, sizeof set, &set), "sched_setaffinity");
    return first;
}

static const struct {
    const char *name;
    void (*move)(bool sends, bool receives);
} ROUTES[] = {{"ring", by_ring},
              {"cma", by_cma},
              {"cma-both", by_cma_from_both_ends},
              {"socket", by_socket}};

int main(int count, char **arguments)
{
    void (*move)(bool, bool) = NULL;
    for (size_t route = 0; count == 8 && route < sizeof ROUTES / sizeof *ROUTES; route++)
        if (!strcmp(arguments[1], ROUTES[route].name))
            move = ROUTES[route].move;
    errno = EINVAL;
    require(move != NULL, "the arguments");
    const bool one_way = !strcmp(arguments[2], "oneway"), fresh = atoi(arguments[4]);
    nbytes = atol(arguments[3]);
    source = map(nbytes, MAP_PRIVATE), target = map(nbytes, MAP_PRIVATE);
    atomic_bool *enough = (atomic_bool *)map(sizeof *enough, MAP_SHARED);
    const bool first = start_pair(arguments + 6);

    double seconds = 0;
    long calls = 1;
    unsigned char value = 1;
    memset(source, value, nbytes);
    for (bool warm = false; !*enough; warm = true) {
        calls *= 2;
        seconds = 0;
        meet();
        double start = now();
        for (long call = 0; call < calls; call++) {
            if (fresh) {
                seconds += now() - start;
                memset(source, ++value, nbytes);
                meet();
                start = now();
            }
            move(first || !one_way, !first || !one_way);
            if (one_way)
                move(!first, first);
        }
        seconds += now() - start;
        if (first)
            *enough = warm && seconds >= atof(arguments[5]);
        meet();
    }
    errno = EIO;
    for (long index = 0; index < nbytes; index++)
        require((unsigned char)target[index] == value, "the result");
    meet();
    if (first)
        printf("%g\n", seconds / calls / (one_way ? 2 : 1));
}
