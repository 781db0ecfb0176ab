cimport cython
from libc.stdint cimport int64_t

from ucomm.core.cuda.driver cimport Device, Gpu, pthread_mutex_t
from ucomm.core.cuda.watchdog cimport WatchdogEntry
from ucomm.core.transport.engine cimport Peer
from ucomm.core.worker.worker cimport Worker


# A communicator's state. It is reference-counted, because the thread that aborts or destroys the
# communicator may outlive the Python object.
cdef struct NcclState:
    WatchdogEntry watch
    pthread_mutex_t mutex  # held during NCCL's calls
    void* handle  # the ncclComm_t; NULL once it is being aborted
    Gpu* gpu
    int rank
    int size
    Peer** peers  # by rank
    int64_t failure  # the first failure code, or 0
    int64_t references


@cython.final
@cython.no_gc_clear
cdef class NcclComm:
    cdef NcclState* state
    cdef Worker worker
    cdef Device device
    cdef object __weakref__

    cdef void abort(self, int64_t failure) noexcept
    cdef void* begin_group(self) except NULL
    cdef int end_group(self, int status, str call) except -1
    cdef bint is_busy(self) except -1
    cdef int require(self, int status, str call) except -1


cdef NcclComm join(Worker worker, Device device, bytes id, Peer** peers, int size, int rank)
