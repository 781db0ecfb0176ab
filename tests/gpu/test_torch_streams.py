"""The PyTorch backend follows NCCL's stream rules for CUDA tensors.

A hold stands for a slow kernel. Whatever happens behind one has happened once before without it,
since loading a kernel waits for the whole device. And nothing is allocated there once a call has
started, since the driver may then wait for the call's stream.
"""

import contextlib
import itertools
import threading
from datetime import timedelta

import numpy as np
import pytest
from support.device_process import device_environment
from support.devices import LARGE, Hold, assert_holds, driver, put, side_stream, values
from support.jobs import TESTS
from support.pytorch import dist, torch
from support.ranks import PATIENCE, eventually

pytestmark = pytest.mark.gpu

SIZE = 2
SHAPE = 4, 6


class NoHold(contextlib.nullcontext):
    is_over = False

    def __init__(self, stream):
        super().__init__(self)

    def release(self):
        pass


def plain(host):
    return put(host, "torch")


def transposed(host):
    return put(host.T.copy(), "torch").t()


def total(seed=0, shape=SHAPE):
    return sum(values(shape, seed + rank) for rank in range(SIZE))


def elsewhere(function):
    """Call it on another thread, with a stream of that thread's."""

    def run():
        with side_stream("torch"):
            function()

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()


def meet():
    """Of the hosts alone."""
    dist.all_reduce(torch.from_numpy(np.zeros(1, np.int8)))


def collectives(rank, make):
    """For each: a function of ``async_op``, the tensors that it writes, and their values then."""

    def own(seed=0, shape=SHAPE):
        return make(values(shape, seed + rank))

    def blank(shape=SHAPE):
        return make(np.zeros(shape, np.float32))

    def case(function, arguments, written, expected):
        return lambda async_op: function(*arguments, async_op=async_op), written, expected

    everybody, tall = [values(SHAPE, each) for each in range(SIZE)], (SIZE * 4, 6)
    yield case(dist.all_reduce, [x := own()], [x], [total()])
    yield case(dist.all_reduce, [x := own(), dist.ReduceOp.AVG], [x], [total() / SIZE])
    yield case(dist.reduce, [x := own(), 1], [x], [total() if rank else everybody[0]])
    yield case(dist.broadcast, [x := own(), 1], [x], [everybody[1]])
    yield case(dist.all_gather, [xs := [blank(), blank()], own()], xs, everybody)
    yield case(dist.all_gather_into_tensor, [x := blank(tall), own()], [x], [np.vstack(everybody)])
    xs = [blank(), blank()] if rank == 0 else []
    yield case(dist.gather, [own(), xs, 0], xs, everybody[: len(xs)])
    xs = [make(each) for each in everybody] if rank == 1 else []
    yield case(dist.scatter, [x := blank(), xs, 1], [x], [everybody[rank]])
    yield case(dist.reduce_scatter, [x := blank(), [own(), own(9)]], [x], [total(9 * rank)])
    share = np.split(total(0, tall), SIZE)[rank]
    yield case(dist.reduce_scatter_tensor, [x := blank(), own(0, tall)], [x], [share])
    columns = [values(SHAPE, 9 * rank + each) for each in range(SIZE)]
    yield case(dist.all_to_all, [xs := [blank(), blank()], [own(), own(9)]], xs, columns)
    shares = [np.split(values(tall, each), SIZE)[rank] for each in range(SIZE)]
    yield case(dist.all_to_all_single, [x := blank(tall), own(0, tall)], [x], [np.vstack(shares)])


ENDINGS = {
    "blocking": lambda start: start(False),
    "wait": lambda start: start(True).wait(),
    "future": lambda start: start(True).get_future().wait(),
}


@pytest.mark.lengthy
@pytest.mark.parametrize("layout", [plain, transposed])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_collective_is_ordered_on_the_current_stream_and_the_host_goes_on(
    on_cuda, ending, layout
):
    def check(rank):
        late = []

        def make(host):
            late.append((layout(np.full_like(host, -1)), layout(host)))
            return late[-1][0]

        with side_stream("torch") as stream:
            for holding in NoHold, Hold:
                for index, (start, written, expected) in enumerate(collectives(rank, make)):
                    seen = [plain(np.zeros_like(host)) for host in expected]
                    with holding(stream) as hold:
                        for tensor, final in late:
                            tensor.copy_(final)
                        ENDINGS[ending](start)
                        for copy, tensor in zip(seen, written, strict=True):
                            copy.copy_(tensor)
                        assert not hold.is_over, f"collective {index} has blocked the host"
                    assert_holds(seen, expected)
                    late.clear()

    on_cuda(check)


def test_large_tensors_take_the_route_of_their_devices(on_cuda):
    def check(rank, counter):
        comm, x = dist.group.WORLD.comm, plain(values(LARGE, rank))
        before = comm.counters().get(counter, 0)
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
        assert_holds(x, SIZE * total(0, LARGE))
        assert comm.counters()[counter] == before + 2

    on_cuda(check, f"allreduce.{on_cuda.route}")


