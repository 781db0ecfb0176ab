"""Text helpers: rank lists, tables, numbers, the caller's source line, and logging."""

import os
import sys
from collections.abc import Iterable, Sequence
from types import FrameType

_LISTED_RANKS = 16
_skipped_packages: tuple[str, ...] = (os.path.dirname(os.path.dirname(__file__)) + os.sep,)


def name_ranks(ranks: Iterable[int]) -> str:
    """Format a list of ranks for a message, as in "rank 2" or "ranks 0, 3"."""
    ordered = sorted(ranks)
    listed = ", ".join(map(str, ordered[:_LISTED_RANKS]))
    rest = f" and {len(ordered) - _LISTED_RANKS} more" if len(ordered) > _LISTED_RANKS else ""
    return f"rank{'s' * (len(ordered) > 1)} {listed}{rest}"


def parse_natural(text: str) -> int:
    """The value of a decimal number of at most ten digits; -1 for any other text."""
    text = text.strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 10 else -1


def aligned(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """Format rows as the lines of a table. Columns after the first ``left`` are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def skip_package_frames(package_file: str) -> None:
    """Make `source_line` skip a package that calls ucomm for the program, as PyTorch does."""
    global _skipped_packages
    _skipped_packages += (os.path.dirname(package_file) + os.sep,)


def source_line(frame: FrameType | None) -> str:
    """The ``file:line`` of the innermost frame outside ucomm, starting at ``frame``."""
    while frame is not None and frame.f_code.co_filename.startswith(_skipped_packages):
        frame = frame.f_back
    return "its exit" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def calling_line() -> str:
    """The ``file:line`` at which this thread's program has called ucomm."""
    return source_line(sys._getframe())


def warn(text: str) -> None:
    """Log a warning. Where the program has not set up logging, it goes to standard error."""
    import logging  # which would delay every job's start

    logging.getLogger("ucomm").warning("ucomm: %s", text)


def log_error(text: str) -> None:
    """Log an error that ends the job. Like a warning, it goes to standard error by default."""
    import logging

    logging.getLogger("ucomm").error("ucomm: %s", text)


def log_info(text: str) -> None:
    """Log at level INFO. If the program has not imported logging, nobody listens, so do nothing."""
    if logging := sys.modules.get("logging"):
        logging.getLogger("ucomm").info("ucomm: %s", text)
