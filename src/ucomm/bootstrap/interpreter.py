"""Command lines for the helper processes that need nothing but this package."""

import os
import sys


def helper_command(module: str, *arguments: str) -> list[str]:
    """A command that calls ``main()`` of a bootstrap module, skipping site-packages for speed."""
    root = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
    program = f"import sys; sys.path.append({root!r}); from {module} import main; main()"
    return [sys.executable, "-S", "-P", "-c", program, *arguments]
