"""Learns that a peer has left or failed, from *liveness sockets* and from the store."""

from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport calloc, free
from posix.unistd cimport _exit, close, read

from ucomm.core.p2p.progress cimport drive
from ucomm.core.sys.sockets cimport (
    MSG_DONTWAIT, MSG_NOSIGNAL, MSG_WAITALL, SHUT_RDWR, SOCK_CLOEXEC, accept4, recv, send, shutdown)
from ucomm.core.sys.system cimport (
    POLLIN, compare_and_swap, eventfd_write, load_acquire, pollfd, ppoll, sched_yield,
    store_release, timespec)
from ucomm.core.sys.threads cimport start_native_thread
from ucomm.core.transport.dispatch cimport disconnect
from ucomm.core.transport.engine cimport (
    PEER_FAILED, PEER_LEFT, Engine, Peer, lock, unlock, unlock_after_change)
from ucomm.core.transport.peer_state cimport set_peer_state
from ucomm.core.transport.ucx_endpoint cimport orphan_ucx_requests


# Detects that a peer has left or failed, by means of idle *liveness sockets*.
#
# A ring never shows that its writer is dead, and UCX takes seconds to notice that a peer is, or has
# given up its engine. So the ranks of a host hold Unix sockets to each other, which a
# native thread polls. A peer that leaves normally sends one byte first; any other hang-up is a
# failure. Ranks of different jobs share no store, so they hold such sockets across hosts too.

cdef enum:
    DRAINING_ROUNDS = 1000  # of progress; enough for all that a transport can hold of one peer

cdef enum:  # the one-byte messages on a liveness socket
    DISCONNECT = 1  # the sender has left normally
    FINALIZING  # it is finalizing, and needs this engine to make progress

cdef enum:  # nanoseconds between rounds of progress for a finalizing peer
    SHORTEST_NAP = 200000
    LONGEST_NAP = 50000000

cdef enum:  # the states of the monitor thread's lock-free access to a Peer
    ALLOWED
    WRITING
    ENDED

# The peer at the other end of one socket.
cdef struct WatchedPeer:
    Peer* peer
    int64_t access  # ALLOWED, WRITING or ENDED
    int peer_index
    bint finalizing  # it has said that it is finalizing

# The sockets that one monitor thread polls: those of this host, or those to one other job. The
# engine's lock guards it.
cdef struct PeerSockets:
    PeerSockets* older  # the next in the engine's list
    Engine* engine
    int listener  # never accepts before we leave; peers' connections wait in its backlog
    bint shared  # there is no listener, and each socket serves both of its ends
    int count
    pollfd* sockets  # `fd` is negative once closed
    WatchedPeer* peers  # one for each socket


cdef int monitor_peers(Engine* engine, int listener, dict sockets) except -1:
    """Start monitoring ``sockets``, a descriptor by peer index.

    ``listener`` may be -1. The descriptors belong to the engine from now on.
    """
    cdef PeerSockets* monitor = <PeerSockets*>calloc(1, sizeof(PeerSockets))
    cdef int count = len(sockets)
    cdef pollfd* fds = <pollfd*>calloc(count, sizeof(pollfd) + sizeof(WatchedPeer))
    cdef int index
    if monitor == NULL or fds == NULL:
        free(monitor)
        free(fds)
        raise MemoryError()
    monitor[0] = PeerSockets(
        NULL, engine, listener, listener < 0, count, fds, <WatchedPeer*>(fds + count))
    for index, (peer_index, connection) in enumerate(sockets.items()):
        monitor.peers[index].peer_index = peer_index
        fds[index] = pollfd(connection, POLLIN, 0)
    lock(engine)
    for index in range(count):
        monitor.peers[index].peer = engine.peers[monitor.peers[index].peer_index]
    monitor.older = <PeerSockets*>engine.peer_sockets
    engine.peer_sockets = monitor
    unlock(engine)
    start_native_thread(run_monitor, monitor)
    return 0


cdef void handle_peer_exit(Engine* engine, int peer_index, int64_t departure) noexcept nogil:
    """Receive what the peer had sent, then set its state, disconnect, and fail its transfers."""
    cdef Peer* peer
    cdef int _
    for _ in range(DRAINING_ROUNDS):  # what it sent is still delivered
        if not drive(engine):
            break
    lock(engine)
    if engine.worker != NULL:
        peer = engine.peers[peer_index]
        set_peer_state(peer, departure)
        disconnect(peer)
        orphan_ucx_requests(peer)
    unlock_after_change(engine)
    drive(engine)


