"""Reductions of gradients and metrics, in the forms in which programs hold them."""

import dataclasses
import re
from collections import Counter, UserList, deque

import numpy as np
import pytest
from support.reference import on_jobs

import ucomm

three_ranks = on_jobs((3, "shm"), (3, "tcp"))


def tied_weights(comm):
    for key in "head", range(3):  # the ranks must compare the second kind of key first
        embedding = np.full((50, 4), comm.rank + 1.0)
        state = {"embedding": embedding, "bias": np.ones(3), key: embedding.view()}
        if comm.rank == 1:
            state = dict(reversed(state.items()))
        assert comm.allreduce(state, out=state) is state
        assert (embedding == 6).all() and (state["bias"] == 3).all()

    for call, expected in [
        (comm.scan, [1, 3, 6]),
        (comm.exscan, [1, 1, 3]),
        (comm.reduce, [6, 2, 3]),
    ]:
        weight = np.full(100_000, comm.rank + 1.0)
        call([weight, weight], out=[weight, weight])
        assert (weight == expected[comm.rank]).all(), call

    x, y, z = np.ones(4), np.ones(4), np.zeros(4)
    assert comm.allreduce([x, x], out=[z, z])[1] is z and (z == 3).all() and (x == 1).all()
    for given, out in ([x, y], [z, z]), ([x, x[:3]], [x, x[:3]]), ([x, x.view("i8")],) * 2:
        with pytest.raises(ValueError, match="overlap in memory"):
            comm.allreduce(given, out=given if out is given else out)
    state = {"a": x, "b": x if comm.rank else y}
    with pytest.raises(ucomm.MismatchError, match=r"x\['b'\] is .* together with x\['a'\]"):
        comm.allreduce(state, out=state)


@three_ranks
def test_tied_arrays_are_reduced_once(job, place):
    job(*place).run(tied_weights)


def test_a_tied_array_travels_once(job):
    def bytes_sent(comm):
        weight, sent = np.ones(100_000), []
        for state in [weight], [weight], [weight, weight]:
            comm.allreduce(state, out=state)
            sent.append(comm.counters()["bytes.tcp"])
        return np.diff(sent).tolist()

    for alone, tied in job(2, "tcp").run(bytes_sent):
        assert tied == alone >= 800_000


