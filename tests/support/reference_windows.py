"""One seeded program of one-sided calls: through mpi4py under mpiexec, and through ucomm.

Each rank works on the next one's window, so that the outcome does not depend on timing.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

from support.windows import window_with

LENGTH = 40_000
OPS = {
    "i1": ["sum", "prod", "band", "lor"],
    "i4": ["sum", "min", "max", "bor", "bxor", "land", "lxor", "replace"],
    "u8": ["sum", "prod", "max", "replace", "no_op"],
    "f4": ["sum", "min", "replace"],
    "f8": ["sum", "prod", "max", "no_op"],
    "c16": ["sum", "replace"],
}
EPOCHS = "fence", "lock", "lock_all", "start"


def program(rank, size, dtype):
    """The window's first contents, and then ``(epoch, call, target, offset, step, op, x)``."""
    rng = np.random.default_rng([rank, *dtype.encode()])
    steps = []
    for epoch in EPOCHS:
        for call in "put", "get", "accumulate", "get_accumulate", "fetch_and_op", "swap":
            for op in OPS[dtype] if "accumulate" in call or "op" in call else [None]:
                if (call, op) == ("accumulate", "no_op") or (call == "swap" and dtype[0] in "fc"):
                    continue
                single = call in ("fetch_and_op", "swap")
                count = 1 if single else int(rng.choice([1, 7, 3000, LENGTH // 2]))
                step = int(rng.integers(1, 3)) if count <= 3000 and not single else 1
                offset = int(rng.integers(LENGTH - count * step + 1))
                x = rng.integers(0, 3, count).astype(dtype)
                steps.append((epoch, call, (rank + 1) % size, offset, step, op, x))
    return rng.integers(0, 3, LENGTH).astype(dtype), steps


def through_ucomm(comm, flavor, dtype):
    contents, steps = program(comm.rank, comm.size, dtype)
    results = []
    with window_with(comm, flavor, contents) as window:
        opening = {
            "fence": lambda target: window.fence(),
            "lock": window.lock,
            "lock_all": lambda target: window.lock_all(),
            "start": lambda target: (
                window.post([(comm.rank - 1) % comm.size]),
                window.start([target]),
            ),
        }
        closing = {
            "fence": lambda target: window.fence(last=True),
            "lock": window.unlock,
            "lock_all": lambda target: window.unlock_all(),
            "start": lambda target: (window.complete(), window.wait()),
        }
        for epoch, call, target, offset, step, op, x in steps:
            index = offset if step == 1 else slice(offset, offset + step * len(x), step)
            opening[epoch](target)
            if call == "get":
                results.append(window.get(np.empty_like(x), target, index))
            elif call == "swap":
                results.append(window.compare_and_swap(x[0], 2 - x[0], target, index))
            elif call == "fetch_and_op":
                results.append(window.fetch_and_op(x[0], target, index, op))
            else:
                results.append(getattr(window, call)(x, target, index, *[op] * bool(op)))
            closing[epoch](target)
            comm.barrier()
        return results, window.array.copy()


def through_mpi4py(MPI, dtype):
    comm = MPI.COMM_WORLD
    contents, steps = program(comm.rank, comm.size, dtype)
    window = MPI.Win.Create(contents, contents.itemsize, comm=comm)
    item = MPI.Datatype.fromcode(contents.dtype.char)
    before = comm.group.Incl([(comm.rank - 1) % comm.size])
    opening = {
        "fence": lambda target: window.Fence(),
        "lock": window.Lock,
        "lock_all": lambda target: window.Lock_all(),
        "start": lambda target: (window.Post(before), window.Start(comm.group.Incl([target]))),
    }
    closing = {
        "fence": lambda target: window.Fence(MPI.MODE_NOSUCCEED),
        "lock": window.Unlock,
        "lock_all": lambda target: window.Unlock_all(),
        "start": lambda target: (window.Complete(), window.Wait()),
    }
    results = []
    for epoch, call, target, offset, step, op, x in steps:
        strided = item.Create_vector(len(x), 1, step).Commit()
        place = (offset, len(x), item) if step == 1 else (offset, 1, strided)
        operation = op and getattr(MPI, op.upper())
        old, new = np.empty_like(x), 2 - x
        opening[epoch](target)
        match call:
            case "put":
                window.Put(x, target, place)
            case "get":
                window.Get(old, target, place)
            case "accumulate":
                window.Accumulate(x, target, place, operation)
            case "get_accumulate":
                window.Get_accumulate(x, old, target, place, operation)
            case "fetch_and_op":
                window.Fetch_and_op(x, old, target, offset, operation)
            case "swap":
                window.Compare_and_swap(new, x, old, target, offset)
        closing[epoch](target)
        comm.Barrier()
        strided.Free()
        single = call in ("fetch_and_op", "swap")
        results.append(None if call in ("put", "accumulate") else old[0] if single else old)
    window.Free()
    return results, contents


def compare(comm, folder, flavor):
    recorded = pickle.loads(Path(folder, str(comm.rank)).read_bytes())
    for dtype in OPS:
        results, contents = through_ucomm(comm, flavor, dtype)
        expected, expected_contents = recorded[dtype]
        steps = program(comm.rank, comm.size, dtype)[1]
        for step, ours, theirs in zip(steps, results, expected, strict=True):
            assert type(ours) is type(theirs) and np.array_equal(ours, theirs), (dtype, step)
        assert np.array_equal(contents, expected_contents), dtype


if __name__ == "__main__":
    from mpi4py import MPI

    recorded = {dtype: through_mpi4py(MPI, dtype) for dtype in OPS}
    Path(sys.argv[1], str(MPI.COMM_WORLD.rank)).write_bytes(pickle.dumps(recorded))
