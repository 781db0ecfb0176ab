"""The reduction kernels against NumPy, bit for bit, in every variant that this processor runs."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest
from support.reference import UFUNCS

from ucomm.core.datatype import reduction

OPS_BY_KIND = {
    "b": set(UFUNCS) - {"sum", "mean"},
    "i": set(UFUNCS) - {"mean"},
    "u": set(UFUNCS) - {"mean"},
    "f": {"sum", "prod", "min", "max", "mean"},
    "c": {"sum", "prod", "mean"},
}
HALF_NAMES = ["float16", "bfloat16"]
GUARD = 0xA5
# Leaves work for unrolled vectors, single vectors, narrow vectors and single items.
COUNT = 256 + 64 + 48 + 15


def dtype_of(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def kind_of(name):
    return "f" if name == "bfloat16" else np.dtype(name).kind


CASES = [(op, name) for name in reduction.DTYPE_NAMES for op in sorted(OPS_BY_KIND[kind_of(name)])]


@pytest.fixture(params=reduction.variants())
def variant(request):
    before = reduction.active_variant()
    reduction.use_variant(request.param)
    assert reduction.active_variant() == request.param
    yield
    reduction.use_variant(before)


@pytest.fixture(autouse=True)
def quiet_floats():
    with np.errstate(all="ignore"):
        yield


def raw(array):
    return array.view(np.uint8)


def fold(op, name, sources, **options):
    target = np.full(sources[0].nbytes, GUARD, np.uint8)
    reduction.reduce_buffers(op, name, target, [raw(source) for source in sources], **options)
    return target.view(sources[0].dtype)


def operand(rng, name, count=COUNT):
    """Random values, a good share of them awkward."""
    dtype, kind = dtype_of(name), kind_of(name)
    if kind == "c":
        return operand(rng, np.finfo(dtype).dtype.type.__name__, 2 * count).view(dtype)
    noise = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    if kind != "f":
        raw(noise).reshape(count, -1)[rng.random(count) < 0.3] = 0
        return noise
    limits = ml_dtypes.finfo(dtype)
    awkward = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, limits.max, limits.smallest_subnormal]
    values = rng.standard_normal(count).astype(dtype) / dtype.type(3)
    chance = rng.random(count)
    values[chance < 0.2] = rng.choice(np.array(awkward, dtype), count)[chance < 0.2]
    if name != "longdouble":  # not every bit pattern is an x87 number
        values[chance > 0.9] = noise[chance > 0.9]
    return values


def multiply_without_fusing(a, b):
    product = np.empty_like(a)
    product.real = a.real * b.real - a.imag * b.imag
    product.imag = a.real * b.imag + a.imag * b.real
    return product


def expected_fold(op, name, sources, divisor=1):
    dtype, kind = dtype_of(name), kind_of(name)
    if kind == "b" or op in ("land", "lor", "lxor"):
        sources = [source.view(f"u{dtype.itemsize}") != 0 for source in sources]
    elif name in HALF_NAMES:
        sources = [source.astype(np.float32) for source in sources]
    combine = multiply_without_fusing if (op, kind) == ("prod", "c") else UFUNCS[op]
    total = functools.reduce(combine, sources).copy()
    if kind == "f" and op in ("min", "max"):
        # NumPy leaves the choice between 0.0 and -0.0 to the processor.
        negative = (np.any if op == "min" else np.all)(np.signbit(sources), axis=0)
        total[total == 0] = np.where(negative, -0.0, 0.0)[total == 0]
    if kind in "fc":
        parts = total.view(total.real.dtype)
        if op == "mean":
            parts /= divisor
        parts[np.isnan(parts)] = np.nan
    total = total.astype(dtype)
    if "longdouble" in name and np.finfo(dtype).nmant == 63:
        raw(total).reshape(-1, 16)[:, 10:] = 0
    return total


def assert_same_bits(actual, expected, context=""):
    if actual.tobytes() != expected.tobytes():
        index = np.flatnonzero(raw(actual) != raw(expected))[0] // actual.itemsize
        pytest.fail(f"{context}: item {index} is {actual[index]!r}, not {expected[index]!r}")


@pytest.mark.parametrize("name", reduction.DTYPE_NAMES)
def test_reductions_match_numpy_bit_for_bit(variant, name):
    rng = np.random.default_rng(1)
    for op, source_count in itertools.product(sorted(OPS_BY_KIND[kind_of(name)]), (1, 2, 3, 4, 7)):
        sources = [operand(rng, name) for _ in range(source_count)]
        assert_same_bits(
            fold(op, name, sources, divisor=source_count),
            expected_fold(op, name, sources, source_count),
            f"{op} of {source_count}",
        )


def test_bits_do_not_depend_on_count_position_or_alignment(variant):
    rng = np.random.default_rng(2)

    def misaligned(data):
        start = rng.integers(1, 65)
        memory = np.full(data.size + 128, GUARD, np.uint8)
        memory[start : start + data.size] = data
        return memory[start : start + data.size]

    for op, name in CASES:
        sources = [operand(rng, name) for _ in range(3)]
        whole = fold(op, name, sources, divisor=3)
        for count in (0, 1, 2, 3, 5, 8, 15, 17, 33, 64, 127, 300):
            start = rng.integers(0, COUNT - count)
            piece = slice(start, start + count)
            inputs = [misaligned(raw(source[piece])) for source in sources]
            target, mirror = (misaligned(np.zeros_like(inputs[0])) for _ in range(2))
            reduction.reduce_buffers(op, name, target, inputs, mirror=mirror, divisor=3)
            for result in (target, mirror):
                assert result.tobytes() == whole[piece].tobytes(), (op, name, count)
                result[:] = GUARD
                assert (result.base == GUARD).all(), (op, name, count)


@pytest.mark.parametrize("name", ["int8", "float16", "float32", "complex128", "longdouble"])
def test_results_may_replace_any_source(variant, name):
    rng = np.random.default_rng(3)
    originals = [operand(rng, name, 5003) for _ in range(6)]
    expected = expected_fold("sum", name, originals)
    for target, mirror in itertools.product(range(6), repeat=2):
        sources = [raw(original).copy() for original in originals]
        reduction.reduce_buffers("sum", name, sources[target], sources, mirror=sources[mirror])
        assert sources[target].tobytes() == sources[mirror].tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", ["int16", *HALF_NAMES, "float32"])
def test_thousands_of_sources_are_reduced_from_the_left(variant, name):
    sources = list((np.random.default_rng(4).standard_normal((3000, 100)) * 9).astype(name))
    assert_same_bits(fold("sum", name, sources), expected_fold("sum", name, sources))


@pytest.mark.parametrize("name", HALF_NAMES)
def test_every_16_bit_float_converts_and_rounds_correctly(variant, name):
    every = np.arange(65536, dtype=np.uint16).view(dtype_of(name))
    shuffled = np.random.default_rng(5).permutation(every)
    # The mean of two neighbours is an exact tie.
    for op, sources in [
        ("sum", [every]),
        ("mean", [every, np.roll(every, 1)]),
        ("sum", [every, shuffled]),
        ("prod", [every, shuffled]),
    ]:
        expected = expected_fold(op, name, sources, 2)
        assert_same_bits(fold(op, name, sources, divisor=2), expected, op)


def test_float16_survives_an_overflow_on_the_way(variant):
    sources = [np.full(COUNT, 60000, np.float16)] * 3
    assert (fold("mean", "float16", sources, divisor=3) == 60000).all()
    assert np.isposinf(fold("sum", "float16", sources)).all()


def test_ops_are_refused_for_dtypes_they_do_not_suit():
    assert set(reduction.OP_NAMES) == set(UFUNCS)
    for op, name in set(itertools.product(UFUNCS, reduction.DTYPE_NAMES)) - set(CASES):
        with pytest.raises(TypeError, match=f"'{op}' does not suit dtype {name}"):
            reduction.reduce_buffers(op, name, bytearray(32), [bytes(32)])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"op": "median"}, ValueError, "unknown op 'median'"),
        ({"dtype": "int7"}, ValueError, "unknown dtype 'int7'"),
        ({"sources": []}, ValueError, "at least one source"),
        ({"sources": [bytes(8), bytes(4)]}, ValueError, "differ in length"),
        ({"sources": [bytes(7)]}, ValueError, "whole number"),
        ({"mirror": bytearray(4)}, ValueError, "differ in length"),
        ({"target": bytes(8)}, BufferError, "not writable"),
        ({"divisor": 0}, ValueError, "must be positive"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    good = {"op": "sum", "dtype": "int32", "target": bytearray(8), "sources": [bytes(8)]}
    with pytest.raises(error, match=message):
        reduction.reduce_buffers(**good | changes)


def test_the_fastest_variant_is_active_and_unknown_ones_are_refused():
    assert reduction.active_variant() == reduction.variants()[0]
    assert reduction.variants()[-1] == "portable"
    with pytest.raises(ValueError, match="unknown kernel variant 'mmx'"):
        reduction.use_variant("mmx")
