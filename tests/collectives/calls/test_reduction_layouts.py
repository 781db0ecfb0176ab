"""Reductions match items by index, whatever the memory looks like, and write nothing but out."""

import array

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.reference import (
    REDUCTIONS,
    algorithms,
    answer,
    assert_same,
    call,
    each_path,
    noting,
    on_jobs,
    own_rows,
    samples,
)

FILLER = 0xA5

places = on_jobs((1, "shm"), (2, "shm"), (3, "shm"), (3, "tcp"), (4, "shm", "abaa"))


class Placed:
    """A copy of an array, as a view into a larger block of memory."""

    def __init__(self, values, steps=(), axes=None, swapped=False, shift=0):
        axes = axes or range(values.ndim)
        steps = [*steps, *[1] * values.ndim][: values.ndim]
        dtype = values.dtype.newbyteorder() if swapped else values.dtype
        shape = [values.shape[axis] * abs(steps[axis]) for axis in axes]
        self.memory = np.full(128 + dtype.itemsize * int(np.prod(shape)), FILLER, np.uint8)
        block = np.ndarray(shape, dtype, self.memory, 64 + shift).transpose(np.argsort(axes))
        self.view = block[(*[slice(None, None, step) for step in steps], ...)]
        self.view[...] = values

    def assert_holds_only(self, expected):
        """This wipes the view."""
        assert_same(self.view.astype(expected.dtype), expected)
        self.view.view(f"V{expected.itemsize}")[...] = np.void(bytes([FILLER] * expected.itemsize))
        assert (self.memory == FILLER).all(), "memory beside the array has been written"


LAYOUTS = {
    "contiguous": {},
    "strided": {"steps": (2, 3)},
    "spaced rows": {"steps": (2, 1)},
    "Fortran": {"axes": (1, 0)},
    "reversed": {"steps": (-1, -1)},
    "byte-swapped": {"swapped": True},
    "unaligned": {"shift": 1},
    "all at once": {"steps": (-2, 2), "axes": (1, 0), "swapped": True, "shift": 3},
}


def check_views(comm, kind, op, inputs, x_layout, out_layout, **options):
    """Without ``out_layout``, in place."""
    counts = options.get("counts")
    own = inputs[comm.rank]
    expected = answer(kind, op, inputs, comm.rank, counts)

    def result_in(whole):
        return own_rows(whole, comm.rank, comm.size, counts) if kind == "reduce_scatter" else whole

    x = Placed(own, **x_layout)
    if out_layout is None:
        out, after = result_in(x.view), own.copy()
        if expected is not None:
            result_in(after)[...] = expected
    else:
        target = Placed(np.zeros_like(result_in(own)), **out_layout)
        out, after = target.view, own
        x.view.flags.writeable = False
    assert call(comm, kind, x.view, op, out=out, **options) is (None if expected is None else out)
    x.view.flags.writeable = True
    x.assert_holds_only(after)
    if out_layout is not None:
        target.assert_holds_only(np.zeros_like(own) if expected is None else expected)


def views(comm, shape, names):
    inputs = samples(comm.size, shape, np.int32)
    for kind, algorithm in each_path(comm):
        for index, name in enumerate(names):
            for out_name in names[index - 1], None:
                with noting(kind, algorithm, name, "into", out_name or "itself"):
                    check_views(comm, kind, "sum", inputs, LAYOUTS[name], LAYOUTS.get(out_name))


@pytest.mark.lengthy
@places
def test_any_layout_in_and_out_and_in_place(job, place):
    for shape in (5, 3), (1001, 13):
        job(*place).run(views, shape, list(LAYOUTS))


@pytest.mark.lengthy
@on_jobs((3, "shm"), (3, "tcp"))
def test_views_and_in_place_beyond_one_window(job, place):
    job(*place).run(views, (1030, 1031), ["spaced rows"])


def unaligned(comm):
    for dtype in np.float16, np.float64, np.longdouble, np.complex128:
        inputs = samples(comm.size, (301,), dtype)
        for kind in REDUCTIONS:
            options = {"reproducible": True}
            check_views(comm, kind, "sum", inputs, {"shift": 1}, {"shift": 7}, **options)


