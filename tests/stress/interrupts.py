"""Raises KeyboardInterrupt at a chosen bytecode of a call, and goes on as the manual says."""

import functools
import linecache
import operator
import sys
import threading

# Python's own locks do not survive an exception at every bytecode.
_SPARED = ("<frozen importlib", threading.__file__)


def _is_in_with_statement(frame):
    """Python runs no signal handler between the end of a block and its ``__exit__``."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    linecache.clearcache()  # which would pass for a leak
    return line.lstrip().startswith("with ")


class Interrupter:
    """Interrupts once, after so many bytecodes of the Python code that its calls run."""

    def __init__(self, bytecodes):
        self.left = bytecodes
        self.has_fired = False

    def _trace(self, frame, event, _argument):
        if event == "call":
            frame.f_trace_opcodes = True
            return None if frame.f_code.co_filename.startswith(_SPARED) else self._trace
        if event == "opcode":
            self.left -= 1
            if self.left < 0 and not _is_in_with_statement(frame):
                self.has_fired = True
                raise KeyboardInterrupt
        return self._trace

    def call(self, function, *arguments, returns_request=False, **options):
        """Return what the call would have returned without the interrupt."""
        call = functools.partial(function, *arguments, **options)
        results = []
        try:
            try:
                sys._getframe().f_trace_opcodes = True  # or Python 3.12 has no such events
                sys.settrace(None if self.has_fired else self._trace)
                results.extend(map(operator.call, [call]))  # stored before any bytecode can raise
            finally:
                sys.settrace(None)
        except KeyboardInterrupt as error:
            request = getattr(error, "request", None)
            if results:
                return results[0]
            if request is None or function.__name__.startswith("wait"):
                return call()
            return request if returns_request else request.wait()
        return results[0]


def report_unraisable(unraisable):
    """Python drops an interrupt that comes in a finalizer."""
    if unraisable.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(unraisable)
