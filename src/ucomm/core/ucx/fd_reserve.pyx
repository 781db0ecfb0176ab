"""Keeps a lack of file descriptors from breaking UCX; see ``fd_reserve.h``."""

from libc.stdint cimport uintptr_t

from ucomm.core.ucx import loader


cdef extern from "sys/interpose.h":
    bint redirect(uintptr_t inside, const char* name, void* replacement)

cdef extern from "ucx/fd_reserve.h" nogil:
    bint secure_free "secure_free_descriptors"()
    void report_lack "report_lack_of_descriptors"()
    void keep_spare_descriptors()
    int accept_or_refuse(...)
    int open_with_room(...)

cdef bint is_redirected = False


cdef int guard_descriptors() except -1:
    """Replace UCX's ``accept`` and ``open`` in the whole process.

    Call it before making a worker.
    """
    global is_redirected
    keep_spare_descriptors()
    if not is_redirected:
        is_redirected = True
        redirect(loader.address_of("ucs_socket_accept"), "accept", <void*>accept_or_refuse)
        for function in "ucs_socket_accept", "uct_md_open":
            redirect(loader.address_of(function), "open", <void*>open_with_room)
    return 0


cdef void* guarded_accept() noexcept:
    """Return the replacement for ``accept``, for another replacement to chain to."""
    return <void*>accept_or_refuse


cdef bint secure_free_descriptors() noexcept nogil:
    return secure_free()


cdef void report_lack_of_descriptors() noexcept nogil:
    report_lack()
