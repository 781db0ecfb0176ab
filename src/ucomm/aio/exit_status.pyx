"""Lets an ``atexit`` handler make the process fail, which Python itself does not allow."""

from libc.stdio cimport fflush
from posix.unistd cimport _exit


cdef extern from "<stdlib.h>" nogil:
    int on_exit(void (*handler)(int status, void* argument) noexcept nogil, void* argument)


cdef void replace_success(int status, void* _argument) noexcept nogil:
    if not status & 0xff:
        fflush(NULL)
        _exit(1)


def fail_at_exit():
    """Make the exit status 1 where it would be 0, once Python has finished."""
    on_exit(replace_success, NULL)
