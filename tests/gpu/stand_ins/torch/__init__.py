"""A stand-in for the little of PyTorch that ucomm and its tests use.

A tensor on the CPU serves only to carry values to a device and back.
"""

import contextlib
import dataclasses
import types

import numpy as np
import stand_in

from torch import _C as _C
from torch import cuda

__version__ = (2, 13)  # the real one is a string that compares with tuples
strided = object()
inference_mode = no_grad = contextlib.nullcontext

autograd = types.SimpleNamespace(_profiler_enabled=lambda: False)
# There is no dispatcher, and so there are no operators.
ops = types.SimpleNamespace(c10d=None)
library = types.SimpleNamespace(Library=lambda namespace, kind: None)


class dtype:
    def __init__(self, name):
        self._name = name

    @property
    def _numpy(self):
        if self._name != "bfloat16":
            return np.dtype(self._name)
        import ml_dtypes  # only now, since it takes a second

        return np.dtype(ml_dtypes.bfloat16)

    def __repr__(self):
        return f"torch.{self._name}"


_NAMES = [*(np.dtype(code).name for code in "?bBhHiIlLefdFD"), "bfloat16"]
_DTYPES = {name: dtype(name) for name in _NAMES}
globals().update(_DTYPES)


@dataclasses.dataclass(unsafe_hash=True)
class device:
    type: str
    index: int | None = None

    def __post_init__(self):
        self.type, _, index = self.type.partition(":")
        self.index = int(index) if index else self.index

    def __str__(self):
        return self.type if self.index is None else f"{self.type}:{self.index}"


def _ordinal_of(place):
    """None for the CPU."""
    kind, _, index = (f"cuda:{place}" if isinstance(place, int) else str(place)).partition(":")
    return cuda._ordinal(int(index) if index else None) if kind == "cuda" else None


