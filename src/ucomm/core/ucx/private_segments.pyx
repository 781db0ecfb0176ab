"""Closes UCX's System V segments to other users; see ``private_segments.h``."""

from libc.stdint cimport uintptr_t


cdef extern from "ucx/private_segments.h":
    bint redirect_shmget(uintptr_t inside)


def make_private(uintptr_t allocator):
    """Replace ``shmget`` in the library that has this UCX function. Returns whether it worked."""
    return redirect_shmget(allocator)
