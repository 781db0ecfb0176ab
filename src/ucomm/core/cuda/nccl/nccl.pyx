"""NCCL's functions, and a communicator that is aborted when one of its ranks fails."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy
from posix.dlfcn cimport dlsym
from posix.unistd cimport usleep

from ucomm.core.cuda.completion cimport error_of
from ucomm.core.cuda.driver cimport (
    Device, enter_context, leave_context, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock)
from ucomm.core.cuda.handoff cimport (
    WatchdogEntry, check_now, failure_code, start_watching, stop_watching)
from ucomm.core.sys.system cimport compare_and_swap, load_acquire, now, sched_yield
from ucomm.core.sys.threads cimport start_native_thread
from ucomm.core.transport.engine cimport DEVICE_FAILED, PEER_LEFT, PENDING, Peer, departure_of
from ucomm.core.worker.worker cimport Worker

import atexit
import threading

from ucomm.core.cuda.nccl import loader
from ucomm.errors import ConfigError, TransportError


# The NCCL functions that ucomm uses, looked up at run time so that NCCL stays optional.

cdef enum:
    ID_BYTES = 128
    OLDEST_VERSION = 21400  # the first with nonblocking communicators

# ncclUniqueId
cdef struct UniqueId:
    char[ID_BYTES] content

# ncclConfig_t as the oldest version has it. Later ones read `size` bytes and default the rest.
cdef struct NcclConfig:
    size_t size
    unsigned magic
    unsigned version
    int blocking
    int cluster_size  # padding there, but a field from 2.17 on

# The functions that only this module calls, in the order of SET_UP_NAMES.
cdef struct NcclSetUpApi:
    int (*get_version)(int* version) noexcept nogil
    int (*get_unique_id)(UniqueId* id) noexcept nogil
    int (*create)(void** comm, int size, UniqueId id, int rank, NcclConfig* config) noexcept nogil
    const char* (*describe_status)(int status) noexcept nogil
    const char* (*last_error)(void* comm) noexcept nogil

cdef tuple CALL_NAMES = (
    "ncclAllReduce", "ncclReduce", "ncclReduceScatter", "ncclBroadcast", "ncclAllGather",
    "ncclSend", "ncclRecv", "ncclGroupStart", "ncclGroupEnd", "ncclCommGetAsyncError",
    "ncclCommAbort", "ncclCommDestroy")
cdef tuple SET_UP_NAMES = (
    "ncclGetVersion", "ncclGetUniqueId", "ncclCommInitRankConfig", "ncclGetErrorString",
    "ncclGetLastError")
cdef unsigned CONFIG_MAGIC = 0xcafebeefU
cdef int UNSET = -2147483647 - 1

cdef NcclSetUpApi set_up
cdef int loaded_version = -1  # -1 until `load` has run; 0 if there is no usable NCCL
cdef object load_lock = threading.Lock()


def load():
    """Load NCCL, and return whether there is one that is new enough. This starts nothing in it."""
    global loaded_version
    if loaded_version < 0:
        with load_lock:
            if loaded_version < 0:
                loaded_version = fill_tables(<void*><size_t>loader.open_library())
    return loaded_version > 0


cdef int fill_tables(void* library) except -1:
    """Look up all functions, and return NCCL's version; 0 if it is missing or too old."""
    cdef int found = 0
    if library == NULL or not fill(<void**>&set_up, SET_UP_NAMES, library):
        return 0
    if set_up.get_version(&found) != 0 or found < OLDEST_VERSION:
        return 0
    return found if fill(<void**>&nccl, CALL_NAMES, library) else 0


cdef bint fill(void** table, tuple names, void* library) except -1:
    cdef int index
    for index in range(len(names)):
        name = names[index].encode()
        table[index] = dlsym(library, name)
        if table[index] == NULL:
            return False
    return True


cdef int require_library() except -1:
    if not load():
        raise ConfigError(
            "this needs NCCL 2.14 or later: pip install 'ucomm-ucx[cuda12]' or 'ucomm-ucx[cuda13]'")
    return 0


def version():
    """Return NCCL's version code, such as 22809 for 2.28.9; 0 if ``load`` finds none."""
    return loaded_version if load() else 0


def unique_id():
    """Create the id of a new communicator. This process must live until all ranks have joined."""
    cdef UniqueId id
    cdef int status
    require_library()
    with nogil:
        status = set_up.get_unique_id(&id)
    if status:
        raise error_for("ncclGetUniqueId", status)
    return id.content[:ID_BYTES]


