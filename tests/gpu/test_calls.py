"""Every call gives for device arrays what it gives for NumPy arrays."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support.device_calls import (
    CALLS,
    MESSAGES,
    MOVEMENTS,
    NEIGHBORS,
    REDUCTIONS,
    check_calls,
    writes,
)
from support.devices import (
    CHUNK,
    LARGE,
    LIBRARIES,
    PATHS,
    SMALL,
    THROUGH_HOST,
    WINDOW,
    assert_holds,
    counted,
    device_of,
    driver,
    library_of,
    on_device_ranks,
    put,
    total,
    use_device,
    values,
)
from support.ranks import passed_on

import ucomm

pytestmark = pytest.mark.gpu

FEW_ROWS, MANY_ROWS = 3, THROUGH_HOST // 16 + 3
# Inside an object, an array of an unknown library is pickled as its own class sees fit.
UNPICKLED = [name for name in CALLS if "tree" not in name or name in REDUCTIONS]
GROUPS = {
    "messages": MESSAGES,
    "reductions": REDUCTIONS,
    "movements": MOVEMENTS,
    "neighbors": NEIGHBORS,
}


@pytest.mark.lengthy
@on_device_ranks(3, PATHS, group=GROUPS, rows=[0, FEW_ROWS, MANY_ROWS])
def test_every_call(comm, group, rows):
    for blocking in (True, False) if rows else (True,):
        check_calls(comm, GROUPS[group], "cupy", rows, blocking)


@on_device_ranks(1, ["direct"], rows=[FEW_ROWS, MANY_ROWS])
def test_every_call_of_a_rank_alone(comm, rows):
    check_calls(comm, CALLS, "cupy", rows)


@pytest.mark.lengthy
@on_device_ranks(2, ["direct"], library=LIBRARIES[1:], rows=[0, FEW_ROWS, MANY_ROWS])
def test_every_library(comm, library, rows):
    names = [name for name in CALLS if library != "jax" or not writes(name)]
    check_calls(comm, names, library, rows)


@pytest.mark.lengthy
@on_device_ranks(place=["strided", "transposed", "offset", "managed", "pinned"])
def test_every_kind_of_memory(comm, place):
    for rows in (FEW_ROWS, MANY_ROWS):
        check_calls(comm, UNPICKLED if place == "pinned" else CALLS, place, rows)


@pytest.mark.numba
@on_device_ranks(2, ["direct"], kind=["managed_array", "mapped_array"])
def test_numba_arrays_that_are_numpy_arrays_too(comm, kind):
    from numba import cuda

    x = getattr(cuda, kind)(LARGE, np.float32)
    np.asarray(x)[:] = values(LARGE, comm.rank)
    assert_holds(passed_on(comm, x), values(LARGE, 1 - comm.rank))
    assert comm.allreduce(x, out=x) is x
    assert_holds(np.asarray(x), total(comm, LARGE))


@on_device_ranks(2, ["direct"], protocol=["interface", "dlpack"], rows=[0, FEW_ROWS])
def test_an_unknown_library_gets_cupy_arrays(comm, protocol, rows):
    check_calls(comm, UNPICKLED, protocol, rows)


@pytest.mark.lengthy
@on_device_ranks(3, ["direct", "staged", "tcp"], first=["host", "cupy"])
def test_ranks_may_differ_in_where_their_arrays_lie(comm, first):
    place = {"host": ["host", "cupy", "torch"], "cupy": ["cupy", "host", "host"]}[first][comm.rank]
    for rows in (FEW_ROWS, MANY_ROWS):
        check_calls(comm, REDUCTIONS, place, rows)
        check_calls(comm, CALLS, place, rows, libraries={"numpy", "cupy", "torch"})


@on_device_ranks(x=["host", "cupy"])
def test_x_and_out_may_lie_apart(comm, x):
    names = [name for name in CALLS if name.endswith("out")]
    for rows in (FEW_ROWS, MANY_ROWS):
        check_calls(comm, names, x, rows, out_place="torch" if x == "host" else "host")


def every_algorithm(comm, places):
    for collective, algorithms in comm.algorithms().items():
        names = [name for name in CALLS if name.split()[0] == collective and "tree" not in name]
        for algorithm in algorithms if names else ():
            comm.set_algorithm(collective, algorithm)
            with counted(comm) as growth:
                for rows in (FEW_ROWS, MANY_ROWS):
                    place = places[comm.rank % len(places)]
                    check_calls(comm, names[:3], place, rows, libraries={"cupy", "numpy"})
            # A neighbour collective is counted by its grid.
            assert names[0] in NEIGHBORS or growth[f"{collective}.{algorithm}"] > 0
        comm.set_algorithm(collective, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "hosts", "places"),
    [
        ("direct", None, ["cupy"]),
        ("direct", None, ["host", "cupy"]),
        ("staged", None, ["cupy"]),
        ("tcp", "aabb", ["cupy"]),
    ],
)
def test_every_algorithm(device_job, path, hosts, places):
    device_job(len(hosts or "abc"), path, hosts).run(every_algorithm, places)


@pytest.mark.lengthy
@on_device_ranks(2, ["direct", "staged", "tcp"])
def test_messages_around_the_thresholds(comm):
    sizes = [1, 4096, 4097, THROUGH_HOST, THROUGH_HOST + 1, CHUNK, CHUNK + 1, 3 * CHUNK + 5]
    for nbytes in sizes:
        ours, theirs = (values(nbytes, rank, np.uint8) for rank in (comm.rank, 1 - comm.rank))
        x = put(ours, "cupy")
        assert_holds(passed_on(comm, x), theirs)
        assert_holds(passed_on(comm, x, out=np.zeros_like(ours)), theirs)
        assert_holds(passed_on(comm, ours, out=x), theirs)


@on_device_ranks()
def test_strided_and_fused_data_spans_chunks(comm):
    shape = 3 * CHUNK // 4000 + 7, 1000
    ours, theirs = (values((shape[0], 1001), rank) for rank in (comm.rank, 1 - comm.rank))
    x, out = put(ours, "cupy")[:, 1:], put(np.zeros_like(ours), "cupy")[:, :-1]
    assert_holds(passed_on(comm, x, out=out), theirs[:, 1:])
    assert_holds(passed_on(comm, [ours[0], x, "text"]), [theirs[0], theirs[:, 1:], "text"])


@pytest.mark.lengthy
@on_device_ranks()
def test_reductions_around_the_thresholds(comm):
    for count in [THROUGH_HOST // 4, THROUGH_HOST // 4 + 1, WINDOW // 4, 2 * WINDOW // 4 + 3]:
        x, expected = put(values(count, comm.rank), "cupy"), total(comm, count)
        assert_holds(comm.reduce_scatter(x), np.array_split(expected, 2)[comm.rank])
        assert_holds(comm.allreduce(x, out=x), expected)


@pytest.mark.lengthy
@on_device_ranks(3, ["direct"], count=[SMALL, THROUGH_HOST + 1])
def test_every_op_and_dtype(comm, count):
    """Each dtype meets two ops in turn; the kernels' own tests have every pair."""
    ops = {
        "b": ["land", "lor", "lxor"],
        "i": ["sum", "prod", "min", "max", "band", "bor", "bxor"],
        "f": ["sum", "prod", "min", "max", "mean"],
        "c": ["sum", "prod", "mean"],
    }
    ops = {kind: itertools.cycle(names) for kind, names in ops.items()}
    random = np.random.default_rng(comm.rank)
    for dtype in map(np.dtype, [*"?bBhilLefdFD", ml_dtypes.bfloat16]):
        kind = {"u": "i", "V": "f"}.get(dtype.kind, dtype.kind)
        host = random.normal(0, 9, count // dtype.itemsize + 1)
        if kind == "f":
            host[comm.rank :: 7] = np.nan
            host[comm.rank :: 11] = np.inf * (-1) ** comm.rank
        host = {"b": host > 0, "i": host.astype(int), "f": host, "c": host * (1 + 2j)}[kind]
        host = host.astype(dtype)
        x = put(host, "torch" if dtype == ml_dtypes.bfloat16 else "cupy")
        for op in itertools.islice(ops[kind], 3 if kind == "b" else 2):
            expected = comm.allreduce(host, op, reproducible=True)
            assert_holds(comm.allreduce(x, op, reproducible=True), expected)


@pytest.mark.lengthy
@on_device_ranks(3, PATHS, count=[SMALL, LARGE])
def test_the_rules_for_floats(comm, count):
    def reduced(by_rank, dtype, op, **options):
        x = put(np.full(count, by_rank[comm.rank], dtype), "torch")
        return comm.allreduce(x, op, **options)

    for dtype, big in [(np.float16, 2048), (ml_dtypes.bfloat16, 256)]:  # big + 1 rounds to big
        assert_holds(reduced([big, 1, 1], dtype, "sum"), np.full(count, big + 2, dtype))
    assert_holds(reduced([6e4] * 3, np.float16, "mean"), np.full(count, 6e4, np.float16))
    for op in ("min", "max"):
        assert_holds(reduced([1, np.nan, 2], "f4", op), np.full(count, np.nan, "f4"))
    in_rank_order = reduced([1e8, -1e8, 1], "f4", "sum", reproducible=True)
    assert_holds(in_rank_order, np.ones(count, "f4"))


@on_device_ranks(count=[SMALL, LARGE])
def test_a_container_may_mix_everything(comm, count):
    places = ["cupy", "host", "torch", "strided", "managed", "pinned", "transposed"]
    ours, both = values((count // 4, 4), comm.rank), total(comm, (count // 4, 4))
    tree = {place: put(ours, place) for place in places}
    tree["many"] = [put(ours[index], "cupy") for index in range(200)]
    expected = dict.fromkeys(places, both) | {"many": list(both[:200])}
    result = comm.allreduce(tree)
    assert_holds(result, expected)
    assert [library_of(result[place]) for place in places[:3]] == ["cupy", "numpy", "torch"]
    assert comm.allreduce(tree, out=tree) is tree
    assert_holds(tree, expected)


@on_device_ranks()
def test_tied_device_arrays_are_reduced_once(comm):
    for call in comm.allreduce, comm.reduce:
        weight = put(values((1000,), comm.rank), "cupy")
        tree = {"embedding": weight, "head": weight}
        if call(tree, out=tree) is not None:
            assert_holds(weight, total(comm, (1000,)))


@on_device_ranks()
def test_odd_shapes(comm):
    for shape in [(), (0,), (3, 0), (2, 1, 2, 1, 2, 1, 3), (2, 2, 2, 2, 2, 2, 2, 1025)]:
        ours, theirs = (np.asarray(values(shape, rank)) for rank in (comm.rank, 1 - comm.rank))
        x = put(ours, "torch")
        assert_holds(passed_on(comm, x), theirs)
        assert_holds(comm.allreduce(x), np.asarray(ours + theirs))
        assert_holds(comm.allgather(x)[1 - comm.rank], theirs)
        if shape and shape[0] == 2:
            assert_holds(comm.allgatherv(x)[0][2 * comm.rank :][:2], ours)
            assert_holds(comm.scatter(x), values(shape, 0)[comm.rank :][:1])
        assert_holds(passed_on(comm, x, out=put(ours, "cupy")), theirs)


@on_device_ranks(count=[SMALL, LARGE])
def test_a_function_op_gets_device_arrays(comm, count):
    def op(first, second):
        assert library_of(first) == library_of(second) == "torch"
        return first * 2 + second

    x, expected = put(values(count, comm.rank), "torch"), values(count, 0) * 2 + values(count, 1)
    assert_holds(comm.allreduce(x, op), expected)
    assert_holds(comm.iallreduce(x, op, out=x).wait(), expected)


@on_device_ranks()
def test_many_requests_keep_their_order(comm):
    counts = [LARGE, 1, SMALL, LARGE, 0] * 4
    places = ["cupy", "host", "torch"] * 7
    sends = [
        comm.isend(put(values(count, index), places[index]), 1 - comm.rank)
        for index, count in enumerate(counts)
    ]
    sums = [comm.iallreduce(put(values(count, comm.rank), "cupy")) for count in counts]
    receives = [comm.irecv() for _ in counts]
    expected = [values(count, index) for index, count in enumerate(counts)]
    assert_holds(ucomm.wait_all(receives), expected)
    assert_holds(ucomm.wait_all(sums), [total(comm, count) for count in counts])
    ucomm.wait_all(sends)


@pytest.mark.two_gpus
@on_device_ranks(rows=[FEW_ROWS, MANY_ROWS])
def test_every_call_between_two_devices(comm, rows):
    use_device(comm.rank)
    check_calls(comm, CALLS, "cupy", rows)
    use_device(0)


@pytest.mark.two_gpus
@on_device_ranks(library=["cupy", "torch"], count=[SMALL, LARGE])
def test_results_are_on_the_device_of_x_and_receives_on_the_current_one(comm, library, count):
    host = values((count // 4, 4), comm.rank)
    use_device(1)
    x = put(host, library)
    for current in (0, 1):
        use_device(current)
        results = [comm.allreduce(x), comm.scan([x])[0], comm.reduce_scatter(x), comm.alltoall(x)]
        results += [*comm.allgather(x), comm.allgatherv(x)[0]]
        results.append(comm.alltoallv(x, [count // 8] * 2)[0])
        assert [device_of(result) for result in results] == [1] * len(results)
        received = [passed_on(comm, x), passed_on(comm, {"x": x})["x"]]
        assert [device_of(result) for result in received] == [current] * 2
        assert_holds(received, [values(host.shape, 1 - comm.rank)] * 2)
        assert int(driver("cuCtxGetDevice")) == current
    use_device(0)
    both = [x, put(host, library), put(host, "strided")]
    assert list(map(device_of, comm.allreduce(both))) == [1, 0, 0]
    assert_holds(comm.allreduce(both), [total(comm, host.shape)] * 3)
    assert_holds(passed_on(comm, both), [values(host.shape, 1 - comm.rank)] * 3)
    assert_holds(comm.allreduce(x, out=both[2]), total(comm, host.shape))


@on_device_ranks(2, ["direct"])
def test_device_arrays_in_the_out_of_a_reduction_by_a_subclass(comm):
    class Vector(dict):
        def __add__(self, other):
            return Vector(a=self["a"] + other["a"])

    class Quantity(np.ndarray):
        def __add__(self, other):
            return np.add(self, other)

    x = values(SMALL, 1)
    for operand in x, put(x, "cupy"):
        out = [Vector(a=put(0 * x, "cupy")), put(0 * x, "cupy")]
        result = comm.iallreduce([Vector(a=operand), operand], out=out).wait()
        assert result[0]["a"] is out[0]["a"]
        assert_holds(out[0]["a"], 2 * x)
        assert_holds(out[1], 2 * x)
    out = put(0 * x, "cupy")
    with pytest.raises(TypeError, match="Quantity"):
        comm.allreduce(x.view(Quantity), out=out)
    assert_holds(out, 0 * x)
