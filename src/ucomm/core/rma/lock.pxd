from libc.stdint cimport int64_t

from ucomm.core.rma.state cimport Locks, RmaState


cdef void request_lock(
    RmaState* rma, Locks* locks, int owner, int rank, int mode, int64_t serial) noexcept nogil
cdef void drop_request(RmaState* rma, Locks* locks, int owner, int rank) noexcept nogil
cdef void evict(RmaState* rma, Locks* locks, int owner, int rank, int gone) noexcept nogil
