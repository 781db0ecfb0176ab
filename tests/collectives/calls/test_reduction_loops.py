"""A call that is repeated in a loop behaves like the first, although it reuses a task."""

import gc
import weakref

import numpy as np
import pytest
from support.reference import REDUCTIONS, answer, assert_same, call, noting, on_jobs, samples

import ucomm

places = on_jobs((2, "shm"), (3, "shm"), (3, "tcp"))


def repeated(comm):
    for length in 0, 5, 3000:
        inputs = samples(comm.size, (length,), np.int64)
        for kind in REDUCTIONS:
            for op, mode in ("sum", "new"), ("sum", "out"), ("max", "in place"), (np.add, "out"):
                kept = []
                for turn in range(4):
                    parts = [part + turn for part in inputs]
                    expected = answer(kind, "sum" if callable(op) else op, parts, comm.rank)
                    x = parts[comm.rank]
                    if turn == 2 and comm.rank == 1:  # one rank alone passes a strided array
                        x = np.repeat(x, 2)[::2]
                    out = None if mode == "new" or expected is None else np.zeros_like(expected)
                    if mode == "in place" and kind != "reduce_scatter":
                        out = x
                    kept.append((call(comm, kind, x, op, out=out), expected))
                with noting(kind, op, mode, length):
                    assert_same(*zip(*kept, strict=True))


@places
def test_each_turn_reduces_its_own_arrays(job, place):
    job(*place).run(repeated)


def lookalikes(comm):
    for _ in range(3):
        for shape, dtype in ((6,), "i4"), ((6,), "u4"), ((2, 3), "i4"), ((3,), "i8"), ((6,), "f4"):
            inputs = samples(comm.size, shape, dtype)
            for op in "min", "max":
                expected = answer("allreduce", op, inputs, comm.rank)
                assert_same(comm.allreduce(inputs[comm.rank], op), expected)
                for root in range(comm.size):
                    result = comm.reduce(inputs[comm.rank], op, root)
                    assert_same(result, expected if comm.rank == root else None)


@places
def test_calls_of_equal_size_are_not_taken_for_each_other(job, place):
    job(*place).run(lookalikes)


def going_wrong(comm):
    memory = np.ones(12)
    x, out = memory[:6], memory[6:]
    for _ in range(3):
        comm.allreduce(x, out=out)
    with pytest.raises(ValueError, match="overlap"):
        comm.allreduce(x, out=memory[3:9])
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        comm.allreduce(x, out=out)

    out = np.zeros(6)
    if comm.rank == 0:
        with pytest.raises(ucomm.TimeoutError) as caught:
            comm.allreduce(2 * x, out=out, timeout=0.01)
        comm.send(None, 1)
        assert caught.value.request.wait() is out
    else:
        if comm.rank == 1:
            comm.recv(0)
        comm.allreduce(2 * x, out=out)
    assert_same(out, np.full(6, 2.0 * comm.size))
    assert_same(comm.allreduce(x, out=out), np.full(6, float(comm.size)))

    with pytest.raises(ucomm.MismatchError, match=r"rank 1 called .*op='max'"):
        comm.allreduce(x, "max" if comm.rank == 1 else "sum", out=out)


@places
def test_a_later_turn_still_notices_misuse_timeouts_and_mismatches(job, place):
    job(*place).run(going_wrong)


def letting_go(comm):
    for _ in range(3):
        x = np.ones(4)
        arrays = [weakref.ref(x), weakref.ref(comm.allreduce(x))]
        del x
        comm.barrier()
        assert [array() for array in arrays] == [None, None]


@places
def test_no_array_is_kept_between_turns(job, place):
    job(*place).run(letting_go)


def alternating(comm):
    comm.set_algorithm("allreduce", "ring")
    comm.barrier()
    for turn in range(6):
        comm.allreduce(np.ones(4), reproducible=turn % 2 == 0)
    return comm.counters().get("allreduce.ring")


@on_jobs((3, "shm"), (3, "tcp"))
def test_reproducible_counts_for_its_own_turn_alone(job, place):
    assert job(*place).run(alternating) == [3, 3, 3]


