from libc.stdint cimport int64_t

from ucomm.core.rma.state cimport Access, Locks, RmaHeader, RmaState


cdef extern from "<search.h>" nogil:
    void* tsearch(const void* key, void** root, int (*compare)(const void*, const void*) noexcept)
    void* tfind(const void* key, void** root, int (*compare)(const void*, const void*) noexcept)
    void* tdelete(const void* key, void** root, int (*compare)(const void*, const void*) noexcept)
    void tdestroy(void* root, void (*free_key)(void*) noexcept)

cdef enum:
    ANY_TYPE = 2  # as an access's fingerprint, which is otherwise odd or 0: it suits any memory


cdef void request_lock(
    RmaState* rma, Locks* locks, int owner, int rank, int mode, int64_t serial) noexcept nogil
cdef void drop_request(RmaState* rma, Locks* locks, int owner, int rank) noexcept nogil
cdef void evict(RmaState* rma, Locks* locks, int owner, int rank, int gone) noexcept nogil

cdef void submit(RmaState* rma, int rank, Access* access) noexcept nogil
cdef bint advance_targets(RmaState* rma) noexcept nogil
cdef void take_bulk_answer(
    RmaState* rma, const RmaHeader* header, const char* rts, size_t length) noexcept nogil
cdef void take_answer(
    RmaState* rma, const RmaHeader* header, const char* data, size_t length) noexcept nogil
cdef void cancel_accesses(RmaState* rma) noexcept nogil


cdef int compare_regions(const void* first, const void* second) noexcept nogil
cdef void serve_request(
    RmaState* rma, const RmaHeader* header, const char* body, size_t length) noexcept nogil