cdef void* create_communicator(bytes id, int size, int rank, bint blocking=False) except NULL:
    """Start ncclCommInitRankConfig on the current context's device, and return the handle.

    ``async_error`` tells when initialization is done. A ``blocking`` communicator is ready on
    return instead, and enqueues each call on the calling thread.
    """
    cdef NcclConfig config = NcclConfig(
        sizeof(NcclConfig), CONFIG_MAGIC, OLDEST_VERSION, blocking, UNSET)
    cdef UniqueId unique
    cdef void* comm = NULL
    cdef int status
    require_library()
    if len(id) != ID_BYTES:
        raise ValueError(f"an id of NCCL's has {ID_BYTES} bytes, not {len(id)}")
    memcpy(unique.content, <const char*>id, ID_BYTES)
    with nogil:
        status = set_up.create(&comm, size, unique, rank, &config)
    if comm != NULL and status in (0, IN_PROGRESS):
        return comm
    error = error_for("ncclCommInitRankConfig", status)
    if comm != NULL:
        with nogil:
            nccl.abort(comm)
    raise error


cdef object error_for(str call, int status):
    reason = set_up.describe_status(status).decode(errors="replace")
    cdef const char* last = set_up.last_error(NULL)  # which is the process's, whatever it is given
    detail = last.decode(errors="replace").strip() if last != NULL else ""
    return TransportError(f"{call} failed: {reason}" + (f" ({detail})" if detail else ""))


# A wrapper of an NCCL communicator that aborts it when one of its ranks fails.
#
# The communicator is in nonblocking mode, so no call waits for a peer. ncclCommAbort ends its
# kernels, which unblocks their streams. That can take seconds, so it runs on a thread of its own.

cdef extern from "<pthread.h>" nogil:
    int pthread_mutex_trylock(pthread_mutex_t* mutex)

cdef extern from * nogil:
    int64_t __sync_add_and_fetch(int64_t* target, int64_t amount)

cdef enum:
    LOCK_ATTEMPTS = 1000  # a millisecond apart

cdef double YIELD_SECONDS = 1e-3
# NCCL may notice a dead rank before ucomm does, but cannot name it. This is how long to wait for
# ucomm's own detection.
cdef double DETECTION_SECONDS = 2
cdef double SECONDS_TO_DESTROY = 2

cdef int64_t being_destroyed = 0  # how many threads are in ncclCommDestroy


cdef void release_state(NcclState* state) noexcept nogil:
    """Release a reference to the state, and free it with the last."""
    if __sync_add_and_fetch(&state.references, -1) == 0:
        free(state)


cdef void* abort(void* argument) noexcept nogil:
    """Thread body: abort the communicator.

    It goes on without the mutex after a second, since the holder may be in a call that is stuck on
    a stream, which only the abort can end.
    """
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
    if handle != NULL and enter_context(state.gpu):
        nccl.abort(handle)
        leave_context()
    release_state(state)
    return NULL


cdef void* destroy(void* argument) noexcept nogil:
    """Thread body: destroy the communicator.

    Unlike an abort, this lets NCCL's proxy thread finish sending the data of kernels that have
    completed.
    """
    cdef NcclState* state = <NcclState*>argument
    if enter_context(state.gpu):
        nccl.destroy(state.handle)
        leave_context()
    release_state(state)
    __sync_add_and_fetch(&being_destroyed, -1)
    return NULL


@atexit.register
def await_destruction():
    """At exit, wait a short time for communicators that are still being destroyed."""
    cdef double deadline = now() + SECONDS_TO_DESTROY
    with nogil:
        while load_acquire(&being_destroyed) and now() < deadline:
            usleep(500)


cdef void start_abort(NcclState* state) noexcept nogil:
    __sync_add_and_fetch(&state.references, 1)
    if not start_native_thread(abort, state):
        abort(state)


cdef void record_failure(NcclState* state, int64_t failure) noexcept nogil:
    """Record the first failure code, and start the abort."""
    if compare_and_swap(&state.failure, 0, failure):
        start_abort(state)


cdef void check_ranks(WatchdogEntry* watch) noexcept nogil:
    """Watchdog check: abort if our GPU has faulted or a rank has failed.

    A rank that leaves normally has finished its calls first, so that is no failure.
    """
    cdef NcclState* state = <NcclState*>watch
    cdef int64_t departure
    cdef int rank
    if state.gpu.faulted:
        record_failure(state, failure_code(DEVICE_FAILED, state.rank))
    for rank in range(0 if load_acquire(&state.failure) else state.size):
        departure = departure_of(state.peers[rank])
        if departure != PENDING and departure != PEER_LEFT:
            record_failure(state, failure_code(departure, rank))


