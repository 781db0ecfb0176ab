"""The layout engine against NumPy, and against a model that lists the place of every byte."""

import gc
import math
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from ucomm.core.datatype import layout as layouts

MARGIN = 80
BYTE, DOUBLE = layouts.run(1), layouts.run(8, 8)
seeded = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


class Model(NamedTuple):
    """A layout beside what it should mean: the displacement of each packed byte, and bounds."""

    layout: layouts.Layout
    places: np.ndarray
    lower: int = 0
    upper: int = 0
    alignment: int = 1
    is_resized: bool = False

    @property
    def extent(self):
        return self.upper - self.lower


def placed(layout, copies, pad=False):
    """The model of `(displacement, model)` pairs, by the rules of MPI's type maps."""
    copies = [(at, item) for at, item in copies if item.places.size or item.is_resized]
    if not copies:
        return Model(layout, np.zeros(0, int))
    places = np.concatenate([at + item.places for at, item in copies])
    alignment = max(item.alignment for _, item in copies)
    marked = [(at, item) for at, item in copies if item.is_resized]
    lower = min(at + item.lower for at, item in marked or copies)
    upper = max(at + item.upper for at, item in marked or copies)
    if pad and not marked:
        upper += (lower - upper) % alignment
    return Model(layout, places, lower, upper, alignment, bool(marked))


def block_copies(lengths, displacements, items):
    return [
        (at + index * item.extent, item)
        for length, at, item in zip(lengths, displacements, items, strict=True)
        for index in range(length)
    ]


@st.composite
def datatypes(draw, depth=3):
    forms = ["contiguous", "vector", "indexed", "struct", "subarray", "resized"]
    form = draw(st.sampled_from(forms)) if depth else "run"
    counts = st.sampled_from([2, 1, 3, 2, 1, 3, 4, 0])
    if form == "run":
        size, alignment = draw(st.sampled_from([(8, 8), (1, 1), (2, 2), (4, 4), (12, 4), (40, 8)]))
        return Model(layouts.run(size, alignment), np.arange(size), 0, size, alignment)
    items = st.integers(0, depth - 1).flatmap(lambda less: datatypes(depth - 1 - less))
    item = draw(items)
    # Multiples of the extent give blocks the chance to touch, and loops the chance to merge.
    distances = st.integers(-200, 200) | st.integers(-4, 8).map(lambda n: n * item.extent)
    count = draw(counts)
    if form == "contiguous":
        return placed(layouts.contiguous(count, item.layout), block_copies([count], [0], [item]))
    if form == "vector":
        length, stride = draw(counts), draw(distances)
        copies = block_copies([length] * count, [n * stride for n in range(count)], [item] * count)
        return placed(layouts.vector(count, length, stride, item.layout), copies)
    if form == "resized":
        lower, extent = draw(distances), draw(distances)
        layout = layouts.resized(item.layout, lower, extent)
        return Model(layout, item.places, lower, lower + extent, item.alignment, True)
    if form == "subarray":
        sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
        subsizes = [draw(st.integers(1, size)) for size in sizes]
        starts = [draw(st.integers(0, spare)) for spare in np.subtract(sizes, subsizes).tolist()]
        order = draw(st.sampled_from("CF"))
        grid = np.arange(math.prod(sizes)).reshape(sizes, order=order)
        box = grid[tuple(map(slice, starts, np.add(starts, subsizes)))].ravel(order)
        layout = layouts.subarray(sizes, subsizes, starts, item.layout, order)
        model = placed(layout, [(int(index) * item.extent, item) for index in box])
        return model._replace(lower=0, upper=grid.size * item.extent, is_resized=True)
    lengths = [draw(counts) for _ in range(count)]
    displacements = [draw(distances) for _ in range(count)]
    if form == "indexed":
        layout = layouts.indexed(lengths, displacements, item.layout)
        return placed(layout, block_copies(lengths, displacements, [item] * count))
    members = [draw(st.just(item) | items) for _ in range(count)]
    layout = layouts.struct(lengths, displacements, [member.layout for member in members])
    return placed(layout, block_copies(lengths, displacements, members), pad=True)


