"""Jobs whose ranks have joined PyTorch's default group. Only the ranks import PyTorch."""

import importlib
import os
import sys

import cloudpickle
import pytest

from support import nccl
from support.device_process import device_environment
from support.jobs import TESTS

# The ranks keep PYTHONPATH, which may lead to another release of PyTorch.
_PATH = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": _PATH}
_IN_2_11 = {
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
}


class _Later:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") and attribute not in (
            "_C",
            "__version__",
            "_make_nccl_premul_sum",
        ):
            raise AttributeError(attribute)
        module = importlib.import_module(self._name)
        if not hasattr(module, attribute):
            attribute = _IN_2_11.get(attribute, attribute)
        return getattr(module, attribute)


torch, dist = _Later("torch"), _Later("torch.distributed")
_gloo = []


def gloo():
    """The same ranks on Gloo, to compare with. All ranks make the first call together."""
    if not _gloo:
        _gloo.append(dist.new_group(backend="gloo"))
    return _gloo[0]


def values(rank, *shape, dtype="float32"):
    """Small whole numbers, which differ by rank and place, and which any order sums exactly."""
    generator = torch.Generator().manual_seed(rank)
    drawn = torch.randint(0 if dtype == "bool" else 1, 2 if dtype == "bool" else 6, shape,
                          generator=generator)  # fmt: skip
    return drawn.to(getattr(torch, dtype))


def _join(comm):
    dist.init_process_group("ucomm")
    gloo()


def _join_sharing_a_gpu(comm):
    from support.devices import use_device

    use_device(0)
    dist.init_process_group("ucomm", device_id=torch.device("cuda:0"))


def _join_as_if_on_two_gpus(comm):
    nccl.pose_as_host(comm.rank)
    _join_sharing_a_gpu(comm)


def _call(comm, function, args):
    return function(comm.rank, *args)


@pytest.fixture(scope="module")
def on_torch(job):
    """``on_torch(function, *args)`` gives ``function(rank, *args)`` of three ranks."""

    def run(function, *args):
        joined = job(3, environment=ENVIRONMENT, prepare=_join)
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        return joined.run(_call, function, args)

    return run


@pytest.fixture(scope="module", params=["cuda_ipc", "nccl"])
def on_cuda(job, request):
    """The same for two ranks with a GPU. ``on_cuda.route`` is the one that their tensors take."""
    environment = device_environment() | {"GLOO_SOCKET_IFNAME": "lo"}
    prepare = _join_sharing_a_gpu
    if request.param == "nccl":
        environment |= nccl.environment()
        prepare = _join_as_if_on_two_gpus

    def run(function, *args):
        joined = job(2, environment=environment, prepare=prepare)
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        return joined.run(_call, function, args)

    run.route = request.param
    return run
