"""PyTorch's own kinds of parallel training, unchanged. Each gives its losses on a group."""

import contextlib

from support.pytorch import dist, torch


def make_model(rank, device="cpu", sparse=False):
    nn = torch.nn
    torch.manual_seed(rank)  # so that the ranks depend on the first broadcast
    layers = [nn.EmbeddingBag(20, 16, sparse=sparse), nn.Linear(16, 64), nn.BatchNorm1d(64)]
    layers += [nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)]
    return nn.Sequential(*layers).to(device)


def train(rank, model, steps=4, optimizer=None, accumulate=False):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    data, losses = torch.Generator().manual_seed(rank), []
    for step in range(steps):
        x = torch.randint(20, (8, 3), generator=data).to(next(model.parameters()).device)
        with model.no_sync() if accumulate and step % 2 == 0 else contextlib.nullcontext():
            loss = (model(x) - x[:, :1] / 20).square().mean()
            loss.backward()
        if not (accumulate and step % 2 == 0):
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def ddp(model, group, **options):
    return torch.nn.parallel.DistributedDataParallel(model, process_group=group, **options)


def many_buckets(rank, group, device):
    return train(rank, ddp(make_model(rank, device), group, bucket_cap_mb=0.001))


def bucket_views(rank, group, device):
    model = ddp(make_model(rank, device), group, gradient_as_bucket_view=True, static_graph=True)
    return train(rank, model)


def unused_parameters(rank, group, device):
    model = make_model(rank, device)
    model.spare = torch.nn.Parameter(torch.ones(3, device=device))
    return train(rank, ddp(model, group, find_unused_parameters=True), accumulate=True)


def sparse_gradients(rank, group, device):
    return train(rank, ddp(make_model(rank, device, sparse=True), group))


def uneven_inputs(rank, group, device):
    model = ddp(make_model(rank, device), group, find_unused_parameters=True)
    with model.join():
        losses = train(rank, model, steps=2 + rank)
    return losses + train(rank, model, steps=1)


def python_hook(rank, group, device):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = ddp(make_model(rank, device), group, bucket_cap_mb=0.001)
    model.register_comm_hook(group, allreduce_hook)
    return train(rank, model)


def power_sgd(rank, group, device):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks

    model = ddp(make_model(rank, device), group)
    model.register_comm_hook(hooks.PowerSGDState(group, 2, 2), hooks.powerSGD_hook)
    return train(rank, model)


def sharded_optimizer(rank, group, device):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = ddp(make_model(rank, device), group)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, lr=0.1)
    return train(rank, model, optimizer=optimizer)


def sharded_parameters(rank, group, device):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.DeviceMesh.from_group(group, device)
    return train(rank, fully_shard(make_model(0, device), mesh=mesh))


def sharded_layers(rank, group, device):
    """Each layer's gathering and reducing overlap another's computing."""
    from torch.distributed.fsdp import fully_shard

    mesh, model = dist.DeviceMesh.from_group(group, device), make_model(0, device)
    for layer in model[1], model[4], model[6]:
        fully_shard(layer, mesh=mesh)
    model = fully_shard(model, mesh=mesh)
    model._set_unshard_async_op(True)
    return train(rank, model)


KINDS = [
    many_buckets,
    bucket_views,
    unused_parameters,
    sparse_gradients,
    uneven_inputs,
    python_hook,
    power_sgd,
    sharded_optimizer,
    sharded_parameters,
    sharded_layers,
]
