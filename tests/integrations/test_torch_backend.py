"""PyTorch's calls on the ucomm backend. Where Gloo has a call, it is the reference."""

import os
import threading
import time
import warnings
from datetime import timedelta
from unittest import mock

import pytest
from support.pytorch import dist, gloo, torch, values
from support.torch_training import KINDS, ddp, make_model, train

import ucomm

pytestmark = pytest.mark.libraries

SIZE = 3


def each_collective(rank, make, options):
    """Yields a name, the tensors that are written, and what the call returns."""
    for op in "SUM", "PRODUCT", "MIN", "MAX":
        x = make(rank, 4, 5)
        yield f"all_reduce {op}", [x], dist.all_reduce(x, getattr(dist.ReduceOp, op), **options)
    x = make(rank, 4, 5)
    yield "broadcast", [x], dist.broadcast(x, 1, **options)
    x = make(rank, 4, 5)
    yield "reduce", [x] * (rank == 2), dist.reduce(x, 2, **options)
    xs = [make(rank, 2, 3), make(rank + 3, 7)]
    yield "all_reduce_coalesced", xs, dist.all_reduce_coalesced(xs, **options)
    parts = [make(9, 4, 5) for _ in range(SIZE)]
    yield "all_gather", parts, dist.all_gather(parts, make(rank, 4, 5), **options)
    out = make(9, 12, 5)
    yield "all_gather_single", [out], dist.all_gather_single(out, make(rank, 4, 5), **options)
    rows = [[make(9, 2, 3), make(9, 7)] for _ in range(SIZE)]
    work = dist.all_gather_coalesced(rows, [make(rank, 2, 3), make(rank + 3, 7)], **options)
    yield "all_gather_coalesced", [part for row in rows for part in row], work
    parts = [make(9, 4, 5) for _ in range(SIZE)] * (rank == 1)
    yield "gather", parts, dist.gather(make(rank, 4, 5), parts, 1, **options)
    out, parts = make(9, 4, 5), [make(each, 4, 5) for each in range(SIZE)] * (rank == 2)
    yield "scatter", [out], dist.scatter(out, parts, 2, **options)
    out, parts = make(9, 4, 5), [make(rank + 3 * each, 4, 5) for each in range(SIZE)]
    yield "reduce_scatter", [out], dist.reduce_scatter(out, parts, **options)
    out = make(9, 4, 5)
    work = dist.reduce_scatter_single(out, make(rank, 12, 5), dist.ReduceOp.MAX, **options)
    yield "reduce_scatter_single", [out], work
    out = make(9, 6, 5)
    yield "all_to_all_single", [out], dist.all_to_all_single(out, make(rank, 6, 5), **options)
    rows = [rank + each for each in range(SIZE)]
    out = make(9, sum(rows), 2)
    work = dist.all_to_all_single(out, make(rank, sum(rows), 2), rows, rows, **options)
    yield "uneven all_to_all_single", [out], work
    out = [make(9, 4, 5) for _ in range(SIZE)]
    parts = [make(rank + 3 * each, 4, 5) for each in range(SIZE)]
    if "group" in options and torch.__version__ < (2, 13):  # whose Gloo takes no lists
        whole = torch.stack(out)
        out, work = list(whole), dist.all_to_all_single(whole, torch.stack(parts), **options)
    else:
        work = dist.all_to_all(out, parts, **options)
    yield "all_to_all", out, work
    yield "barrier", [], dist.barrier(**options)


def outcomes(rank, make, finish=None, **options):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        started = list(each_collective(rank, make, options | {"async_op": finish is not None}))
    for _, _, work in reversed(started) if finish else ():
        finish(work)
    return {name: [tensor.tolist() for tensor in tensors] for name, tensors, _ in started}


def poll(work):
    while not (work.is_completed() if hasattr(work, "is_completed") else work.done()):
        time.sleep(0.001)


def strided(rank, *shape):
    """Distinct from its neighbours in memory, and in Fortran's order."""
    frame = torch.zeros([2 * length for length in reversed(shape)])
    view = frame[(slice(None, None, 2),) * len(shape)].permute(*reversed(range(len(shape))))
    return view.copy_(values(rank, *shape))


