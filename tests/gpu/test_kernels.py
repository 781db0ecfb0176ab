"""The device kernels, launched through the driver, against the host's kernels and NumPy."""

import contextlib
import ctypes
import itertools
import struct

import ml_dtypes
import numpy as np
import pytest
from support.device_process import DeviceProcess
from support.kernel_arguments import MAX_REDUCTIONS, padded, reduce_arguments

from ucomm.core.cuda import nvrtc
from ucomm.core.datatype.reduction import DTYPE_NAMES, OP_NAMES, reduce_buffers

pytestmark = pytest.mark.gpu

MOST_SOURCES, MOST_LOOPS, MOST_RUNS = 128, 40, 128
LAUNCHES = [(1, 1), (3, 5), (2, 256)]  # blocks, threads


@pytest.fixture(scope="module")
def device_process():
    with contextlib.closing(DeviceProcess()) as process:
        yield process


@pytest.fixture
def run(device_process):
    return device_process.run


def call(name, *arguments):
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    assert status == 0, f"{name}: {status.name}"
    return results[0] if len(results) == 1 else results


@contextlib.contextmanager
def loaded(kernel):
    """Gives ``launch(memory, pack_arguments, grid, threads)``, which returns the new memory."""
    from cuda.bindings.driver import CUdevice_attribute as Attribute

    call("cuInit", 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", 0))
    capability = tuple(
        call(
            "cuDeviceGetAttribute",
            getattr(Attribute, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"),
            0,
        )
        for part in ("MAJOR", "MINOR")
    )
    module = call("cuModuleLoadData", nvrtc.image(kernel, capability))
    function = call("cuModuleGetFunction", module, kernel.encode())

    def launch(memory, pack_arguments, grid, threads):
        base, after = int(call("cuMemAlloc", memory.nbytes)), np.empty_like(memory)
        call("cuMemcpyHtoD", base, memory.ctypes.data, memory.nbytes)
        arguments = ctypes.create_string_buffer(pack_arguments(base))
        pointers = ctypes.c_void_p(ctypes.addressof(arguments))
        dimensions = *grid, 1, threads, 1, 1
        call("cuLaunchKernel", function, *dimensions, 0, 0, ctypes.addressof(pointers), 0)
        call("cuMemcpyDtoH", after.ctypes.data, base, memory.nbytes)
        call("cuMemFree", base)
        return after

    yield launch
    call("cuModuleUnload", module)


def noise(random, nbytes):
    return random.integers(0, 256, nbytes, np.uint8)


def dtype_named(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def special_values(dtype):
    if dtype.kind == "b":
        return np.array([0, 0, 1, 2, 255], np.uint8).view(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([0, 0, 1, limits.min, limits.max, limits.max // 2 + 1], dtype)
    limits = ml_dtypes.finfo(dtype)
    tiny = [limits.smallest_subnormal, limits.smallest_normal, limits.eps, limits.eps / 2]
    positive = np.array([0, 1, 0.5, 3, np.inf, np.nan, limits.max, *tiny], limits.dtype)
    values = np.concatenate([positive, -positive])
    if dtype.kind == "c":
        parts = [0, 1, 4, 5, 6, 7, 11, 12]
        return np.array([*itertools.product(values[parts], repeat=2)]).ravel().view(dtype)
    return values


def operand(random, dtype, count):
    """A mixture of any bits, special values, and ordinary ones whose results need rounding."""
    values = noise(random, count * dtype.itemsize).view(dtype)
    kinds = random.integers(0, 8, count)
    values[kinds == 0] = random.choice(special_values(dtype), (kinds == 0).sum())
    if dtype.kind not in "biu":
        real, imaginary = random.normal(size=(2, (kinds > 1).sum()))
        values[kinds > 1] = real + 1j * imaginary if dtype.kind == "c" else real
    return values


def check_reduction(launch, op, name, operands, offsets, target, divisor, blocks, threads):
    """Each operand, and then a spare place, has a slot. `target` is the number of one."""
    nbytes = operands[0].nbytes
    slot = (nbytes + 63) // 16 * 16
    starts = [index * slot + offset for index, offset in enumerate(offsets)]
    memory = np.full(slot * len(starts), 0xA5, np.uint8)
    for start, values in zip(starts[:-1], operands, strict=True):
        memory[start : start + nbytes] = values.view(np.uint8)
    expected = memory.copy()
    sources = [values.view(np.uint8) for values in operands]
    reduce_buffers(op, name, expected[starts[target] :][:nbytes], sources, divisor=divisor)

    def pack(base):
        addresses = [base + start for start in [*starts[:-1], starts[target]]]
        return reduce_arguments(divisor, len(operands), 1, [blocks], [len(operands[0])], addresses)

    wrong = np.flatnonzero(launch(memory, pack, (blocks, 1), threads) != expected)
    assert not wrong.size, (op, len(operands), nbytes, offsets, target, blocks, threads, wrong)


def reductions_match(name):
    dtype, random = dtype_named(name), np.random.default_rng(4)
    alignment = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    possible = range(0, 32, alignment)
    special = special_values(dtype)
    pairs = [np.repeat(special, len(special)), np.tile(special, len(special))]
    checked = 0
    for op in OP_NAMES:
        try:
            reduce_buffers(op, name, bytearray(), [b""])
        except TypeError:
            continue
        checked += 1
        with loaded(f"reduce_{op}_{name}") as launch:
            for offsets in ([0, 0, 0], [0, alignment, 0]):
                check_reduction(launch, op, name, pairs, offsets, 2, 3, 2, 256)
            if dtype.itemsize == 2 and dtype.kind not in "iu":
                every = np.arange(1 << 16, dtype=np.uint16)
                operands = [every.view(dtype), random.permutation(every).view(dtype)]
                check_reduction(launch, op, name, operands, [0, 0, 0], 2, 2, 4, 256)
            cases = itertools.product([1, 2, 3, 5, 6, 10], [0, 1, 3, 157], [True, False])
            for sources, count, agree in [*cases, (MOST_SOURCES, 37, True)]:
                offsets = random.choice(possible, sources + 1).tolist()
                offsets = offsets[:1] * len(offsets) if agree else offsets
                operands = [operand(random, dtype, count) for _ in range(sources)]
                target, divisor = random.integers(sources + 1), random.choice([1, 3, 4, 2**24 + 1])
                shape = LAUNCHES[random.integers(len(LAUNCHES))]
                check_reduction(launch, op, name, operands, offsets, target, divisor, *shape)
    assert checked >= 3


@pytest.mark.lengthy
@pytest.mark.parametrize("name", [name for name in DTYPE_NAMES if "longdouble" not in name])
def test_reductions_give_the_bits_of_the_hosts_kernels(run, name):
    run(reductions_match, name)


def batches_match():
    """Each reduction has two sources and two targets, of which the first is the second source."""
    random, slot = np.random.default_rng(7), 64
    with loaded("reduce_sum_int32") as launch:
        for reductions in (1, 2, 7, MAX_REDUCTIONS):
            memory = random.integers(1000, size=(reductions, 3, slot), dtype=np.int32)
            counts, shifts = (
                random.integers(slot - 3, size=reductions),
                random.integers(4, size=reductions),
            )
            end_blocks = np.cumsum(random.integers(1, 4, reductions)).tolist()
            expected, places = memory.copy(), []
            for index, (count, shift) in enumerate(zip(counts, shifts, strict=True)):
                total = memory[index, 0, :count] + memory[index, 1, :count]
                expected[index, 1, :count] = expected[index, 2, shift : shift + count] = total
                places += [3 * index * slot + place for place in (0, slot, slot, 2 * slot + shift)]

            def pack(base, fields=(end_blocks, counts), places=places):
                return reduce_arguments(1, 2, 2, *fields, [base + 4 * place for place in places])

            assert np.array_equal(launch(memory, pack, (end_blocks[-1], 1), 5), expected), (
                reductions
            )


def test_one_launch_makes_many_reductions_with_several_targets(run):
    run(batches_match)


def check_grid(launch, memory, start, counts, strides, run_bytes, width, stretch, packs, shape):
    """The packed bytes lie at the start of the memory, and the array from `start`."""
    offset, nbytes = stretch
    *indices, within = np.unravel_index(np.arange(offset, offset + nbytes), [*counts, run_bytes])
    places = start + within + sum(map(np.multiply, indices, strides))
    expected = memory.copy()
    if packs:
        expected[:nbytes] = memory[places]
    else:
        expected[places] = memory[:nbytes]

    def pack(base):
        head = base, base + start, offset, nbytes, run_bytes, width, packs, len(counts)
        loops = *padded(counts, MOST_LOOPS), *padded(strides, MOST_LOOPS)
        return struct.pack(f"PPqqqiii{2 * MOST_LOOPS}q", *head, *loops)

    after = launch(memory, pack, (shape[0], 1), shape[1])
    assert np.array_equal(after, expected), (counts, strides, run_bytes, width, stretch, packs)


def grids_match():
    random = np.random.default_rng(5)
    cases = itertools.product([1, 2, 4, 8, 16], range(5), [1, 3, 8], [True, False], LAUNCHES)
    with loaded("copy_grid") as launch:
        for width, loops, units, packs, shape in cases:
            counts = random.integers(1, 7, loops).tolist()
            run_bytes = units * width
            total = run_bytes * int(np.prod(counts))
            strides, span, start = [0] * loops, run_bytes, total
            for loop in random.permutation(loops):
                stride = span + width * int(random.integers(3))
                strides[loop], span = stride, stride * counts[loop]
                if random.integers(2):
                    strides[loop], start = -stride, start + span - stride
            memory = noise(random, total + span)
            first, last = sorted(width * random.integers(total // width + 1, size=2))
            for stretch in [(0, total), (first, last - first)]:
                grid = start, counts, strides, run_bytes, width
                check_grid(launch, memory, *grid, stretch, packs, shape)
        # Broadcasting reaches positions, runs and counts past 32 bits in little memory.
        for counts, strides in [([3, 2**33, 5], [64, 0, 8]), ([2] * MOST_LOOPS, [8, 0] * 20)]:
            for offset in (2**32 - 400, 5 * 2**36 - 400):
                grid = 800, counts, strides, 8, 4
                check_grid(launch, noise(random, 1024), *grid, (offset, 800), True, (3, 5))


def test_copy_grid_packs_and_unpacks_any_byte_range(run):
    run(grids_match)


def runs_match():
    random, slot = np.random.default_rng(6), 1024
    alignments = [*itertools.product(range(16), repeat=2)]
    with loaded("copy_runs") as launch:
        for (blocks, threads), longest in itertools.product(LAUNCHES, [4, 40, slot - 16]):
            for chosen in (alignments[:MOST_RUNS], alignments[MOST_RUNS:], alignments[:1]):
                memory = noise(random, 2 * slot * len(chosen))
                expected, runs = memory.copy(), []
                for index, (target, source) in enumerate(chosen):
                    target, source = target + 2 * index * slot, source + (2 * index + 1) * slot
                    nbytes = random.integers(longest)
                    expected[target : target + nbytes] = memory[source : source + nbytes]
                    runs.append((target, source, nbytes))

                def pack(base, runs=runs):
                    fields = (np.array(runs) + np.array([base, base, 0])).ravel()
                    return struct.pack(f"{3 * MOST_RUNS}q", *padded(fields, 3 * MOST_RUNS))

                after = launch(memory, pack, (blocks, len(runs)), threads)
                assert np.array_equal(after, expected), (blocks, threads, longest)


def test_copy_runs_copies_between_any_alignments(run):
    run(runs_match)
