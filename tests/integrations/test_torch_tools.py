"""PyTorch's tools on the ucomm backend: the compiler, checkpoints, profilers and mixed groups."""

import os
import time
import warnings
from datetime import timedelta
from importlib.util import find_spec
from unittest import mock

import pytest
from support.pytorch import dist, gloo, torch, values
from support.torch_training import ddp, make_model, train

pytestmark = pytest.mark.libraries

SIZE = 3


def total(*shape):
    return sum(values(rank, *shape) for rank in range(SIZE))


def calls(rank, group, device="cpu"):
    """Make each kind of call that has an operator. Returns the tensors that they write."""

    def make(seed, *shape):
        return values(seed, *shape).to(device)

    def blanks():
        return [make(9, 2) for _ in range(SIZE)]

    own, wide = [make(rank, 2) for _ in range(7)], [make(9, 2 * SIZE) for _ in range(2)]
    lists = [blanks(), blanks() * (rank == 1), blanks()]
    dist.all_reduce(own[0], dist.ReduceOp.MAX, group)
    dist.broadcast(own[1], 2, group, async_op=True).wait()
    dist.reduce(own[2], 1, group=group)
    dist.all_gather(lists[0], make(rank, 2), group)
    dist.gather(make(rank, 2), lists[1], 1, group)
    dist.scatter(own[3], blanks() * (rank == 2), 2, group)
    dist.reduce_scatter(own[4], [make(rank + each, 2) for each in range(SIZE)], group=group)
    group._allgather_base(wide[0], make(rank, 2)).wait()
    group._reduce_scatter_base(own[5], make(rank, 2 * SIZE)).wait()
    dist.all_to_all_single(wide[1], make(rank, 2 * SIZE), group=group)
    sent = dist.isend(make(rank, 2), (rank + 1) % SIZE, group, tag=4)
    dist.recv(own[6], (rank - 1) % SIZE, group, tag=4)
    sent.wait()
    dist.barrier(group)
    return [*own[:2], *own[2:3] * (rank == 1), *own[3:], *wide, *lists[0], *lists[1]]


def test_the_ranks_have_the_release_that_pythonpath_leads_to(on_torch):
    assert on_torch(lambda rank: find_spec("torch").origin) == [find_spec("torch").origin] * SIZE


def test_the_profiler_sees_the_operators_that_it_sees_on_gloo(on_torch):
    def profile(rank):
        outcomes = []
        for group in dist.group.WORLD, gloo():
            with torch.profiler.profile() as profiler:
                results = [each.tolist() for each in calls(rank, group)]
            counts = {event.key: event.count for event in profiler.key_averages()}
            assert counts[f"{group.name()}:all_reduce"] >= 1
            outcomes.append((results, {key: n for key, n in counts.items() if "c10d::" in key}))
        return outcomes

    for ours, expected in on_torch(profile):
        assert len(ours[1]) == 13 and ours == expected


def test_a_dispatch_mode_counts_what_it_counts_on_gloo(on_torch):
    def count(rank):
        from torch.distributed import _functional_collectives as functional
        from torch.distributed.tensor.debug import CommDebugMode

        outcomes = []
        for group in dist.group.WORLD, gloo():
            with CommDebugMode() as mode:
                results = [
                    *calls(rank, group),
                    functional.all_reduce(values(rank, 2), "sum", group),
                ]
                group.allreduce(results[0]).wait()
            counts = {str(key): n for key, n in mode.get_comm_counts().items()}
            outcomes.append(([each.tolist() for each in results], counts))
        return outcomes

    for ours, expected in on_torch(count):
        assert ours[1]["c10d.allreduce_"] == 2 and ours == expected


def needs_hooks(on_torch):
    if not on_torch(lambda rank: hasattr(dist.ProcessGroup, "register_pre_hook"))[0]:
        pytest.skip("hooks came with PyTorch 2.14")


@pytest.mark.parametrize("backend", ["ucomm", "cpu:ucomm,cuda:gloo", "cpu:gloo,cuda:ucomm"])
def test_hooks_see_what_they_see_on_gloo(on_torch, backend):
    def watch(rank, backend):
        group, seen = dist.new_group(backend=backend), []

        def before(call):
            shapes = [each.shape for each in call.input_tensors + call.output_tensors]
            seen.append((call.name.name, call.async_op, call.root, call.op_id, shapes))

        group.register_pre_hook(1, before)
        group.register_post_hook(1, lambda call: seen.append((call.name.name, call.op_id)))
        results = [each.tolist() for each in calls(rank, group)]
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        assert work.wait() and work.is_completed() and work.get_future().wait()[0] == SIZE
        group.unregister_pre_hook(1)
        group.unregister_post_hook(1)
        dist.barrier(group)
        dist.destroy_process_group(group)
        return results, seen

    needs_hooks(on_torch)
    ours = on_torch(watch, backend)
    assert len(ours[0][1]) == 28 and ours == on_torch(watch, "gloo")