FINISHES = {
    "blocking": None,
    "wait": lambda work: work.wait(),
    "poll": poll,
    "future": lambda work: (work.get_future() if hasattr(work, "get_future") else work).wait(),
}
LAYOUTS = {
    "plain": values,
    "strided": strided,
    "parameter": lambda *arguments: torch.nn.Parameter(values(*arguments)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("finish", FINISHES)
def test_every_collective_gives_what_gloo_gives(on_torch, finish, layout):
    def compare(rank, make, finish):
        return outcomes(rank, make, finish), outcomes(rank, values, group=gloo())

    for ours, expected in on_torch(compare, LAYOUTS[layout], FINISHES[finish]):
        assert len(ours) == 18 and ours == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "uint8", "int32", "int64"])
def test_each_dtype_gives_what_gloo_gives(on_torch, dtype):
    def compare(rank):
        def make(*arguments):
            return values(*arguments, dtype=dtype)

        return outcomes(rank, make), outcomes(rank, make, group=gloo())

    for ours, expected in on_torch(compare):
        assert ours == expected


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        *(("AVG", dtype) for dtype in ("float32", "complex64")),
        *((op, "int32") for op in ("BAND", "BOR", "BXOR")),
        *((op, "bool") for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")),
        ("SUM", "complex128"),
    ],
)
def test_each_operator_gives_what_gloo_gives(on_torch, op, dtype):
    def compare(rank):
        ours, expected = (values(rank, 50, dtype=dtype) for _ in range(2))
        dist.all_reduce(ours, getattr(dist.ReduceOp, op))
        dist.all_reduce(expected, getattr(dist.ReduceOp, op), gloo())
        torch.testing.assert_close(ours, expected != 0 if dtype == "bool" else expected)

    on_torch(compare)


def test_an_average_of_integers_is_rounded_towards_zero(on_torch):
    def average(rank):
        x, y = torch.tensor([rank * rank, -rank * rank, 9]), torch.tensor([rank * rank])
        dist.all_reduce(x, dist.ReduceOp.AVG, async_op=True).wait()
        dist.reduce(y, 1, dist.ReduceOp.AVG)
        return x.tolist(), y.item()

    assert on_torch(average) == [([1, -1, 9], y) for y in (0, 1, 4)]


def test_odd_tensors_just_work(on_torch):
    def odd(rank):
        for shape in (), (0,), (3, 0), (2,) * 7, (3_000_000,):
            x = values(rank, *shape)
            dist.all_reduce(x)
            assert torch.equal(x, sum(values(each, *shape) for each in range(SIZE)))
        x = values(rank, 6).reshape([(6,), (2, 3), (3, 2)][rank])  # only the number must agree
        dist.broadcast(x, 0)
        assert torch.equal(x.flatten(), values(0, 6))
        x = torch.arange(3.0).expand(2, 3) if rank == 0 else torch.zeros(2, 3)
        dist.broadcast(x, 0)
        assert x.tolist() == [[0, 1, 2]] * 2
        narrow = [torch.zeros(4).to(torch.float8_e4m3fn) for _ in range(SIZE)]
        dist.all_gather(narrow, values(rank, 4, dtype="float8_e4m3fn"))
        assert torch.equal(narrow[2].float(), values(2, 4))
        uneven = [torch.zeros(each) for each in range(SIZE)]
        dist.all_gather(uneven, values(rank, rank))
        assert all(torch.equal(uneven[each], values(each, each)) for each in range(SIZE))
        whole = torch.zeros(SIZE, 4)  # in place, as FSDP gathers
        dist.all_gather_single(whole, whole[rank].copy_(values(rank, 4)))
        assert torch.equal(whole, torch.stack([values(each, 4) for each in range(SIZE)]))
        whole.untyped_storage().resize_(0)  # which a view in NumPy would have ruled out
        with torch.inference_mode():
            x = strided(rank, 2, 3)
            dist.all_reduce(x, async_op=True).get_future().wait()
            assert torch.equal(x, sum(values(each, 2, 3) for each in range(SIZE)))

    on_torch(odd)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_that_overlap_give_what_separate_ones_give(on_torch, async_op, dtype):
    def overlap(rank):
        def check(call, cut_output, cut_input, **options):
            frames = [values(rank, 4 * SIZE, dtype=dtype) for _ in range(3)]
            for written, read in (frames[0], frames[0]), (frames[1], frames[2]):
                work = call(cut_output(written), cut_input(read), **options, async_op=async_op)
                assert not async_op or work.wait()
            assert torch.equal(frames[0], frames[1]), call

        def run(start, length):
            return lambda frame: frame[start : start + length]

        def parts(frame):
            return list(frame[: 2 * SIZE].split(2))

        for start in 0, 1, 2 * rank, 2 * SIZE - 1:
            check(dist.all_gather_single, run(0, 2 * SIZE), run(start, 2))
            check(dist.reduce_scatter_single, run(start, 2), run(0, 2 * SIZE))
            check(dist.all_to_all_single, run(0, 2 * SIZE), run(start, 2 * SIZE))
            check(dist.all_gather, parts, run(start, 2))
            check(dist.all_to_all, parts, lambda frame, start=start: parts(frame[start:]))
            check(dist.scatter, run(start, 2), lambda frame: parts(frame) * (rank == 1), src=1)
        last = torch.zeros(2)
        dist.all_gather([last] * SIZE, values(rank, 2))
        assert torch.equal(last, values(SIZE - 1, 2))

    on_torch(overlap)


