"""``comm.save`` and ``comm.load``: one .npy file for the parts of an array."""

import math
import os
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ucomm.collectives.tasks.team import Team
from ucomm.comm import parts
from ucomm.comm.parts import Selection, Shape
from ucomm.errors import MismatchError, ShapeMismatchError, TypeMismatchError
from ucomm.runtime.io.agreement import Ranks
from ucomm.runtime.io.collective import SharedFile
from ucomm.runtime.io.data import Data, data_of
from ucomm.runtime.io.npy import Header, header_of, read_header
from ucomm.runtime.io.opening import open_shared
from ucomm.runtime.io.replacement import replacing
from ucomm.runtime.io.view import View

# Listed rows are sorted into the file's order in batches of no more than this.
_BATCH_ROWS, _BATCH_BYTES = 1 << 17, 8 << 20
_BYTES = np.dtype(np.uint8)


def save(team: Team, grid: Shape, path: Any, part: Any, indices: Any, timeout: Any) -> None:
    """Carry out ``Comm.save`` for ranks in a grid."""
    with Ranks(team, timeout) as ranks:
        with ranks.alone("save"):
            path = os.fsdecode(path)
            data = data_of(part, "save: part")
            dtype = _dtype_of(part, data)
            placed = None if indices is None else parts.place(indices, data.array.shape)
            claim = placed and (parts.extent_of(placed), parts.checksum_of(placed))
        paths, dtypes, shapes, claims = zip(
            *ranks.share("save", (path, dtype, data.array.shape, claim)), strict=True
        )
        with ranks.alone("save"):
            _require_alike("save", "path", [os.path.basename(each) for each in paths])
            if any(each != dtype for each in dtypes):
                natives = [each.newbyteorder("=") for each in dtypes]
                _require_alike("save", "dtype", natives, TypeMismatchError)
                if dtype != natives[0]:
                    data = data_of(data.array.view(dtype).astype(natives[0]), "save: part")
                    dtype = natives[0]
            _require_alike("save", "indices", ["an index" if each else None for each in claims])
            if placed:
                shape, selection = _covered_shape(shapes, claims), placed
            else:
                shape, selection = parts.join_tiles("save", grid, ranks.rank, shapes)
            text = np.frombuffer(header_of(shape, dtype), _BYTES)
            header = Header(shape, False, dtype, text.size)
        with replacing(ranks, "save", path) as file:
            with ranks.alone("save"):
                if ranks.rank == 0:
                    opening = parts.view_of(
                        Header(text.shape, False, _BYTES, 0), [range(text.size)]
                    )
                    file.raw.write("save", opening, 0, data_of(text, "save"))
            _write(file, header, selection, data)


def load(team: Team, grid: Shape, path: Any, indices: Any, out: Any, timeout: Any) -> Any:
    """Carry out ``Comm.load`` for ranks in a grid."""
    with Ranks(team, timeout) as ranks:
        with ranks.alone("load"):
            path = os.fsdecode(path)
            data = None if out is None else data_of(out, "load: out", True)
            tile = data.array.shape if data is not None and indices is None else None
        file = open_shared(ranks, "load", path, os.O_RDONLY)
        with closing(file.raw):
            with ranks.alone("load"):
                header = read_header(file.raw)
            headers, tiles = zip(*ranks.share("load", (tuple(header), tile)), strict=True)
            with ranks.alone("load"):
                _require_alike("load", "the file's header", headers)
                selection = _selection(grid, ranks.rank, header, indices, tiles)
                shape = tuple(map(len, selection))
                if data is None:
                    out = _empty_like_file(header, shape, header.dtype)
                    data = data_of(out, "load: out", True)
                dtype = _dtype_of(out, data)
                _check_out(header, shape, data.array.shape, dtype)
            _read(file, header, selection, data, dtype)
    data.finish()
    return out


def _dtype_of(array: Any, data: Data) -> np.dtype[Any]:
    """Return an argument's dtype, in its own byte order."""
    return array.dtype if isinstance(array, np.ndarray) else data.array.dtype


def _require_alike(call: str, what: str, values: Any, kind: type = MismatchError) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise kind(f"{call}: {what} is {values[0]!r} on rank 0, but {value!r} on rank {rank}")


def _covered_shape(shapes: Any, claims: Any) -> Shape:
    """Return the shape of the array that the placed parts make up, each item exactly once."""
    _require_alike("save", "the number of axes", list(map(len, shapes)), ShapeMismatchError)
    extents, checksums = zip(*claims, strict=True)
    shape = tuple(map(max, zip(*extents, strict=True)))
    given, needed = sum(map(math.prod, shapes)), math.prod(shape)
    if given != needed or sum(checksums) != parts.checksum_of(list(map(range, shape))):
        flaw = "but some of them twice" if given == needed else f"and not {needed}"
        raise ShapeMismatchError(
            f"save: the ranks' indices must name each item of an array of shape {shape} once; they "
            f"name {given} items, {flaw}"
        )
    return shape


