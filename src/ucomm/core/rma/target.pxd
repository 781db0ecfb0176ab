from ucomm.core.rma.state cimport RmaHeader, RmaState

cdef enum:
    ANY_TYPE = 2  # as an access's fingerprint, which is otherwise odd or 0: it suits any memory


cdef void serve_request(
    RmaState* rma, const RmaHeader* header, const char* body, size_t length) noexcept nogil