def test_a_sharded_tensor_stays_on_the_cpu_where_there_is_no_gpu(on_torch):
    def gather(rank):
        with warnings.catch_warnings(action="ignore"):  # that it is deprecated
            from torch.distributed._shard import sharded_tensor, sharding_spec

            places = [f"rank:{each}/cpu" for each in range(SIZE)]
            x = sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, places), SIZE)
            x.gather(0, whole := torch.zeros(SIZE) if rank == 0 else None)
        return rank or whole.tolist()

    assert on_torch(gather) == [[1] * SIZE, 1, 2]


def test_as_on_gloo_a_subclass_is_its_memory_and_autograd_sees_no_write(on_torch):
    def write(rank):
        class Tagged(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *arguments, **options):
                return super().__torch_function__(*arguments, **options)

        for x in (torch.ones(3), torch.ones(3).as_subclass(Tagged)):
            version = x._version
            dist.all_reduce(x)
            dist.broadcast(x, 0)
            assert x.tolist() == [SIZE] * 3 and x._version == version

    on_torch(write)


@pytest.mark.parametrize("async_op", [False, True])
def test_sparse_tensors_are_summed(on_torch, async_op):
    def total(rank):
        x = torch.zeros(5, 2)
        x[:rank] = values(rank, rank, 2)
        sparse = x.to_sparse(1)
        work = dist.all_reduce(sparse, async_op=async_op)
        assert not async_op or work.get_future().wait()[0] is sparse
        dist.all_reduce(x, group=gloo())
        assert torch.equal(sparse.to_dense(), x)

    on_torch(total)


def test_objects_travel(on_torch):
    def exchange(rank):
        everybody, shared, own, passed = [None] * SIZE, [{"from": rank}], [None], [rank]
        dist.all_gather_object(everybody, "x" * rank)
        dist.broadcast_object_list(shared, 2)
        dist.scatter_object_list(own, ["a", "bb", "ccc"] if rank == 0 else None)
        if rank == 0:
            dist.send_object_list(["hello"], 1)
        elif rank == 1:
            assert dist.recv_object_list(passed, 0) == 0
        return everybody, shared, own, passed

    assert on_torch(exchange) == [
        (["", "x", "xx"], [{"from": 2}], [own], [passed])
        for own, passed in (("a", 0), ("bb", "hello"), ("ccc", 2))
    ]


