"""A way to close UCX's System V segments to other users; see ``private_segments.h``."""

from libc.stdint cimport uintptr_t


cdef extern from "ucx/private_segments.h":
    bint redirect_shmget(uintptr_t inside)


def make_private(uintptr_t allocator):
    """Take effect in the library of this function of UCX's. Returns whether that has worked."""
    return redirect_shmget(allocator)
