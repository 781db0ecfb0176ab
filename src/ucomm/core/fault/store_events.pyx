"""Receives the store's events: a rank has left, failed or aborted, or a state dump is wanted.

They arrive on one otherwise idle connection, whose closing in turn tells the store that this rank
is gone. The kernel sends the keepalives and a native thread reads, so neither needs the GIL.
``bootstrap/store/protocol.py`` has the other end of the format.
"""

from libc.stdint cimport int32_t
from posix.unistd cimport _exit, close

from ucomm.core.fault.peer_monitor cimport handle_peer_exit
from ucomm.core.sys.sockets cimport (
    MSG_DONTWAIT, MSG_NOSIGNAL, MSG_WAITALL, SHUT_RDWR, recv, send, shutdown)
from ucomm.core.sys.system cimport POLLIN, eventfd_write, pollfd, ppoll, timespec
from ucomm.core.sys.threads cimport start_native_thread
from ucomm.core.transport.engine cimport (
    PEER_FAILED, PEER_LEFT, Engine, lock, unlock, unlock_after_change)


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

cdef const char* DISCONNECT = b"\0\0\0\1\x0a"  # the store's message for a rank that leaves normally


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
        send(engine.store_socket, DISCONNECT, 5, MSG_NOSIGNAL | MSG_DONTWAIT)
        shutdown(engine.store_socket, SHUT_RDWR)


cdef void disown_store_socket(Engine* engine) noexcept nogil:
    """Close the connection in a forked child, which would otherwise hide its parent's death."""
    if engine.store_socket >= 0:
        close(engine.store_socket)
        engine.store_socket = -1