def changing_counts(comm):
    counts, x, out = (
        [1] * comm.size,
        np.arange(comm.size) + 10 * comm.rank,
        np.zeros(comm.size, int),
    )
    share, wanted = np.zeros(1, int), [1] * comm.size
    for turn in range(4):
        if turn == 2:  # the same lists and sizes, but each rank's rows now all go to the next
            counts[:] = np.roll([comm.size] + [0] * (comm.size - 1), comm.rank + 1).tolist()
            wanted[:] = np.roll([comm.size] + [0] * (comm.size - 1), comm.rank - 1).tolist()
        result, received = comm.alltoallv(x + turn, counts, recv_counts=wanted, out=out)
        sent = np.arange(comm.size) + 10 * np.arange(comm.size)[:, None] + turn
        expected = sent[:, comm.rank] if turn < 2 else sent[comm.rank - 1]
        assert result is out and received == wanted and out.tolist() == expected.tolist()
        received.clear()  # which is the caller's to change
        root = turn // 2
        comm.scatter(x + turn if comm.rank == root else None, root, out=share)
        assert share.tolist() == [10 * root + comm.rank + turn]
        gathered = comm.gather(share, root, out=out)
        assert gathered is None if comm.rank != root else out.tolist() == sent[root].tolist()


@places
def test_counts_and_roots_count_as_they_are_now(job, place):
    job(*place).run(changing_counts)


def gradients(comm):
    lengths = np.random.default_rng(0).choice([0, 1, 7, 300, 513, 5000, 40_000], 60)
    for turn, container in enumerate([list, dict] * 3):
        arrays = [np.arange(n, dtype="f") % 100 + comm.rank + k for k, n in enumerate(lengths)]
        expected = [comm.size * (a - comm.rank) + sum(range(comm.size)) for a in arrays]
        if turn >= 4 and comm.rank == 1:  # one rank alone has a strided array
            arrays[5] = np.repeat(arrays[5], 2)[::2]
        names = [f"layer {k}" for k in range(len(arrays))]
        order = slice(None, None, -1 if comm.rank else 1)
        x = arrays[:] if container is list else dict(zip(names[order], arrays[order], strict=True))
        result = comm.allreduce(x, out=x if turn % 4 > 1 else None)
        assert (result is x) == (turn % 4 > 1) and (container is list or list(result) == list(x))
        assert_same(result if container is list else [result[name] for name in names], expected)
    for x in arrays, dict(zip(names, arrays, strict=True)):
        wanted = [a.copy() for a in comm.allreduce(arrays)]
        results = [np.zeros_like(a) for a in arrays]
        out = results[:] if x is arrays else dict(zip(names[::-1], results[::-1], strict=True))
        assert comm.allreduce(x, out=out) is out
        assert_same(results, wanted)
    x = [np.ones(4), np.ones(4)]
    with pytest.raises(ValueError, match="overlap"):
        comm.allreduce(x, out=[x[1], np.zeros(4)])
    with pytest.raises(ValueError, match="shape"):
        comm.allreduce(x, out=[np.zeros(4), np.zeros((2, 2))])
    with pytest.raises(TypeError, match="dtype"):
        comm.allreduce(x, out=[np.zeros(4), np.zeros(4, int)])
    shared = [x[0], np.zeros(3, "f"), x[0][:3]]
    with pytest.raises(ValueError, match="overlap"):
        comm.allreduce(shared, out=shared)


@places
def test_many_arrays_of_mixed_sizes(job, place):
    job(*place).run(gradients)


def views(comm):
    size = comm.size
    x, y = np.zeros((4, size)), np.zeros((size, 8))
    for turn in range(6):  # the views start where they did, but their strides change
        x[:] = turn + 10 * comm.rank + 100 * np.arange(size) + 1000 * np.arange(4)[:, None]
        y[:] = 0
        rows = list(y[:, ::2] if turn // 2 == 1 else y[:, :4])
        result = comm.alltoallw(list(x.T), rows)
        assert result is not rows and all(a is b for a, b in zip(result, rows, strict=True))
        expected = turn + 10 * np.arange(size)[:, None] + 100 * comm.rank + 1000 * np.arange(4)
        assert np.array_equal(rows, expected) and y.sum() == expected.sum()

    sent = [x[:3, rank] if comm.rank == 0 else x[:, rank] for rank in range(size)]
    with pytest.raises(ucomm.MismatchError, match="part from rank 0"):
        comm.alltoallw(sent, rows)
    for _ in range(3):
        comm.alltoallw(list(x.T), rows)
    rows[0].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        comm.alltoallw(list(x.T), rows)

    square = 10 * comm.rank + np.arange(size)[:, None]
    for turn in range(3):  # in place, so each turn sends a new copy
        comm.alltoallw(list(square), list(square))
        mine, others = (1, 10) if turn % 2 == 0 else (10, 1)
        assert square[:, 0].tolist() == [mine * comm.rank + others * r for r in range(size)]

    comm.alltoallw(list(x.T), list(y[:, :4]))
    kept = weakref.ref(x), weakref.ref(y)
    del x, y, rows, result, sent
    gc.collect()
    assert [array() for array in kept] == [None, None]


@places
def test_views_count_as_they_are_now(job, place):
    job(*place).run(views)
