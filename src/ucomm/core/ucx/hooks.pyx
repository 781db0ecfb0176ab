"""Replaces some of UCX's calls to the C library, where UCX has no setting for what ucomm needs.

``fd_reserve.h`` and ``private_segments.h`` have the replacements, and the reasons for them.
"""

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


cdef extern from "ucx/private_segments.h":
    bint redirect_shmget(uintptr_t inside)


def make_private(uintptr_t allocator):
    """Replace ``shmget`` in the library that has this UCX function. Returns whether it worked."""
    return redirect_shmget(allocator)
