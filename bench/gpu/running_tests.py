"""Divides the GPU tests among processes, since most of their time goes into starting ranks."""

import os
import re
from pathlib import Path

MOST_AT_ONCE = 4
CORES_FOR_EACH = 4

# Any other process's allocations would change what these tests measure.
_MEASURES_FREE_MEMORY = re.compile(r"mem_info|cuMemGetInfo|mem_get_info")


def default_at_once() -> int:
    """How many processes this machine has the cores for."""
    return max(1, min(MOST_AT_ONCE, len(os.sched_getaffinity(0)) // CORES_FOR_EACH))


def rounds(folder: Path, at_once: int) -> list[list[list[Path]]]:
    """The files for each process of each round. A round's processes run at the same time."""
    files = sorted(folder.glob("test_*.py"), key=lambda file: -file.stat().st_size)
    alone = [file for file in files if _MEASURES_FREE_MEMORY.search(file.read_text())]
    together = [file for file in files if file not in alone]
    shares = [together[first::at_once] for first in range(min(at_once, len(together)))]
    return [processes for processes in (shares, [alone] * bool(alone)) if processes]
