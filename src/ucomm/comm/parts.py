"""Which items of a whole array each rank's part holds, for ``save`` and ``load``.

A *selection* has an entry for each axis: an ascending range, or for the first one maybe an array.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ucomm.core.datatype import layout
from ucomm.errors import ShapeMismatchError
from ucomm.runtime.io.npy import Header
from ucomm.runtime.io.view import View, at_displacements

Shape: TypeAlias = tuple[int, ...]
Selection: TypeAlias = list[range | NDArray[Any]]

_CHUNK = 1 << 16  # indices that are hashed at a time


def even_tile(grid: Shape, rank: int, shape: Shape) -> Selection:
    """Return a rank's tile of an array whose first axes are cut as by ``numpy.array_split``."""
    selection: Selection = list(map(range, shape))
    if shape:
        _require_axes("load", "the file's array", shape, grid)
        for axis, place in enumerate(_coordinates(grid, rank)):
            share, rest = divmod(shape[axis], grid[axis])
            selection[axis] = range(*(at * share + min(at, rest) for at in (place, place + 1)))
    return selection


def join_tiles(
    call: str, grid: Shape, rank: int, shapes: Sequence[Shape]
) -> tuple[Shape, Selection]:
    """Return the shape of the array that the ranks' tiles make up, and one rank's tile of it."""
    lengths = []  # of the tiles along each axis of the grid
    for shape in shapes:
        _require_axes(call, "a part", shape, grid)
    for axis, count in enumerate(grid):
        step = math.prod(grid[axis + 1 :])
        lengths.append([shapes[place * step][axis] for place in range(count)])
    rest = shapes[0][len(grid) :]
    for other, fitting in enumerate(itertools.product(*lengths)):
        if shapes[other] != fitting + rest:
            raise ShapeMismatchError(
                f"{call}: rank {other}'s part has the shape {shapes[other]}, but to fit beside the "
                f"others it needs {fitting + rest}"
            )
    spans = zip(lengths, _coordinates(grid, rank), strict=True)
    tile: Selection = [range(sum(along[:at]), sum(along[: at + 1])) for along, at in spans]
    return (*map(sum, lengths), *rest), tile + list(map(range, rest))


def select(indices: Any, shape: Shape) -> Selection:
    """Return what ``indices`` selects from an array, as NumPy would."""
    entries = _entries("load", indices, len(shape))
    selection: Selection = []
    for entry, length in zip(entries, shape, strict=True):
        if isinstance(entry, slice):
            selection.append(range(length)[entry])
            continue
        low, high = (int(entry.min()), int(entry.max())) if entry.size else (0, -1)
        if low < -length or high >= length:
            wrong = low if low < -length else high
            raise IndexError(f"load: indices has {wrong}, but the array has {length} rows")
        selection.append(entry.astype(np.int64) % length if low < 0 else entry)
    return selection


def place(indices: Any, shape: Shape) -> Selection:
    """Return where ``indices`` puts a part of this shape, in an array whose own is not known."""
    selection: Selection = []
    for axis, entry in enumerate(_entries("save", indices, len(shape))):
        if isinstance(entry, slice):
            start, step = entry.start or 0, entry.step or 1
            stop = start + shape[axis] * step if entry.stop is None else entry.stop
            entry, low = range(start, stop, step), min(start, stop)
        else:
            low = entry.min(initial=0)
        if low < 0:
            raise IndexError(f"save: indices has {low}, but cannot count from the end")
        if len(entry) != shape[axis]:
            raise ValueError(
                f"save: part has {shape[axis]} items along axis {axis}, but indices {len(entry)}"
            )
        selection.append(entry)
    return selection


def extent_of(selection: Selection) -> Shape:
    """Return the least shape that holds a selection."""
    return tuple(
        1 + int(each[-1] if isinstance(each, range) else each.max()) if len(each) else 0
        for each in selection
    )


def checksum_of(selection: Selection) -> int:
    """Return a sum of hashes of the selected items. Those of parts add up to the whole's.

    An index's hash is the difference of its own random number and the next one's, and an item's is
    the product of those of its indices. So a box costs nothing, whatever its size.
    """
    total = 1
    for each in selection:
        if isinstance(each, range) and each.step == 1:
            total *= _scrambled([each.start + len(each)]) - _scrambled([each.start])
            continue
        chunks = (_as_array(each[at : at + _CHUNK]) for at in range(0, len(each), _CHUNK))
        total *= sum(_scrambled(chunk + 1) - _scrambled(chunk) for chunk in chunks)
    return total


def view_of(header: Header, selection: Selection) -> View:
    """Return the view of a selection, in the order of the file."""
    item, stride = layout.run(header.dtype.itemsize), header.dtype.itemsize
    origin = header.start
    if not all(map(len, selection)):
        return View(layout.run(0), origin)
    for axis in range(len(selection))[:: 1 if header.fortran_order else -1]:
        each = selection[axis]
        if isinstance(each, range):
            item = layout.vector(len(each), 1, each.step * stride if len(each) > 1 else 0, item)
            origin += each.start * stride
        else:
            item = at_displacements(_as_array(each) * stride, item)
        stride *= header.shape[axis]
    return View(item, origin)


def _entries(call: str, indices: Any, ndim: int) -> list[Any]:
    """Return a slice for each axis, or for the first maybe an array of integers."""
    entries = list(indices) if isinstance(indices, tuple) else [indices]
    if entries and entries[-1] is ...:
        entries.pop()
    if len(entries) > ndim:
        raise IndexError(f"{call}: indices has {len(entries)} entries, but the array {ndim} axes")
    for axis, entry in enumerate(entries):
        if isinstance(entry, slice):
            entries[axis] = _checked_slice(call, entry)
            continue
        rows = entries[axis] = np.asarray(entry)
        if axis or rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise TypeError(
                f"{call}: indices must be slices, of which the first may be a one-dimensional "
                f"array of integers, not {entry!r:.80}"
            )
        if not rows.size:
            entries[axis] = np.empty(0, np.int64)
    return entries + [slice(None)] * (ndim - len(entries))


def _checked_slice(call: str, given: slice) -> slice:
    """Return an ascending slice of Python's integers, whose sums cannot overflow as NumPy's do."""
    bounds = given.start, given.stop, given.step
    try:
        checked = slice(*(None if each is None else operator.index(each) for each in bounds))
    except TypeError:
        raise TypeError(f"{call}: a slice in indices must be of integers, unlike {given}") from None
    if checked.step is not None and checked.step <= 0:
        raise ValueError(f"{call}: a slice in indices must ascend, unlike {given}")
    return checked


def _require_axes(call: str, what: str, shape: Shape, grid: Shape) -> None:
    if len(shape) < len(grid):
        raise ValueError(
            f"{call}: {what} has the shape {shape}, with too few axes for ranks in a grid of {grid}"
        )


def _coordinates(grid: Shape, rank: int) -> list[int]:
    return [rank // math.prod(grid[axis + 1 :]) % count for axis, count in enumerate(grid)]


def _as_array(indices: range | NDArray[Any]) -> NDArray[np.int64]:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    return np.ascontiguousarray(indices, np.int64)


def _scrambled(indices: Any) -> int:
    """Return the sum of a 40-bit pseudorandom number for each index."""
    bits = np.asarray(indices).astype(np.uint64)
    for _ in range(3):
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(29)
    return int((bits >> np.uint64(24)).sum())
