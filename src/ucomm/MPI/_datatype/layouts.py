"""Builds the layout of a derived datatype."""

import math
from typing import Any

from ucomm.core.datatype import layout
from ucomm.core.datatype.layout import Layout
from ucomm.MPI._base.constants import (
    DISTRIBUTE_BLOCK,
    DISTRIBUTE_CYCLIC,
    DISTRIBUTE_DFLT_DARG,
    DISTRIBUTE_NONE,
    ORDER_C,
    ORDER_FORTRAN,
)


def build(combiner: str, item: Layout, *numbers: Any) -> Layout:
    """Return the layout that ``Create_<combiner>`` makes of an item with these arguments."""
    unit = 1 if combiner.startswith("H") else item.extent  # of strides and displacements
    match combiner.removeprefix("H"):
        case "CONTIGUOUS":
            return layout.contiguous(numbers[0], item)
        case "VECTOR":
            count, blocklength, stride = numbers
            return layout.vector(count, blocklength, stride * unit, item)
        case "INDEXED" | "INDEXED_BLOCK":
            lengths, displacements = numbers
            if combiner.endswith("BLOCK"):
                lengths = [lengths] * len(displacements)
            return layout.indexed(lengths, [offset * unit for offset in displacements], item)
        case "SUBARRAY":
            return _subarray(item, *numbers)
        case "DARRAY":
            return _darray(item, *numbers)
        case _:
            return layout.resized(item, *numbers)


def _axes_from_fastest(order: int, ndim: int) -> range:
    """The axes of an array in C or Fortran order, starting with the contiguous one."""
    if order not in (ORDER_C, ORDER_FORTRAN):
        raise ValueError(f"the order is {order}, but must be ORDER_C or ORDER_FORTRAN")
    if ndim == 0:
        raise ValueError("an array needs at least one axis")
    return range(ndim)[:: -1 if order == ORDER_C else 1]


def _subarray(
    item: Layout, sizes: list[int], subsizes: list[int], starts: list[int], order: int
) -> Layout:
    _axes_from_fastest(order, len(sizes))
    return layout.subarray(sizes, subsizes, starts, item, "C" if order == ORDER_C else "F")


def _darray(
    item: Layout,
    size: int,
    rank: int,
    gsizes: list[int],
    distribs: list[int],
    dargs: list[int],
    psizes: list[int],
    order: int,
) -> Layout:
    """One rank's items of a distributed array: on each axis, whole cycles and a last block."""
    if not 0 <= rank < size or math.prod(psizes) != size or min(gsizes + psizes, default=1) < 1:
        raise ValueError(f"rank {rank} of {size} has no share of {gsizes} on a grid of {psizes}")
    for axis in _axes_from_fastest(order, len(gsizes)):
        length, ranks = gsizes[axis], psizes[axis]
        block = _block_length(distribs[axis], dargs[axis], length, ranks)
        first = rank // math.prod(psizes[axis + 1 :]) % ranks * block
        cycles, rest = divmod(max(length - first, 0), block * ranks)
        step = item.extent
        whole = layout.vector(cycles, block, block * ranks * step, item)
        offsets = [first * step, (first + cycles * block * ranks) * step]
        local = layout.struct([1, min(rest, block)], offsets, [whole, item])
        item = layout.resized(local, 0, length * step)
    return item


def _block_length(distribution: int, wanted: int, length: int, ranks: int) -> int:
    """How many consecutive items of an axis go to one rank."""
    least = -(-length // ranks) if distribution == DISTRIBUTE_BLOCK else 1
    if distribution == DISTRIBUTE_NONE and ranks == 1:
        return length
    if distribution not in (DISTRIBUTE_BLOCK, DISTRIBUTE_CYCLIC):
        raise ValueError(f"{distribution} is no way to distribute an axis over {ranks} ranks")
    if wanted != DISTRIBUTE_DFLT_DARG and wanted < least:
        raise ValueError(f"blocks of {wanted} on {ranks} ranks do not cover an axis of {length}")
    return max(wanted, least)
