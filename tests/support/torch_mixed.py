"""A program for two ranks: ``torch_mixed.py DEVICE BACKEND`` tries that default group.

It is meant for "cpu:ucomm,cuda:nccl" on a GPU. Without one, "cpu" and Gloo take their places.
"""

import sys

import pytest

import ucomm
from support import nccl
from support.pytorch import dist, torch
from support.torch_training import many_buckets, sharded_layers


def total(group, device):
    x = torch.ones(3, device=device)
    dist.all_reduce(x, group=group, async_op=True).wait()
    return x[0].item()


def check(rank, device, backend):
    on_gpu = device == "cuda"
    dist.init_process_group(backend, device_id=torch.device("cuda:0") if on_gpu else None)
    world, first = dist.group.WORLD, dist.new_group([0])  # for which NCCL splits on both ranks
    if on_gpu:  # which PyTorch demands for these before 2.15
        halves = dist.split_group(split_ranks=[[0], [1]])
        whole = dist.split_group(split_ranks=[[0, 1]])
    else:
        halves, whole = world.split_group([rank]), world.split_group([0, 1])
    rows, columns = dist.init_device_mesh(device, (2, 1)).get_all_groups()
    sizes = {world: 2, halves: 1, whole: 2, rows: 2, columns: 1} | ({} if rank else {first: 1})
    for group, size in sizes.items():
        assert total(group, "cpu") == total(group, device) == size
    for place in "cpu", device:
        sent, received = torch.full((2,), rank, device=place), torch.full((2,), 9, device=place)
        batch = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        assert all(work.wait() for work in dist.batch_isend_irecv(batch))
        assert received.tolist() == [1 - rank] * 2
    dist.all_gather_object(ranks := [None, None], rank)
    assert ranks == [0, 1]
    for kind in many_buckets, sharded_layers:
        assert kind(rank, world, device) == pytest.approx(kind(rank, world, "cpu"), rel=2e-3)
    dist.barrier()
    if rank == 0:
        print(*(world._get_backend(torch.device(each)).name() for each in ("cpu", "cuda")))
    dist.destroy_process_group()


if __name__ == "__main__":
    nccl.pose_as_host(ucomm.world().rank)
    check(ucomm.world().rank, *sys.argv[1:])
