"""The classes that PyTorch has in C++."""

import dataclasses
import enum
from datetime import timedelta
from typing import Any, ClassVar

from torch.utils import _python_dispatch


class DistBackendError(RuntimeError):
    pass


class DistStoreError(RuntimeError):
    pass


class ReduceOp:
    RedOpType = enum.Enum("RedOpType", "SUM AVG PRODUCT MIN MAX BAND BOR BXOR")
    vars().update(RedOpType.__members__)

    def __init__(self, op):
        self.op = op

    def __eq__(self, other):
        return self.op == getattr(other, "op", other)


@dataclasses.dataclass
class Options:
    """Of any collective. A negative timeout is unset."""

    asyncOp: bool = True
    rootRank: int = 0
    reduceOp: Any = dataclasses.field(default_factory=lambda: ReduceOp(ReduceOp.SUM))
    timeout: timedelta = timedelta(milliseconds=-1)


class Store:
    timeout = timedelta(minutes=5)


class PrefixStore(Store):
    def __init__(self, prefix, store):
        self.underlying_store = store


class Work:
    pass


class ProcessGroup:
    bound_device_id = None

    def __init__(self, rank, size):
        self.__rank, self.__size = rank, size

    def rank(self):
        return self.__rank

    def size(self):
        return self.__size

    def allreduce(self, tensors, op):
        _python_dispatch.modes[-1].__torch_dispatch__("allreduce_", (), (tensors, self, op))

    def _get_backend(self, device):
        raise RuntimeError(f"No backend type associated with device type {device.type}")


class Backend:
    backend_list: ClassVar = []
    _creators: ClassVar = {}

    @classmethod
    def register_backend(cls, name, func, extended_api=False, devices=None):
        assert extended_api
        cls.backend_list.append(name)
        cls._creators[name] = func
