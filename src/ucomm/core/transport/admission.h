/* Authenticates UCX's TCP connections: UCX reads from one only after its peer has proven a key.
 *
 * UCX's TCP transport lets any connection write to any address of the process, before a message
 * reaches ucomm, and has no setting against that. So libucs's socket calls are replaced. The
 * connecting side sends a proof ahead of its first bytes, and the accepting side an answer ahead
 * of its own; neither waits for the other. The sockets of other users of UCX in the process are
 * left alone. */

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "transport/keyrings.h"
#include "sys/interpose.h"

/* The states of a socket's handshake. */
enum { UNUSED, LISTENING, AWAITING_PROOF, OWING_ANSWER, AWAITING_ANSWER, REFUSED };

/* The handshake of one socket. A socket that has finished it, or needs none, has no such struct. */
typedef struct {
    int state;
    Keyring *ring;
    size_t received; /* bytes of `incoming` */
    union {
        Proof proof;
        Bits128 answer;
    } incoming;
    int answer_count;
    Bits128 answers[MAX_TAGS]; /* the one to send, or all that would be accepted */
} Admission;

/* The handshakes by descriptor, in pages that never move, so that a look-up needs no lock. */
#define ADMISSIONS_PER_PAGE 4096
#define ADMISSION_PAGES 16384
static Admission **admission_pages[ADMISSION_PAGES];

/* The keyring of the worker that this thread is creating, or NULL. */
static __thread Keyring *opening;
static int (*next_accept)(int, struct sockaddr *, socklen_t *);

static inline Admission **admission_slot(int fd)
{
    unsigned number = (unsigned)fd / ADMISSIONS_PER_PAGE;
    Admission **page =
        number < ADMISSION_PAGES ? __atomic_load_n(&admission_pages[number], __ATOMIC_ACQUIRE) : 0;
    return page == NULL ? NULL : &page[fd % ADMISSIONS_PER_PAGE];
}

static inline Admission *admission_of(int fd)
{
    Admission **slot = admission_slot(fd);
    return slot == NULL ? NULL : __atomic_load_n(slot, __ATOMIC_ACQUIRE);
}

static void end_admission(int fd)
{
    Admission **slot = admission_slot(fd);
    if (slot != NULL)
        free(__atomic_exchange_n(slot, NULL, __ATOMIC_ACQ_REL));
}

/* Starts tracking a socket, and returns it. If memory has run out, closes it and returns -1. */
static int begin_admission(int fd, int state, Keyring *ring)
{
    unsigned number = (unsigned)fd / ADMISSIONS_PER_PAGE;
    Admission *admission = calloc(1, sizeof *admission);
    lock_keyrings();
    if (number < ADMISSION_PAGES && admission_pages[number] == NULL)
        __atomic_store_n(&admission_pages[number],
                         (Admission **)calloc(ADMISSIONS_PER_PAGE, sizeof(Admission *)),
                         __ATOMIC_RELEASE);
    unlock_keyrings();
    if (admission == NULL || admission_slot(fd) == NULL) {
        free(admission);
        close(fd);
        errno = ENOMEM;
        return -1;
    }
    admission->state = state;
    admission->ring = ring;
    __atomic_store_n(admission_slot(fd), admission, __ATOMIC_RELEASE);
    return fd;
}

