from libc.stdint cimport int64_t

from ucomm.core.cuda.driver cimport Gpu
from ucomm.core.datatype.view cimport BufferView, DeviceOps, MemInfo, ScratchBlock


cdef extern from "cuda/kernels.h":
    enum:
        UCOMM_MAX_SOURCES
        UCOMM_MAX_RUNS
        UCOMM_MAX_REDUCTIONS
        UCOMM_MAX_ADDRESSES
        UCOMM_MAX_VIEW_LOOPS
        UCOMM_MAX_VIEW_COPIES
        UCOMM_THREADS_PER_BLOCK
    ctypedef struct ReduceArguments:
        long long divisor
        int source_count
        int target_count
        int reduction_count
        unsigned* end_blocks
        long long* counts
        char** addresses
    ctypedef struct RunToCopy:
        char* target
        const char* source
        long long nbytes
    ctypedef struct RunArguments:
        RunToCopy* runs
    ctypedef struct Strided:
        char* base
        long long run_bytes
        int loop_count
        long long* counts
        long long* strides
    ctypedef struct ViewToCopy:
        Strided target
        Strided source
        long long target_offset
        long long source_offset
        int width
        unsigned units
    ctypedef struct ViewArguments:
        ViewToCopy* views

# Copies that share kernel launches, and so may run in any order.
cdef struct CopyBatch:
    Gpu* gpu
    void* stream
    int runs  # contiguous copies not yet launched
    int views  # strided ones
    int64_t longest_run  # the threads that the longest of each kind could use
    int64_t longest_view
    RunArguments run_arguments
    ViewArguments view_arguments

# Reductions with the same kernel that share launches, and so may run in any order.
cdef struct ReduceBatch:
    Gpu* gpu
    void* stream
    void* kernel
    int64_t itemsize
    ReduceArguments arguments


cdef inline void begin_copies(CopyBatch* batch, Gpu* gpu, void* stream) noexcept nogil:
    batch.gpu, batch.stream = gpu, stream
    batch.runs = batch.views = batch.longest_run = batch.longest_view = 0


cdef inline void begin_reductions(
        ReduceBatch* batch, Gpu* gpu, void* stream, void* kernel, int64_t itemsize,
        int source_count, int target_count, int64_t divisor) noexcept nogil:
    batch.gpu, batch.stream, batch.kernel, batch.itemsize = gpu, stream, kernel, itemsize
    batch.arguments.source_count, batch.arguments.target_count = source_count, target_count
    batch.arguments.divisor = divisor
    batch.arguments.reduction_count = 0


cdef inline void describe_run(Strided* strided, char* base, int64_t nbytes) noexcept nogil:
    strided.base, strided.run_bytes, strided.loop_count = base, nbytes, 0


cdef bint describe_strided(Strided* strided, const BufferView* view) noexcept nogil
cdef bint add_run(CopyBatch* batch, char* target, const char* source, int64_t nbytes) noexcept nogil
cdef bint add_copy(CopyBatch* batch, const Strided* target, int64_t target_offset,
                   const Strided* source, int64_t source_offset, int64_t nbytes) noexcept nogil
cdef bint launch_copies(CopyBatch* batch) noexcept nogil
cdef bint add_reduction(
    ReduceBatch* batch, char** sources, char** targets, int64_t count) noexcept nogil
cdef bint launch_reductions(ReduceBatch* batch) noexcept nogil


cdef ScratchBlock* take_block(MemInfo* home, int64_t nbytes, bint pinned) noexcept nogil
cdef bint drain(void* stream) noexcept nogil
cdef void give_back(ScratchBlock* block) noexcept nogil


cdef void fill_device_ops(DeviceOps* backend) noexcept
cdef bint wait_until_ready(MemInfo* mem_info) noexcept nogil
cdef int enqueue_event_waits(const MemInfo* mem_info, void* stream) except -1
cdef void drop_events(MemInfo* mem_info) noexcept nogil
cdef bint enqueue_copy(Gpu* gpu, void* stream, char* packed, bint on_host, const BufferView* view,
                       int64_t offset, int64_t nbytes, bint packs) noexcept nogil