cdef void record_lost(WatchedPeer* watched) noexcept nogil:
    """Flag a peer as failed without taking the engine's lock.

    The lock's holder may be blocked in CUDA, on a stream that waits for this very peer.
    """
    if compare_and_swap(&watched.access, ALLOWED, WRITING):
        store_release(&watched.peer.lost, PEER_FAILED)
        store_release(&watched.access, ENDED)


cdef void end_access(WatchedPeer* watched) noexcept nogil:
    """End the monitor thread's access to a peer, which may be freed before that thread ends."""
    compare_and_swap(&watched.access, ALLOWED, ENDED)
    while load_acquire(&watched.access) != ENDED:
        sched_yield()


cdef void read_socket(PeerSockets* monitor, int index) noexcept nogil:
    """Read a socket that has become readable, and act on its message or its closing."""
    cdef int connection = monitor.sockets[index].fd
    cdef char message = 0
    read(connection, &message, 1)
    if message == FINALIZING:
        monitor.peers[index].finalizing = True
        return
    if message != DISCONNECT:
        record_lost(&monitor.peers[index])
    handle_peer_exit(monitor.engine, monitor.peers[index].peer_index, PEER_LEFT
                     if message == DISCONNECT else PEER_FAILED)
    lock(monitor.engine)
    monitor.sockets[index].fd = -1
    close(connection)
    unlock(monitor.engine)


cdef void* run_monitor(void* argument) noexcept nogil:
    """Thread body: poll the sockets until all are closed, making progress for finalizing peers."""
    cdef PeerSockets* monitor = <PeerSockets*>argument
    cdef timespec nap = timespec(0, SHORTEST_NAP)
    cdef bint watching = True
    cdef bint awaited
    cdef int index
    while watching:
        watching = awaited = False
        for index in range(monitor.count):
            if monitor.sockets[index].fd >= 0 and monitor.sockets[index].revents:
                read_socket(monitor, index)
            if monitor.sockets[index].fd >= 0:
                watching = True
                awaited |= monitor.peers[index].finalizing
        if not awaited or drive(monitor.engine):
            nap.tv_nsec = SHORTEST_NAP
        else:
            nap.tv_nsec = min(nap.tv_nsec + nap.tv_nsec // 4, LONGEST_NAP)
        if watching:
            ppoll(monitor.sockets, monitor.count, &nap if awaited else NULL, NULL)
    retire(monitor)
    return NULL


cdef void retire(PeerSockets* monitor) noexcept nogil:
    """Free what the monitor thread used, as it ends."""
    cdef Engine* engine = monitor.engine
    cdef PeerSockets** place = <PeerSockets**>&engine.peer_sockets
    lock(engine)
    monitor.count = 0
    free(monitor.sockets)
    if monitor.shared:
        while place[0] != monitor:
            place = &place[0].older
        place[0] = monitor.older
        free(monitor)
    unlock(engine)


cdef void send_byte(int connection, char message) noexcept nogil:
    send(connection, &message, 1, MSG_NOSIGNAL | MSG_DONTWAIT)


cdef void announce_finalizing(Engine* engine) noexcept nogil:
    """Tell the ranks of other jobs that this one is finalizing.

    Their monitor threads then make progress, since their programs might make no call for hours.
    """
    cdef PeerSockets* monitor = <PeerSockets*>engine.peer_sockets
    cdef int index
    while monitor != NULL:
        for index in range(monitor.count if monitor.shared else 0):
            send_byte(monitor.sockets[index].fd, FINALIZING)
        monitor = monitor.older


cdef void close_peer_sockets(Engine* engine) noexcept nogil:
    """Tell the peers that this rank has left normally, and let its monitor threads end."""
    cdef PeerSockets* monitor = <PeerSockets*>engine.peer_sockets
    cdef int index
    while monitor != NULL:
        if monitor.listener >= 0:
            answer_backlog(monitor.listener)
            monitor.listener = -1
        for index in range(monitor.count):
            end_access(&monitor.peers[index])
            if monitor.shared:
                send_byte(monitor.sockets[index].fd, DISCONNECT)
            shutdown(monitor.sockets[index].fd, SHUT_RDWR)
        monitor = monitor.older


cdef void answer_backlog(int listener) noexcept nogil:
    """Accept every waiting connection, say that this rank has left, and close the listener."""
    shutdown(listener, SHUT_RDWR)  # refuses latecomers, and keeps the backlog
    cdef int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC)
    while connection >= 0:
        send_byte(connection, DISCONNECT)
        close(connection)
        connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC)
    close(listener)