def view_model(shape, axes, steps, itemsize):
    """The model of a transposed and sliced array, with NumPy as the judge of where bytes lie."""
    sizes = [shape[axes.index(n)] * abs(steps[axes.index(n)]) for n in range(len(shape))]
    array = np.arange(math.prod(sizes) * itemsize).reshape(*sizes, itemsize)
    view = array.transpose(*axes, len(shape))[tuple(slice(None, None, step) for step in steps)]
    layout = layouts.strided(shape, [n // array.itemsize for n in view.strides[:-1]], itemsize)
    places = view.ravel()
    return Model(layout, places - places[0])


ITEMSIZES = [1, 2, 3, 4, 7, 8, 12, 16, 24, 32, 33, 64, 65, 129, 256, 300, 1100]
shapes = st.lists(st.sampled_from([3, 1, 2, 4, 8, 9, 17, 70]), max_size=4).filter(
    lambda shape: math.prod(shape) < 6000
)


@st.composite
def views(draw, shape, itemsize):
    axes = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2, -3])) for _ in shape]
    assume(math.prod(shape) * abs(math.prod(steps)) * itemsize < 1_000_000)
    return view_model(shape, axes, steps, itemsize)


def memory_for(model, seed):
    """Random bytes that hold the layout with a margin on both sides, and the origin."""
    origin = MARGIN - int(model.places.min(initial=0))
    size = origin + model.places.max(initial=0) + 1 + MARGIN
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8), origin


def check_writes(model, places, write):
    """Check that `write(memory, origin, data)` puts the data at the places, and nowhere else."""
    wanted, origin = memory_for(model, seed=1)
    memory, _ = memory_for(model, seed=2)
    expected = memory.copy()
    # Taking the data from a second image gives a byte that is named twice the same value twice.
    expected[origin + places] = data = wanted[origin + places]
    write(memory, origin, data)
    assert np.array_equal(memory, expected)


def check_range(model, offset, nbytes):
    places = model.places[offset : offset + nbytes]
    memory, origin = memory_for(model, seed=0)
    packed = model.layout.pack(memory, offset, nbytes, origin=origin)
    assert np.array_equal(np.frombuffer(packed, np.uint8), memory[origin + places])

    def unpack(memory, origin, data):
        model.layout.unpack(memory, offset, data.tobytes(), origin=origin)

    check_writes(model, places, unpack)
    if nbytes:
        start, length = model.layout.run_at(offset)
        assert length > 0
        assert np.array_equal(model.places[offset : offset + length], start + np.arange(length))


def check_model(model, data):
    total = model.places.size
    assert model.layout.nbytes == total
    if total:
        assert model.layout.true_bounds == (model.places.min(), model.places.max() + 1)
    check_range(model, 0, total)
    for _ in range(3):
        offset = data.draw(st.integers(0, total))
        check_range(model, offset, total - offset - data.draw(st.integers(0, total - offset)))


def check_copy(target, source, nbytes):
    """The source must name no byte twice."""

    def copy(memory, origin, data):
        source_memory, source_origin = memory_for(source, seed=3)
        source_memory[source_origin + source.places[:nbytes]] = data
        target.layout.copy_from(
            memory, source.layout, source_memory, nbytes, origin=origin, source_origin=source_origin
        )

    check_writes(target, target.places[:nbytes], copy)


@seeded
@given(datatypes(), st.data())
def test_mpi_datatypes_match_their_type_maps(model, data):
    assert (model.layout.lower_bound, model.layout.extent) == (model.lower, model.extent)
    check_model(model, data)


@seeded
@given(shapes, st.sampled_from(ITEMSIZES), st.data())
def test_array_views_match_numpy(shape, itemsize, data):
    check_model(data.draw(views(shape, itemsize)), data)


