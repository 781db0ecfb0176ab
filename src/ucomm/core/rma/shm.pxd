from ucomm.core.rma.state cimport Access, Site, Target
from ucomm.core.rma.window cimport Exposure
from ucomm.core.sys.system cimport replace_zero_acquire, store_release


cdef int require_live_guard(Exposure exposure, int rank) except -1
cdef int await_guard(Exposure exposure, int rank, double deadline) except -1
cdef int access_directly(Exposure exposure, int rank, Access* access, double deadline) except -1


cdef inline int take_guard(Exposure exposure, int rank, double deadline) except -1:
    cdef Site* site = &exposure.site
    if not replace_zero_acquire(&site.targets[rank].locks.guard, site.rank + 1):
        await_guard(exposure, rank, deadline)
    return 0


cdef inline void release_guard(Target* target) noexcept nogil:
    store_release(&target.locks.guard, 0)
