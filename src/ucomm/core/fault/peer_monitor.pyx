"""Detects that a peer has left or failed, by means of idle *liveness sockets*.

UCX alone takes seconds to notice a dead peer, and never does while the process is a zombie, or
lives on without its engine. So the ranks of a host hold Unix sockets to each other, which a native
thread polls. A peer that leaves normally sends one byte first; any other hang-up is a failure.
Ranks of different jobs share no store, so they hold such sockets across hosts too.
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

cdef enum:  # the one-byte messages on a liveness socket
    FAREWELL = 1  # the sender has left normally
    PARTING  # it is finalizing, and needs this engine to make progress

cdef enum:  # nanoseconds between rounds of progress for a finalizing peer
    SHORTEST_NAP = 200000
    LONGEST_NAP = 50000000

cdef enum:  # the states of the monitor thread's lock-free access to a Peer
    ALLOWED
    WRITING
    ENDED

# The argument of the thread that repairs the FIFOs after a peer has failed.
cdef struct Loss:
    Engine* engine
    int slot  # the peer's index
    int64_t absence  # the state that it is to get

# The peer at the other end of one socket.
cdef struct Watched:
    Peer* peer
    int64_t access  # ALLOWED, WRITING or ENDED
    int slot
    bint parting  # it has said that it is finalizing

# The sockets that one monitor thread polls: those of this host, or those to one other job. The
# engine's lock guards it.
cdef struct Lifelines:
    Lifelines* older  # the next in the engine's list
    Engine* engine
    int listener  # never accepts before we leave; peers' connections wait in its backlog
    bint shared  # there is no listener, and each socket serves both of its ends
    int count
    pollfd* lines  # `fd` is negative once closed
    Watched* peers  # one for each socket


cdef int hold_lifelines(Engine* engine, int listener, dict lines) except -1:
    """Start monitoring ``sockets``, a descriptor by peer index.

    ``listener`` may be -1. The descriptors belong to the engine from now on.
    """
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
    """Whether a peer may have written to our FIFOs: it uses shared memory, or we cannot tell."""
    lock(engine)
    cdef Peer* peer = NULL if engine.worker == NULL else engine.peers[slot]
    cdef bint may = peer != NULL and (peer.shares_memory or peer.transport[0] == 0)
    unlock(engine)
    return may


cdef void mark_gone(Engine* engine, int slot, int64_t absence) noexcept nogil:
    """Handle a peer's leaving or failure, repairing our FIFOs first if it died in mid-write.

    A repair waits for ranks that are paused, so it gets a thread, and the caller can go on
    monitoring.
    """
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
    """Receive what the peer had sent, then set its state, disconnect, and fail its transfers."""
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
    """Flag a peer as failed without taking the engine's lock.

    The lock's holder may be blocked in CUDA, on a stream that waits for this very peer.
    """
    if compare_and_swap(&watched.access, ALLOWED, WRITING):
        store_release(&watched.peer.lost, PEER_FAILED)
        store_release(&watched.access, ENDED)


cdef void end_access(Watched* watched) noexcept nogil:
    """End the monitor thread's access to a peer, which may be freed before that thread ends."""
    compare_and_swap(&watched.access, ALLOWED, ENDED)
    while load_acquire(&watched.access) != ENDED:
        sched_yield()


cdef void hear(Lifelines* lifelines, int index) noexcept nogil:
    """Read a socket that has become readable, and act on its message or its closing."""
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
    """Thread body: poll the sockets until all are closed, making progress for finalizing peers."""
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
    """Free what the monitor thread used, as it ends."""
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
    """Tell the ranks of other jobs that this one is finalizing.

    Their monitor threads then make progress, since their programs might make no call for hours.
    """
    cdef Lifelines* lifelines = <Lifelines*>engine.lifelines
    cdef int index
    while lifelines != NULL:
        for index in range(lifelines.count if lifelines.shared else 0):
            say(lifelines.lines[index].fd, PARTING)
        lifelines = lifelines.older


cdef void cut_lifelines(Engine* engine) noexcept nogil:
    """Tell the peers that this rank has left normally, and let its monitor threads end."""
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
    """Accept every waiting connection, say that this rank has left, and close the listener."""
    shutdown(listener, SHUT_RDWR)  # refuses latecomers, and keeps the backlog
    cdef int line = accept4(listener, NULL, NULL, SOCK_CLOEXEC)
    while line >= 0:
        say(line, FAREWELL)
        close(line)
        line = accept4(listener, NULL, NULL, SOCK_CLOEXEC)
    close(listener)


cdef void disown_lifelines(Engine* engine) noexcept nogil:
    """Close the sockets in a forked child, which would otherwise hide its parent's death."""
    cdef Lifelines* lifelines = <Lifelines*>engine.lifelines
    cdef int index
    while lifelines != NULL:
        close(lifelines.listener)
        for index in range(lifelines.count if lifelines.shared else 0):
            close(lifelines.lines[index].fd)
        lifelines = lifelines.older
    engine.lifelines = NULL
