"""A step of DistributedDataParallel: forward, backward and update."""

import copy
from typing import Any

from bench.gpu.libraries import Gloo

LAYERS, BATCH = 8, 256
TOLERANCE = 1e-3  # of the largest gradient


class DdpOnGloo(Gloo):
    """The model is a stack of square layers, whose weights have that many bytes."""

    own_bytes = 128 << 20

    def allocate(self, count: int) -> int:
        nn, self.width = self.torch.nn, int((count / LAYERS) ** 0.5)
        layers = [(nn.Linear(self.width, self.width), nn.Tanh()) for _ in range(LAYERS)]
        self.module = nn.Sequential(*sum(layers, ())).to(self.device)
        self.alone = copy.deepcopy(self.module)
        self.model = nn.parallel.DistributedDataParallel(self.module)
        self.optimizer = self.torch.optim.SGD(self.model.parameters(), 0.01)
        return count

    def _batch(self, rank: int, seed: int) -> Any:
        generator = self.torch.Generator().manual_seed(self.size * seed + rank)
        return self.torch.randn(BATCH, self.width, generator=generator).to(self.device)

    def call(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.x).square().sum(1).mean().backward()
        self.optimizer.step()
        if self.memory.on_device:
            self.torch.cuda.current_stream().synchronize()

    def is_right(self, count: int, seed: int) -> bool:
        """Whether the gradients are those of one process with everybody's batches."""
        batches = [self._batch(rank, seed) for rank in range(self.size)]
        self.alone.load_state_dict(self.module.state_dict())
        self.alone.zero_grad()
        self.alone(self.torch.cat(batches)).square().sum(1).mean().backward()
        self.x = batches[self.rank]
        self.call()
        return all(
            (ours.grad - expected.grad).abs().max() <= TOLERANCE * expected.grad.abs().max()
            for ours, expected in zip(
                self.module.parameters(), self.alone.parameters(), strict=True
            )
        )

    def leave(self) -> None:
        del self.model  # Gloo can hang if it outlives the group
        super().leave()


class DdpOnUcomm(DdpOnGloo):
    backend = "ucomm"