cdef void disown_peer_sockets(Engine* engine) noexcept nogil:
    """Close the sockets in a forked child, which would otherwise hide its parent's death."""
    cdef PeerSockets* monitor = <PeerSockets*>engine.peer_sockets
    cdef int index
    while monitor != NULL:
        close(monitor.listener)
        for index in range(monitor.count if monitor.shared else 0):
            close(monitor.sockets[index].fd)
        monitor = monitor.older
    engine.peer_sockets = NULL


# Receives the store's events: a rank has left, failed or aborted, or a state dump is wanted.
#
# They arrive on one otherwise idle connection, whose closing in turn tells the store that this rank
# is gone. The kernel sends the keepalives and a native thread reads, so neither needs the GIL.
# ``bootstrap/store/protocol.py`` has the other end of the format.

cdef extern from "<stdio.h>" nogil:
    int dprintf(int fd, const char* text, ...)

cdef enum:  # kinds of event
    LEFT = 1
    FAILED
    ABORTED
    DUMP  # print what this rank is doing
    GIVE_UP  # stop waiting, at exit, for collectives that cannot finish

# One event, as the store sends it.
cdef struct StoreEvent:
    int32_t kind
    int32_t rank
    int32_t value  # the exit status, for ABORTED

# The store's message for a rank that leaves normally
cdef const char* STORE_DISCONNECT = b"\0\0\0\1\x0a"


cdef void monitor_store(Engine* engine, int connection) noexcept nogil:
    """Take over the connection, and start the thread that reads it."""
    engine.store_socket = connection
    start_native_thread(read_events, engine)


cdef void ask_for_dump(Engine* engine, int rank) noexcept nogil:
    """Wake the watchdog thread to print the rank's state; say why if it cannot run."""
    cdef pollfd connection = pollfd(engine.store_socket, POLLIN, 0)
    cdef timespec timeout = timespec(1, 0)
    lock(engine)
    engine.dump_wanted = True
    if engine.worker != NULL:
        eventfd_write(engine.watchdog_fd, 1)
    unlock(engine)
    if engine.finalizing:
        dprintf(2, "ucomm: rank %d has finished, and waits for its last transfers\n", rank)
    elif ppoll(&connection, 1, &timeout, NULL) == 0 and engine.dump_wanted:
        dprintf(2, "ucomm: rank %d is in a call that holds the GIL; its stack will follow\n", rank)


cdef void handle_event(Engine* engine, const StoreEvent* event) noexcept nogil:
    if event.kind == ABORTED:
        dprintf(2, "ucomm: ending, because rank %d has aborted the job\n", event.rank)
        _exit(event.value)
    elif event.kind == DUMP:
        ask_for_dump(engine, event.rank)
    elif event.kind == GIVE_UP:
        dprintf(2, "ucomm: rank %d has finished, and gives up a collective that it never waited "
                "for: the others cannot join it\n", event.rank)
        engine.giving_up = True
    elif 0 <= event.rank < engine.peer_count:
        handle_peer_exit(engine, event.rank, PEER_LEFT if event.kind == LEFT else PEER_FAILED)


cdef void* read_events(void* argument) noexcept nogil:
    """Thread body: handle events until the connection closes, and then mark the store as lost."""
    cdef Engine* engine = <Engine*>argument
    cdef StoreEvent event
    while recv(engine.store_socket, &event, sizeof(event), MSG_WAITALL) == sizeof(event):
        handle_event(engine, &event)
    lock(engine)
    close(engine.store_socket)
    engine.store_socket = -1
    engine.store_lost = True
    unlock_after_change(engine)
    return NULL


cdef void close_store_socket(Engine* engine) noexcept nogil:
    """Tell the store that this rank has left normally, and let the thread end."""
    if engine.store_socket >= 0:
        send(engine.store_socket, STORE_DISCONNECT, 5, MSG_NOSIGNAL | MSG_DONTWAIT)
        shutdown(engine.store_socket, SHUT_RDWR)


cdef void disown_store_socket(Engine* engine) noexcept nogil:
    """Close the connection in a forked child, which would otherwise hide its parent's death."""
    if engine.store_socket >= 0:
        close(engine.store_socket)
        engine.store_socket = -1
