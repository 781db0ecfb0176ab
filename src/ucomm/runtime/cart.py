"""The arithmetic of Cartesian topologies. Nothing here communicates."""

from collections.abc import Iterator, Sequence
from itertools import compress, product
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from ucomm._util.arguments import as_integer, as_integers


class Shift(NamedTuple):
    """The ranks to receive from and to send to along an axis; None past an edge."""

    source: int | None
    dest: int | None


class HaloTransfer(NamedTuple):
    """Cells that move one way: ``send`` goes to ``dest``, ``receive`` comes from ``source``."""

    dest: int | None
    source: int | None
    send: tuple[slice, ...]
    receive: tuple[slice, ...]


class Grid:
    """One rank's view of ``size`` ranks laid out in C order.

    Zeros in ``dims`` are filled in as evenly as possible, the largest first. A single integer
    makes one axis. ``periods`` is one bool for all axes, or one for each.
    """

    def __init__(
        self, size: int, rank: int, dims: int | Sequence[int], periods: bool | Sequence[bool]
    ) -> None:
        if not 0 <= rank < size:
            raise ValueError(f"cart: rank {rank} is out of range for {size} ranks")
        self.dims = _fill_dims(size, list(as_integers(_repeat_single(dims, 1), "cart", "dims")))
        self.periods = self.flags("cart: periods", _repeat_single(periods, len(self.dims)))
        self.coords = tuple(
            rank // prod(self.dims[axis + 1 :]) % length for axis, length in enumerate(self.dims)
        )
        self.neighbors: tuple[int | None, ...] = tuple(
            neighbor for axis in range(len(self.dims)) for neighbor in self.shift(axis)
        )
        """For each axis, the rank one step down and the rank one step up."""

    def rank_at(self, coords: Sequence[int]) -> int | None:
        """Return the rank at ``coords``, which wrap on periodic axes; None past an edge."""
        position = list(as_integers(coords, "cart", "coords"))
        self._check_one_per_axis("coords", position)
        for coord, length, periodic in zip(position, self.dims, self.periods, strict=True):
            if not periodic and not 0 <= coord < length:
                return None
        return self._wrapped_rank(position)

    def shift(self, axis: int, step: int = 1) -> Shift:
        """Return the ranks ``step`` behind and ``step`` ahead along an axis."""
        axis, step = as_integer(axis, "shift", "axis"), as_integer(step, "shift", "step")
        if not 0 <= axis < len(self.dims):
            raise ValueError(f"shift: axis {axis} is out of range for a grid with dims {self.dims}")
        return self._shift_by([step if other == axis else 0 for other in range(len(self.dims))])

    def sub(self, keep: Sequence[bool]) -> tuple[list[int], tuple[int, ...], tuple[bool, ...]]:
        """Return the ranks, dims and periods of the grid along the kept axes through this rank."""
        kept = self.flags("sub: keep", keep)
        choices = [
            range(length) if flag else [coord]
            for flag, length, coord in zip(kept, self.dims, self.coords, strict=True)
        ]
        ranks = [self._wrapped_rank(position) for position in product(*choices)]
        return ranks, tuple(compress(self.dims, kept)), tuple(compress(self.periods, kept))

    def halo_transfers(
        self, shape: Sequence[int], width: int | Sequence[int], corners: bool
    ) -> list[HaloTransfer]:
        """List the transfers that fill the ghost cells of a local array; all can run at once.

        Every rank lists the directions in the same order, so the k-th send from one rank to
        another fills that rank's k-th receive from it, even where both neighbours on an axis are
        the same rank, or this one. The slices leave out any further axes of the array.
        """
        widths = self._halo_widths(shape, width)
        transfers = []
        for direction in _directions(widths, corners):
            source, dest = self._shift_by(direction)
            if source is not None or dest is not None:
                send, receive = zip(*map(_halo_slices, shape, widths, direction), strict=True)
                transfers.append(HaloTransfer(dest, source, send, receive))
        return transfers

    def _halo_widths(self, shape: Sequence[int], width: int | Sequence[int]) -> list[int]:
        """Return the checked width of the ghost cells on each axis."""
        widths = list(as_integers(_repeat_single(width, len(self.dims)), "halo_exchange", "width"))
        self._check_one_per_axis("halo_exchange: width", widths)
        if len(shape) < len(self.dims):
            raise ValueError(
                f"halo_exchange: an array of shape {tuple(shape)} has too few axes "
                f"for a grid with dims {self.dims}"
            )
        for axis, ghosts in enumerate(widths):
            if ghosts < 0:
                raise ValueError(f"halo_exchange: width {ghosts} is negative")
            if shape[axis] < 3 * ghosts:
                raise ValueError(
                    f"halo_exchange: axis {axis} has {shape[axis]} cells, but width {ghosts} needs "
                    f"at least {3 * ghosts}: the ghost cells at both ends, and as many between"
                )
        return widths

    def _wrapped_rank(self, position: Sequence[int]) -> int:
        rank = 0
        for coord, length in zip(position, self.dims, strict=True):
            rank = rank * length + coord % length
        return rank

    def _shift_by(self, offsets: Sequence[int]) -> Shift:
        moves = list(zip(self.coords, offsets, strict=True))
        return Shift(
            source=self.rank_at([coord - offset for coord, offset in moves]),
            dest=self.rank_at([coord + offset for coord, offset in moves]),
        )

    def flags(self, name: str, values: object) -> tuple[bool, ...]:
        """Return an argument as one bool per axis."""
        if not np.iterable(values):
            raise TypeError(f"{name} must hold one bool per axis, not {values!r}")
        flags = list(values)
        for flag in flags:
            if not isinstance(flag, int | np.integer | np.bool_) or flag not in (0, 1):
                raise TypeError(f"{name} must hold one bool per axis, but has {flag!r}")
        self._check_one_per_axis(name, flags)
        return tuple(map(bool, flags))

    def _check_one_per_axis(self, name: str, values: Sequence[object]) -> None:
        if len(values) != len(self.dims):
            raise ValueError(
                f"{name} needs one entry for each axis of a grid with dims {self.dims}, "
                f"but has {len(values)}"
            )


