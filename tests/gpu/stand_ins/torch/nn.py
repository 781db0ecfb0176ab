import types

from torch import Tensor


class _DistributedDataParallel:
    def _register_builtin_comm_hook(self, comm_hook_type):
        raise NotImplementedError("a stand-in cannot train")


parallel = types.SimpleNamespace(DistributedDataParallel=_DistributedDataParallel)


class Parameter(Tensor):
    def __init__(self, data, requires_grad=True):
        vars(self).update(vars(data), requires_grad=requires_grad)

    def _viewing(self, view):
        tensor = super()._viewing(view)
        tensor.__class__ = Tensor
        return tensor
