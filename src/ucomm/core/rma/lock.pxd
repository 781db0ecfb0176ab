from libc.stdint cimport int64_t

from ucomm.core.rma.state cimport Locks, Site


cdef void claim_lock(
    Site* site, Locks* locks, int owner, int rank, int mode, int64_t serial) noexcept nogil
cdef void drop_claim(Site* site, Locks* locks, int owner, int rank) noexcept nogil
cdef void evict(Site* site, Locks* locks, int owner, int rank, int gone) noexcept nogil
