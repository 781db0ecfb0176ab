cdef enum:  # statuses
    IN_PROGRESS = 7

cdef enum:  # dtypes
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

cdef enum:  # operators
    NCCL_SUM = 0
    NCCL_PROD = 1
    NCCL_MAX = 2
    NCCL_MIN = 3
    NCCL_AVG = 4

# On a nonblocking communicator, EVERY operation or group returns IN_PROGRESS, not only the first:
# NCCL starts a thread that enqueues it. Until `async_error` gives 0, the work is not on the stream
# and the communicator takes no other call. To that thread, stream 2 is its own default stream.
cdef struct Calls:  # for code without the GIL; the names are in nccl.pyx, in this order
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
    # It frees the streams at once, but returns only when every graph that captured one of the
    # communicator's calls has been destroyed.
    int (*abort)(void* comm) noexcept nogil
    int (*destroy)(void* comm) noexcept nogil


cdef Calls nccl

cdef void* create_communicator(bytes id, int size, int rank, bint blocking=*) except NULL
cdef object error_for(str call, int status)
