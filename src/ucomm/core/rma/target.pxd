from ucomm.core.rma.state cimport RmaHeader, RmaState

cdef extern from "<search.h>" nogil:
    void* tsearch(const void* key, void** root, int (*compare)(const void*, const void*) noexcept)
    void* tfind(const void* key, void** root, int (*compare)(const void*, const void*) noexcept)
    void* tdelete(const void* key, void** root, int (*compare)(const void*, const void*) noexcept)
    void tdestroy(void* root, void (*free_key)(void*) noexcept)

cdef enum:
    ANY_TYPE = 2  # as an access's fingerprint, which is otherwise odd or 0: it suits any memory


cdef int compare_regions(const void* first, const void* second) noexcept nogil
cdef void serve_request(
    RmaState* rma, const RmaHeader* header, const char* body, size_t length) noexcept nogil
