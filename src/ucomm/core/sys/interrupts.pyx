"""Handles *interrupts*: exceptions that signal handlers raise, such as KeyboardInterrupt.

One can come out of any Python code, and says nothing about the operation that it hit. So it must
never become that operation's result. Work that other ranks depend on is repeated, and the
interrupt is postponed until the call can raise it together with its request.
"""

cimport cython

import threading
from _thread import get_ident
from _weakref import ref
from types import FrameType


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void*) except -1, void* argument)

cdef object MAIN_THREAD = threading.main_thread().ident
postponed = None


cdef bint is_signal_handler(frame) except -1:
    """Whether a frame is a signal handler's, told by an argument that is its caller's frame."""
    cdef list values = list(frame.f_locals.values()) if frame.f_code.co_flags & 1 else []
    for value in values[:]:
        if type(value) is tuple and len(value) <= 4:  # its *args
            values.extend(value)
    return any([type(value) is FrameType and value is frame.f_back for value in values])


cdef bint is_interrupt(error) except -1:
    """Whether this is an interrupt: on the main thread, a handler's error or no ``Exception``."""
    if get_ident() != MAIN_THREAD:
        return False
    if not isinstance(error, Exception):
        return not isinstance(error, GeneratorExit)
    traceback = error.__traceback__
    while traceback is not None:
        if is_signal_handler(traceback.tb_frame):
            return True
        traceback = traceback.tb_next
    return False


cdef int postpone(error) except -1:
    """Keep an interrupt for ``raise_postponed``."""
    global postponed
    vars(error).pop("request", None)  # the call that raises it has another request
    postponed = error
    return 0


cdef object despite_interrupt(function):
    """Call a function, and after an interrupt postpone that and call it once more."""
    try:
        return function()
    except BaseException as error:
        if not is_interrupt(error):
            raise
        postpone(error)
    return function()


cdef int raise_on_main_thread() except -1:
    """Raise the postponed interrupt, if there is one and this is the main thread."""
    global postponed
    if postponed is None or get_ident() != MAIN_THREAD:
        return 0
    error, postponed = postponed, None
    raise error


cdef int raise_from_interpreter(void* unused) except -1:
    return raise_on_main_thread()


cdef void raise_at_next_bytecode() noexcept:
    """Have the interpreter raise a postponed interrupt, in case the current call does not.

    To the program it is then as if the signal had come just after the call.
    """
    if postponed is not None and get_ident() == MAIN_THREAD:
        Py_AddPendingCall(raise_from_interpreter, NULL)


# A weak set that runs no Python code, so no signal handler or other thread can interrupt it.


@cython.final
cdef class WeakMembers:
    """A set that does not keep its members alive. Iteration is over a snapshot."""

    cdef set references

    __module__ = __name__  # for its instances, which stubtest then knows to be imported

    def __cinit__(self):
        self.references = set()

    def add(self, member):
        self.references.add(ref(member, (<object>self.references).discard))

    def __iter__(self):
        members = [reference() for reference in self.references.copy()]
        return iter([member for member in members if member is not None])