@pytest.mark.parametrize("itemsize", ITEMSIZES)
def test_each_item_size_in_each_common_pattern(itemsize):
    shape = [67, 131] if itemsize <= 16 else [9, 19]
    for axes in ([0, 1], [1, 0]):
        for step in (1, -1, 2, 3):
            model = view_model(shape, axes, [1, step], itemsize)
            check_range(model, 0, model.places.size)
            check_range(model, 5, model.places.size // 2)


@seeded
@given(shapes, st.sampled_from(ITEMSIZES), st.data())
def test_copies_between_views_keep_the_packed_order(shape, itemsize, data):
    target = data.draw(views(shape, itemsize))
    source = data.draw(views(data.draw(st.permutations(shape)), itemsize))
    check_copy(target, source, target.places.size)
    check_copy(target, source, data.draw(st.integers(0, target.places.size)))


@pytest.mark.parametrize("longest", [3, 40, 9000])
def test_block_lists_pack_and_copy_with_short_and_long_runs(longest):
    rng = np.random.default_rng(longest)
    lengths = rng.integers(0, longest, 80000 // longest + 20)
    starts = np.cumsum(lengths + rng.integers(0, 2, lengths.size)) - lengths
    places = np.concatenate(list(map(np.arange, starts, starts + lengths)))
    listed = Model(layouts.blocks(starts.tolist(), lengths.tolist()), places)
    for offset in rng.integers(0, places.size - 500, 10):
        check_range(listed, offset, 500)
    for run in (1, 8, 2000):
        view = view_model([places.size // run + 1], [0], [2], run)
        check_copy(listed, view, places.size)
        check_copy(view, listed, places.size)


def test_zero_strides_repeat_and_empty_axes_leave_nothing():
    assert layouts.strided([2, 2, 3], [0, 1, 0], 1).pack(b"ab", 1, 10) == b"aabbbaaabb"
    assert layouts.strided([2**62, 0, 2**62], [8, 8, 8], 8).pack(b"", 0, 0) == b""


def test_absolute_addresses_reach_unrelated_allocations():
    memory = np.arange(100, dtype=np.uint8)
    address = memory.ctypes.data
    every_other = layouts.strided([3], [2], 1)
    fused = layouts.blocks([address + 50, 0, address + 4, address + 90], [2, 0, every_other, 1])
    # This origin makes the base a null pointer.
    assert list(fused.pack(memory, 0, 6, origin=-address)) == [50, 51, 4, 6, 8, 90]


@pytest.mark.parametrize(
    ("layout", "loops", "blocks"),
    [
        (layouts.strided([4, 1, 5], [40, 999, 8], 8), 0, 0),
        (layouts.strided([4, 5], [80, 16], 8), 1, 0),
        (layouts.strided([4, 5], [-40, -8], 8), 1, 0),
        (layouts.strided([4, 5], [8, 32], 8), 2, 0),
        (layouts.strided([1] * 62 + [2, 2], [3] * 64, 1), 2, 0),
        (layouts.vector(10**12, 3, 24, DOUBLE), 0, 0),
        (layouts.subarray([1000] * 3, [500] * 3, [1, 2, 3], DOUBLE), 2, 0),
        (layouts.blocks([5, 99, 8, 10], [3, 0, 2, DOUBLE]), 0, 0),
        (layouts.indexed([2] * 100, range(0, 6400, 64), DOUBLE), 1, 0),
        (layouts.contiguous(10**9, layouts.blocks([0, 4, 9], [4, 1, 2])), 1, 2),
    ],
)
def test_layouts_are_normalised(layout, loops, blocks):
    assert layout.structure == (loops, blocks)


def test_offsets_and_addresses_have_64_bits():
    layout = layouts.blocks([-(2**40), 0], [2**33, layouts.strided([2**35, 2], [2**20, 16], 8)])
    assert layout.nbytes == 2**33 + 2**39
    assert layout.run_at(2**32) == (2**32 - 2**40, 2**32)
    assert layout.run_at(layout.nbytes - 3) == ((2**35 - 1) * 2**20 + 21, 3)
    assert layouts.strided([2**40, 2], [0, 2], 1).pack(b"a-b", 2**41 - 3, 3) == b"bab"


def test_a_layout_keeps_its_children_alive():
    parts = [layouts.blocks([3, 0], [1, 2]), 1]
    layout = layouts.vector(2, 1, 1, layouts.blocks([0, 2], parts))
    parts.clear()
    gc.collect()
    _reusing_the_memory = [layouts.blocks([9, 5], [2, 1]) for _ in range(100)]
    assert layout.pack(b"abcde", 0, 8) == b"dabcebcd"


def test_a_layout_derived_many_times_over_is_freed_without_recursion():
    layout = layouts.blocks([2, 0], [1, 2])
    for _ in range(300_000):
        layout = layouts.resized(layout, 0, 3)
    assert layout.pack(b"abc", 0, 3) == b"cab"
    del layout


def test_nesting_is_limited_before_the_stack_is():
    layout = BYTE
    for _ in range(256):
        layout = layouts.blocks([0, 0], [layout, 2])
    assert layout.pack(b"ab", 0, 513) == b"a" + b"ab" * 256
    with pytest.raises(ValueError, match="more than 256"):
        layouts.blocks([0, 0], [layout, 2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layouts.Layout(), TypeError, "made by"),
        (lambda: layouts.run(-1), ValueError, "negative"),
        (lambda: layouts.run(1, 0), ValueError, "alignment"),
        (lambda: layouts.strided([-2], [1], 1), ValueError, "negative"),
        (lambda: layouts.strided([2], [1, 1], 1), ValueError, "1 shape, 2 strides"),
        (lambda: layouts.blocks([0], [-1]), ValueError, "negative"),
        (lambda: layouts.vector(-1, 1, 1, BYTE), ValueError, "negative"),
        (lambda: layouts.struct([1], [0], [None]), TypeError, "item"),
        (lambda: layouts.subarray([4], [3], [2], BYTE), ValueError, "do not fit axis 0"),
        (lambda: layouts.subarray([4], [1], [0], BYTE, "K"), ValueError, "order"),
        (lambda: layouts.strided([2**32, 2**32], [0, 0], 1), OverflowError, "64 bits"),
        (lambda: layouts.vector(2**32, 1, 2**32, BYTE), OverflowError, "64 bits"),
        (lambda: layouts.blocks([2**63 - 1], [2]), OverflowError, "64 bits"),
        (lambda: layouts.blocks([-(2**62), 2**62], [1, 2]), OverflowError, "64 bits"),
        (lambda: layouts.contiguous(2, layouts.resized(BYTE, 0, 2**62)), OverflowError, "64 bits"),
        (lambda: DOUBLE.pack(bytes(8), 4, 5), ValueError, "not within a layout of 8"),
        (lambda: DOUBLE.pack(bytes(7), 0, 1), ValueError, "bytes 0 to 8 of a buffer of 7"),
        (lambda: DOUBLE.unpack(bytes(8), 0, b"x"), BufferError, "not writable"),
        (lambda: DOUBLE.run_at(8), ValueError, "not within"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("trial", [False, True])
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("run_bytes", [8, 500, 2048, 5000, 80000])
def test_every_way_of_writing_for_a_peer_is_exact_at_any_alignment(run_bytes, streaming, trial):
    rows = np.random.default_rng(6).integers(0, 256, (80000 // run_bytes, run_bytes + 7), np.uint8)
    layout = layouts.strided([len(rows)], [run_bytes + 7], run_bytes)
    stream = rows[:, :run_bytes].ravel()
    for nbytes in 0, 1, 2047, 2048, 2111, 4096, 4161, 16384, 16385, 16450, 70001:
        for start in range(1, 66):
            memory = np.full(nbytes + 130, 0xA5, np.uint8)
            expected = memory.copy()
            expected[start : start + nbytes] = stream[3 : 3 + nbytes]
            packed = memory[start : start + nbytes]
            layout.pack_for_peer(packed, rows, 3, streaming=streaming, trial=trial)
            assert memory.tobytes() == expected.tobytes()
