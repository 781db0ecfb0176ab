"""What the stand-ins for CuPy, PyTorch and JAX share: devices, streams, an allocator, an array.

The real libraries need NVIDIA's runtime, which cannot run on a simulated driver.
"""

import collections
import contextlib
import ctypes
import functools
import math
import threading
import types

import numpy as np
from cuda.bindings import driver

DLPACK_CUDA, DLPACK_MANAGED, DLPACK_BFLOAT = 2, 13, 4
PER_THREAD_STREAM = 2
GRANULE = 512
UPLOAD_BYTES = 64 << 10  # a larger copy from pageable memory would wait for its stream
FREE_BLOCKS = collections.defaultdict(list)
OTHER_CACHES = []  # functions that empty them


def call(name, *arguments):
    status, *results = getattr(driver, name)(*arguments)
    if status != 0:
        out_of_memory = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (MemoryError if out_of_memory else RuntimeError)(f"{name}: {status.name}")
    return results[0] if results else None


@functools.cache
def device_count():
    call("cuInit", 0)
    return call("cuDeviceGetCount")


@functools.cache
def primary_context(device):
    device_count()
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))


def has_context():
    return device_count() and int(call("cuCtxGetCurrent")) != 0


def current_device():
    """As in the runtime, the device of the thread's current context, or else the first."""
    return int(call("cuCtxGetDevice")) if has_context() else 0


def set_device(device):
    call("cuCtxSetCurrent", primary_context(device))


