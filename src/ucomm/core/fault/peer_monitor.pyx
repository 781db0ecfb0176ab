"""Idle Unix sockets between the ranks of a host, which hang up when an engine is gone.

UCX alone takes seconds to notice that, and never does while the process is unreaped or lives on.
Ranks of different jobs share no store, so they hold such lines on whichever hosts they are.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, malloc
from posix.unistd cimport close, read

from ucomm.core.p2p.progress cimport drive
from ucomm.core.sys.sockets cimport (
    MSG_DONTWAIT, MSG_NOSIGNAL, SHUT_RDWR, SOCK_CLOEXEC, accept4, send, shutdown)
from ucomm.core.sys.system cimport (
    POLLIN, compare_and_swap, load_acquire, pollfd, ppoll, sched_yield, store_release, timespec)
from ucomm.core.sys.threads cimport start_native_thread
from ucomm.core.transport.endpoint cimport disconnect, mark_absent, orphan_posts
from ucomm.core.transport.engine cimport (
    PEER_FAILED, PEER_LEFT, Engine, Peer, lock, unlock, unlock_after_change)
from ucomm.core.transport.fifo_repair cimport has_gaps, mend_queues, ring_queues


cdef enum:
    DRAINING_ROUNDS = 1000  # of progress; enough for all that a transport can hold of one peer

cdef enum:  # what is said on a line
    FAREWELL = 1
    PARTING  # and it cannot go until this engine has answered

cdef enum:  # nanoseconds between rounds of progress for a parting peer
    SHORTEST_NAP = 200000
    LONGEST_NAP = 50000000

cdef enum:  # the watcher's access to a peer, for which it takes no lock
    ALLOWED
    WRITING
    ENDED

cdef struct Loss:
    Engine* engine
    int slot
    int64_t absence

cdef struct Watched:
    Peer* peer
    int64_t access
    int slot
    bint parting

cdef struct Lifelines:  # guarded by the engine's lock
    Lifelines* older
    Engine* engine
    int listener  # the peers' lines wait in its backlog
    bint shared  # instead, each line serves both ends
    int count
    pollfd* lines  # negative once closed
    Watched* peers  # of each line


cdef int hold_lifelines(Engine* engine, int listener, dict lines) except -1:
    """Take over a listener or -1, and a descriptor by slot of each peer."""
    cdef Lifelines* lifelines = <Lifelines*>calloc(1, sizeof(Lifelines))
    cdef int count = len(lines)
    cdef pollfd* fds = <pollfd*>calloc(count, sizeof(pollfd) + sizeof(Watched))
    cdef int index
    if lifelines == NULL or fds == NULL:
        free(lifelines)
        free(fds)
        raise MemoryError()
    lifelines[0] = Lifelines(
        NULL, engine, listener, listener < 0, count, fds, <Watched*>(fds + count))
    for index, (slot, line) in enumerate(lines.items()):
        lifelines.peers[index].peer, lifelines.peers[index].slot = engine.peers[<int>slot], slot
        fds[index] = pollfd(line, POLLIN, 0)
    lock(engine)
    lifelines.older = <Lifelines*>engine.lifelines
    engine.lifelines = lifelines
    unlock(engine)
    start_native_thread(watch_lifelines, lifelines)
    return 0


cdef bint may_share_memory(Engine* engine, int slot) noexcept nogil:
    lock(engine)
    cdef Peer* peer = NULL if engine.worker == NULL else engine.peers[slot]
    cdef bint may = peer != NULL and (peer.shares_memory or peer.transport[0] == 0)
    unlock(engine)
    return may


cdef void mark_gone(Engine* engine, int slot, int64_t absence) noexcept nogil:
    """Mending waits for paused ranks, so it gets a thread, and the caller goes on watching."""
    cdef Loss* loss
    if absence != PEER_LEFT and may_share_memory(engine, slot) and has_gaps(engine):
        loss = <Loss*>malloc(sizeof(Loss))
        if loss != NULL:
            loss[0] = Loss(engine, slot, absence)
            if start_native_thread(mend_and_part, loss):
                return
            free(loss)
        mend_queues(engine)
    part_from(engine, slot, absence)


cdef void* mend_and_part(void* argument) noexcept nogil:
    cdef Loss* loss = <Loss*>argument
    mend_queues(loss.engine)
    part_from(loss.engine, loss.slot, loss.absence)
    free(loss)
    return NULL


cdef void part_from(Engine* engine, int slot, int64_t absence) noexcept nogil:
    cdef Peer* peer
    cdef int _
    if absence != PEER_LEFT:
        ring_queues(engine)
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


cdef void note_lost(Watched* watched) noexcept nogil:
    """Without the lock, whose holder may be in CUDA, behind a stream that waits for this peer."""
    if compare_and_swap(&watched.access, ALLOWED, WRITING):
        store_release(&watched.peer.lost, PEER_FAILED)
        store_release(&watched.access, ENDED)


cdef void end_access(Watched* watched) noexcept nogil:
    """The peer is freed with its worker, which the watcher may outlive."""
    compare_and_swap(&watched.access, ALLOWED, ENDED)
    while load_acquire(&watched.access) != ENDED:
        sched_yield()


cdef void hear(Lifelines* lifelines, int index) noexcept nogil:
    cdef int line = lifelines.lines[index].fd
    cdef char word = 0
    read(line, &word, 1)
    if word == PARTING:
        lifelines.peers[index].parting = True
        return
    if word != FAREWELL:
        note_lost(&lifelines.peers[index])
    mark_gone(lifelines.engine, lifelines.peers[index].slot,
              PEER_LEFT if word == FAREWELL else PEER_FAILED)
    lock(lifelines.engine)
    lifelines.lines[index].fd = -1
    close(line)
    unlock(lifelines.engine)


cdef void* watch_lifelines(void* argument) noexcept nogil:
    cdef Lifelines* lifelines = <Lifelines*>argument
    cdef timespec nap = timespec(0, SHORTEST_NAP)
    cdef bint watching = True
    cdef bint awaited
    cdef int index
    while watching:
        watching = awaited = False
        for index in range(lifelines.count):
            if lifelines.lines[index].fd >= 0 and lifelines.lines[index].revents:
                hear(lifelines, index)
            if lifelines.lines[index].fd >= 0:
                watching = True
                awaited |= lifelines.peers[index].parting
        if not awaited or drive(lifelines.engine):
            nap.tv_nsec = SHORTEST_NAP
        else:
            nap.tv_nsec = min(nap.tv_nsec + nap.tv_nsec // 4, LONGEST_NAP)
        if watching:
            ppoll(lifelines.lines, lifelines.count, &nap if awaited else NULL, NULL)
    retire(lifelines)
    return NULL


cdef void retire(Lifelines* lifelines) noexcept nogil:
    cdef Engine* engine = lifelines.engine
    cdef Lifelines** place = <Lifelines**>&engine.lifelines
    lock(engine)
    lifelines.count = 0
    free(lifelines.lines)
    if lifelines.shared:
        while place[0] != lifelines:
            place = &place[0].older
        place[0] = lifelines.older
        free(lifelines)
    unlock(engine)


cdef void say(int line, char word) noexcept nogil:
    send(line, &word, 1, MSG_NOSIGNAL | MSG_DONTWAIT)


cdef void announce_parting(Engine* engine) noexcept nogil:
    """The ranks of another job may have done with this one, and make no call for hours."""
    cdef Lifelines* lifelines = <Lifelines*>engine.lifelines
    cdef int index
    while lifelines != NULL:
        for index in range(lifelines.count if lifelines.shared else 0):
            say(lifelines.lines[index].fd, PARTING)
        lifelines = lifelines.older


cdef void cut_lifelines(Engine* engine) noexcept nogil:
    """Tell the peers that this rank has left in good order, and let its watchers end."""
    cdef Lifelines* lifelines = <Lifelines*>engine.lifelines
    cdef int index
    while lifelines != NULL:
        if lifelines.listener >= 0:
            answer_backlog(lifelines.listener)
            lifelines.listener = -1
        for index in range(lifelines.count):
            end_access(&lifelines.peers[index])
            if lifelines.shared:
                say(lifelines.lines[index].fd, FAREWELL)
            shutdown(lifelines.lines[index].fd, SHUT_RDWR)
        lifelines = lifelines.older


cdef void answer_backlog(int listener) noexcept nogil:
    shutdown(listener, SHUT_RDWR)  # refuses latecomers, and keeps the backlog
    cdef int line = accept4(listener, NULL, NULL, SOCK_CLOEXEC)
    while line >= 0:
        say(line, FAREWELL)
        close(line)
        line = accept4(listener, NULL, NULL, SOCK_CLOEXEC)
    close(listener)


cdef void disown_lifelines(Engine* engine) noexcept nogil:
    """In a forked child; or the parent would seem to live as long as the child does."""
    cdef Lifelines* lifelines = <Lifelines*>engine.lifelines
    cdef int index
    while lifelines != NULL:
        close(lifelines.listener)
        for index in range(lifelines.count if lifelines.shared else 0):
            close(lifelines.lines[index].fd)
        lifelines = lifelines.older
    engine.lifelines = NULL
