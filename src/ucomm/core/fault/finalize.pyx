"""Shuts an engine down: on request, at the process's exit, and in a forked child.

Leaving happens in a C exit handler, after Python has finished, because only there is the exit
status known: a rank that succeeded waits until its messages have arrived, and one that failed
must not wait at all.
"""

from libc.errno cimport EINTR, errno
from libc.stdio cimport fflush
from libc.stdlib cimport free, malloc
from posix.unistd cimport _exit, close
from posix.wait cimport WEXITSTATUS, WIFEXITED, WNOHANG, WTERMSIG, waitpid

from ucomm.core.fault.peer_monitor cimport (
    announce_finalizing, close_peer_sockets, close_store_socket, disown_peer_sockets,
    disown_store_socket)
from ucomm.core.p2p.connection cimport announce_abort, begin_leaving, has_left
from ucomm.core.p2p.delegation cimport abandon_delegations
from ucomm.core.p2p.device_pipeline cimport refuse_unwanted_pipelines
from ucomm.core.p2p.discard cimport remove_records
from ucomm.core.p2p.pipeline_state cimport DelegateStarter
from ucomm.core.p2p.progress cimport Wait, drive, wait
from ucomm.core.sys.list cimport detach, is_empty, make_empty
from ucomm.core.sys.system cimport now
from ucomm.core.transport.dispatch cimport disconnect
from ucomm.core.transport.engine cimport Engine, Mapping, lock, unlock, unlock_after_change
from ucomm.core.transport.ucx_endpoint cimport release_handles
from ucomm.core.ucx cimport ucp


cdef extern from "<stdlib.h>" nogil:
    int on_exit(void (*handler)(int status, void* argument) noexcept nogil, void* argument)

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void* prepare, void* parent, void (*child)() noexcept nogil)

cdef struct Child:  # the launcher of a spawned job
    Child* older
    int pid
    bint counts  # its failure is this process's

cdef Engine* newest = NULL
cdef Child* children = NULL
cdef int child_status = 0


cdef void register_engine(Engine* engine) noexcept:
    """List an engine for the exit handler. Engines are never freed, so that needs no lock."""
    global newest
    if newest == NULL:
        on_exit(at_exit, NULL)
        pthread_atfork(NULL, NULL, in_forked_child)
    engine.older = newest
    newest = engine


cdef void close_wake_descriptors(Engine* engine) noexcept nogil:
    close(engine.shm.wake_socket)
    close(engine.event_fd)
    engine.shm.wake_socket = engine.event_fd = -1


cdef void in_forked_child() noexcept nogil:
    global children, child_status
    cdef Engine* engine = newest
    children, child_status = NULL, 0
    while engine != NULL:
        # The shared memory and sockets behind these are still the parent's.
        engine.worker = NULL
        engine.inherited = engine.leaving = engine.progress_thread_stopping = True
        engine.locked = engine.contenders = 0
        close_wake_descriptors(engine)
        disown_peer_sockets(engine)
        disown_store_socket(engine)
        engine = engine.older


cdef void destroy(Engine* engine) noexcept nogil:
    """Release the engine's UCX resources, once nothing is in flight."""
    cdef Mapping* mapping
    cdef int peer_index
    while not is_empty(&engine.mappings):
        mapping = <Mapping*>engine.mappings.next
        mapping.release(mapping)
    # Announce the normal exit first, or a peer that is just connecting would see a failure.
    close_peer_sockets(engine)
    close_store_socket(engine)
    if engine.worker != NULL:
        for peer_index in range(engine.peer_count):
            disconnect(engine.peers[peer_index])
        while engine.closing:
            ucp.ucp_worker_progress(engine.worker)
        ucp.ucp_worker_release_address(engine.worker, <ucp.ucp_address_t*>engine.address)
        ucp.ucp_worker_destroy(engine.worker)
        engine.worker = NULL
    close_wake_descriptors(engine)
    remove_records(engine)
    release_handles(engine)
    if engine.strided:
        ucp.ucp_dt_destroy(engine.strided)
    if engine.context != NULL:
        ucp.ucp_cleanup(engine.context)


cdef void abandon_peers(Engine* engine) noexcept nogil:
    """Disconnect from all peers. Without the store, nothing would say that a host is gone."""
    cdef int peer_index
    engine.giving_up = True
    for peer_index in range(engine.peer_count):
        disconnect(engine.peers[peer_index])


cdef void begin_finalizing(Engine* engine) noexcept nogil:
    if not engine.finalizing:
        engine.finalizing = True
        engine.finalizing_since = now()


