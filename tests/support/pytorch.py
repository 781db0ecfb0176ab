"""Jobs whose ranks have joined PyTorch's default group. Only the ranks import PyTorch."""

import importlib
import sys

import cloudpickle
import pytest


class _Later:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") and attribute != "_C":
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


torch, dist = _Later("torch"), _Later("torch.distributed")
_gloo = []


def gloo():
    """The same ranks on Gloo, to compare with."""
    return _gloo[0]


def values(rank, *shape, dtype="float32"):
    """Small whole numbers, which differ by rank and place, and which any order sums exactly."""
    generator = torch.Generator().manual_seed(rank)
    drawn = torch.randint(0 if dtype == "bool" else 1, 2 if dtype == "bool" else 6, shape,
                          generator=generator)  # fmt: skip
    return drawn.to(getattr(torch, dtype))


def _join(comm):
    dist.init_process_group("ucomm")
    _gloo.append(dist.new_group(backend="gloo"))


def _call(comm, function, args):
    return function(comm.rank, *args)


@pytest.fixture(scope="module")
def on_torch(job):
    """``on_torch(function, *args)`` gives ``function(rank, *args)`` of three ranks."""

    def run(function, *args):
        joined = job(3, environment={"GLOO_SOCKET_IFNAME": "lo"}, prepare=_join)
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        return joined.run(_call, function, args)

    return run
