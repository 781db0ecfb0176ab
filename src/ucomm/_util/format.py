"""Pieces of error messages and reports, and the way that warnings are given."""

import os
import sys
from collections.abc import Iterable, Sequence
from types import FrameType

_LISTED_RANKS = 16
_skipped_packages: tuple[str, ...] = (os.path.dirname(os.path.dirname(__file__)) + os.sep,)


def name_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 2" or "ranks 0, 3"."""
    ordered = sorted(ranks)
    listed = ", ".join(map(str, ordered[:_LISTED_RANKS]))
    rest = f" and {len(ordered) - _LISTED_RANKS} more" if len(ordered) > _LISTED_RANKS else ""
    return f"rank{'s' * (len(ordered) > 1)} {listed}{rest}"


def parse_natural(text: str) -> int:
    """The value of a decimal number of at most ten digits; -1 for any other text."""
    text = text.strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 10 else -1


def aligned(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The lines of a table. Columns after the first ``left`` are aligned on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def skip_package_frames(package_file: str) -> None:
    """Have source lines name the callers of this package, which calls ucomm for them."""
    global _skipped_packages
    _skipped_packages += (os.path.dirname(package_file) + os.sep,)


def source_line(frame: FrameType | None) -> str:
    """The innermost line outside ucomm, from this frame up."""
    while frame is not None and frame.f_code.co_filename.startswith(_skipped_packages):
        frame = frame.f_back
    return "its exit" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def calling_line() -> str:
    """The line of the program that has called ucomm, in this thread."""
    return source_line(sys._getframe())


def warn(text: str) -> None:
    """Log a warning. Where the program has not set up logging, it goes to standard error."""
    import logging  # which would delay every job's start

    logging.getLogger("ucomm").warning("ucomm: %s", text)


def log_error(text: str) -> None:
    """Like `warn`, for what ends the job."""
    import logging

    logging.getLogger("ucomm").error("ucomm: %s", text)


def log_info(text: str) -> None:
    """Log what only a program that has set up logging can want to see."""
    if logging := sys.modules.get("logging"):
        logging.getLogger("ucomm").info("ucomm: %s", text)