def test_pytorchs_check_for_nan_works(on_torch):
    def check(rank):
        with mock.patch.dict(os.environ, TORCH_DIST_NAN_CHECK="1"):
            group = dist.new_group()
        assert train(rank, ddp(make_model(rank), group), steps=2)
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(torch.tensor([torch.nan]), group=group)
        dist.destroy_process_group(group)

    needs_hooks(on_torch)
    on_torch(check)


def test_pipelines_and_tensor_parallel_layers_have_gloos_gradients(on_torch):
    def gradients(rank, group):
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        torch.manual_seed(0)
        stage, split, x = torch.nn.Linear(3, 3), torch.nn.Linear(3, 6), values(0, 2 * SIZE, 3)
        schedule = Schedule1F1B(
            PipelineStage(stage, rank, SIZE, torch.device("cpu"), group=group),
            SIZE,
            torch.nn.functional.mse_loss,
        )
        schedule.step(*[x] * (rank == 0), target=x)
        parallelize_module(split, dist.DeviceMesh.from_group(group, "cpu"), ColwiseParallel())
        split(x.requires_grad_()).square().sum().backward()
        return stage.weight.grad, x.grad

    def compare(rank):
        torch.testing.assert_close(gradients(rank, dist.group.WORLD), gradients(rank, gloo()))

    on_torch(compare)


def test_meta_and_fake_tensors_send_nothing(on_torch):
    def pretend(rank):
        from torch._subclasses import FakeTensorMode
        from torch.distributed._tools import fake_collectives  # noqa: F401

        assert all(each.is_meta for each in calls(rank, dist.group.WORLD, "meta"))
        before = dist.group.WORLD._get_sequence_number_for_group()
        if rank == 0:
            dist.all_reduce(torch.ones(2, 3, device="meta").t())
            with FakeTensorMode():
                dist.all_reduce(torch.ones(2))
        assert dist.group.WORLD._get_sequence_number_for_group() == before

    on_torch(pretend)


def test_the_operators_can_be_called_directly(on_torch):
    def direct(rank):
        x, whole, group = values(rank, 2), torch.zeros(2 * SIZE), dist.group.WORLD
        torch.ops._c10d_functional.all_gather_into_tensor_out(x, SIZE, group.group_name, out=whole)
        torch.ops._c10d_functional.wait_tensor(whole)
        assert torch.equal(whole, torch.cat([values(each, 2) for each in range(SIZE)]))
        op = torch.classes.c10d.ReduceOp()  # a sum
        dist.Work.unbox(torch.ops.c10d.allreduce_([x], group.boxed(), op, None)[1]).wait()
        assert torch.equal(x, total(2))

    on_torch(direct)


def test_a_graph_can_wait_for_a_collective_that_was_started_before_it(on_torch):
    def in_flight(rank):
        from torch.distributed import _functional_collectives as functional

        count = torch._C._distributed_c10d._get_work_registry_size
        before, x, y = count(), values(rank, 2), values(rank, 2)
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(x, async_op=True)
            work = dist.all_reduce(y, async_op=True)
            assert count() == before + 2
            assert torch.equal(torch.ops._c10d_functional.wait_tensor(x), total(2))
            assert work.wait() and count() == before

    on_torch(in_flight)


@pytest.mark.slow
def test_compiled_training_has_gloos_losses(on_torch):
    def compare(rank):
        return [
            train(rank, torch.compile(ddp(make_model(rank), group), backend="aot_eager"))
            for group in (dist.group.WORLD, gloo())
        ]

    for ours, expected in on_torch(compare):
        assert ours == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_collectives_are_compiled_whole_or_between_graphs(on_torch):
    def compare(rank):
        import torch  # Dynamo cannot trace the lazy modules
        import torch.distributed as dist

        def whole(x, group):
            x, parts = x + 1, [torch.empty(2) for _ in range(SIZE)]
            dist.all_reduce(x, group=group)
            dist.all_gather(parts, x * dist.get_rank(group), group)
            return torch.cat(parts)

        def broken(x, group):
            x = x + 1
            work = dist.all_reduce(x, group=group, async_op=True)
            work.wait()
            dist.broadcast(x, 1, group)
            dist.all_reduce(x, group=group, async_op=True).get_future().wait()
            dist.reduce(x.clone(), 0, group=group)
            dist.barrier(group)
            return x * 2

        for function in whole, broken:
            compiled = torch.compile(function, backend="aot_eager", fullgraph=function is whole)
            ours = compiled(values(rank, 2), dist.group.WORLD)
            assert torch.equal(ours, function(values(rank, 2), gloo()))

    on_torch(compare)