def test_messages_match_by_source_and_tag(on_torch):
    def exchange(rank):
        right, left = (rank + 1) % SIZE, (rank - 1) % SIZE
        sends = [dist.isend(values(rank + tag, 400, 300), right, tag=tag) for tag in (0, 7)]
        for tag, out in (7, strided(9, 400, 300)), (0, torch.zeros(400, 300)):
            assert dist.recv(out, tag=tag) == left
            assert torch.equal(out, values(left + tag, 400, 300))
        assert all(send.wait() for send in sends)
        out = torch.zeros(5)
        ops = [dist.P2POp(dist.irecv, out, right), dist.P2POp(dist.isend, values(rank, 5), left)]
        torch.futures.wait_all([work.get_future() for work in dist.batch_isend_irecv(ops)])
        assert torch.equal(out, values(right, 5))

    on_torch(exchange)


def test_a_future_completes_with_nobody_waiting_and_its_callback_may_wait_for_another(on_torch):
    def chain(rank):
        x, done = torch.tensor([rank + 1.0]), threading.Event()

        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        if rank == 2:
            dist.recv(torch.zeros(1), 0)
        work = dist.all_reduce(x, async_op=True)
        future = work.get_future().then(again)
        future.add_done_callback(lambda _: done.set())
        if rank == 0:
            assert not (work.is_completed() or future.done())
            dist.send(torch.zeros(1), 2)
        assert done.wait(60) and work.is_success() and work.result()[0] is x
        return future.value().item()

    assert on_torch(chain) == [18] * SIZE


def test_subgroups_work_side_by_side_and_only_members_need_make_them(on_torch):
    def groups(rank):
        members = [[0, 1], [1, 2], [2], [2, 0]]
        unsorted = {"sort_ranks": False} if torch.__version__ >= (2, 13) else {}
        members = members if unsorted else [sorted(ranks) for ranks in members]
        made = [dist.new_group(ranks, **unsorted) for ranks in members]
        mine = [(ranks, group) for ranks, group in zip(members, made) if rank in ranks]  # noqa: B905
        xs = [torch.tensor(10**rank) for _ in mine]
        works = [dist.all_reduce(x, group=mine[i][1], async_op=True) for i, x in enumerate(xs)]
        assert all(work.wait() for work in works)
        assert [group.rank() for _, group in mine] == [ranks.index(rank) for ranks, _ in mine]
        if rank == 2:
            dist.send(torch.ones(1), 0, made[3])
        elif rank == 0:
            assert dist.recv(torch.zeros(1), group=made[3]) == 2
        for group in made:
            dist.destroy_process_group(group)
        if rank > 0:
            pair = dist.new_group([1, 2], use_local_synchronization=True)
            xs.append(torch.tensor(rank))
            dist.broadcast(xs[-1], 2, pair)
            dist.destroy_process_group(pair)
        else:  # PyTorch 2.14 names later groups by how many each rank has made
            dist.destroy_process_group(dist.new_group([0], use_local_synchronization=True))
        return [x.item() for x in xs]

    assert on_torch(groups) == [[11, 101], [11, 110, 2], [110, 100, 101, 2]]


def test_a_job_forms_on_a_store_that_holds_the_remains_of_failed_attempts(on_torch):
    def restart(rank):
        from ucomm.integrations.torch.bootstrap import form_job

        store = dist.PrefixStore("restart", dist.group.WORLD.get_group_store())
        for alone in 1, 0:
            if rank == alone:
                with pytest.raises(
                    ucomm.TimeoutError, match="ranks 1, 2" if rank == 0 else "rank 0"
                ):
                    form_job(store, rank, SIZE, 0.05)
            dist.barrier()
        totals = [form_job(store, rank, SIZE, 60).allreduce(rank)]
        if rank == 0:
            store.set("ucomm/round", "of a rank 0 that was killed")
        dist.barrier()
        if rank == 0:
            store.wait([f"of a rank 0 that was killed/{other}" for other in (1, 2)])
        return [*totals, form_job(store, rank, SIZE, 60).allreduce(rank)]

    assert on_torch(restart) == [[3, 3]] * SIZE