def _selection(grid: Shape, rank: int, header: Header, indices: Any, tiles: Any) -> Selection:
    """Return what a rank is to load. ``tiles`` has each rank's shape, where ``out`` gives it."""
    if indices is not None:
        return parts.select(indices, header.shape)
    if None in tiles or not header.shape:
        return parts.even_tile(grid, rank, header.shape)
    shape, selection = parts.join_tiles("load", grid, rank, tiles)
    if shape != header.shape:
        raise ShapeMismatchError(
            f"load: the ranks' outs make up the shape {shape}, but the file has {header.shape}"
        )
    return selection


def _check_out(header: Header, wanted: Shape, shape: Shape, dtype: np.dtype[Any]) -> None:
    if dtype.newbyteorder("=") != header.dtype.newbyteorder("="):
        raise TypeMismatchError(f"load: the file has the dtype {header.dtype}, but out {dtype}")
    if shape != wanted:
        raise ShapeMismatchError(f"load: the part has the shape {wanted}, but out {shape}")


def _write(file: SharedFile, header: Header, selection: Selection, data: Data) -> None:
    with file.ranks.alone("save"):
        is_listed = not isinstance(selection[0], range)
        rows = _as_items(data) if is_listed else None
    for view, places, _ in _batches(file.ranks, "save", header, selection):
        with file.ranks.alone("save"):
            batch = data if rows is None else data_of(_take(rows, places), "save")
        file.write("save", view, 0, batch if view.nbytes else _nothing())


def _read(
    file: SharedFile, header: Header, selection: Selection, data: Data, dtype: np.dtype[Any]
) -> None:
    """Fill ``data``, whose items have a dtype that may differ from the file's in byte order."""
    ranks = file.ranks
    with ranks.alone("load"):
        is_listed = bool(selection) and not isinstance(selection[0], range)
        is_staged = data.on_device and (is_listed or dtype != header.dtype)
        host = data_of(np.empty(data.array.shape, dtype), "load", True) if is_staged else data
    for view, places, repeats in _batches(ranks, "load", header, selection):
        with ranks.alone("load"):
            batch = host if view.nbytes else _nothing()
            if is_listed and view.nbytes:
                rows = _as_items(host)
                shape = int(repeats[-1]) + 1, *rows.shape[1:]
                batch = data_of(_empty_like_file(header, shape, rows.dtype), "load", True)
        count = file.read("load", view, 0, batch.transposed() if header.fortran_order else batch)
        with ranks.alone("load"):
            if count < view.nbytes:
                raise ValueError(f"load: {file.raw.path!r} was truncated while it was read")
            if is_listed and view.nbytes:
                rows[places] = batch.array[repeats if len(batch.array) < len(places) else ...]
    with ranks.alone("load"):
        if dtype != header.dtype:
            _swap_bytes(host.array, header.dtype, dtype)
        if is_staged:
            data.unpack(0, host.array.reshape(-1).view(_BYTES))
    ranks.agree("load")


def _batches(
    ranks: Ranks, call: str, header: Header, selection: Selection
) -> Iterator[tuple[View, NDArray[np.intp], NDArray[np.intp]]]:
    """Yield equally many views on all ranks, which together cover this one's selection.

    For listed rows, each comes with their places in the part, and their numbers within the view.
    """
    listed = selection[0] if selection and not isinstance(selection[0], range) else None
    places = repeats = np.empty(0, np.intp)
    with ranks.alone(call):
        count = 1
        if listed is not None:
            row_bytes = math.prod(map(len, selection[1:])) * header.dtype.itemsize
            step = min(_BATCH_ROWS, max(1, _BATCH_BYTES // max(row_bytes, 1)))
            count, order = -(-len(listed) // step), np.argsort(listed)
    for number in range(max(ranks.agree(call, count))):
        with ranks.alone(call):
            chosen: Selection = selection if number < count else [range(0)]
            if listed is not None:
                places = order[number * step : (number + 1) * step]
                rows = listed[places]
                is_first = np.concatenate([[True], rows[1:] != rows[:-1]])[: len(rows)]
                chosen, repeats = [rows[is_first], *selection[1:]], np.cumsum(is_first) - 1
            view = parts.view_of(header, chosen)
        yield view, places, repeats


def _empty_like_file(header: Header, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    # np.empty would give strings of no bytes one each.
    return np.ndarray(shape, dtype, order="F" if header.fortran_order else "C")


def _nothing() -> Data:
    return data_of(np.empty(0, _BYTES), "", True)


def _as_items(data: Data) -> NDArray[Any]:
    """Return the array on the host, with items that NumPy copies as plain bytes."""
    items = np.dtype((np.void, data.array.itemsize))
    if data.on_device:
        return np.ndarray(data.array.shape, items, data.pack(0, data.nbytes))
    return data.array.view(items)


def _take(rows: NDArray[Any], places: NDArray[np.intp]) -> NDArray[Any]:
    """Return some rows. ``take`` is the faster, but would first copy all of a strided array."""
    return rows.take(places, 0) if rows.flags.c_contiguous and rows.itemsize else rows[places]


def _swap_bytes(array: NDArray[Any], found: np.dtype[Any], wanted: np.dtype[Any]) -> None:
    """Swap, in place, the bytes of the numbers that lie in another order than is wanted."""
    for name in found.base.names or ():
        _swap_bytes(array[name], found.base[name], wanted.base[name])
    if found.base.names is None and found != wanted:
        array.byteswap(inplace=True)
