/* Messages between the ranks of a communicator, a rank's own included. They go over abstract Unix
 * sockets, which leave nothing behind. A peer that has gone is merely silent. */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "nccl.h"

enum { QUIETLY = SOCK_NONBLOCK | SOCK_CLOEXEC };

static struct sockaddr_un address_of(const Communicator *comm, int rank) {
    struct sockaddr_un address = {AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s-%d", comm->name, rank);
    return address;
}

int open_network(Communicator *comm) {
    struct sockaddr_un address = address_of(comm, comm->rank);
    comm->listener = socket(AF_UNIX, SOCK_STREAM | QUIETLY, 0);
    if (bind(comm->listener, (void *)&address, sizeof address) ||
        listen(comm->listener, SOMAXCONN)) {
        int status = complain(SYSTEM_ERROR, "rank %d cannot listen: %m", comm->rank);
        close(comm->listener);
        return status;
    }
    comm->alarm = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    comm->peers = zeroed(comm->size * sizeof(Peer));
    comm->incoming = zeroed(comm->size * sizeof(Incoming));
    for (int rank = 0; rank < comm->size; rank++) comm->peers[rank].outgoing = NOT_CONNECTED;
    return SUCCESS;
}

static Message *pop(Message **queue) {
    Message *first = *queue;
    if (first) *queue = first->next;
    return first;
}

static void push(Message **queue, Message *message) {
    while (*queue) queue = &(*queue)->next;
    *queue = message;
}

static void empty(Message **queue) {
    while (*queue) free(pop(queue));
}

void close_network(Communicator *comm) {
    for (Peer *peer = comm->peers; peer < comm->peers + comm->size; peer++) {
        if (peer->outgoing >= 0) close(peer->outgoing);
        empty(&peer->outbox);
        for (int channel = 0; channel < CHANNELS; channel++) empty(&peer->inbox[channel]);
    }
    for (int index = 0; index < comm->incoming_count; index++) {
        if (comm->incoming[index].socket >= 0) close(comm->incoming[index].socket);
        free(comm->incoming[index].message);
    }
    close(comm->listener);
    close(comm->alarm);
    comm->alarm = GONE;
}

static Message *new_message(Header header) {
    Message *message = zeroed(sizeof *message + header.bytes);
    message->header = header;
    return message;
}

void post(Communicator *comm, int peer, int channel, Signature signature, const void *data,
          size_t bytes) {
    if (comm->peers[peer].outgoing == GONE) return;
    Message *message = new_message((Header){comm->rank, channel, signature, bytes});
    if (bytes) memcpy(message->data, data, bytes);
    push(&comm->peers[peer].outbox, message);
}

Message *take_message(Communicator *comm, int peer, int channel) {
    return pop(&comm->peers[peer].inbox[channel]);
}

bool have_all_sent(const Communicator *comm, int channel) {
    for (int rank = 0; rank < comm->size; rank++)
        if (!comm->peers[rank].inbox[channel]) return false;
    return true;
}

bool is_flushed(const Communicator *comm) {
    for (int rank = 0; rank < comm->size; rank++)
        if (comm->peers[rank].outbox) return false;
    return true;
}

static void try_to_connect(Communicator *comm, int rank) {
    struct sockaddr_un address = address_of(comm, rank);
    int made = socket(AF_UNIX, SOCK_STREAM | QUIETLY, 0);
    if (connect(made, (void *)&address, sizeof address))
        close(made);
    else
        comm->peers[rank].outgoing = made;
}

static void send_some(Peer *peer) {
    while (peer->outgoing >= 0 && peer->outbox) {
        Message *message = peer->outbox;
        size_t left = sizeof(Header) + message->header.bytes - message->moved;
        char *start = (char *)&message->header + message->moved;
        ssize_t sent = send(peer->outgoing, start, left, MSG_NOSIGNAL);
        if (sent < 0 && errno == EAGAIN) return;
        if (sent < 0) {
            close(peer->outgoing);
            peer->outgoing = GONE;
            empty(&peer->outbox);
        } else if ((size_t)sent == left) {
            free(pop(&peer->outbox));
        } else {
            message->moved += sent;
        }
    }
}

/* Reads up to a length, and says whether it has got there. */
static bool fill(Incoming *from, void *start, size_t *filled, size_t length) {
    while (*filled < length) {
        ssize_t got = recv(from->socket, (char *)start + *filled, length - *filled, 0);
        if (got == 0 || (got < 0 && errno != EAGAIN)) {
            close(from->socket);
            from->socket = GONE;
        }
        if (got <= 0) return false;
        *filled += got;
    }
    return true;
}

static void receive_some(Communicator *comm, Incoming *from) {
    while (from->socket >= 0 && fill(from, &from->header, &from->header_bytes, sizeof(Header))) {
        Message *message = from->message = from->message ?: new_message(from->header);
        if (!fill(from, message->data, &message->moved, from->header.bytes)) return;
        if (from->header.source < comm->size)
            push(&comm->peers[from->header.source].inbox[from->header.channel], message);
        else
            free(message);
        *from = (Incoming){from->socket};
    }
}

/* Waits, without the lock, until something can move or the time is up, and moves it. */
void exchange(Communicator *comm, long most_microseconds) {
    struct pollfd watched[2 * comm->size + 2], *end = watched;
    *end++ = (struct pollfd){comm->alarm, POLLIN};
    if (comm->incoming_count < comm->size) *end++ = (struct pollfd){comm->listener, POLLIN};
    for (int index = 0; index < comm->incoming_count; index++)
        *end++ = (struct pollfd){comm->incoming[index].socket, POLLIN};
    for (int rank = 0; rank < comm->size; rank++) {
        Peer *peer = &comm->peers[rank];
        if (peer->outgoing == NOT_CONNECTED) try_to_connect(comm, rank);
        if (peer->outbox) *end++ = (struct pollfd){peer->outgoing, POLLOUT};
    }
    pthread_mutex_unlock(&comm->lock);
    ppoll(watched, end - watched, &(struct timespec){0, most_microseconds * 1000}, NULL);
    pthread_mutex_lock(&comm->lock);

    eventfd_read(comm->alarm, &(eventfd_t){0});
    for (int rank = 0; rank < comm->size; rank++) send_some(&comm->peers[rank]);
    while (comm->incoming_count < comm->size) {
        int accepted = accept4(comm->listener, NULL, NULL, QUIETLY);
        if (accepted < 0) break;
        comm->incoming[comm->incoming_count++].socket = accepted;
    }
    for (int index = 0; index < comm->incoming_count; index++)
        receive_some(comm, &comm->incoming[index]);
}
