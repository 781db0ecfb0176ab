"""The Python interpreter: how to start another as a helper, and how this one is ending."""

import os
import sys


def helper_command(module: str, *arguments: str) -> list[str]:
    """A command that calls ``main()`` of a bootstrap module, skipping site-packages for speed."""
    root = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
    program = f"import sys; sys.path.append({root!r}); from {module} import main; main()"
    return [sys.executable, "-S", "-P", "-c", program, *arguments]


def uncaught_exception() -> BaseException | None:
    """The exception that has ended the main program, if one has."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    return error if error.__traceback__.tb_frame.f_back is None else None  # else a tool's record
