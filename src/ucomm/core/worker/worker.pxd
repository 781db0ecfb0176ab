cimport cython

from ucomm.core.transport.engine cimport Engine, Peer


@cython.final
cdef class Worker:
    cdef Engine* engine
    cdef object look_up
    cdef readonly list identities
    cdef readonly object helper
    cdef bint helper_started  # before ``helper`` is set, since starting it releases the GIL
    cdef readonly list stalls
    cdef public object on_stall
    cdef object __weakref__

    cdef int open(self) except -1
    cdef int reach(self, Peer* peer) except -1
    cdef int refuse_use(self) except -1
    cdef int wake_helper(self, collect) except -1


cdef inline int require_open(Worker worker) except -1:
    return worker.refuse_use() if worker.engine.leaving else 0


cdef inline int require_endpoint(Worker worker, Peer* peer) except -1:
    if peer.endpoint == NULL and not peer.broken and peer != worker.engine.own_peer:
        worker.reach(peer)
    return 0