def test_a_strided_result_is_there_though_another_thread_has_copied_it_back(on_cuda):
    def check(rank):
        group = dist.new_group()
        with side_stream("torch"):
            x, completed = transposed(values(SHAPE, rank)), threading.Event()
            if rank == 1:
                meet()
            work = dist.all_reduce(x, group=group, async_op=True)
            work.get_future().add_done_callback(lambda _: completed.set())
            if rank == 0:
                meet()
            assert completed.wait(PATIENCE)
            work.wait()
            assert_holds(x, total())
        dist.destroy_process_group(group)

    on_cuda(check)


def test_an_average_of_integers_is_there_though_another_thread_has_divided_it(on_cuda):
    def check(rank):
        with side_stream("torch"):
            x = plain(np.array([3 * rank, -3 * rank, 8]))
            work = dist.all_reduce(x, dist.ReduceOp.AVG, async_op=True)
            elsewhere(work.wait)
            work.wait()
            assert_holds(x, np.array([1, -1, 8]))

    on_cuda(check)


@pytest.mark.parametrize("layout", [plain, transposed])
def test_work_overlaps_the_current_stream_until_that_is_made_to_wait(on_cuda, layout):
    def check(rank):
        with side_stream("torch") as stream:
            for holding in NoHold, Hold:
                x, current = layout(values(SHAPE, rank)), torch.cuda.current_stream()
                with (holding if rank == 1 else NoHold)(stream) as hold:
                    work = dist.all_reduce(x, async_op=True)
                    eventually(work.get_future().done)
                    if rank == 0 and holding is Hold:
                        current.synchronize()
                        work.wait()
                        assert not any(current.query() or work.is_completed() for _ in range(5))
                    meet()
                    assert not hold.is_over
                eventually(work.is_completed)
                with side_stream("torch"):
                    assert_holds(x, total())

    on_cuda(check)


def test_a_callback_runs_before_the_gpu_has_finished_on_a_stream_that_waits(on_cuda):
    """As a communication hook of DistributedDataParallel does."""

    def check(rank):
        with side_stream("torch") as stream:
            for holding in NoHold, Hold:
                x, copy = plain(values(SHAPE, rank)), plain(values(SHAPE))
                with holding(stream) as hold:
                    future = dist.all_reduce(x, async_op=True).get_future()
                    future.then(lambda done, copy=copy: copy.copy_(done.value()[0])).wait()
                    assert not hold.is_over
                assert_holds(copy, total())

    on_cuda(check)


def test_the_future_of_a_rank_without_results_still_orders_its_stream(on_cuda):
    def check(rank):
        with side_stream("torch") as stream:
            for holding in NoHold, Hold:
                x, current = plain(values(LARGE, rank)), torch.cuda.current_stream()
                parts = [x.clone(), x.clone()] if rank == 0 else []
                with (holding if rank == 1 else NoHold)(stream):
                    future = dist.gather(x, parts, 0, async_op=True).get_future()
                    with side_stream("torch"):
                        future.wait()
                        if rank == 1 and holding is Hold:
                            assert not any(torch.cuda.current_stream().query() for _ in range(5))
                current.synchronize()

    on_cuda(check)


@pytest.mark.parametrize("first", [plain, transposed])
@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_collective_may_use_an_earlier_ones_result_without_a_wait(
    on_cuda, first, is_turned, ending
):
    def check(rank):
        with side_stream("torch"):
            x, other = first(values(SHAPE, rank)), first(values(SHAPE, 9 + rank))
            for tensor in x, other:
                dist.all_reduce(tensor, async_op=True)
            again = x.t() if is_turned else x
            ENDINGS[ending](lambda async_op: dist.all_reduce(again, async_op=async_op))
            assert_holds([x, other], [SIZE * total(), total(9)])

    on_cuda(check)


def test_memory_is_not_handed_out_again_before_the_copying_back(on_cuda):
    def check(rank):
        sevens = np.full(SHAPE, 7, np.float32)
        with side_stream("torch"):
            for holding in NoHold, Hold:
                x, marks = transposed(values(SHAPE, rank)), plain(sevens)
                kept = transposed(values(SHAPE, rank))
                with holding(dist.group.WORLD.streams.own(x.device).cuda_stream) as hold:
                    works = [dist.all_reduce(each, async_op=True) for each in (x, kept)]
                    elsewhere(works[-1].wait)
                    dist.group.WORLD.comm.synchronize()  # ucomm lets go of the tensors
                    del x, works
                    fresh = [marks.clone() for _ in range(20)]
                    torch.cuda.current_stream().synchronize()
                    assert not hold.is_over
                torch.cuda.synchronize()
                assert_holds([kept, *fresh], [total(), *[sevens] * 20])

    on_cuda(check)


