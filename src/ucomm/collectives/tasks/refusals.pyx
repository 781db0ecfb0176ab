"""Counts the collective calls that raise before they are queued.

Only the rank that made such a call knows of it. If it went on, its next call would pair up with the
one that the others are still in. So the count goes into the history of the next signature, which
then agrees only among ranks that have refused equally many calls.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from ucomm.collectives.tasks.team cimport Team
from ucomm.core.sys.interrupts cimport is_interrupt
from ucomm.core.transport.engine cimport lock, unlock

import functools

from ucomm.errors import DeadlockError, TimeoutError


cdef extern from "Python.h":
    """
    static void call_as_method(PyObject *instance, void *vectorcall_field) {
        PyTypeObject *type = Py_TYPE(instance);
        type->tp_vectorcall_offset = (char *)vectorcall_field - (char *)instance;
        type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR;
    }
    """
    void call_as_method(instance, void* vectorcall_field)
    void* PyVectorcall_Function(function)
    Py_ssize_t PyVectorcall_NARGS(size_t flags)
    object PyVectorcall_Call(function, tuple args, dict kwargs)
    object PyMethod_New(function, instance)
    object steal "(PyObject*)"(PyObject* reference)

ctypedef PyObject* (*Vectorcall)(function, PyObject** args, size_t flags, PyObject* names) noexcept

calls_made = 0


cdef void record_call(Team team) noexcept:
    global calls_made
    calls_made += 1
    team.last_call = calls_made


cdef void count_refusal(Team team) noexcept:
    record_call(team)
    if not team.queue.engine.inherited:
        lock(team.queue.engine)
        team.queue.refusals += 1
        unlock(team.queue.engine)


@cython.final
cdef class CollectiveMethod:
    """A method whose refusals are counted. ``team_of`` gives an argument's team, or None.

    It stands outside the method to see the errors of parsing its parameters too, and takes the
    interpreter's own calling convention so that no argument is copied.
    """

    cdef void* vectorcall
    cdef object function
    cdef Vectorcall call_function
    cdef object team_of
    cdef dict __dict__

    def __cinit__(self, team_of, function):
        self.vectorcall, self.team_of, self.function = <void*>call, team_of, function
        self.call_function = <Vectorcall>PyVectorcall_Function(function)
        if self.call_function == NULL:
            raise TypeError(f"{function!r} is not a function")
        call_as_method(self, &self.vectorcall)
        functools.update_wrapper(self, function)

    @property
    def __code__(self):
        return self.function.__code__

    def __get__(self, instance, _owner):
        return self if instance is None else PyMethod_New(self, instance)

    def __call__(self, *args, **kwargs):
        return PyVectorcall_Call(self, args, kwargs)

    def __reduce__(self):
        return self.__qualname__


cdef object call(CollectiveMethod method, PyObject** args, size_t flags, PyObject* names):
    cdef int64_t calls_before = calls_made
    cdef PyObject* result = method.call_function(method.function, args, flags, names)
    if result != NULL:
        return steal(result)
    try:
        steal(result)  # which raises the method's error
    except BaseException as error:
        count = PyVectorcall_NARGS(flags) + (0 if names == NULL else len(<tuple>names))
        for index in range(count):
            team = method.team_of(<object>args[index])
            if team is not None:
                review(team, error, calls_before)
                break
        raise


cdef int review(Team team, error, int64_t calls_before) except -1:
    if team.last_call > calls_before:
        return 0
    if not (is_interrupt(error) or isinstance(error, (TimeoutError, DeadlockError))):
        count_refusal(team)
    elif not hasattr(error, "request"):
        error.request = None  # the call is to be made again, so it does not count
    return 0


def counting_refusals(team_of):
    """Return the decorator for one API's collective methods."""
    return lambda method: CollectiveMethod(team_of, method)
