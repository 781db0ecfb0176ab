from ucomm.core.rma.state cimport Access, Note, Site


cdef void submit(Site* site, int rank, Access* access) noexcept nogil
cdef bint advance_targets(Site* site) noexcept nogil
cdef void take_answer(Site* site, const Note* note, const char* data, size_t length) noexcept nogil
cdef void cancel_accesses(Site* site) noexcept nogil