@pytest.mark.parametrize("kind", ["ALLREDUCE", "FP16_COMPRESS"])
def test_a_builtin_hook_gives_gloos_losses(on_torch, kind):
    def losses(rank):
        for group in dist.group.WORLD, gloo():
            model = ddp(make_model(rank), group)
            model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, kind))
            yield train(rank, model)

    for ours, expected in on_torch(lambda rank: list(losses(rank))):
        assert ours == pytest.approx(expected, rel=1e-2)


def test_a_checkpoint_is_saved_in_the_background_and_loaded_from_rank_0(on_torch, tmp_path):
    def save_and_load(rank):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

        dcp.async_save({f"of {rank}": values(rank, 3)}, checkpoint_id=tmp_path).result()
        loaded = {f"of {each}": torch.zeros(3) for each in range(SIZE)}
        dcp.load(loaded, checkpoint_id=tmp_path)
        assert torch.equal(sum(loaded.values()), total(3))
        model, first = make_model(rank), make_model(0).state_dict()
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, {} if rank else dict(first), options=options)
        torch.testing.assert_close(model.state_dict(), first)

    on_torch(save_and_load)


def test_results_are_in_place_with_nobody_waiting(on_torch):
    def unattended(rank):
        for _ in range(20):
            x, mean = values(rank, 3, 4).t(), torch.tensor([3 * rank])
            large = torch.ones(1_000_000)
            dist.all_reduce(x, async_op=True)
            dist.all_reduce(large, async_op=True)
            dist.all_reduce(mean, dist.ReduceOp.AVG, async_op=True)
            dist.barrier()
            assert torch.equal(x, total(3, 4).t()) and mean.item() == 3
            assert large[-1] == large.min() == SIZE
        x, received = values(rank, 3, 4).t(), torch.zeros(3, 4).t()
        dist.all_reduce(x, async_op=True)
        dist.irecv(received, (rank - 1) % SIZE)
        dist.send(torch.ones(4, 3), (rank + 1) % SIZE)
        deadline = time.monotonic() + 60
        while not (torch.equal(x, total(3, 4).t()) and received.all()):
            assert time.monotonic() < deadline
            time.sleep(0.001)

    on_torch(unattended)


@pytest.mark.parametrize(
    "backends", ["cpu:ucomm,cuda:gloo", "cuda:gloo,cpu:ucomm", "cpu:gloo,cuda:ucomm"]
)
def test_each_device_of_a_group_has_the_backend_that_was_named(on_torch, backends):
    def mixed(rank):
        group, named = (
            dist.new_group(backend=backends),
            dict(pair.split(":") for pair in backends.split(",")),
        )
        assert {each.type: group._get_backend(each).name() for each in group._device_types} == named
        expected = calls(rank, gloo())
        torch.testing.assert_close(calls(rank, group), expected)
        with torch.profiler.profile():
            torch.testing.assert_close(calls(rank, group), expected)
        assert train(rank, ddp(make_model(rank), group), steps=2)
        dist.monitored_barrier(group)
        assert (group._get_sequence_number_for_group() > 0) == (named["cpu"] == "ucomm")
        part, x = group.split_group([0, 2] if rank != 1 else [1]), torch.tensor([rank])
        part.allreduce([x]).wait()
        assert part._device_types == group._device_types
        dist.destroy_process_group(group)
        return x.item()

    assert on_torch(mixed) == [2, 1, 2]


def test_a_group_refuses_devices_that_it_has_no_backend_for(on_torch):
    def refuse(rank):
        group = dist.new_group(backend="cuda:ucomm")
        with pytest.raises(RuntimeError, match="backend serves cuda, not cpu"):
            dist.all_reduce(torch.ones(1), group=group)
        dist.destroy_process_group(group)
        with pytest.raises(RuntimeError, match="coalesces only where no device is named"):
            dist.group.WORLD._start_coalescing(torch.device("cpu"))
        with pytest.raises(ValueError, match="serves cpu and cuda, not xpu"):
            dist.new_group(backend="xpu:ucomm")
        with pytest.raises(ValueError, match="distinct ranks below 3"):
            dist.group.WORLD.split_group([0, 3])

    on_torch(refuse)


def test_a_monitored_barrier_names_the_missing_rank(on_torch):
    def monitor(rank):
        group, pair = dist.new_group(), dist.new_group([0, 1])
        with warnings.catch_warnings(action="error"):
            dist.monitored_barrier()
        dist.monitored_barrier(group, timedelta(seconds=60), wait_all_ranks=True)
        if rank != 2:
            dist.monitored_barrier(pair)
            with pytest.raises(RuntimeError, match=r"TimeoutError.*\b2\b"):
                dist.monitored_barrier(group, timedelta(seconds=0.2 * rank))
        dist.barrier()
        dist.destroy_process_group(pair)
        dist.destroy_process_group(group)

    on_torch(monitor)
