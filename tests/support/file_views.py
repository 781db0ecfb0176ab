"""Seeded random file views, with NumPy's account of each. As a program, it runs them on mpi4py."""

import math
import pickle
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

COMPARED_SEEDS = range(120)
OLD_BYTE = 0xEE


class Tile(NamedTuple):
    """A filetype, the items that it covers, and its extent in items."""

    filetype: Any
    items: np.ndarray
    extent: int


def box(MPI, rng, item, rank, size):
    shape = rng.integers(2, 12, rng.integers(1, 4))
    axis, order = rng.integers(len(shape)), rng.choice(["C", "F"])
    shape[axis] += size
    starts = rng.integers(0, 2, len(shape))  # which leaves a margin to nobody
    ends = shape.copy()
    cuts = np.linspace(starts[axis], shape[axis], size + 1).astype(int)
    starts[axis], ends[axis] = cuts[rank : rank + 2]
    whole = np.arange(shape.prod()).reshape(shape, order=order)
    filetype = item.Create_subarray(
        *(each.tolist() for each in (shape, ends - starts, starts)), getattr(MPI, f"ORDER_{order}")
    )
    return Tile(filetype, whole[tuple(map(slice, starts, ends))].ravel(order), whole.size)


def cyclic(MPI, rng, item, rank, size):
    grid = MPI.Compute_dims(size, 2)
    blocks = rng.integers(1, 4, 2).tolist()
    shape = [b * g + int(rng.integers(20)) for b, g in zip(blocks, grid, strict=True)]
    axes = zip(shape, blocks, grid, np.unravel_index(rank, grid), strict=True)
    own = np.ix_(*(np.arange(n) // block % ranks == at for n, block, ranks, at in axes))
    filetype = item.Create_darray(size, rank, shape, [MPI.DISTRIBUTE_CYCLIC] * 2, blocks, grid)
    return Tile(filetype, np.arange(math.prod(shape)).reshape(shape)[own].ravel(), math.prod(shape))


def dealt(MPI, rng, item, rank, size):
    """Blocks of random lengths, each for one rank or for nobody."""
    count = int(rng.integers(size, 80))
    lengths = rng.integers(1, rng.choice([2, 6, 300]), count)
    owners = rng.permutation(
        [*range(size), *rng.integers(size + rng.integers(2), size=count - size)]
    )
    starts = (np.cumsum(lengths) - lengths)[owners == rank]
    own = lengths[owners == rank].tolist()
    offsets = (starts * item.extent).tolist()
    filetype = [
        lambda: item.Create_indexed(own, starts.tolist()),
        lambda: item.Create_hindexed(own, offsets),
        lambda: MPI.Datatype.Create_struct(own, offsets, [item] * len(own)),
    ][rng.integers(3)]()
    items = np.flatnonzero(np.repeat(owners, lengths) == rank)
    extent = int(lengths.sum())
    return Tile(filetype.Create_resized(0, extent * item.extent), items, extent)


def columns(MPI, rng, item, rank, size):
    rows, width = int(rng.integers(1, 700)), int(rng.integers(1, 4))
    stride = width * size + int(rng.integers(2))
    column = item.Create_vector(rows, width, stride).Create_hindexed(
        [1], [rank * width * item.extent]
    )
    items = np.arange(rows * stride).reshape(rows, stride)[:, rank * width : (rank + 1) * width]
    return Tile(column.Create_resized(0, rows * stride * item.extent), items.ravel(), rows * stride)


def nested(MPI, rng, item, rank, size):
    """A tile whose items are another, which all ranks share."""
    inner = (box, dealt)[rng.integers(2)](MPI, rng, item, 0, 1)
    while inner.extent > 60:
        inner = dealt(MPI, rng, item, 0, 1)
    outer = (box, cyclic, dealt)[rng.integers(3)](MPI, rng, inner.filetype, rank, size)
    items = outer.items[:, None] * inner.extent + inner.items
    return Tile(outer.filetype, items.ravel(), outer.extent * inner.extent)


def access(file, verb, way, offset, buffer, status):
    """Read or write in one of the ways, such as ``I_at_all``."""
    name = f"I{verb.lower()}{way[1:]}" if way.startswith("I") else verb + way
    if "_at" not in way:
        file.Seek(offset)
    arguments = (offset, buffer) if "_at" in way else (buffer,)
    if way.startswith("I"):
        getattr(file, name)(*arguments).Wait(status)
    elif way.endswith("_begin"):
        getattr(file, name)(*arguments)
        getattr(file, name.replace("_begin", "_end"))(buffer, status)
    else:
        getattr(file, name)(*arguments, status)


WAYS = [f"{i}{at}{every}" for i in ("", "I") for at in ("", "_at") for every in ("", "_all")]
WAYS += ["_all", "_at_all", "_all_begin", "_at_all_begin"]


def run_case(MPI, comm, seed, folder, ours):
    """Write a file through random views and read it back. Returns what MPI has said on the way.

    With ``ours``, it also uses tiny windows, and goes where MPICH is vague: past the file's end.
    """
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(["u1", "i2", "i4", "f8", "c16"]))
    etype = MPI.Datatype.fromcode(dtype.char)
    make = (box, cyclic, dealt, columns, nested)[seed % 5]
    tile = make(MPI, rng, etype, comm.rank, comm.size)
    disp, tiles = int(rng.integers(50)), int(rng.integers(1, 4))
    items = (np.arange(tiles)[:, None] * tile.extent + tile.items).ravel()
    own = np.random.default_rng([seed, comm.rank])
    offset, end = sorted(own.integers(len(items) + 1, size=2).tolist())
    offset, end = [(offset, end), (0, len(items)), (offset, offset)][
        own.choice(3, p=[0.4, 0.5, 0.1])
    ]
    values = own.integers(1, 100, end - offset).astype(dtype)
    positions = (
        disp + items[offset:end, None] * dtype.itemsize + np.arange(dtype.itemsize)
    ).ravel()
    total = disp + tiles * tile.extent * dtype.itemsize
    old_size, cut = rng.integers(total + 1, size=2).tolist()
    hints = {
        "cb_buffer_size": str(max(rng.choice([7, 64, 1000, 1 << 20]), total // 40)),
        "cb_nodes": str(rng.integers(1, comm.size + 1)),
        "collective_buffering": str(rng.choice(["true", "true", "automatic", "false"])),
    }
    path = Path(folder, f"{seed}.dat")
    expected = np.full(old_size if ours else total, OLD_BYTE, np.uint8)
    if comm.rank == 0:
        expected.tofile(path)
    for theirs, written in comm.allgather((positions, values.view(np.uint8))):
        expected = np.pad(expected, (0, max(0, theirs.max(initial=-1) + 1 - len(expected))))
        expected[theirs] = written

    def spaced(array, step):
        memory = np.zeros((len(array), step), dtype)
        memory[:, 0] = array
        return memory, [memory, len(array), etype.Create_resized(0, step * etype.extent).Commit()]

    file = MPI.File.Open(comm, path, MPI.MODE_RDWR, MPI.Info.Create(hints if ours else {}))
    file.Set_view(disp, etype, tile.filetype.Commit())
    status = MPI.Status()
    access(
        file, "Write", rng.choice(WAYS), offset, spaced(values, int(own.integers(1, 3)))[1], status
    )
    said = [status.Get_count(etype), file.Get_position(), file.Get_byte_offset(offset)]
    file.Sync()
    comm.Barrier()
    assert np.array_equal(np.fromfile(path, np.uint8), expected), f"seed {seed}: the file"
    assert said[0] == len(values), f"seed {seed}: the count"

    if ours and seed % 2:
        file.Set_size(min(cut, len(expected)))
    present = np.count_nonzero(positions < file.Get_size())
    memory, buffer = spaced(np.zeros_like(values), int(own.integers(1, 3)))
    access(file, "Read", rng.choice(WAYS), offset, buffer, status)
    values.view(np.uint8)[present:] = 0
    assert memory[:, 0].tobytes() == values.tobytes(), f"seed {seed}: what was read"
    assert not memory[:, 1:].any() and status.Get_count() == present, f"seed {seed}: beside that"
    file.Close()
    return said


def record_mpi4py(folder):
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    said = [run_case(MPI, comm, seed, folder, False) for seed in COMPARED_SEEDS]
    Path(folder, str(comm.rank)).write_bytes(pickle.dumps(said))


def compare(world, recorded, folder):
    """Check that ucomm says what mpi4py has said, and writes the same files."""
    from ucomm import MPI

    comm = MPI.Comm.from_ucomm(world)
    theirs = pickle.loads(Path(recorded, str(comm.rank)).read_bytes())
    for seed, said in zip(COMPARED_SEEDS, theirs, strict=True):
        assert run_case(MPI, comm, seed, folder, False) == said, seed
        ours, mpich = (Path(each, f"{seed}.dat").read_bytes() for each in (folder, recorded))
        assert ours == mpich, seed


if __name__ == "__main__":
    record_mpi4py(sys.argv[1])
