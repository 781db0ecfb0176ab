from ucomm.core.site cimport Note, Site


cdef void serve_note(Site* site, const Note* note, const char* body, size_t length) noexcept nogil