cdef int status_of(NcclState* state) noexcept nogil:
    """Return the result of ncclCommGetAsyncError; 0 once the abort has begun."""
    cdef int status = 0
    pthread_mutex_lock(&state.mutex)
    cdef int refusal = 0 if state.handle == NULL else nccl.async_error(state.handle, &status)
    pthread_mutex_unlock(&state.mutex)
    return refusal or status


cdef bint find_lost_rank(NcclState* state) noexcept nogil:
    """After an NCCL error, abort, and return whether a rank that failed or left explains it."""
    cdef double deadline = now() + DETECTION_SECONDS
    cdef int rank
    while not load_acquire(&state.failure) and now() < deadline:
        usleep(10000)
        check_now(&state.watch)
    for rank in range(state.size):
        if departure_of(state.peers[rank]) == PEER_LEFT:
            record_failure(state, failure_code(PEER_LEFT, rank))
    if load_acquire(&state.failure):
        return True
    record_failure(state, failure_code(DEVICE_FAILED, state.rank))
    return False


@cython.final
@cython.no_gc_clear
cdef class NcclComm:
    """An NCCL communicator.

    Put NCCL's calls between ``begin_group`` and ``end_group``. Then ``wait`` must return True
    before the next group.
    """

    def __dealloc__(self):
        if self.state != NULL and not self.worker.engine.inherited:
            stop_watching(&self.state.watch)
            if self.state.failure or self.state.handle == NULL:
                release_state(self.state)
                return
            __sync_add_and_fetch(&being_destroyed, 1)  # pending work would have kept `self` alive
            if not start_native_thread(destroy, self.state):
                destroy(self.state)

    cdef int require(self, int status, str call) except -1:
        """Raise if an NCCL call or the communicator has failed, naming a lost rank if one has."""
        cdef bint is_explained = True
        if status and status != IN_PROGRESS:
            error = error_for(call, status)
            with nogil:
                is_explained = find_lost_rank(self.state)
            if not is_explained:
                raise error
        if self.state.failure:
            raise error_of(call, self.state.failure, self.state.rank)
        return 0

    cdef void abort(self, int64_t failure) noexcept:
        record_failure(self.state, failure)

    cdef void* begin_group(self) except NULL:
        """Lock the communicator, start a group, and return the ncclComm_t.

        The context must be current, and nothing may raise before ``end_group``.
        """
        with nogil:
            pthread_mutex_lock(&self.state.mutex)
        cdef void* handle = NULL if load_acquire(&self.state.failure) else self.state.handle
        if handle == NULL:
            pthread_mutex_unlock(&self.state.mutex)
            raise error_of("NCCL", self.state.failure, self.state.rank)
        nccl.group_start()
        return handle

    cdef int end_group(self, int status, str call) except -1:
        """End the group, unlock, and raise any error. ``status`` is the first from its calls."""
        cdef int outcome
        with nogil:
            outcome = nccl.group_end()
            pthread_mutex_unlock(&self.state.mutex)
        return self.require(outcome if status in (0, IN_PROGRESS) else status, call)

    cdef bint is_busy(self) except -1:
        """Whether NCCL is still joining or enqueueing, after a short wait for that."""
        return not self.wait(YIELD_SECONDS)

    def wait(self, double seconds):
        """Wait for NCCL to finish initializing, or enqueueing the last group. False on timeout."""
        cdef double began = now()
        cdef int status
        with nogil:
            status = status_of(self.state)
            while status == IN_PROGRESS and now() < began + seconds:
                sched_yield() if now() < began + YIELD_SECONDS else usleep(200)
                status = status_of(self.state)
        self.require(status, "NCCL")
        return status == 0

    def check_errors(self):
        """Check enqueued work for errors, and abort on one. Returns whether all is well."""
        cdef int status
        with nogil:
            check_now(&self.state.watch)
            status = status_of(self.state)
            if status and status != IN_PROGRESS:
                find_lost_rank(self.state)
        return not self.state.failure


cdef NcclComm join(Worker worker, Device device, bytes id, Peer** peers, int size, int rank):
    """Start to create a communicator of these ranks. Its ``wait`` tells when that is done."""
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
