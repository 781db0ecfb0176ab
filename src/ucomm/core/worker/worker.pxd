cimport cython

from ucomm.core.transport.engine cimport Engine, Peer


@cython.final
cdef class Worker:
    cdef Engine* engine
    cdef object look_up
    cdef int job_size
    cdef readonly list identities  # of the peers, by peer index
    cdef readonly object progress_thread  # the progress thread, once it exists
    # Set before `progress_thread`, since starting a thread releases the GIL
    cdef bint progress_thread_started
    cdef readonly list blocked_waits  # the waits that have been blocked for long, for the watchdog
    cdef public object on_blocked_wait  # called when one is added; or None
    cdef object __weakref__

    cdef int open(self) except -1
    cdef int reach(self, Peer* peer) except -1
    cdef int refuse_use(self) except -1
    cdef int wake_progress_thread(self, collect) except -1


cdef inline int require_open(Worker worker) except -1:
    """Raise ClosedError if the rank has left its job."""
    return worker.refuse_use() if worker.engine.leaving else 0


cdef inline int require_endpoint(Worker worker, Peer* peer) except -1:
    """Connect to a peer, unless that has been done or has failed."""
    if not peer.is_connected and not peer.broken and peer != worker.engine.own_peer:
        worker.reach(peer)
    return 0