def test_the_token_stays_out_of_pytorchs_store(on_torch, tmp_path):
    def form(rank):
        from ucomm.integrations.torch.bootstrap import form_job

        store = mock.Mock(wraps=dist.PrefixStore("private", dist.group.WORLD.get_group_store()))
        with mock.patch.dict(os.environ, UCOMM_JOBS_DIR=str(tmp_path)):
            del os.environ["UCOMM_TOKEN"]
            comm = form_job(store, rank, SIZE, 60)
        assert store.set.called and comm._team.job.store.token not in str(store.mock_calls)
        return comm.allreduce(rank)

    assert on_torch(form) == [3] * SIZE


def test_the_ranks_of_a_launcher_on_one_host_must_prove_the_users_secret(on_torch, tmp_path):
    def form(rank):
        from ucomm.integrations.torch.bootstrap import form_job

        store = dist.PrefixStore("one host", dist.group.WORLD.get_group_store())
        given = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "UCOMM_JOBS_DIR": str(tmp_path)}
        with mock.patch.dict(os.environ, given, WORLD_SIZE="3", LOCAL_WORLD_SIZE="3"):
            del os.environ["UCOMM_TOKEN"]
            total = form_job(store, rank, SIZE, 60).allreduce(rank)
            if rank == 2:
                os.environ["UCOMM_JOBS_DIR"] = str(tmp_path / "another user's")
            with pytest.raises(ucomm.ConfigError, match="rank 2 has not proven the secret"):
                form_job(store, rank, SIZE, 60)
        return total

    assert on_torch(form) == [3] * SIZE


def test_a_groups_own_methods_take_their_short_forms(on_torch):
    def short(rank):
        group, x, y = dist.group.WORLD, torch.tensor([rank]), torch.tensor([rank])
        group.allreduce(x).wait()
        group.allreduce([y], op=dist.ReduceOp.MAX, timeout=timedelta(seconds=60)).wait()
        parts = [torch.tensor([0]) for _ in range(SIZE)]
        group.allgather(parts, torch.tensor([rank])).wait()
        group.broadcast(parts[rank], 2).wait()
        group.monitored_barrier()
        assert (group.name(), dist.get_backend(), group.group_desc) == (
            *["ucomm"] * 2,
            "default_pg",
        )
        return x.item(), y.item(), parts[0].item()

    assert on_torch(short) == [(3, 2, 2), (3, 2, 0), (3, 2, 0)]


def test_functional_collectives_and_distributed_tensors_work(on_torch):
    def functional(rank):
        from torch.distributed import _functional_collectives as calls
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        world, everybody = dist.group.WORLD, [values(each, 3) for each in range(SIZE)]
        x = everybody[rank]
        assert torch.equal(calls.all_reduce(x, "sum", world), sum(everybody))
        form = "single" if torch.__version__ >= (2, 13) else "tensor"
        gather, scatter = (
            getattr(calls, f"{name}_{form}") for name in ("all_gather", "reduce_scatter")
        )
        assert torch.equal(gather(x, 0, world), torch.cat(everybody))
        assert scatter(x, "sum", 0, world).item() == sum(everybody)[rank]
        exchanged = calls.all_to_all_single(x, None, None, world)
        assert exchanged.tolist() == [part[rank] for part in everybody]
        mesh, a, b = init_device_mesh("cpu", (SIZE,)), values(1, 4, 6), values(2, 6, 5)
        product = distribute_tensor(a, mesh, [Shard(1)]) @ distribute_tensor(b, mesh, [Shard(0)])
        assert torch.equal(product.full_tensor(), a @ b)
        lazy = calls.all_reduce(x, "sum", world)
        dist.all_reduce(lazy)
        assert torch.equal(lazy, SIZE * sum(everybody))
        with pytest.raises(TypeError, match="not a DTensor"):
            dist.all_reduce(product)

    on_torch(functional)