class Tensor(stand_in.DeviceArray):
    _out_of_memory = cuda.OutOfMemoryError
    _conjugated = requires_grad = is_quantized = is_meta = is_nested = is_sparse = False
    _python_dispatch = False
    grad_fn = None
    layout = strided

    @staticmethod
    def _stream_on(ordinal):
        return cuda.current_stream(ordinal).cuda_stream

    @classmethod
    def _empty(cls, *arguments):
        with cuda._allocating() as kept:
            tensor = super()._empty(*arguments)
            kept.append(tensor._view)
        return tensor

    @classmethod
    def _from_host(cls, host, ordinal):
        return from_numpy(host) if ordinal is None else super()._from_host(host, ordinal)

    def _read(self):
        host = super()._read() if self.is_cuda else self._view
        return host.conj() if self._conjugated else host

    def _with(self, **fields):
        tensor = self._viewing(self._view)
        vars(tensor).update(fields)
        return tensor

    is_cuda = property(lambda self: self._ordinal is not None)
    is_cpu = property(lambda self: self._ordinal is None)
    dtype = property(lambda self: _DTYPES[self._view.dtype.name])
    device = property(lambda self: device("cuda" if self.is_cuda else "cpu", self._ordinal))

    @property
    def __cuda_array_interface__(self):
        if not self.is_cuda:
            raise AttributeError("Can't get __cuda_array_interface__ on non-CUDA tensor type")
        if self.requires_grad:
            raise RuntimeError("Can't get __cuda_array_interface__ on Variable that requires grad")
        return self._interface(version=2)

    def data_ptr(self):
        return self._pointer

    def untyped_storage(self):
        memory = self._view
        while isinstance(memory.base, np.ndarray):
            memory = memory.base
        return types.SimpleNamespace(data_ptr=lambda: memory.ctypes.data)

    def record_stream(self, stream):
        """The real allocator waits for that stream alone. This one waits for the device."""
        if not self.is_cuda:
            raise NotImplementedError("record_stream is for CUDA tensors")
        cuda._in_use.append(self._view)

    def dim(self):
        return self.ndim

    def numel(self):
        return self._view.size

    def element_size(self):
        return self._view.itemsize

    def is_floating_point(self):
        return "float" in self._view.dtype.name

    def is_complex(self):
        return self._view.dtype.kind == "c"

    def t(self):
        return self.T

    def contiguous(self):
        return self if self.is_contiguous() else self.clone()

    def copy_(self, source):
        """Within a device this only queues the copies, on the current stream."""
        if not (self.is_cuda and source._ordinal == self._ordinal):
            return self._write(source._read())
        assert (source.shape, source.dtype) == (self.shape, self.dtype)
        runs = [stand_in.runs_of(tensor._view) for tensor in (self, source)]
        nbytes = min(length for _, length in runs) or 1  # which divides the other
        pieces = [
            [start + at for start in starts for at in range(0, length, nbytes)]
            for starts, length in runs
        ]
        with stand_in.on_device(self._ordinal):
            for to, start in zip(*pieces, strict=True):
                stand_in.call("cuMemcpyDtoDAsync", to, start, nbytes, self._stream)
        return self

    def div_(self, divisor, *, rounding_mode=None):
        """Unlike the real one, this waits for the current stream."""
        quotient = self._read() / divisor
        return self._write(np.trunc(quotient) if rounding_mode == "trunc" else quotient)

    def stride(self):
        return tuple(stride // self._view.itemsize for stride in self._view.strides)

    def is_contiguous(self):
        return self._view.flags.c_contiguous

    def detach(self):
        return self._with(requires_grad=False)

    data = property(detach)

    def requires_grad_(self, requires_grad=True):
        self.requires_grad = requires_grad
        return self

    def conj(self):
        return self._with(_conjugated=self._view.dtype.kind == "c" and not self._conjugated)

    def is_conj(self):
        return self._conjugated

    def resolve_conj(self):
        return self._from_host(self._read(), self._ordinal) if self._conjugated else self

    def is_neg(self):
        return False

    def resolve_neg(self):
        return self

    def view(self, *shape):
        if isinstance(shape[0], dtype):
            return self._viewing(self._view.view(shape[0]._numpy))
        return self._viewing(self._view.reshape(*shape, copy=False))

    def __getitem__(self, key):
        tensor = super().__getitem__(key)
        if min(tensor._view.strides, default=0) < 0:
            raise ValueError("step must be greater than zero")
        return tensor

    def clone(self):
        return self._copy() if self.is_cuda else from_numpy(self._read().copy())

    def fill_(self, value):
        return self._write(value)

    def to(self, target):
        """The real one waits for a copy to the device. This one leaves it queued."""
        if isinstance(target, dtype):
            return self._from_host(self._read().astype(target._numpy), self._ordinal)
        ordinal = _ordinal_of(target)
        return self if ordinal == self._ordinal else self._from_host(self._read(), ordinal)

    def cuda(self):
        return self.to("cuda")

    def cpu(self):
        return self.to("cpu")

    def float(self):
        return self.to(_DTYPES["float32"])

    def numpy(self):
        if self.is_cuda or self.requires_grad or self.dtype is _DTYPES["bfloat16"]:
            raise TypeError("can't convert this tensor to numpy")
        return self._read()


def from_numpy(host):
    tensor = object.__new__(Tensor)
    tensor._view, tensor._ordinal = host, None
    return tensor


def empty(shape, *, dtype=None, device):
    if _ordinal_of(device) is None:
        return from_numpy(np.empty(shape, dtype._numpy if dtype else np.float32))
    return Tensor._empty(shape, dtype._numpy if dtype else np.float32, _ordinal_of(device))


def zeros(shape, *, dtype=None, device):
    return empty(shape, dtype=dtype, device=device).fill_(0)


def cat(rows):
    """Of tensors with one dimension."""
    whole = empty((sum(map(len, rows)),), dtype=rows[0].dtype, device=rows[0].device)
    start = 0
    for row in rows:
        whole[start : start + len(row)].copy_(row)
        start += len(row)
    return whole


from torch import futures as futures  # noqa: E402
from torch import nn as nn  # noqa: E402