def integer_means(comm):
    def state():
        return {
            "weight": np.full(2, float(comm.rank)),
            "batches": np.array(10 + comm.rank // 2),
            "huge": np.array([2**63 - 1, -(2**63)]),
            "bytes": np.array([255, comm.rank], np.uint8),
            "mask": np.array([True, False, comm.rank > 0]),
        }

    mean = comm.allreduce(state(), "mean")
    assert (mean["batches"].shape, mean["batches"].item()) == ((), 31 / 3)
    assert (mean["bytes"].dtype, mean["bytes"].tolist()) == (np.float64, [255, 1])

    given = state()
    arrays = list(given.values())
    comm.allreduce(given, "mean", out=given)
    assert all(a is b for a, b in zip(given.values(), arrays, strict=True))
    expected = [[1, 1], 10, [2**63 - 1, -(2**63)], [255, 1], [True, False, False]]
    assert [array.tolist() for array in arrays] == expected

    out = [np.zeros(1)]
    assert comm.allreduce([np.array([comm.rank**2])], "mean", out=out)[0].tolist() == [5 / 3]

    table = np.arange(6).reshape(2, 3) * (comm.rank + 1)
    mixed = {"t": table.T, "none": table[:0], range(1): table[0].astype(">i8"), "s": comm.rank}
    mixed = dict(reversed(mixed.items())) if comm.rank else mixed
    mean = comm.allreduce(mixed, "mean")
    assert (mean["t"].tolist(), mean["none"].shape) == ([[0, 6], [2, 8], [4, 10]], (0, 3))
    assert (mean[range(1)].tolist(), mean["s"]) == ([0, 2, 4], 1)
    out = [np.zeros((2, 3), int), np.zeros((2, 3))]
    comm.scan([table, table], "mean", out=out)
    assert [each[0, 1] for each in out] == [[1, 1], [1, 1.5], [2, 2]][comm.rank]
    for odd in np.zeros(1 + comm.rank, int), np.zeros(1, "i4" if comm.rank else "i8"):
        with pytest.raises(ucomm.MismatchError, match=r"x\['n'\].*shape"):
            comm.dup().allreduce({"n": odd}, "mean")


@three_ranks
def test_the_mean_of_a_container_takes_integer_arrays(job, place):
    job(*place).run(integer_means)


@dataclasses.dataclass
class Metrics:
    loss: float
    histogram: np.ndarray
    by_class: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.loss *= 2  # which must not happen again


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    count: int
    inner: Metrics


@dataclasses.dataclass(order=True)
class Best:
    score: float
    rank: int


def dataclass_fields(comm):
    import functools

    @dataclasses.dataclass
    class Score:
        right: np.ndarray

        @functools.cached_property
        def total(self):
            return self.right.sum()

    score = Score(np.ones(2))
    assert (score.total, comm.allreduce(score).total, score.total) == (2, 6, 2)
    assert comm.allreduce(score, out=score).total == 6
    for window in deque([1.0], 1), UserList([1.0]):
        with pytest.raises(TypeError, match=r"concatenate.*\['losses'\]"):
            comm.allreduce({"losses": window})

    x = Frozen(1, Metrics(comm.rank, np.ones(2), {"cat": 2}))
    total = comm.allreduce(x)
    assert (type(total), total.count, total.inner.loss) == (Frozen, 3, 6)
    assert (total.inner.histogram.tolist(), total.inner.by_class) == ([3, 3], {"cat": 6})
    assert (x.inner.loss, x.inner.histogram.tolist()) == (2 * comm.rank, [1, 1])

    total = comm.iallreduce(x, out=x).wait()
    assert (x.count, total.count, total.inner) == (1, 3, x.inner) and total.inner is x.inner
    assert (x.inner.loss, x.inner.histogram.tolist()) == (6, [3, 3])

    best = Best([1.0, 5.0, 2.0][comm.rank], comm.rank)
    assert comm.allreduce(best, "max") == Best(5.0, 1)  # by its own order
    assert comm.allreduce(best) == Best(8.0, 3)
    with pytest.raises(ValueError, match=r"same keys.*out\['count'\] is missing in x"):
        comm.allreduce(best, out=x)

    for op in "sum", "mean":
        named = comm.allreduce([Metrics(1, np.ones(1), {"names": ["cat"]}), Best("top", 1)], op)
        assert (named[0].by_class, named[1].score) == ({"names": ["cat"]}, "top")
    assert comm.allreduce([Best("top", 1), "ab"])[1] == "ababab"
    with pytest.raises(ucomm.MismatchError, match=r"x\['score'\]: rank 0 passed 'a'.* 'b'"):
        comm.allreduce(Best("abc"[comm.rank], 1))
    dated = Metrics(1, np.ones(1), {"date": f"2024-0{comm.rank + 1}"})
    dates = [comm.allreduce(dated, op).by_class["date"] for op in ("min", "max")]
    assert dates == ["2024-01", "2024-03"]


@three_ranks
def test_dataclasses_are_reduced_field_by_field(job, place):
    job(*place).run(dataclass_fields)


class Nameless:
    pass


class Named(Counter):
    def __init__(self, name="", **counts):
        super().__init__(counts)


def counters(comm):
    with pytest.raises(TypeError, match="Named has its own __init__"):
        comm.allreduce(Named(a=1))
    x = Counter({"all": 1, comm.rank: 5, "zero": 1 - comm.rank})
    expected = {"all": 3, 0: 5, 1: 5, 2: 5, "zero": 0}
    assert dict(comm.allreduce(x)) == expected and len(x) == 3
    assert dict(comm.allreduce(x, "min")) == {"all": 1, 0: 0, 1: 0, 2: 0, "zero": -1}
    assert comm.allreduce(x, "mean")[1] == 5 / 3
    assert comm.allreduce(Counter("ab" * comm.rank)) == Counter(a=3, b=3)

    metrics = {"words": x, "loss": np.ones(1)}
    comm.allreduce(metrics, out=metrics)
    assert metrics["words"] is x and dict(x) == expected
    y = Counter({comm.rank: 1})
    assert comm.allreduce(y, out=y) is y and y == Counter(range(3))

    for bad, text in (Counter(a=[1]), "counts is a list"), (Counter([Nameless()]), "key"):
        with pytest.raises(TypeError, match=text):
            comm.allreduce(bad)


@three_ranks
def test_counters_may_have_different_keys(job, place):
    job(*place).run(counters)


def time_spans(comm):
    x = np.array([comm.rank, 4, "NaT" if comm.rank == 1 else 1], "m8[ms]")
    for op, expected in ("sum", [3, 12]), ("mean", [1, 4]), ("min", [0, 4]), ("max", [2, 4]):
        wanted = np.array([*expected, "NaT"], "m8[ms]")
        out = {"t": x.copy()}
        comm.allreduce(out, op, out=out)
        for result in comm.allreduce(x, op), comm.allreduce(x, op, out=x.copy()), out["t"]:
            np.testing.assert_array_equal(result, wanted, strict=True)
    assert comm.allreduce(np.timedelta64(comm.rank, "s")) == np.timedelta64(3, "s")
    ages = np.array([200 * 365], "m8[D]").astype("m8[ns]")
    assert comm.allreduce(ages, "mean") == ages
    assert type(comm.allreduce(np.array(1, "m8[s]"))) is np.ndarray
    with pytest.raises(TypeError, match="'prod' does not suit an array of timedelta64"):
        comm.allreduce(x, "prod")
    with pytest.raises(ucomm.MismatchError, match=r"timedelta64\[s\].*timedelta64\[ms\]"):
        comm.allreduce(x if comm.rank else x.astype("m8[s]"))


@three_ranks
def test_time_spans_keep_their_unit_and_nat(job, place):
    job(*place).run(time_spans)


ARRAY = r"a float64 array of shape \(2,\)"


def mismatches(comm):
    for odd, text in [
        ({"head": None}, rf"x\['head'\] is {ARRAY} on rank 0, but None on rank 1"),
        ({}, rf"x\['head'\] is {ARRAY} on rank 0, but missing on rank 1"),
        ({"head": np.ones(3)}, r"x\['head'\] is .*, but a float64 array of shape \(3,\)"),
        ({"head": np.ones(2, "f4")}, r"x\['head'\] is .*, but a float32 array"),
        ({"head": np.ones(2), "more": [1]}, r"x\['more'\]\[0\] is missing on rank 0, but a number"),
        ({"head": np.ones(2), "more": {}}, r"x\['more'\] is missing on rank 0, but a dict of"),
    ]:
        for rest in {}, {"step": 1}:  # one step, and several
            x = {"trunk": np.ones(2), **rest, **(odd if comm.rank else {"head": np.ones(2)})}
            with pytest.raises(ucomm.MismatchError, match=text) as caught:
                comm.dup().allreduce(x)
            assert "trunk" not in str(caught.value)


@on_jobs((2, "shm"), (2, "tcp"))
def test_a_mismatch_names_the_key(job, place):
    job(*place).run(mismatches)


def other_out(comm):
    a = np.ones(1)
    for x, out, text in [
        ({"u": {"v": a, "w": a}}, {"u": {"v": a}}, "x['u']['w'] is missing in out"),
        ({"u": a}, {"u": a, 3: a}, "out[3] is missing in x"),
        ({"u": [a]}, {"u": [a, a]}, "x['u'] is a list of length 1, and out['u'] is a list of"),
        ([a, [a]], [a, a], "x[1] is a list of length 1, and out[1] is no container"),
        ([a, a], [a, [a]], "x[1] is no container, and out[1] is a list"),
    ]:
        with pytest.raises(ValueError, match=re.escape(text)):
            comm.allreduce(x, out=out)


def test_an_out_of_another_structure_names_the_key(job):
    job(2).run(other_out)


def state_dict(comm):
    import torch

    layers = torch.nn.Embedding(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    model = torch.nn.Sequential(*layers)
    model[2].weight = model[0].weight
    torch.nn.init.constant_(model[0].weight, comm.rank)
    model[1].num_batches_tracked += 7 + comm.rank
    assert comm.allreduce(model.state_dict(), "mean")["1.num_batches_tracked"].item() == 7.5
    state = model.state_dict()
    comm.allreduce(state, "mean", out=state)
    assert (model[2].weight == 0.5).all() and model[1].num_batches_tracked.item() == 7

    # What serves tensors on a device, which the simulated one could not compute with
    from ucomm.collectives.calls.object_reduce import mean_of_integers

    for dtype, numbers, floor in [
        (torch.int64, [-(2**63)] * 3, -(2**63)),
        (torch.uint8, [255, 255, 254], 254),
        (torch.bool, [True, True, False], False),
    ]:
        tensors = [torch.tensor(number, dtype=dtype) for number in numbers]
        assert mean_of_integers(tensors, True).item() == floor
        assert mean_of_integers(tensors, False).item() == sum(numbers) / 3


def pytrees(comm):
    import jax
    from torch.utils import _pytree

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        weight: jax.Array
        steps: jax.Array
        name: str = dataclasses.field(metadata={"static": True})

    class Bag:
        def __init__(self, **arrays):
            self.arrays = {name: array.copy() for name, array in arrays.items()}

    _pytree.register_pytree_node(
        Bag,
        lambda bag: (list(bag.arrays.values()), list(bag.arrays)),
        lambda arrays, names: Bag(**dict(zip(names, arrays, strict=True))),
    )

    class Copying:
        def __init__(self, array):
            self.array = array

    jax.tree_util.register_pytree_node(
        Copying, lambda each: ([each.array.copy()], None), lambda _, arrays: Copying(*arrays)
    )
    copying = Copying(np.ones(1))
    assert comm.allreduce(copying, out=copying).array == 2
    layer = Layer(jax.numpy.full(2, comm.rank + 1.0), jax.numpy.array(comm.rank), "dense")
    mean = comm.allreduce({"layer": layer}, "mean")["layer"]
    assert (mean.weight.tolist(), mean.steps.item(), mean.name) == ([1.5, 1.5], 0.5, "dense")
    assert comm.allreduce(Bag(a=np.ones(2))).arrays["a"].tolist() == [2, 2]
    with pytest.raises(ucomm.MismatchError, match=r"x\['weight'\]"):
        comm.dup().allreduce(dataclasses.replace(layer, weight=layer.weight[comm.rank :]))
    with pytest.raises(ucomm.MismatchError, match=r"x is the pytree .*'a', 'b'.*'b', 'a'"):
        comm.dup().allreduce(Bag(**dict.fromkeys(["ab", "ba"][comm.rank], np.ones(2))))

    # 0 and 8 collide, so the order in which a set prints them is that of their insertion.
    numbers = frozenset([8, 0] if comm.rank else [0, 8])
    assert len(set(comm.allgather(repr(numbers)))) == 2
    for name in numbers, (Best(numbers, object()), frozenset([numbers, "}, '", "x: y"])):
        assert comm.allreduce(dataclasses.replace(layer, name=name)).name == name
    for names in ("0x1", "0x2"), (frozenset("a"), frozenset("b")), ((1, 2), (2, 1)):
        for key in "layer", range(1):
            with pytest.raises(ucomm.MismatchError, match=r"x\[.+\] is the pytree .*Layer"):
                comm.dup().allreduce({key: dataclasses.replace(layer, name=names[comm.rank])})
    with pytest.raises(ValueError, match=r"x\[0\] is the pytree .*'dense'.*out\[0\].*'conv'"):
        comm.allreduce([layer], out=[dataclasses.replace(layer, name="conv")])


@pytest.mark.libraries
def test_state_dicts_and_registered_pytrees(job):
    ranks = job(2, environment={"JAX_PLATFORMS": "cpu"})
    ranks.run(state_dict)
    ranks.run(pytrees)
