from libc.string cimport memmove

from ucomm.core.datatype.view cimport is_plain_run
from ucomm.core.rma.state cimport RmaArgs, RmaState, Target, origin_view
from ucomm.core.rma.window cimport WinMemory
from ucomm.core.sys.system cimport replace_zero_acquire, store_release
from ucomm.core.worker.request cimport NOGIL_BYTES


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