@contextlib.contextmanager
def on_device(device):
    call("cuCtxPushCurrent", primary_context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def new_stream(device, non_blocking):
    with on_device(device):
        return int(call("cuStreamCreate", int(non_blocking)))


def synchronize(device, stream):
    with on_device(device):
        call("cuStreamSynchronize", stream)


def record_event(device, stream):
    with on_device(device):
        event = call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        call("cuEventRecord", event, stream)
        return event


def stream_identity(stream):
    """One handle names a different stream in each thread."""
    return threading.current_thread() if stream == PER_THREAD_STREAM else stream


class CurrentStreams(threading.local):
    def __init__(self):
        self.by_device = {}


class Block:
    """Once dropped, memory goes to the next request on its stream, whatever is still queued."""

    base = None

    def __init__(self, nbytes, device, stream, managed):
        self.managed = managed
        # Real allocators hand out parts of allocations, so a block does not start at its base.
        size = -(-nbytes // GRANULE) * GRANULE + GRANULE
        self.free_list = FREE_BLOCKS[device, stream_identity(stream), size, managed]
        try:
            self.base = self.free_list.pop()
        except IndexError:
            try:
                self.base = self.allocate(device, size)
            except MemoryError:
                self.empty_cache()
                self.base = self.allocate(device, size)
        data = self.base + GRANULE, False
        self.__array_interface__ = dict(version=3, shape=(nbytes,), typestr="|u1", data=data)

    def allocate(self, device, size):
        with on_device(device):
            if self.managed:
                flags = driver.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL
                return int(call("cuMemAllocManaged", size, flags))
            return int(call("cuMemAlloc", size))

    @staticmethod
    def empty_cache():
        """Of every stand-in."""
        for empty in OTHER_CACHES:
            empty()
        Block.free_unused()

    @staticmethod
    def free_unused():
        """Freeing waits for the whole device."""
        for (device, *_), free_list in list(FREE_BLOCKS.items()):
            while free_list:
                with on_device(device):
                    call("cuMemFree", free_list.pop())

    def __del__(self):
        if self.base is not None:
            self.free_list.append(self.base)


class Addresses(np.ndarray):
    """A NumPy view of device memory. It works out shapes and strides, and is never read."""

    def __repr__(self):
        return f"<addresses of {self.shape} {self.dtype}>"

    __str__ = __repr__


def runs_of(view):
    """The address of each contiguous run of a view, in C order, and the length of all."""
    nbytes, axes = view.itemsize, list(zip(view.shape, view.strides, strict=True))
    while axes and (axes[-1][0] == 1 or axes[-1][1] == nbytes):
        nbytes *= axes.pop()[0]
    starts = np.array([view.ctypes.data])
    for count, stride in axes:
        starts = np.add.outer(starts, np.arange(count) * stride).ravel()
    return starts.tolist() if view.size else [], nbytes


class DeviceArray:
    """A subclass says which stream is current, and what running out of memory raises."""

    _out_of_memory = MemoryError

    @staticmethod
    def _stream_on(device):
        raise NotImplementedError

    @classmethod
    def _allocate(cls, nbytes, device, managed):
        """Something with the array interface of these bytes, which it keeps."""
        return Block(nbytes, device, cls._stream_on(device), managed)

    @classmethod
    def _empty(cls, shape, dtype, device, managed=False):
        shape, dtype = tuple(shape) if np.iterable(shape) else (shape,), np.dtype(dtype)
        array = object.__new__(cls)
        array._ordinal, array._managed = device, managed
        if nbytes := math.prod(shape) * dtype.itemsize:
            try:
                block = cls._allocate(nbytes, device, managed)
            except MemoryError:
                raise cls._out_of_memory(f"RESOURCE_EXHAUSTED: {nbytes} bytes") from None
            array._view = np.asarray(block).view(dtype).reshape(shape).view(Addresses)
        else:
            array._view = np.empty(shape, dtype).view(Addresses)
        return array

    @classmethod
    def _borrowed(cls, owner):
        """A view through the CUDA array interface, which keeps its owner."""
        interface = owner.__cuda_array_interface__
        fields = {key: interface.get(key) for key in ("shape", "typestr", "data", "strides")}
        holder = types.SimpleNamespace(__array_interface__=fields | {"version": 3}, owner=owner)
        array = object.__new__(cls)
        array._ordinal, array._managed = current_device(), False
        array._view = np.asarray(holder).view(Addresses)
        return array

    @classmethod
    def _from_host(cls, host, device, managed=False):
        return cls._empty(host.shape, host.dtype, device, managed)._write(host)

    def _viewing(self, view):
        array = object.__new__(type(self))
        vars(array).update(vars(self), _view=view)
        return array

    @property
    def _pointer(self):
        return self._view.ctypes.data if self._view.size else 0

    @property
    def _stream(self):
        return self._stream_on(self._ordinal)

    def _write(self, values):
        """Queues the copies and returns."""
        host = np.empty(self.shape, self._view.dtype)
        host[...] = values
        if not host.size:
            return self
        starts, nbytes = runs_of(self._view)
        stream = self._stream
        try:
            staged = Block(host.nbytes, self._ordinal, stream, False)
        except MemoryError:
            raise self._out_of_memory(f"RESOURCE_EXHAUSTED: {host.nbytes} bytes") from None
        source = staged.base + GRANULE
        with on_device(self._ordinal):
            for at in range(0, host.nbytes, UPLOAD_BYTES):
                piece = min(UPLOAD_BYTES, host.nbytes - at)
                call("cuMemcpyHtoDAsync", source + at, host.ctypes.data + at, piece, stream)
            for index, start in enumerate(starts):
                call("cuMemcpyDtoDAsync", start, source + index * nbytes, nbytes, stream)
        return self

    def _read(self):
        """Waits for the current stream, and for no other."""
        view = self._view
        if not view.size:
            return np.empty(view.shape, view.dtype)
        low, high = np.lib.array_utils.byte_bounds(view)
        span = np.empty(high - low, np.uint8)
        with on_device(self._ordinal):
            call("cuMemcpyDtoHAsync", span.ctypes.data, low, span.nbytes, self._stream)
            call("cuStreamSynchronize", self._stream)
        return np.ndarray(view.shape, view.dtype, span, self._pointer - low, view.strides).copy()

    def _copy(self):
        copy = self._empty(self.shape, self._view.dtype, self._ordinal)
        starts, nbytes = runs_of(self._view)
        target, stream = copy._pointer, self._stream
        with on_device(self._ordinal):
            for index, start in enumerate(starts):
                call("cuMemcpyDtoDAsync", target + index * nbytes, start, nbytes, stream)
        return copy

    def _interface(self, **fields):
        view = self._view
        strides = None if view.flags.c_contiguous else view.strides
        data = self._pointer, False
        return dict(shape=view.shape, typestr=view.dtype.str, strides=strides, data=data, **fields)

    def _capsule(self, stream, versioned):
        """NumPy's capsule of the addresses, corrected. `stream` is made to wait for the data."""
        if stream != -1:
            event = record_event(self._ordinal, self._stream)
            with on_device(self._ordinal):
                call("cuStreamWaitEvent", stream or 1, event, 0)
                call("cuEventDestroy", event)
        bfloat16 = self._view.dtype.name == "bfloat16"
        view = self._view.view(np.uint16) if bfloat16 else self._view
        capsule = view.__dlpack__(max_version=(1, 0) if versioned else None)
        open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        if versioned:
            tensor = TensorHead.from_address(open_capsule(capsule, b"dltensor_versioned") + 32)
        else:
            tensor = TensorHead.from_address(open_capsule(capsule, b"dltensor"))
        tensor.data = self._pointer
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if bfloat16:
            tensor.type_code = DLPACK_BFLOAT
        return capsule

    def __dlpack_device__(self):
        return DLPACK_MANAGED if self._managed else DLPACK_CUDA, self._ordinal

    shape = property(lambda self: self._view.shape)
    ndim = property(lambda self: self._view.ndim)
    nbytes = property(lambda self: self._view.nbytes)
    T = property(lambda self: self._viewing(self._view.T))

    def __len__(self):
        return len(self._view)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if not all(part is None or part is ... or isinstance(part, int | slice) for part in key):
            raise NotImplementedError("a stand-in has only basic indexing")
        return self._viewing(self._view[key if ... in key else (*key, ...)])

    def reshape(self, *shape):
        try:
            return self._viewing(self._view.reshape(*shape, copy=False))
        except ValueError:
            copy = self._copy()
            return copy._viewing(copy._view.reshape(*shape, copy=False))

    def __add__(self, other):
        return self._compute(np.add, other)

    def __mul__(self, other):
        return self._compute(np.multiply, other)

    def _compute(self, function, other):
        operand = other._read() if isinstance(other, DeviceArray) else other
        return self._from_host(np.asarray(function(self._read(), operand)), self._ordinal)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("a device array is not converted to a NumPy array implicitly")

    def __reduce__(self):
        return self._from_host, (self._read(), self._ordinal)


class TensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )
