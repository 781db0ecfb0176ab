"""What the ranks of a window tell each other of their arrays."""

import math
import mmap
from typing import Any, NamedTuple

import numpy as np

_ALIGNMENT = 128  # so that ranks' arrays share no cache line


class WinInfo(NamedTuple):
    """One rank's array. ``code`` and ``fingerprint`` name its dtype as the engine does."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    code: int
    fingerprint: int
    disp_unit: int
    alignment: int = 1  # that the program asks for; at most a page

    @property
    def nbytes(self) -> int:
        """The size of all its items."""
        return math.prod(self.shape) * self.dtype.itemsize


def place_in_segment(infos: list[WinInfo], start: int, *, adjoining: bool) -> tuple[list[int], int]:
    """Return where each array begins in a shared segment, and where the last one ends."""
    offsets = []
    # The segment starts at a page, so of what is asked for only a power of two can be had.
    wanted = [math.gcd(info.alignment, mmap.PAGESIZE) for info in infos]
    if adjoining:  # so only the first can be placed freely
        start += -start % max(wanted)
    for info, alignment in zip(infos, wanted, strict=True):
        start += -start % (info.dtype.alignment if adjoining else max(alignment, _ALIGNMENT))
        offsets.append(start)
        start += info.nbytes
    return offsets, start
