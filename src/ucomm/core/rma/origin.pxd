from ucomm.core.rma.state cimport Access, RmaHeader, RmaState


cdef void submit(RmaState* rma, int rank, Access* access) noexcept nogil
cdef bint advance_targets(RmaState* rma) noexcept nogil
cdef void take_copy_answer(RmaState* rma, const RmaHeader* header) noexcept nogil
cdef void take_answer(
    RmaState* rma, const RmaHeader* header, const char* data, size_t length) noexcept nogil
cdef void cancel_accesses(RmaState* rma) noexcept nogil
