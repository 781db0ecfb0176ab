"""Seeded inputs, NumPy's answers to the reductions, and ways of running and checking a call."""

import contextlib
import functools
import zlib

import numpy as np

REDUCTIONS = ("allreduce", "reduce", "scan", "exscan", "reduce_scatter")
ORDERED = ("shm_direct", "shm_sliced", "gather_fold", "pairwise")
UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": np.add,
    "land": np.logical_and,
    "lor": np.logical_or,
    "lxor": np.logical_xor,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def on_jobs(*places):
    """Parametrize ``place`` with arguments of the ``job`` fixture."""
    import pytest  # which is slow, and of no use to the ranks

    return pytest.mark.parametrize("place", places, ids=lambda place: "-".join(map(str, place)))


def is_half(dtype):
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def suits(op, dtype):
    if op in ("land", "lor", "lxor", "band", "bor", "bxor"):
        return dtype.kind in "biu"
    if op in ("min", "max"):
        return dtype.kind != "c"
    return dtype.kind not in {"mean": "biu", "sum": "b"}.get(op, "")


def sample(rank, shape, dtype):
    """A rank's input. Integers fill their range, with some zeros; floats lie in [0.5, 1.5)."""
    dtype = np.dtype(dtype)
    random = np.random.default_rng([rank, zlib.crc32(f"{shape}{dtype}".encode())])
    if dtype.kind == "b":
        return np.asarray(random.integers(0, 2, shape), dtype)
    if dtype.kind in "iu":
        numbers = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
        return np.where(random.integers(0, 8, shape, np.int8), numbers, dtype.type(0))
    numbers = random.random(shape) + 0.5
    if dtype.kind == "c":
        numbers = numbers + 1j * (random.random(shape) + 0.5)
    return np.asarray(numbers).astype(dtype)


def samples(size, shape, dtype):
    return [sample(rank, shape, dtype) for rank in range(size)]


def fold(op, inputs):
    """The inputs combined from the left. The 16-bit floats are rounded once."""
    dtype = inputs[0].dtype
    if is_half(dtype):
        inputs = [x.astype(np.float32) for x in inputs]
    elif op in ("land", "lor", "lxor"):
        inputs = [x != 0 for x in inputs]
    with np.errstate(all="ignore"):
        total = functools.reduce(UFUNCS[op], inputs)
        return np.asarray(total / len(inputs) if op == "mean" else total).astype(dtype)


def contributions(kind, inputs, rank):
    """The inputs that make up a rank's result. The root is the last rank."""
    if kind == "reduce" and rank != len(inputs) - 1:
        return []
    return inputs[: {"scan": rank + 1, "exscan": rank}.get(kind)]


def own_rows(array, rank, size, counts=None):
    return np.array_split(array, size if counts is None else np.cumsum(counts)[:-1])[rank]


def answer(kind, op, inputs, rank, counts=None):
    if not (parts := contributions(kind, inputs, rank)):
        return None
    if kind == "reduce_scatter":
        parts = [own_rows(part, rank, len(inputs), counts) for part in parts]
    return fold(op, parts)


def call(comm, kind, x, op="sum", **options):
    """Call a reduction, or start it if its name begins with i. The root is the last rank."""
    if kind in ("reduce", "ireduce"):
        options["root"] = comm.size - 1
    return getattr(comm, kind)(x, op, **options)


def rounding(size):
    """The relative error allowed, in epsilons, where the order of a reduction is free.

    Nothing cancels among the samples, so each of the ``size`` operations adds at most half an
    epsilon to a real result and less than two to a complex product. The answer may be off as much.
    """
    return 4 * size


def assert_same(actual, expected, epsilons=0):
    """Types, structure, dtypes and shapes must be equal; values too, or within a relative error."""
    assert type(actual) is type(expected), f"{actual!r} is no {type(expected).__name__}"
    if isinstance(expected, dict):
        assert list(actual) == list(expected), f"{list(actual)} are not {list(expected)}"
        assert_same(list(actual.values()), list(expected.values()), epsilons)
    elif isinstance(expected, (list, tuple)):
        for got, wanted in zip(actual, expected, strict=True):
            assert_same(got, wanted, epsilons)
    elif isinstance(expected, np.ndarray):
        assert actual.dtype == expected.dtype, f"{actual.dtype} is not {expected.dtype}"
        assert actual.shape == expected.shape, f"{actual.shape} is not {expected.shape}"
        right = actual == expected
        if right.all():
            return
        right |= (actual != actual) & (expected != expected)  # NaN in both
        if epsilons and expected.dtype.kind in "fc" and not is_half(expected.dtype):
            bound = epsilons * np.finfo(expected.dtype).eps * abs(expected)
            right |= abs(actual - expected) <= bound
        assert right.all(), f"{actual[~right]} is not {expected[~right]}, at {np.argwhere(~right)}"
    else:
        assert actual == expected, f"{actual!r} is not {expected!r}"


@contextlib.contextmanager
def noting(*context):
    """Say which of a run's many cases has failed."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"in {' '.join(map(str, context))}")
        raise


def algorithms(comm, kind):
    comm.barrier()  # the first collective finds out whether the ranks can share memory
    return comm.algorithms()[kind]


def each_algorithm(comm, kind):
    """Force each algorithm of a collective in turn, and check that the loop's body has run it."""
    for name in algorithms(comm, kind):
        comm.set_algorithm(kind, name)
        before = comm.counters().get(f"{kind}.{name}", 0)
        yield name
        assert comm.counters().get(f"{kind}.{name}", 0) > before, f"{kind}.{name} did not run"
    comm.set_algorithm(kind, None)


def each_path(comm):
    """Every reduction with every algorithm."""
    for kind in REDUCTIONS:
        for name in each_algorithm(comm, kind):
            yield kind, name
