"""Tracks the CUDA stream and the device arrays of the call that this thread is parsing.

Outside a scope, parsing a device array records an event on each of its streams, for the engine to
wait for. Within one it only lists the array, since a call that is ordered on a stream needs no
events. A method opens a scope before it parses. Whoever starts the request takes the scope, and
then either orders the work after the listed arrays' streams, or calls ``record_events``.
"""

cimport cython

from ucomm.core.buffers.buffer cimport device_libraries


cdef extern from *:
    """
    static _Thread_local void *ucomm_innermost_scope;
    """
    void* innermost "ucomm_innermost_scope"


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Scope:
    """One call's ``stream=`` and device arrays. Dropping it closes it, as when parsing raises."""

    def __dealloc__(self):
        self.close()

    cdef void open(self) noexcept:
        global innermost
        self.outer, innermost, self.is_open = innermost, <void*>self, True

    cdef void close(self) noexcept:
        global innermost
        if self.is_open:
            innermost, self.is_open = self.outer, False

    cdef int record_events(self) except -1:
        """Have the engine wait for the work that is queued so far on the arrays' streams."""
        for device_buffer in self.device_arrays_seen or ():
            device_buffer.record_events()
        return 0


cdef size_t handle_of(stream) except 0:
    """Return the driver's handle for a user's ``stream=``."""
    return device_libraries().stream_handle(stream)


cdef Scope new_scope(stream, bint blocking):
    """Open a scope for a call that has this ``stream=``."""
    cdef Scope scope = Scope.__new__(Scope)
    if stream is not None:
        scope.stream, scope.stream_object = handle_of(stream), stream
    scope.blocking = blocking
    scope.open()
    return scope


cdef Scope current_scope():
    return None if innermost == NULL else <Scope>innermost


cdef Scope take_scope():
    """Close the thread's scope and return it; None if it has none. Nothing may wait before this."""
    cdef Scope scope = current_scope()
    if scope is not None:
        scope.close()
    return scope


cdef object destination_on(int ordinal):
    """Return the device and the streams on which this thread's call allocates its results."""
    if innermost != NULL and (<Scope>innermost).stream:
        return ordinal, device_libraries().streams_for((<Scope>innermost).stream)
    return ordinal, device_libraries().current_streams(ordinal)