static int admitting_socket(int domain, int type, int protocol)
{
    int fd = socket(domain, type, protocol);
    end_admission(fd); /* of an earlier socket with this number */
    int is_tcp = (domain == AF_INET || domain == AF_INET6)
                 && (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM;
    return fd >= 0 && is_tcp ? begin_admission(fd, UNUSED, NULL) : fd;
}

/* Binds a listener to the keyring of the worker being created. Any other is not ours to guard. */
static int admitting_listen(int fd, int backlog)
{
    Admission *admission = admission_of(fd);
    SocketAddress place = {0};
    socklen_t length = sizeof place;
    if (listen(fd, backlog) != 0 || getsockname(fd, &place.any, &length) != 0)
        return -1;
    if (admission == NULL)
        return 0;
    lock_keyrings();
    forget_listener(&place);
    int is_noted = opening == NULL || add_listener(opening, &place);
    unlock_keyrings();
    if (opening == NULL) {
        end_admission(fd);
    } else {
        admission->state = LISTENING;
        admission->ring = opening;
    }
    errno = ENOMEM;
    return is_noted ? 0 : -1;
}

static int admitting_accept(int listener, struct sockaddr *address, socklen_t *length)
{
    Admission *admission = admission_of(listener);
    int fd = next_accept(listener, address, length);
    end_admission(fd);
    if (fd < 0 || admission == NULL || admission->state != LISTENING)
        return fd;
    if ((fd = begin_admission(fd, AWAITING_PROOF, admission->ring)) < 0)
        errno = EAGAIN; /* after any other error UCX would stop listening */
    return fd;
}

/* Sends a socket's first bytes, which always fit its buffer. Returns whether all were sent. */
static int send_ahead(int fd, const void *data, size_t length)
{
    ssize_t sent = send(fd, data, length, MSG_NOSIGNAL | MSG_MORE);
    if (sent >= 0 && (size_t)sent != length)
        errno = ECONNRESET;
    return (size_t)sent == length;
}

/* Sends the proof before UCX's connection request, if that is from one of our workers. This
 * function and the next return whether UCX's own bytes may follow, and set errno if not. */
static int send_proof(int fd, Admission *admission, const void *request, size_t request_length)
{
    SocketAddress listener = {0};
    socklen_t length = sizeof listener;
    Proof proof;
    int is_connected = getpeername(fd, &listener.any, &length) == 0;
    lock_keyrings();
    Keyring *ring = keyring_named_in(request, request_length);
    if (ring != NULL && is_connected)
        admission->answer_count = make_proof(ring, &listener, &proof, admission->answers);
    unlock_keyrings();
    if (ring == NULL) {
        end_admission(fd);
        return 1;
    }
    errno = ECONNRESET;
    if (!is_connected || !admission->answer_count || !send_ahead(fd, &proof, sizeof proof))
        return 0;
    admission->state = AWAITING_ANSWER;
    return 1;
}

static int send_any_answer(int fd)
{
    Admission *admission = admission_of(fd);
    if (admission == NULL || admission->state != OWING_ANSWER)
        return 1;
    if (!send_ahead(fd, admission->answers, sizeof *admission->answers))
        return 0;
    end_admission(fd);
    return 1;
}

static ssize_t admitting_send(int fd, const void *data, size_t length, int flags)
{
    Admission *admission = admission_of(fd);
    if (admission != NULL && admission->state == UNUSED && !send_proof(fd, admission, data, length))
        return -1;
    return send_any_answer(fd) ? send(fd, data, length, flags) : -1;
}

static ssize_t admitting_sendmsg(int fd, const struct msghdr *message, int flags)
{
    return send_any_answer(fd) ? sendmsg(fd, message, flags) : -1;
}

static int is_proof_valid(int fd, Admission *admission)
{
    SocketAddress listener = {0};
    socklen_t length = sizeof listener;
    lock_keyrings();
    int is_valid =
        getsockname(fd, &listener.any, &length) == 0
        && accept_proof(admission->ring, &listener, &admission->incoming.proof, admission->answers);
    unlock_keyrings();
    return is_valid;
}

static int is_answer_valid(const Admission *admission)
{
    int is_valid = 0;
    for (int index = 0; index < admission->answer_count; index++)
        is_valid |= same_bits(admission->answers[index], admission->incoming.answer);
    return is_valid;
}

/* Reads and checks the proof or answer before passing data on. To UCX, a refused connection
 * looks as if the other end had closed it. */
static ssize_t admitting_recv(int fd, void *data, size_t length, int flags)
{
    Admission *admission = admission_of(fd);
    int state = admission == NULL ? UNUSED : admission->state;
    if (state == AWAITING_PROOF || state == AWAITING_ANSWER) {
        size_t wanted = state == AWAITING_PROOF ? sizeof(Proof) : sizeof(Bits128);
        while (admission->received < wanted) {
            ssize_t count = recv(fd, (char *)&admission->incoming + admission->received,
                                 wanted - admission->received, MSG_DONTWAIT);
            if (count <= 0)
                return count;
            admission->received += count;
        }
        if (state == AWAITING_PROOF)
            state = admission->state = is_proof_valid(fd, admission) ? OWING_ANSWER : REFUSED;
        else if (is_answer_valid(admission))
            end_admission(fd);
        else
            state = admission->state = REFUSED;
    }
    return state == REFUSED ? 0 : recv(fd, data, length, flags);
}

/* Replaces the socket calls of the library that contains this address. Returns whether it
 * worked. */
static int redirect_socket_calls(uintptr_t inside, void *accept_call)
{
    next_accept = accept_call;
    pthread_atfork(lock_keyrings, unlock_keyrings, unlock_keyrings);
    /* In this order a socket gets a state only once all calls heed it. */
    return redirect(inside, "recv", admitting_recv) && redirect(inside, "send", admitting_send)
           && redirect(inside, "sendmsg", admitting_sendmsg)
           && redirect(inside, "accept", admitting_accept)
           && redirect(inside, "listen", admitting_listen)
           && redirect(inside, "socket", admitting_socket);
}
