"""Sorts strided arrays into groups, so that only those of one group can share a byte.

The columns of a matrix all have nearly the same bounds, so bounds alone leave every pair to be
compared. But a shared byte has one address modulo any period, and modulo the stride of the rows
each column takes up a range of its own.
"""

from collections.abc import Iterator
from math import gcd
from typing import Any

import numpy.typing as npt

_FEW = 4  # arrays, which are quicker to compare than to sort

Placed = dict[int, tuple[int, npt.NDArray[Any]]]
"""Arrays that are not empty, each with its lowest address, by an index."""


def groups(arrays: Placed, period: int = 0) -> Iterator[Placed]:
    """Yield groups such that any two arrays that share a byte are together in at least one.

    Addresses are taken modulo ``period``, unless that is 0.
    """
    if len(arrays) <= _FEW:
        yield arrays
        return
    ranges = []
    for index, (low, array) in arrays.items():
        start, length, longest = low % period if period else low, array.itemsize, 0
        for count, stride in zip(array.shape, map(abs, array.strides), strict=True):
            if count > 1 and (stride % period if period else stride):
                length += (count - 1) * stride
                longest = max(longest, stride)
        ranges.append((start, start + length, index, longest))
        if 0 < period < start + length:  # it wraps around
            ranges.append((start - period, start + length - period, index, longest))
    ranges.sort()

    group: Placed = {}
    end, stride = ranges[0][1], 0
    for start, stop, index, longest in ranges:
        if start >= end:
            yield from groups(group, gcd(period, stride)) if stride else [group]
            group, stride = {}, 0
        group[index] = arrays[index]
        end, stride = max(end, stop), max(stride, longest)
    yield from groups(group, gcd(period, stride)) if stride else [group]
