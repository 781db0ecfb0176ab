"""Data, placements and algorithm loops for the tests of the collectives that move data."""

import contextlib
import math
from itertools import product

import numpy as np
import pytest

KIB = 1024
MIB = 1024 * KIB

PLACEMENTS = [
    (1, "shm", None),
    (2, "shm", None),
    (2, "tcp", None),
    (3, "shm", None),
    (4, "shm", None),
    (4, "tcp", "abab"),
    (7, "shm", None),
    (7, "tcp", None),
    (7, "shm", "aabcaba"),
]


def on(*placements):
    """Run a test that takes ``job`` and ``where`` on each placement."""
    names = ["-".join(str(item) for item in where if item) for where in placements]
    return pytest.mark.parametrize("where", placements, ids=names)


everywhere = on(*PLACEMENTS)
on_a_few = on((3, "shm", None), (4, "tcp", "abab"))

# In bytes, around: a directory entry, a cell, bundling, the chunks, the ring and the eager limit.
SMALL_SIZES = [0, 1, 31, 32, 33, 63, 64, 65, 831, 832, 833, 895, 896, 897, 960, 1023, 1024, 1025]
LARGE_SIZES = [
    edge + step
    for edge in (4 * KIB, 16 * KIB - 64, 64 * KIB - 64, 128 * KIB, 256 * KIB, 512 * KIB - 64)
    for step in (0, 1)
] + [1300 * KIB + 7]
SIZES = SMALL_SIZES + LARGE_SIZES

RECORD = np.dtype([("id", "i4"), ("position", "f8", (2,)), ("name", "S3")])
DTYPES = [np.dtype(code) for code in ("u1", "i2", "f8", "c16", "M8[s]", "U7")] + [RECORD]
ROW_SHAPES = [(), (3,), (0,), (2, 1, 2, 2), (2, 1, 2, 1, 2, 2)]
_NOISE = np.random.default_rng(0).integers(0, 256, 2 * MIB, np.uint8)


def noise(nbytes, seed):
    """Bytes without a short period, so that no misplaced chunk goes unnoticed."""
    start = seed * 1009 % (256 * KIB)
    if start + nbytes > _NOISE.size:
        return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)
    return _NOISE[start : start + nbytes].copy()


def values(shape, seed, dtype=np.int64):
    """An array whose values differ from each other and from those of other seeds."""
    numbers = (np.arange(math.prod(shape)) + 1009 * seed + 1).reshape(shape)
    if dtype != RECORD:
        return np.array(numbers, dtype)
    records = np.zeros(shape, RECORD)
    records["id"], records["name"] = numbers, numbers % 1000
    records["position"] = np.multiply.outer(numbers, [0.5, -2])
    return records


def objects(rows, seed):
    """A column of Python objects, in an array."""
    array = np.empty((rows, 1), object)
    for row in range(rows):
        array[row, 0] = {"seed": seed, "row": [row]}
    return array


def same(actual, expected):
    """Assert equal types, shapes and values, through lists, tuples and dicts."""
    assert type(actual) is type(expected), f"{actual!r} is not like {expected!r}"
    if isinstance(expected, dict):
        same(sorted(actual), sorted(expected))
        same([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            same(one, other)
    elif isinstance(expected, np.ndarray):
        assert np.can_cast(actual.dtype, expected.dtype, "equiv"), (actual.dtype, expected.dtype)
        assert np.array_equal(actual, expected), f"{actual!r} is not {expected!r}"
    else:
        assert actual == expected, f"{actual!r} is not {expected!r}"


def _inner(array):
    return array[1, ...]


# For each layout: the shape of an array around a given shape, and how to cut the view out of it.
_CUTS = {
    "plain": (lambda shape: (3, *shape), _inner),
    "swapped": (lambda shape: (3, *shape), _inner),
    "column": (lambda shape: (*shape, 3), lambda array: array[..., 1]),
    "fortran": (lambda shape: (3, *shape[::-1]), lambda array: _inner(array).T),
    "reversed": (
        lambda shape: (3, *shape),
        lambda array: array[(1, *[slice(None, None, -1)] * (array.ndim - 1), ...)],
    ),
    "spaced": (
        lambda shape: tuple(2 * length + 1 for length in shape),
        lambda array: array[(*[slice(1, None, 2)] * array.ndim, ...)],
    ),
}
LAYOUTS = list(_CUTS)


class Fenced:
    """A ``view`` in the given layout, with the shape and dtype of ``like``, amid marked memory."""

    def __init__(self, like, layout="plain"):
        around, self._cut = _CUTS[layout]
        dtype = like.dtype.newbyteorder() if layout == "swapped" else like.dtype
        self._whole = values(around(like.shape), 977, like.dtype).astype(dtype)
        self._before = self._whole.copy()
        self.view = self._cut(self._whole)

    def holds(self, expected):
        """Assert the view's values, and that nothing around them has changed."""
        same(self.view, expected)
        self._cut(self._before)[...] = expected
        same(self._whole, self._before)


def laid_out(array, layout):
    """The same values in another layout."""
    view = Fenced(array, layout).view
    view[...] = array
    return view


def forms(rank):
    """Yield ``(dtype, row shape, input layout, output layout)``. Ranks differ in their layouts."""
    for turn, (dtype, row) in enumerate(product(DTYPES, ROW_SHAPES)):
        yield dtype, row, LAYOUTS[(turn + rank) % 6], LAYOUTS[(turn // 6 + 2 * rank) % 6]


class Nonblocking:
    """Stands for a communicator, but makes each call through its ``i`` twin."""

    def __init__(self, comm):
        self._comm = comm

    def __getattr__(self, name):
        twin = getattr(self._comm, f"i{name}", None)
        if twin is None:
            return getattr(self._comm, name)
        return lambda *args, **options: twin(*args, **options).wait()


# A broadcast that cuts its payload opens with a tree, which tells the size.
OPENINGS = {
    ("bcast", "scatter_allgather"): {"binomial"},
    ("bcast", "two_level_ring"): {"two_level"},
}


def algorithms(comm, collective):
    """Yield the communicator with each algorithm forced, and assert that just that one ran."""
    comm.barrier()  # settles whether there is shared memory
    for name in comm.algorithms()[collective]:
        comm.set_algorithm(collective, name)
        before = comm.counters()
        yield comm
        ran = {
            key.partition(".")[2]
            for key, calls in comm.counters().items()
            if key.startswith(f"{collective}.") and calls != before.get(key)
        }
        opening = OPENINGS.get((collective, name), set())
        assert ran == {name} | opening, f"{name} was forced, but {ran} ran"
    comm.set_algorithm(collective, None)


def variants(comm, collective):
    """The same, for blocking and for nonblocking calls."""
    for forced in algorithms(comm, collective):
        yield forced
        yield Nonblocking(forced)


def messages_sent(comm):
    return sum(count for key, count in comm.counters().items() if key.startswith("messages."))


def refused(kind, pattern, where=True):
    """Like ``pytest.raises``, on the ranks ``where`` it is true."""
    return pytest.raises(kind, match=pattern) if where else contextlib.nullcontext()
