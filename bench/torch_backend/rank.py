"""One rank of the benchmark. Both backends live in it, and take turns sample by sample."""

import copy
import json
import math
import statistics
from collections.abc import Callable
from functools import partial
from timeit import Timer

import torch
import torch.distributed as dist
from torch import nn

SAMPLES = 15
SAMPLE_SECONDS = 0.015
SIZES = {"4 KiB": 4 << 10, "4 MiB": 4 << 20, "64 MiB": 64 << 20}
NETWORKS = {"0.2 MB": (128, 3), "34 MB": (1024, 8)}  # of gradients: width and depth
BATCH = 32
# These get the batch at which half of a step on Gloo is communication.
BALANCED = {"1 MB": (256, 4), "8 MB": (512, 8)}


def slowest(timer: Timer, calls: int) -> float:
    dist.barrier()
    seconds = torch.tensor(timer.timeit(calls) / calls, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def compare(case: str, calls: dict[str, Callable[[], object]]) -> None:
    timers = {backend: Timer(call) for backend, call in calls.items()}
    batches = {}
    for backend, timer in timers.items():
        slowest(timer, 2)  # DDP arranges its buckets in its second step
        batches[backend] = math.ceil(SAMPLE_SECONDS / slowest(timer, 2))
    for _ in range(SAMPLES):
        for backend, timer in timers.items():
            seconds = slowest(timer, batches[backend])
            if dist.get_rank() == 0:
                print(json.dumps([case, backend, [seconds]]))


def by_future(x: torch.Tensor, group: dist.ProcessGroup) -> None:
    dist.all_reduce(x, group=group, async_op=True).get_future().wait()


def time_allreduce(name: str, call: Callable[..., object], nbytes: int, groups: dict) -> None:
    x = torch.zeros(nbytes // 4)  # any other value would overflow in the end
    compare(name, {backend: partial(call, x, group=group) for backend, group in groups.items()})
    ramp = torch.arange(len(x)) % 1000
    for group in groups.values():
        call(x.copy_(ramp * dist.get_rank()), group=group)
        assert torch.equal(x, ramp * sum(range(dist.get_world_size()))), "a wrong sum"


class Idle(dist.ProcessGroup):
    """A group that does nothing, which leaves the cost of PyTorch's own Python."""

    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> None:
        return None


class Silent(dist.ProcessGroup):
    """A group whose calls have ended at once, with nothing sent: the fastest possible backend."""

    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> dist.Work:
        future = torch.futures.Future()
        future.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(future)

    broadcast = allreduce

    def getBackendName(self) -> str:
        return "silent"


def time_overhead(name: str, nbytes: int) -> None:
    x, group, idle = torch.zeros(nbytes // 4), dist.group.WORLD, Idle(0, 1)
    comm, array, tensors, options = (
        group.comm,
        torch.zeros_like(x).numpy(),
        [x],
        dist.AllreduceOptions(),
    )
    options.asyncOp = False
    calls = {
        "all_reduce": lambda: dist.all_reduce(x, group=group),
        "idle": lambda: dist.all_reduce(x, group=idle),
        "method": lambda: group.allreduce(tensors, options),
        "tensor": lambda: comm.allreduce(x, out=x),
        "array": lambda: comm.allreduce(array, out=array),
    }
    compare(name, calls)


def training_steps(width: int, depth: int, batch: int, groups: dict) -> dict[str, Callable]:
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
    )
    x = torch.randn(dist.get_world_size(), batch, width)[dist.get_rank()]
    models = {
        backend: nn.parallel.DistributedDataParallel(copy.deepcopy(network), process_group=group)
        for backend, group in groups.items()
    }

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()

    silent = nn.parallel.DistributedDataParallel(
        copy.deepcopy(network),
        process_group=Silent(dist.get_rank(), dist.get_world_size()),
        init_sync=False,
    )
    steps = {
        backend: partial(step, model, torch.optim.SGD(model.parameters(), 0.01))
        for backend, model in (models | {"alone": network, "silent": silent}).items()
    }
    for backend in groups:
        steps[backend]()
    torch.testing.assert_close(*(model.state_dict() for model in models.values()))
    return steps


def balanced_batch(width: int, depth: int, groups: dict) -> int:
    """Find the batch at which a step that sends nothing takes half as long as one on Gloo."""
    batch = BATCH
    for _ in range(4):
        steps = training_steps(width, depth, batch, groups)
        silent, gloo = (
            statistics.median(slowest(Timer(steps[name]), 2) for _ in range(7))
            for name in ("silent", "gloo")
        )
        batch = max(1, round(batch * min(4, max(0.25, (gloo - silent) / silent))))
    return batch


def main() -> None:
    dist.init_process_group("ucomm")
    groups = {"ucomm": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    for size, nbytes in {"4 B": 4, "4 KiB": 4 << 10}.items():
        time_overhead(size, nbytes)
    for size, nbytes in SIZES.items():
        time_allreduce(f"`all_reduce`, {size}", dist.all_reduce, nbytes, groups)
    for size, nbytes in SIZES.items():
        time_allreduce(f"The same by a future, {size}", by_future, nbytes, groups)
    for size, (width, depth) in NETWORKS.items():
        steps = training_steps(width, depth, BATCH, groups)
        compare(f"{size} of gradients", steps)
    for size, (width, depth) in BALANCED.items():
        steps = training_steps(width, depth, balanced_batch(width, depth, groups), groups)
        compare(f"Balanced, {size}", steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
