"""The end of an engine: on request, at the process's exit, and in a forked child.

Leaving happens in a C exit handler, after Python has finished, because only there is the exit
status known: a rank that succeeded waits until its messages have arrived, and one that failed
must not wait at all.

Ranks on one host also hold lifelines: idle Unix sockets that hang up when an engine is gone. UCX
alone takes seconds to notice that, and never does while the process is unreaped or lives on.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.unistd cimport close, read

from ucomm.core cimport ucp
from ucomm.core.endpoints cimport disconnect, mark_absent, orphan_posts
from ucomm.core.engine cimport (
    PEER_FAILED, PEER_LEFT, UNREACHABLE, Engine, Mapping, Peer, lock, unlock, unlock_after_change)
from ucomm.core.links cimport detach, is_empty
from ucomm.core.presence cimport announce_abort, begin_leaving, has_left
from ucomm.core.progress cimport Wait, drive, wait
from ucomm.core.system cimport POLLIN, now, pollfd, ppoll
from ucomm.core.worker cimport Worker


cdef extern from "<stdlib.h>" nogil:
    int on_exit(void (*handler)(int status, void* argument) noexcept nogil, void* argument)

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void* prepare, void* parent, void (*child)() noexcept nogil)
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
    Lifelines* older
    Engine* engine
    int listener  # the peers' lines wait in its backlog
    int count
    pollfd* lines  # negative once closed
    int* slots  # of each line's peer

cdef Engine* newest = NULL
cdef Lifelines* newest_lifelines = NULL


cdef void register_engine(Engine* engine) noexcept:
    """Engines are never freed, so that the exit handler can walk them without a lock."""
    global newest
    if newest == NULL:
        on_exit(at_exit, NULL)
        pthread_atfork(NULL, NULL, in_forked_child)
    engine.older = newest
    newest = engine


cdef void in_forked_child() noexcept nogil:
    cdef Engine* engine = newest
    while engine != NULL:
        # The shared memory and sockets behind these are still the parent's.
        engine.worker = NULL
        engine.inherited = engine.leaving = engine.helper_stopping = True
        engine.locked = engine.contenders = 0
        engine = engine.older
    cdef Lifelines* lifelines = newest_lifelines
    while lifelines != NULL:
        close(lifelines.listener)  # or the parent would seem to live as long as this child
        lifelines.listener = -1
        lifelines = lifelines.older


def hold_lifelines(Worker worker, int listener, dict lines):
    """Take over a listener, and a descriptor by slot of each neighbour; None if it has gone."""
    global newest_lifelines
    cdef Engine* engine = worker.engine
    cdef Lifelines* lifelines = <Lifelines*>calloc(1, sizeof(Lifelines))
    cdef pollfd* fds = <pollfd*>calloc(len(lines), sizeof(pollfd) + sizeof(int))
    cdef int index
    if lifelines == NULL or fds == NULL:
        free(lifelines)
        free(fds)
        raise MemoryError()
    lifelines[0] = Lifelines(
        newest_lifelines, engine, listener, len(lines), fds, <int*>(fds + len(lines)))
    for index, (slot, line) in enumerate(lines.items()):
        lifelines.slots[index] = slot
        fds[index] = pollfd(-1 if line is None else line, POLLIN, 0)
        if line is None:
            mark_gone(engine, slot, UNREACHABLE)
    newest_lifelines = lifelines

    # No Python thread, since it must work on in the exit handler. Signals are for the others.
    cdef pthread_t thread
    cdef sigset_t everything, previous
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &previous)
    if pthread_create(&thread, NULL, watch_lifelines, lifelines) == 0:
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
    cdef Lifelines* lifelines = newest_lifelines
    cdef int line, index
    while lifelines != NULL and lifelines.engine != engine:
        lifelines = lifelines.older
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


cdef void destroy(Engine* engine) noexcept nogil:
    cdef Mapping* mapping
    cdef int slot
    while not is_empty(&engine.mappings):
        mapping = <Mapping*>engine.mappings.next
        mapping.release(mapping)
    if engine.worker != NULL:
        for slot in range(engine.peer_count):
            disconnect(engine.peers[slot])
        while engine.closing:
            ucp.ucp_worker_progress(engine.worker)
        ucp.ucp_worker_release_address(engine.worker, <ucp.ucp_address_t*>engine.address)
        ucp.ucp_worker_destroy(engine.worker)
        engine.worker = NULL
    cut_lifelines(engine)
    if engine.strided:
        ucp.ucp_dt_destroy(engine.strided)
    if engine.context != NULL:
        ucp.ucp_cleanup(engine.context)


cdef bint try_leaving(Engine* engine, double patience) noexcept nogil:
    """Take the next step of leaving, or wait a while to. Returns whether the engine is gone."""
    drive(engine)  # to hear the greetings of peers that wait for us
    lock(engine)
    cdef Wait state = Wait(&engine.events, engine.events, now() + patience, 0, False)
    while not is_empty(&engine.finished):
        detach(engine.finished.next)  # the process is ending, and nobody will collect them
    if engine.worker != NULL and is_empty(&engine.activities):
        if not engine.leaving:
            begin_leaving(engine)
        if has_left(engine):
            destroy(engine)
    cdef bint gone = engine.worker == NULL
    unlock_after_change(engine)
    if not gone:
        wait(engine, &state)
    return gone


cdef void leave(Engine* engine) noexcept nogil:
    while not try_leaving(engine, 1):
        pass


cdef void abort(Engine* engine) noexcept nogil:
    lock(engine)
    if engine.worker != NULL:
        announce_abort(engine)
    unlock(engine)
    drive(engine)


cdef void at_exit(int status, void* _argument) noexcept nogil:
    cdef Engine* engine
    cdef int staying = 2
    cdef double patience
    while staying:
        patience = 1 if staying == 1 else 1e-3  # ranks in one process wait for each other
        staying = 0
        engine = newest
        while engine != NULL:
            if engine.worker != NULL:
                if status & 0xff:
                    abort(engine)
                else:
                    staying += not try_leaving(engine, patience)
            engine = engine.older


def end_engines(int status):
    """Do now what the exit handler would do for this exit status."""
    with nogil:
        at_exit(status, NULL)
