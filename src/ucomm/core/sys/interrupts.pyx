"""Exceptions from signal handlers, such as Ctrl-C's, which any Python code may raise.

They say nothing about the operation that they hit, so they never become its result. Work that
others depend on is done again, and the interrupt is postponed until the call can name its request.
"""

import threading
from _thread import get_ident
from types import FrameType


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void*) except -1, void* argument)

cdef object MAIN_THREAD = threading.main_thread().ident
postponed = None


cdef bint is_signal_handler(frame) except -1:
    """A handler is given the frame that it has interrupted."""
    cdef list values = list(frame.f_locals.values()) if frame.f_code.co_flags & 1 else []
    for value in values[:]:
        if type(value) is tuple and len(value) <= 4:  # its *args
            values.extend(value)
    return any([type(value) is FrameType and value is frame.f_back for value in values])


cdef bint is_interrupt(error) except -1:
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
    global postponed
    vars(error).pop("request", None)  # which is not that of the call that will raise it
    postponed = error
    return 0


cdef object despite_interrupt(function):
    """Call a function that may be repeated. Only a second interrupt ends it."""
    try:
        return function()
    except BaseException as error:
        if not is_interrupt(error):
            raise
        postpone(error)
    return function()


cdef int raise_on_main_thread() except -1:
    global postponed
    if postponed is None or get_ident() != MAIN_THREAD:
        return 0
    error, postponed = postponed, None
    raise error


cdef int raise_from_interpreter(void* unused) except -1:
    return raise_on_main_thread()


cdef void raise_at_next_bytecode() noexcept:
    """In case the call returns without looking: then it is as if the signal had come just after."""
    if postponed is not None and get_ident() == MAIN_THREAD:
        Py_AddPendingCall(raise_from_interpreter, NULL)