def _repeat_single(value: object, count: int) -> object:
    return value if np.iterable(value) else [value] * count


def _fill_dims(size: int, dims: list[int]) -> tuple[int, ...]:
    """Replace the zeros in ``dims`` so that the grid has ``size`` ranks."""
    if any(length < 0 for length in dims):
        raise ValueError(
            f"cart: dims {tuple(dims)} has a negative length; use 0 to have one chosen"
        )
    fixed = prod(length for length in dims if length)
    if 0 not in dims and fixed != size:
        raise ValueError(
            f"cart: dims {tuple(dims)} make a grid of {fixed} ranks, but there are {size}; "
            "a 0 in dims is filled in to fit"
        )
    if size % fixed:
        raise ValueError(
            f"cart: dims {tuple(dims)} cannot be filled in: {size} ranks are no multiple of {fixed}"
        )
    chosen = iter(_even_factors(size // fixed, dims.count(0)))
    return tuple(length or next(chosen) for length in dims)


def _even_factors(number: int, count: int) -> tuple[int, ...]:
    """Return the non-increasing factors that lie closest together; of those, the smallest."""
    if number == 1:
        return (1,) * count
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    divisors = sorted({*small, *(number // divisor for divisor in small)})[1:]

    def factorings(rest: int, axes: int, limit: int) -> Iterator[tuple[int, ...]]:
        if rest == 1:
            yield (1,) * axes
            return
        for first in divisors:
            if first <= limit and rest % first == 0 and first**axes >= rest:
                for tail in factorings(rest // first, axes - 1, first):
                    yield (first, *tail)

    return min(factorings(number, count, number), key=lambda lengths: lengths[0] - lengths[-1])


def _directions(widths: list[int], corners: bool) -> list[tuple[int, ...]]:
    """List the ways that cells move, as a step of -1, 0 or 1 on each axis."""
    if corners:
        steps = [(-1, 0, 1) if ghosts else (0,) for ghosts in widths]
        return [direction for direction in product(*steps) if any(direction)]
    axes = range(len(widths))
    return [
        tuple(step if other == axis else 0 for other in axes)
        for axis in axes
        if widths[axis]
        for step in (-1, 1)
    ]


def _halo_slices(length: int, ghosts: int, step: int) -> tuple[slice, slice]:
    """Return the cells to send and those to fill, on an axis where data moves by ``step``."""
    start, stop = ghosts, length - ghosts
    if step < 0:
        return slice(start, start + ghosts), slice(stop, length)
    if step > 0:
        return slice(stop - ghosts, stop), slice(0, start)
    return slice(start, stop), slice(start, stop)
