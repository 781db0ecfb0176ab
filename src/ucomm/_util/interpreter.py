"""Starts helper processes with this Python, and tells whether the program ends with an error."""

import os
import sys


def helper_command(module: str, *arguments: str) -> list[str]:
    """The command that calls ``main()`` of a module in a new Python process.

    It skips site-packages for speed, so the module may use only the standard library.
    """
    root = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
    program = f"import sys; sys.path.append({root!r}); from {module} import main; main()"
    return [sys.executable, "-S", "-P", "-c", program, *arguments]


def uncaught_exception() -> BaseException | None:
    """The exception that has ended the main program, if one has."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    return error if error.__traceback__.tb_frame.f_back is None else None  # else a tool's record
