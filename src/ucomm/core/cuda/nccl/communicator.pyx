"""A communicator of NCCL's, which is aborted when one of its ranks fails.

It is nonblocking, so no call waits for a peer. Aborting ends its kernels, and so frees their
streams. That can take seconds, and has a thread to itself.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy
from posix.unistd cimport usleep

from ucomm.core.cuda.completion cimport error_of
from ucomm.core.cuda.driver cimport (
    Device, enter, leave, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock)
from ucomm.core.cuda.flags cimport as_failure
from ucomm.core.cuda.nccl.nccl cimport IN_PROGRESS, create_communicator, error_for, nccl
from ucomm.core.cuda.watchdog cimport Watch, check_now, start_watching, stop_watching
from ucomm.core.sys.system cimport compare_and_swap, load_acquire, now, sched_yield
from ucomm.core.sys.threads cimport start_native_thread
from ucomm.core.transport.engine cimport DEVICE_FAILED, PEER_LEFT, PENDING, Peer, absence_of
from ucomm.core.worker.worker cimport Worker

import atexit


cdef extern from "<pthread.h>" nogil:
    int pthread_mutex_trylock(pthread_mutex_t* mutex)

cdef extern from * nogil:
    int64_t __sync_add_and_fetch(int64_t* target, int64_t amount)

cdef enum:
    LOCK_ATTEMPTS = 1000  # a millisecond apart

cdef double YIELD_SECONDS = 1e-3
# NCCL may notice a death before ucomm does, but cannot say whose.
cdef double SECONDS_TO_BLAME = 2
cdef double SECONDS_TO_DESTROY = 2

cdef int64_t being_destroyed = 0


cdef void drop(NcclState* state) noexcept nogil:
    if __sync_add_and_fetch(&state.references, -1) == 0:
        free(state)


cdef void* abort(void* argument) noexcept nogil:
    """A call may hold the mutex because its stream is stuck, which only the abort can end."""
    cdef NcclState* state = <NcclState*>argument
    cdef bint locked = False
    cdef int _
    for _ in range(LOCK_ATTEMPTS):
        locked = pthread_mutex_trylock(&state.mutex) == 0
        if locked:
            break
        usleep(1000)
    cdef void* handle = state.handle
    state.handle = NULL
    if locked:
        pthread_mutex_unlock(&state.mutex)
    if handle != NULL and enter(state.gpu):
        nccl.abort(handle)
        leave()
    drop(state)
    return NULL


cdef void* destroy(void* argument) noexcept nogil:
    """Unlike an abort, this lets NCCL's proxy thread send what the kernels have left with it."""
    cdef NcclState* state = <NcclState*>argument
    if enter(state.gpu):
        nccl.destroy(state.handle)
        leave()
    drop(state)
    __sync_add_and_fetch(&being_destroyed, -1)
    return NULL


@atexit.register
def await_destruction():
    """At exit, give the communicators that have been dropped a while to end in good order."""
    cdef double deadline = now() + SECONDS_TO_DESTROY
    with nogil:
        while load_acquire(&being_destroyed) and now() < deadline:
            usleep(500)


cdef void start_abort(NcclState* state) noexcept nogil:
    __sync_add_and_fetch(&state.references, 1)
    if not start_native_thread(abort, state):
        abort(state)


cdef void note_failure(NcclState* state, int64_t failure) noexcept nogil:
    if compare_and_swap(&state.failure, 0, failure):
        start_abort(state)


cdef void check_ranks(Watch* watch) noexcept nogil:
    """A rank that leaves has first finished its calls, so that is no failure."""
    cdef NcclState* state = <NcclState*>watch
    cdef int64_t absence
    cdef int rank
    if state.gpu.faulted:
        note_failure(state, as_failure(DEVICE_FAILED, state.rank))
    for rank in range(0 if load_acquire(&state.failure) else state.size):
        absence = absence_of(state.peers[rank])
        if absence != PENDING and absence != PEER_LEFT:
            note_failure(state, as_failure(absence, rank))


cdef int status_of(NcclState* state) noexcept nogil:
    cdef int status = 0
    pthread_mutex_lock(&state.mutex)
    cdef int refusal = 0 if state.handle == NULL else nccl.async_error(state.handle, &status)
    pthread_mutex_unlock(&state.mutex)
    return refusal or status


