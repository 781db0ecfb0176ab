cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memmove

from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport is_plain_run
from ucomm.core.rma.state cimport Region, RmaArgs, RmaState, Target, origin_view
from ucomm.core.sys.system cimport replace_zero_acquire, store_release
from ucomm.core.worker.request cimport NOGIL_BYTES
from ucomm.core.worker.worker cimport Worker


@cython.final
cdef class Attachment:
    cdef Region region
    cdef Buffer buffer
    cdef object tensor  # the PyTorch tensor whose memory it is, if any


@cython.final
@cython.no_gc_clear
cdef class WinMemory:
    cdef RmaState rma
    cdef Worker worker
    cdef dict attachments  # by address
    cdef list tensors  # the attachments that have one
    cdef list kept
    cdef bint is_served  # peers reach it by messages, so the progress thread stays active
    cdef bint takes_rdma  # so its memory can be written without this rank seeing that

    cdef int open(self, bint direct) except -1
    cdef int attach(self, Buffer buffer, int64_t address, owner) except -1
    cdef int detach_at(self, int64_t address) except -1
    cdef int increment_versions(self) except -1
    cdef int close(self) except -1


cdef int require_live_holder(WinMemory memory, int rank) except -1
cdef int await_spinlock(WinMemory memory, int rank, double deadline) except -1
cdef int copy_without_gil(char* items, RmaArgs* args) except -1
cdef bint update_items(WinMemory memory, RmaArgs* args, double deadline) except -1


cdef inline int take_spinlock(WinMemory memory, int rank, double deadline) except -1:
    cdef RmaState* rma = &memory.rma
    if not replace_zero_acquire(&rma.targets[rank].locks.spinlock, rma.rank + 1):
        await_spinlock(memory, rank, deadline)
    return 0


cdef inline void release_spinlock(Target* target) noexcept nogil:
    store_release(&target.locks.spinlock, 0)


cdef inline bint is_one_copy(const RmaArgs* args) noexcept nogil:
    """Whether an access copies between two runs of host memory, which may then overlap."""
    return not args.atomic and args.layout == NULL and is_plain_run(origin_view(args))


cdef inline void copy_run(char* items, const RmaArgs* args) noexcept nogil:
    if args.fetches:
        memmove(args.result.data, items, args.nbytes)
    else:
        memmove(items, args.source.data, args.nbytes)


cdef inline int copy_items(RmaState* rma, RmaArgs* args) except -1:
    """Carry out a put or a get."""
    cdef char* items = rma.targets[args.rank].data + args.start
    if not is_one_copy(args) or args.nbytes > NOGIL_BYTES:
        return copy_without_gil(items, args)
    copy_run(items, args)
    return 0