@on_jobs((3, "shm"), (3, "tcp"))
def test_floats_need_no_alignment(job, place):
    job(*place).run(unaligned)


def new_results(comm):
    inputs = samples(comm.size, (6, 4), np.int32)
    for kind in REDUCTIONS:
        expected = answer(kind, "sum", inputs, comm.rank)
        for op in "sum", np.add:
            for layout in LAYOUTS.values():
                x = Placed(inputs[comm.rank], **layout)
                result = call(comm, kind, x.view, op)
                if expected is not None:
                    assert result.flags.writeable and not np.shares_memory(result, x.memory)
                    assert result.dtype == x.view.dtype or callable(op)
                    result = result.astype(np.int32)
                assert_same(result, expected)
                x.assert_holds_only(inputs[comm.rank])


@places
def test_a_result_is_new_and_the_input_is_left_alone(job, place):
    job(*place).run(new_results)


def unusual_views(comm):
    total = comm.size * (comm.size + 1) // 2
    repeated = np.broadcast_to(np.arange(3) * (comm.rank + 1), (500, 3))
    assert_same(comm.allreduce(repeated), np.tile(np.arange(3) * total, (500, 1)))

    pairs = np.full((4000, 2), comm.rank + 1)
    comm.allreduce(pairs[:, 0], out=pairs[:, 1])
    assert_same(pairs, np.tile([comm.rank + 1, total], (4000, 1)))

    x = np.full(9, comm.rank + 1, ">i4")
    comm.iallreduce(x, out=x[:])  # dropped, and still written back
    comm.ibarrier().wait()
    assert x.tolist() == [total] * 9


@places
def test_broadcast_inputs_interleaved_outs_and_dropped_requests(job, place):
    job(*place).run(unusual_views)


def exporters(comm):
    assert_same(comm.allreduce(array.array("d", [1, 2])), array.array("d", [3, 6]))
    assert_same(comm.allreduce(bytes([1 << comm.rank]), "bor"), b"\x07")
    out = bytearray(2)
    assert comm.allreduce(memoryview(b"\x01\x02"), out=out) is out
    assert out == b"\x03\x06"


@pytest.mark.lengthy
def test_other_exporters_keep_their_type(job):
    job(3).run(exporters)


@st.composite
def layouts(draw, ndim):
    return {
        "steps": draw(st.tuples(*[st.sampled_from([1, 1, 2, -1, -3])] * ndim)),
        "axes": draw(st.permutations(range(ndim))),
        "swapped": draw(st.booleans()),
        "shift": draw(st.integers(0, 3)),
    }


@st.composite
def calls(draw, size):
    kind = draw(st.sampled_from([*REDUCTIONS, "reduce_scatter"]))
    counts = draw(st.lists(st.sampled_from([0, 1, 2, 17, 400]), min_size=size, max_size=size))
    shape = (sum(counts), *draw(st.lists(st.sampled_from([1, 2, 3, 5, 0]), max_size=3)))
    return {
        "kind": kind,
        "algorithm": draw(st.integers(0, 8)),
        "op": draw(st.sampled_from(["sum", "prod", "min", "lxor", "band"])),
        "dtype": draw(st.sampled_from(["i1", "u2", "i4", "i8"])),
        "shape": shape,
        "layouts": (draw(layouts(len(shape))), draw(st.none() | layouts(len(shape)))),
        "options": {"counts": counts} if kind == "reduce_scatter" else {},
    }


def drawn_call(comm, drawn):
    kind = drawn["kind"]
    names = algorithms(comm, kind)
    comm.set_algorithm(kind, names[drawn["algorithm"] % len(names)])
    inputs = samples(comm.size, drawn["shape"], drawn["dtype"])
    x_layout, out_layout = drawn["layouts"]
    if comm.rank == 1:  # ranks need not agree on layouts
        x_layout, out_layout = out_layout or {}, x_layout
    check_views(comm, kind, drawn["op"], inputs, x_layout, out_layout, **drawn["options"])


@pytest.mark.lengthy
@on_jobs((3, "shm"), (3, "tcp"), (4, "shm", "abaa"))
def test_drawn_shapes_strides_and_counts(job, place):
    @settings(
        max_examples=60,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(calls(place[0]))
    def check(drawn):
        job(*place).run(drawn_call, drawn)

    check()
