"""PyTorch's DistributedDataParallel, with nothing of ucomm's in it but the backend's name.

    torchrun --nproc-per-node 4 examples/ddp.py
    ucomm.run -n 4 examples/ddp.py
    ucomm.run -n 4 examples/ddp.py --backend gloo     # the same losses
    ucomm.run -n 4 --gpus all examples/ddp.py --device cuda

The network learns which of three spirals a point lies on.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

POINTS, SPIRALS, HIDDEN = 1536, 3, 128
EPOCHS, BATCH, LEARNING_RATE = 10, 96, 0.1


def make_spirals() -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.arange(POINTS) % SPIRALS
    radii = torch.rand(POINTS)
    angles = 2 * torch.pi * labels / SPIRALS + 4 * radii + 0.2 * torch.randn(POINTS)
    return 2 * radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1), labels


def train(device: str) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # all ranks see the same batches, and take a share of each
    points, labels = (tensor.to(device) for tensor in make_spirals())
    layers = nn.Linear(2, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
    model = DistributedDataParallel(nn.Sequential(*layers, nn.Linear(HIDDEN, SPIRALS)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.5)

    for epoch in range(1, EPOCHS + 1):
        total = torch.zeros((), device=device)
        for batch in torch.randperm(POINTS).split(BATCH):
            mine = batch[rank::size]
            loss = nn.functional.cross_entropy(model(points[mine]), labels[mine], reduction="sum")
            optimizer.zero_grad()
            (loss * size / BATCH).backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"epoch {epoch:2}: loss {total / POINTS:.6f} on {dist.get_backend()}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on all ranks.")
    parser.add_argument("--backend", default="ucomm")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    dist.init_process_group(options.backend)
    train(options.device)  # Gloo can hang if the model outlives the group
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
