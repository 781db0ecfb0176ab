from ucomm.core.rma.state cimport Note, Site

cdef enum:
    ANY_TYPE = 2  # as an access's fingerprint, which is otherwise odd or 0: it suits any memory


cdef void serve_note(Site* site, const Note* note, const char* body, size_t length) noexcept nogil