cdef bint try_leaving(Engine* engine, double timeout) noexcept nogil:
    """Advance the disconnect protocol, or wait briefly. Returns whether the engine is gone."""
    drive(engine)  # to read the connect messages of peers that wait for us
    lock(engine)
    cdef Wait state = Wait(&engine.events, engine.events, now() + timeout, 0, False)
    while not is_empty(&engine.finished):
        detach(engine.finished.next)  # the process is ending, and nobody will collect them
    begin_finalizing(engine)
    if engine.worker != NULL:
        abandon_delegations(engine)
        refuse_unwanted_pipelines(engine)
    if engine.worker != NULL and engine.store_lost and (
            now() - engine.finalizing_since > engine.failure_seconds):
        abandon_peers(engine)
    if engine.worker != NULL and (is_empty(&engine.hooks) or engine.giving_up):
        if not engine.leaving:
            begin_leaving(engine)
            announce_finalizing(engine)
        if engine.leaves_at_once or has_left(engine):
            destroy(engine)
    cdef bint gone = engine.worker == NULL
    unlock_after_change(engine)
    if not gone:
        wait(engine, &state)
    return gone


cdef void leave(Engine* engine) noexcept nogil:
    """Disconnect in good order, and destroy the engine."""
    cdef DelegateStarter* starter = <DelegateStarter*>engine.handoffs
    lock(engine)
    begin_finalizing(engine)  # so no more pipelines are delegated
    cdef bint has_delegates = engine.worker != NULL and starter.claimed
    unlock_after_change(engine)
    if has_delegates:
        with gil:
            (<object>starter.owner)()
    while not try_leaving(engine, 1):
        pass


cdef void abort(Engine* engine) noexcept nogil:
    lock(engine)
    if engine.worker != NULL:
        announce_abort(engine)
    unlock(engine)
    drive(engine)


cdef void stop_using_ucx(Engine* engine) noexcept nogil:
    """Make the engine look destroyed to the threads that outlive UCX's destructors.

    Destroying it would wait for peers, which a failed rank must not.
    """
    cdef size_t index
    cdef int peer_index
    lock(engine)
    if engine.worker != NULL:
        engine.worker = NULL
        engine.leaving = engine.progress_thread_stopping = True
        for peer_index in range(engine.peer_count):
            engine.peers[peer_index].endpoint = NULL
            engine.peers[peer_index].is_connected = False
            engine.peers[peer_index].broken = True
        for index in range(engine.unexpected.width):  # receiving one might call UCX
            make_empty(&engine.unexpected.buckets[index])
        engine.unexpected.count = 0
    unlock(engine)


cdef void at_exit(int status, void* _argument) noexcept nogil:
    end_all(status)
    cdef Engine* engine = newest
    while engine != NULL:
        stop_using_ucx(engine)
        engine = engine.older


cdef void end_all(int status) noexcept nogil:
    """Shut every engine down; after a failure, only tell its peers."""
    cdef Engine* engine
    cdef int remaining = 2
    cdef double timeout
    while remaining:
        timeout = 1 if remaining == 1 else 1e-3  # ranks in one process wait for each other
        remaining = 0
        engine = newest
        while engine != NULL:
            if engine.worker != NULL:
                if status & 0xff:
                    abort(engine)
                else:
                    remaining += not try_leaving(engine, timeout)
            engine = engine.older
    if not status & 0xff:
        reap_children(0)
        if child_status:
            fflush(NULL)
            _exit(child_status)


cdef void reap_children(int options) noexcept nogil:
    global child_status
    cdef Child** place = &children
    cdef Child* child
    cdef int status, ended
    while place[0] != NULL:
        child = place[0]
        ended = waitpid(child.pid, &status, options)
        if ended == 0:
            place = &child.older
        elif ended > 0 or errno != EINTR:
            if ended > 0 and child.counts and not child_status:
                child_status = (
                    WEXITSTATUS(status) if WIFEXITED(status) else 128 + WTERMSIG(status))
            place[0] = child.older
            free(child)


def await_at_exit(int pid, bint counts):
    """Have a successful exit wait for this child; and if it ``counts``, use its status."""
    global children
    cdef Child* child = <Child*>malloc(sizeof(Child))
    if child == NULL:
        raise MemoryError()
    child[0] = Child(children, pid, counts)
    children = child
    reap_children(WNOHANG)


def end_engines(int status):
    """Do now what the exit handler would do for this exit status."""
    with nogil:
        end_all(status)


# Lets an ``atexit`` handler make the process fail, which Python itself does not allow.

cdef void replace_success(int status, void* _argument) noexcept nogil:
    if not status & 0xff:
        fflush(NULL)
        _exit(1)


def fail_at_exit():
    """Make the exit status 1 where it would be 0, once Python has finished."""
    on_exit(replace_success, NULL)
