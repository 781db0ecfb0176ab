"""PyTorch's parallel training on CUDA tensors. It takes the real PyTorch, and so a real GPU.

The reference is the same training on the CPU with Gloo.
"""

import re

import pytest
from support import nccl
from support.device_process import ON_HARDWARE
from support.jobs import TESTS
from support.pytorch import ENVIRONMENT, dist, gloo, torch
from support.torch_training import KINDS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not ON_HARDWARE, reason="needs a GPU; scripts/gpu-check runs it"),
]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_training_on_a_side_stream_has_the_losses_of_the_cpu(on_cuda, kind):
    def compare(rank, route):
        def calls():
            counters = dist.group.WORLD.comm.counters()
            return sum(count for name, count in counters.items() if name.endswith(route))

        before = calls()
        with torch.cuda.stream(torch.cuda.Stream()):
            ours = kind(rank, dist.group.WORLD, "cuda")
        assert calls() > before
        return ours, kind(rank, gloo(), "cpu")

    for ours, expected in on_cuda(compare, f".{on_cuda.route}"):
        assert ours == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("backend", ["cpu:ucomm,cuda:nccl", "cuda:nccl,cpu:ucomm", "ucomm"])
def test_groups_are_split_and_used_with_a_backend_for_each_device(start, backend):
    program = ["-m", "ucomm.run", "-n", 2, "--gpus", 0, "-m", "support.torch_mixed"]
    job = start(*program, "cuda", backend, env=ENVIRONMENT | nccl.environment())
    assert job.finish().returncode == 0, job.err
    assert ("ucomm nccl" if "nccl" in backend else "ucomm ucomm") in job.out


def test_the_example_has_the_same_losses_on_the_gpu_and_on_the_cpu(start):
    example = ["-m", "ucomm.run", "-n", 2, "--gpus", 0, TESTS.parent / "examples/ddp.py"]
    jobs = [start(*example, "--device", device) for device in ("cuda", "cpu")]
    for job in jobs:
        assert job.finish().returncode == 0, job.err
    ours, expected = (list(map(float, re.findall(r"loss (\S+)", job.out))) for job in jobs)
    assert len(ours) == 10 and ours == pytest.approx(expected, abs=1e-3)