cdef bint find_culprit(NcclState* state) noexcept nogil:
    """NCCL has an error. Returns whether a rank's absence explains it."""
    cdef double deadline = now() + SECONDS_TO_BLAME
    cdef int rank
    while not load_acquire(&state.failure) and now() < deadline:
        usleep(10000)
        check_now(&state.watch)
    for rank in range(state.size):
        if absence_of(state.peers[rank]) == PEER_LEFT:
            note_failure(state, as_failure(PEER_LEFT, rank))
    if load_acquire(&state.failure):
        return True
    note_failure(state, as_failure(DEVICE_FAILED, state.rank))
    return False


@cython.final
@cython.no_gc_clear
cdef class NcclComm:
    """Its calls go between ``begin_group`` and ``end_group``, and then ``wait`` must succeed."""

    def __dealloc__(self):
        if self.state != NULL and not self.worker.engine.inherited:
            stop_watching(&self.state.watch)
            if self.state.failure or self.state.handle == NULL:
                drop(self.state)
                return
            __sync_add_and_fetch(&being_destroyed, 1)  # its work is over, since that keeps this
            if not start_native_thread(destroy, self.state):
                destroy(self.state)

    cdef int require(self, int status, str call) except -1:
        cdef bint is_explained = True
        if status and status != IN_PROGRESS:
            error = error_for(call, status)
            with nogil:
                is_explained = find_culprit(self.state)
            if not is_explained:
                raise error
        if self.state.failure:
            raise error_of(call, self.state.failure, self.state.rank)
        return 0

    cdef void abort(self, int64_t failure) noexcept:
        note_failure(self.state, failure)

    cdef void* begin_group(self) except NULL:
        """Return the handle. The context is current, and nothing may raise until the end."""
        with nogil:
            pthread_mutex_lock(&self.state.mutex)
        cdef void* handle = NULL if load_acquire(&self.state.failure) else self.state.handle
        if handle == NULL:
            pthread_mutex_unlock(&self.state.mutex)
            raise error_of("NCCL", self.state.failure, self.state.rank)
        nccl.group_start()
        return handle

    cdef int end_group(self, int status, str call) except -1:
        """``status`` is the first error of the group's calls."""
        cdef int outcome
        with nogil:
            outcome = nccl.group_end()
            pthread_mutex_unlock(&self.state.mutex)
        return self.require(outcome if status in (0, IN_PROGRESS) else status, call)

    cdef bint is_busy(self) except -1:
        """Whether NCCL is still joining or enqueueing, after a short wait for that."""
        return not self.wait(YIELD_SECONDS)

    def wait(self, double seconds):
        """Wait until NCCL has joined, or has enqueued the last group. False if time runs out."""
        cdef double began = now()
        cdef int status
        with nogil:
            status = status_of(self.state)
            while status == IN_PROGRESS and now() < began + seconds:
                sched_yield() if now() < began + YIELD_SECONDS else usleep(200)
                status = status_of(self.state)
        self.require(status, "NCCL")
        return status == 0

    def look_for_errors(self):
        """Abort after an error in work that is already enqueued. Returns whether all is well."""
        cdef int status
        with nogil:
            check_now(&self.state.watch)
            status = status_of(self.state)
            if status and status != IN_PROGRESS:
                find_culprit(self.state)
        return not self.state.failure


cdef NcclComm join(Worker worker, Device device, bytes id, Peer** peers, int size, int rank):
    """Start to make a communicator of these ranks. Its ``wait`` tells when that is done."""
    cdef NcclComm comm = NcclComm.__new__(NcclComm)
    cdef NcclState* state = <NcclState*>calloc(1, sizeof(NcclState) + size * sizeof(Peer*))
    if state == NULL:
        raise MemoryError()
    comm.state, comm.worker, comm.device = state, worker, device
    state.references, state.gpu, state.rank, state.size = 1, device.gpu, rank, size
    state.peers = <Peer**>(state + 1)
    memcpy(state.peers, peers, size * sizeof(Peer*))
    state.watch.check = check_ranks
    with device:
        state.handle = create_communicator(id, size, rank)
    start_watching(&state.watch)
    return comm