@pytest.mark.parametrize("layout", [plain, transposed])
def test_messages_are_ordered_on_the_current_stream(on_cuda, layout):
    def check(rank):
        with side_stream("torch") as stream:
            for seed, (holding, sender) in enumerate(itertools.product([NoHold, Hold], [0, 1])):
                x, final = layout(values(SHAPE, 9)), layout(values(SHAPE, seed))
                with holding(stream) as hold:
                    if rank == sender:
                        work = dist.isend(x.copy_(final), 1 - rank)
                    else:
                        work = dist.irecv(x, sender)
                    elsewhere(work.wait)
                    assert work.wait() and not hold.is_over
                assert_holds(x, values(SHAPE, seed))

    on_cuda(check)


def test_only_a_wait_with_a_timeout_waits_for_the_gpu(on_cuda):
    def check(rank):
        with side_stream("torch") as stream:
            x = plain(values(SHAPE, rank))
            dist.all_reduce(x.clone(), async_op=True).wait()
            with Hold(stream):
                work = dist.all_reduce(x, async_op=True)
                work.wait()
                with pytest.raises(dist.DistBackendError, match="TimeoutError"):
                    work.wait(timedelta(seconds=0.02))
            work.wait(timedelta(seconds=PATIENCE))
        with side_stream("torch"):
            assert_holds(x, total())

    on_cuda(check)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_barrier_drains_every_ranks_stream_and_the_groups_work(on_cuda, async_op):
    def check(rank):
        with side_stream("torch"):
            x = transposed(values(SHAPE, rank))
            dist.all_reduce(x, async_op=True)
        with side_stream("torch") as stream, Hold(stream, 0.05) as hold:
            work = dist.barrier(async_op=async_op)
            assert not async_op or work.wait()
            assert hold.is_over
        with side_stream("torch"):
            assert_holds(x, total())

    on_cuda(check)


@pytest.mark.parametrize("layout", [plain, transposed])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_collective_is_captured_in_a_graph(on_cuda, ending, layout):
    def check(rank):
        source, x, result = (layout(values(SHAPE, rank)) for _ in range(3))

        def step():
            x.copy_(source)
            ENDINGS[ending](lambda async_op: dist.all_reduce(x, async_op=async_op))
            result.copy_(x)

        step()
        dist.all_reduce(x, async_op=True).get_future().wait()  # which stays in the backlog
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
            future = dist.all_reduce(x, async_op=True).get_future()
            assert future.done()  # or another thread might touch the capture after its end
            future.wait()
        for seed in 3, 6:
            source.copy_(layout(values(SHAPE, seed + rank)))
            graph.replay()
            assert_holds(result, total(seed))
        graph.reset()

    on_cuda(check)


@pytest.mark.parametrize("ending", ENDINGS)
def test_ranks_that_disagree_get_an_error_and_no_stream_is_stuck(on_cuda, ending):
    def check(rank):
        group, x = dist.new_group(), transposed(values((4, 2 + rank)))
        with pytest.raises(RuntimeError, match=r"(?s)MismatchError.*\(8,\).*\(12,\)"):
            ENDINGS[ending](lambda async_op: dist.all_reduce(x, group=group, async_op=async_op))
        driver("cuCtxSynchronize")
        assert_holds(x, values((4, 2 + rank)))
        dist.destroy_process_group(group)

    on_cuda(check)


def test_a_call_with_tensors_on_the_host_and_on_a_device_is_refused(on_cuda):
    def check(rank):
        x = plain(values(SHAPE))
        with pytest.raises(ValueError, match="the tensors are on cuda:0 and cpu"):
            dist.all_gather([x.cpu(), x.cpu()], x)

    on_cuda(check)


@pytest.mark.lengthy
def test_with_a_device_id_groups_form_and_drain_that_device_until_a_rank_dies(launch):
    code = """
        import os, torch, torch.distributed as dist, ucomm
        from support.devices import *

        use_device(0)
        x = put(values(SMALL, rank), "torch")
        dist.init_process_group("ucomm", device_id=torch.device("cuda:0"))
        group = dist.new_group([0, 1])
        with side_stream("torch") as stream, Hold(stream, 0.05) as hold:
            dist.barrier(group)
            assert hold.is_over
        dist.all_reduce(x, group=group)
        assert_holds(x, total(ucomm.world(), SMALL))
        dist.barrier(group)
        if rank == 1:
            os._exit(0)
        try:
            dist.all_reduce(x, group=group, async_op=True).wait()
        except dist.DistBackendError as error:
            torch.cuda.synchronize()
            print(error)
    """
    environment = {"PYTHONPATH": str(TESTS)} | device_environment()
    output = launch(SIZE, code, env=environment).succeed()
    assert "RankFailedError" in output and "rank 1" in output


@pytest.mark.lengthy
@pytest.mark.simulator
def test_the_thread_that_completes_futures_starts_no_other_device(launch):
    code = """
        import torch, torch.distributed as dist, ucomm
        from support import simulator
        from support.devices import *

        use_device(1)
        dist.init_process_group("ucomm")
        x = put(values(SMALL, rank), "torch")
        dist.all_reduce(x, async_op=True).get_future().wait()
        assert_holds(x, total(ucomm.world(), SMALL))
        assert simulator.statistics().contexts_created == 1
    """
    launch(SIZE, code, env=device_environment()).succeed()