def test_misuse_is_refused_before_anything_is_sent(on_torch):
    def misuse(rank):
        x = torch.zeros(4)
        for kind, text, call in [
            (ValueError, "needs 12, not 8", lambda: dist.all_gather_single(torch.zeros(8), x)),
            (ValueError, "needs 12, not 4", lambda: dist.reduce_scatter_single(x, x)),
            (TypeError, "int64", lambda: dist.all_gather_single(torch.zeros(12).long(), x)),
            (ValueError, "each of the 3 ranks, but got 2", lambda: dist.all_gather([x, x], x)),
            (ValueError, "4 rows cannot be split", lambda: dist.all_to_all_single(x, x)),
            (ValueError, "add up to", lambda: dist.all_to_all_single(x, x, [1] * 3, [1] * 3)),
            (ValueError, "root", lambda: dist.broadcast(x, group_src=3)),
            (TypeError, "band", lambda: dist.all_reduce(x, dist.ReduceOp.BAND)),
            (ValueError, "PREMUL", lambda: dist.all_reduce(x, dist._make_nccl_premul_sum(2.0))),
            (TypeError, "float8", lambda: dist.all_reduce(x.to(torch.float8_e5m2))),
            (TypeError, "sparse", lambda: dist.broadcast(x.to_sparse(), 0)),
            (ValueError, "summed", lambda: dist.all_reduce(x.to_sparse(), dist.ReduceOp.MAX)),
            (ValueError, "one tensor", lambda: dist.group.WORLD.allreduce([x, x])),
        ]:
            with pytest.raises(kind, match=text):
                call()
        dist.barrier()

    on_torch(misuse)


@pytest.mark.parametrize("finish", FINISHES)
def test_ranks_that_disagree_get_a_runtime_error(on_torch, finish):
    def disagree(rank, finish):
        group = dist.new_group()
        with pytest.raises(RuntimeError, match=r"(?s)MismatchError.*\(4,\).*\(5,\)") as caught:
            work = dist.all_reduce(torch.zeros(4 + rank // 2), group=group, async_op=bool(finish))
            finish(work)
            raise work.exception()
        dist.destroy_process_group(group)
        return str(caught.value)

    for message in on_torch(disagree, FINISHES[finish]):
        assert "torch/distributed" not in message  # the lines are the program's


def test_a_message_of_another_dtype_is_an_error(on_torch):
    def mismatch(rank):
        if rank == 0:
            dist.send(torch.zeros(2).long(), 1, tag=99)
        elif rank == 1:
            with pytest.raises(RuntimeError, match=r"int64.*float64"):
                dist.recv(torch.zeros(2).double(), 0, tag=99)

    on_torch(mismatch)


def test_timeouts_name_the_late_rank_and_leave_the_work_alive(on_torch):
    def late(rank):
        group, x = dist.new_group(), torch.ones(1)
        dist.barrier(group)
        if rank == 2:
            dist.barrier()
            dist.all_reduce(x, group=group)
        else:
            set_timeout = getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)
            set_timeout(timedelta(seconds=0.05), group)
            work = dist.all_reduce(x, group=group, async_op=True)
            started = dist.isend(torch.zeros(1), 1 - rank)  # so that only rank 2 is missing
            dist.recv(torch.zeros(1), 1 - rank)
            started.wait()
            for wait in work.wait, work.get_future().wait, lambda: work.wait(timedelta(0, 0.01)):
                with pytest.raises(RuntimeError, match=r"TimeoutError.*rank 2"):
                    wait()
            dist.barrier()
            work.wait(timedelta(seconds=60))
        dist.destroy_process_group(group)
        return x.item()

    assert on_torch(late) == [3] * SIZE


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_training_has_gloos_losses(on_torch, kind):
    def compare(rank):
        before = sum(dist.group.WORLD.comm.counters().values())
        ours = kind(rank, dist.group.WORLD, "cpu")
        assert sum(dist.group.WORLD.comm.counters().values()) > before
        return ours, kind(rank, gloo(), "cpu")

    for ours, expected in on_torch(compare):
        assert ours == pytest.approx(expected, rel=1e-4)


def test_a_backward_pass_that_a_rank_skips_raises(on_torch):
    def skip(rank):
        group = dist.new_group()
        option = "forward_sync_buffers" if torch.__version__ >= (2, 13) else "broadcast_buffers"
        model = ddp(make_model(rank), group, **{option: False})
        with pytest.raises(RuntimeError, match=r"(?s)MismatchError.*barrier"):
            dist.barrier(group) if rank == 2 else train(rank, model, steps=1)
        dist.destroy_process_group(group)

    on_torch(skip)
