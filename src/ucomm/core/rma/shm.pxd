from libc.string cimport memmove

from ucomm.core.datatype.view cimport is_plain_run
from ucomm.core.rma.state cimport RmaArgs, Site, Target, origin_part
from ucomm.core.rma.window cimport Exposure
from ucomm.core.sys.system cimport replace_zero_acquire, store_release
from ucomm.core.worker.request cimport LENGTHY_BYTES


cdef int require_live_guard(Exposure exposure, int rank) except -1
cdef int await_guard(Exposure exposure, int rank, double deadline) except -1
cdef int copy_without_gil(char* items, RmaArgs* args) except -1
cdef bint update_items(Exposure exposure, RmaArgs* args, double deadline) except -1


cdef inline int take_guard(Exposure exposure, int rank, double deadline) except -1:
    cdef Site* site = &exposure.site
    if not replace_zero_acquire(&site.targets[rank].locks.guard, site.rank + 1):
        await_guard(exposure, rank, deadline)
    return 0


cdef inline void release_guard(Target* target) noexcept nogil:
    store_release(&target.locks.guard, 0)


cdef inline bint is_one_copy(const RmaArgs* args) noexcept nogil:
    """Whether it copies between two runs of host memory, which may then overlap."""
    return not args.atomic and args.layout == NULL and is_plain_run(origin_part(args))


cdef inline void copy_run(char* items, const RmaArgs* args) noexcept nogil:
    if args.fetches:
        memmove(args.result.data, items, args.nbytes)
    else:
        memmove(items, args.source.data, args.nbytes)


cdef inline bint access_directly(Exposure exposure, RmaArgs* args, double deadline) except -1:
    """Carry out an access. False if an interrupt came meanwhile, and is still to be raised."""
    if args.atomic:
        return update_items(exposure, args, deadline)
    cdef char* items = exposure.site.targets[args.rank].data + args.start
    if is_one_copy(args) and args.nbytes <= LENGTHY_BYTES:
        copy_run(items, args)
    else:
        copy_without_gil(items, args)
    return True
