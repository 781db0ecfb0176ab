"""Idle Unix sockets between the ranks of a host, which hang up when an engine is gone.

UCX alone takes seconds to notice that, and never does while the process is unreaped or lives on.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.unistd cimport close, read

from ucomm.core.endpoints cimport disconnect, mark_absent, orphan_posts
from ucomm.core.engine cimport (
    PEER_FAILED, PEER_LEFT, UNREACHABLE, Engine, Peer, lock, unlock, unlock_after_change)
from ucomm.core.progress cimport drive
from ucomm.core.system cimport POLLIN, pollfd, ppoll


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(
        pthread_t* thread, void* attributes, void* (*run)(void*) noexcept nogil, void* argument)
    int pthread_detach(pthread_t thread)
    int pthread_sigmask(int how, const sigset_t* signals, sigset_t* previous)

cdef extern from "<sys/socket.h>" nogil:
    enum:
        MSG_NOSIGNAL
        SHUT_RDWR
        SOCK_CLOEXEC
    int accept4(int fd, void* address, void* length, int flags)
    ssize_t send(int fd, const void* data, size_t length, int flags)
    int shutdown(int fd, int how)

cdef enum:
    DRAINING_ROUNDS = 1000  # of progress; enough for all that a transport can hold of one peer

cdef struct Lifelines:  # guarded by the engine's lock
    Engine* engine
    int listener  # the peers' lines wait in its backlog
    int count
    pollfd* lines  # negative once closed
    int* slots  # of each line's peer


cdef int hold_lifelines(Engine* engine, int listener, dict lines) except -1:
    """Take over a listener, and a descriptor by slot of each neighbour; None if it has gone."""
    cdef Lifelines* lifelines = <Lifelines*>calloc(1, sizeof(Lifelines))
    cdef pollfd* fds = <pollfd*>calloc(len(lines), sizeof(pollfd) + sizeof(int))
    cdef int index
    if lifelines == NULL or fds == NULL:
        free(lifelines)
        free(fds)
        raise MemoryError()
    lifelines[0] = Lifelines(engine, listener, len(lines), fds, <int*>(fds + len(lines)))
    for index, (slot, line) in enumerate(lines.items()):
        lifelines.slots[index] = slot
        fds[index] = pollfd(-1 if line is None else line, POLLIN, 0)
        if line is None:
            mark_gone(engine, slot, UNREACHABLE)
    engine.lifelines = lifelines
    start_native_thread(watch_lifelines, lifelines)
    return 0


cdef void start_native_thread(void* (*run)(void*) noexcept nogil, void* argument) noexcept nogil:
    """Unlike a Python thread, this works on in the exit handler. Signals are for the others."""
    cdef pthread_t thread
    cdef sigset_t everything, previous
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &previous)
    if pthread_create(&thread, NULL, run, argument) == 0:
        pthread_detach(thread)
    pthread_sigmask(SIG_SETMASK, &previous, NULL)


cdef void mark_gone(Engine* engine, int slot, int64_t absence) noexcept nogil:
    cdef Peer* peer
    cdef int _
    for _ in range(DRAINING_ROUNDS):  # what it sent is still delivered
        if not drive(engine):
            break
    lock(engine)
    if engine.worker != NULL:
        peer = engine.peers[slot]
        mark_absent(peer, absence)
        disconnect(peer)
        orphan_posts(peer)
    unlock_after_change(engine)
    drive(engine)


cdef void* watch_lifelines(void* argument) noexcept nogil:
    cdef Lifelines* lifelines = <Lifelines*>argument
    cdef pollfd* line
    cdef char farewell
    cdef bint watching = True
    cdef int index
    while watching:
        watching = False
        for index in range(lifelines.count):
            line = &lifelines.lines[index]
            if line.fd >= 0 and line.revents:
                mark_gone(lifelines.engine, lifelines.slots[index],
                          PEER_LEFT if read(line.fd, &farewell, 1) == 1 else PEER_FAILED)
                lock(lifelines.engine)
                close(line.fd)
                line.fd = -1
                unlock(lifelines.engine)
            watching |= line.fd >= 0
        if watching:
            ppoll(lifelines.lines, lifelines.count, NULL, NULL)
    lock(lifelines.engine)
    lifelines.count = 0
    free(lifelines.lines)
    unlock(lifelines.engine)
    return NULL


cdef void cut_lifelines(Engine* engine) noexcept nogil:
    """Tell the neighbours that this rank has left in good order, and let its watcher end."""
    cdef Lifelines* lifelines = <Lifelines*>engine.lifelines
    cdef int line, index
    if lifelines == NULL:
        return
    shutdown(lifelines.listener, SHUT_RDWR)  # refuses latecomers, and keeps the backlog
    line = accept4(lifelines.listener, NULL, NULL, SOCK_CLOEXEC)
    while line >= 0:
        send(line, b".", 1, MSG_NOSIGNAL)
        close(line)
        line = accept4(lifelines.listener, NULL, NULL, SOCK_CLOEXEC)
    close(lifelines.listener)
    lifelines.listener = -1
    for index in range(lifelines.count):
        shutdown(lifelines.lines[index].fd, SHUT_RDWR)


cdef void disown_lifelines(Engine* engine) noexcept nogil:
    """In a forked child; or the parent would seem to live as long as the child does."""
    cdef Lifelines* lifelines = <Lifelines*>engine.lifelines
    if lifelines != NULL:
        close(lifelines.listener)
        engine.lifelines = NULL
