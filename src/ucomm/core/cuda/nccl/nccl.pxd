cimport cython
from libc.stdint cimport int64_t

from ucomm.core.cuda.driver cimport Device, Gpu, pthread_mutex_t
from ucomm.core.cuda.handoff cimport WatchdogEntry
from ucomm.core.transport.engine cimport Peer
from ucomm.core.worker.worker cimport Worker


cdef enum:  # values of ncclResult_t
    IN_PROGRESS = 7

cdef enum:  # values of ncclDataType_t
    NCCL_INT8 = 0
    NCCL_UINT8 = 1
    NCCL_INT32 = 2
    NCCL_UINT32 = 3
    NCCL_INT64 = 4
    NCCL_UINT64 = 5
    NCCL_FLOAT16 = 6
    NCCL_FLOAT32 = 7
    NCCL_FLOAT64 = 8
    NCCL_BFLOAT16 = 9

cdef enum:  # values of ncclRedOp_t
    NCCL_SUM = 0
    NCCL_PROD = 1
    NCCL_MAX = 2
    NCCL_MIN = 3
    NCCL_AVG = 4

# NCCL's functions, callable without the GIL, in the order of CALL_NAMES in nccl.pyx.
#
# On a nonblocking communicator every operation or group returns IN_PROGRESS, not only the first,
# because NCCL starts a thread that enqueues it. Until `async_error` gives 0, the work is not on the
# stream, and the communicator accepts no other call. Do not pass the per-thread default stream,
# which would mean that thread's.
cdef struct NcclApi:
    int (*all_reduce)(
        const void* source, void* target, size_t count, int dtype, int op, void* comm,
        void* stream) noexcept nogil
    int (*reduce)(
        const void* source, void* target, size_t count, int dtype, int op, int root, void* comm,
        void* stream) noexcept nogil
    int (*reduce_scatter)(
        const void* source, void* target, size_t target_count, int dtype, int op, void* comm,
        void* stream) noexcept nogil
    int (*broadcast)(
        const void* source, void* target, size_t count, int dtype, int root, void* comm,
        void* stream) noexcept nogil
    int (*all_gather)(
        const void* source, void* target, size_t source_count, int dtype, void* comm,
        void* stream) noexcept nogil
    int (*send)(
        const void* source, size_t count, int dtype, int peer, void* comm,
        void* stream) noexcept nogil
    int (*recv)(
        void* target, size_t count, int dtype, int peer, void* comm, void* stream) noexcept nogil
    int (*group_start)() noexcept nogil
    int (*group_end)() noexcept nogil
    int (*async_error)(void* comm, int* status) noexcept nogil
    # Unblocks the streams at once, but returns only when every graph that captured one of the
    # communicator's calls has been destroyed.
    int (*abort)(void* comm) noexcept nogil
    int (*destroy)(void* comm) noexcept nogil


cdef NcclApi nccl

cdef void* create_communicator(bytes id, int size, int rank, bint blocking=*) except NULL
cdef object error_for(str call, int status)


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
