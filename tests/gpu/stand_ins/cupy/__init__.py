"""A stand-in for the little of CuPy that ucomm and its tests use."""

import types

import numpy as np
import stand_in

from cupy import cuda
from cupy._no_buffer import NoBuffer

float32 = np.float32


def _operator(ufunc):
    return lambda self, other: ufunc(self, other)


def _reduction(function):
    return lambda self, **options: asarray(function(self.get(), **options))


class ndarray(stand_in.DeviceArray, NoBuffer):
    _out_of_memory = cuda.memory.OutOfMemoryError

    @staticmethod
    def _stream_on(device):
        return cuda.stream.working_stream(device)

    @classmethod
    def _allocate(cls, nbytes, device, managed):
        with stand_in.on_device(device):
            pointer = (cuda.malloc_managed if managed else cuda.get_allocator())(nbytes)
        interface = dict(version=3, shape=(nbytes,), typestr="|u1", data=(pointer.ptr, False))
        return types.SimpleNamespace(__array_interface__=interface, owner=pointer)

    dtype = property(lambda self: self._view.dtype)
    size = property(lambda self: self._view.size)
    strides = property(lambda self: self._view.strides)
    flags = property(lambda self: self._view.flags)
    device = property(lambda self: cuda.Device(self._ordinal))
    data = property(lambda self: types.SimpleNamespace(ptr=self._pointer, device_id=self._ordinal))
    _c_contiguous = property(lambda self: self._view.flags.c_contiguous)

    @property
    def __cuda_array_interface__(self):
        stream = cuda.stream.working_stream() or 1  # the current device's, as in CuPy
        return self._interface(version=3, descr=self.dtype.descr, stream=stream)

    def __dlpack__(self, *, stream=None, max_version=None):
        return self._capsule(stream, versioned=max_version is not None and max_version[0] >= 1)

    def get(self, out=None):
        if out is None:
            return self._read()
        np.copyto(out, self._read(), casting="no")
        return out

    def set(self, host):
        if host.dtype != self.dtype or host.shape != self.shape:
            raise ValueError("the arrays differ in dtype or shape")
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        self._write(host)

    def fill(self, value):
        self._write(value)

    def __setitem__(self, key, value):
        self[key]._write(value.get() if isinstance(value, ndarray) else value)

    def copy(self):
        return self._copy()

    def transpose(self, *axes):
        return self._viewing(self._view.transpose(*axes))

    def view(self, dtype):
        return self._viewing(self._view.view(dtype))

    def __getitem__(self, key):
        if isinstance(key, np.ndarray):
            return asarray(self.get()[key])
        return super().__getitem__(key)

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        """NumPy does the arithmetic. As in CuPy, an operand on the host is refused."""
        if method != "__call__" or options or any(isinstance(x, np.ndarray) for x in operands):
            return NotImplemented
        return asarray(ufunc(*(x.get() if isinstance(x, ndarray) else x for x in operands)))

    __sub__, __truediv__ = _operator(np.subtract), _operator(np.divide)
    __matmul__, __gt__ = _operator(np.matmul), _operator(np.greater)
    __rmul__ = _operator(np.multiply)
    sum, max, mean, argmax = map(_reduction, [np.sum, np.max, np.mean, np.argmax])

    def __isub__(self, other):
        return self._write((self - other).get())

    def item(self):
        return self.get().item()


def get_default_memory_pool():
    return cuda.memory.default_pool


def empty(shape, dtype=float):
    managed = cuda.get_allocator() is cuda.malloc_managed
    return ndarray._empty(shape, dtype, stand_in.current_device(), managed)


def full(shape, fill_value, dtype=None):
    return empty(shape, np.asarray(fill_value, dtype).dtype)._write(fill_value)


def zeros(shape, dtype=float):
    return full(shape, 0, dtype)


def ones(shape, dtype=float):
    return full(shape, 1, dtype)


def empty_like(model):
    return empty(model.shape, model.dtype)


def zeros_like(model):
    return zeros(model.shape, model.dtype)


def asarray(values, dtype=None):
    if isinstance(values, ndarray) and dtype is None:
        return values
    if not isinstance(values, ndarray) and hasattr(values, "__cuda_array_interface__"):
        return ndarray._borrowed(values)
    host = np.asarray(asnumpy(values), dtype)
    if host.flags.f_contiguous and not host.flags.c_contiguous:
        return asarray(host.T).T
    return empty(host.shape, host.dtype)._write(host)


def copyto(dst, src):
    alike = (dst.shape, dst.dtype) == (src.shape, src.dtype)
    if not (alike and dst.flags.c_contiguous and src.flags.c_contiguous):
        raise NotImplementedError("a stand-in copies only between like, contiguous arrays")
    with stand_in.on_device(dst._ordinal):
        stand_in.call("cuMemcpyDtoDAsync", dst._pointer, src._pointer, src.nbytes, dst._stream)


def asnumpy(array):
    return array.get() if isinstance(array, ndarray) else np.asarray(array)
